//! The functions that an exported module calls, which are the same for every plan.

use crate::python::MATCHES;

const JOIN: &str = r#"def _join(device_type):
    """Left to itself, PyTorch keeps every rank on GPU 0 once CUDA is in use, and takes NCCL on any host with a GPU."""
    if torch.__version__ < "2.7":
        raise RuntimeError(f"the plan needs PyTorch 2.7 or later, and this is {torch.__version__}")
    if device_type == "cuda" and not (torch.cuda.is_initialized() and torch.cuda.current_device() != 0):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else os.environ.get("RANK", "0")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(torch.distributed.Backend.default_device_backend_map[device_type])
"#;

const SPLIT: &str = r#"def _split(unsplit, mesh, dtypes, tables, part):
    """Casts and splits what is left of one part of the model, so that it can be sharded before the next is touched.

    `dtypes` are those of a frozen weight, and of one that is trained.
    """
    names = {module: unsplit.pop(module) for module in part.modules() if module in unsplit}
    held = [(module, *named) for module in names for named in module.named_parameters(recurse=False)]
    for module, name in names.items():
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.to(dtypes[weight.requires_grad])
        for style in (style for table in tables for pattern, style in table.items() if _matches(name, pattern)):
            parallelize_module(module, mesh["tp"], style, src_data_rank=None)
    # A style gives its module new weights. All that shared the old one share the new one, and a frozen one stays so.
    new = {old: getattr(module, name) for module, name, old in held if getattr(module, name) is not old}
    for module, name, old in held:
        if old in new:
            setattr(module, name, new[old].requires_grad_(old.requires_grad))
"#;

const MIX_TYPES: &str = r#"def _mix_types(model, dtype):
    """Buffers keep their precision, so PyTorch's own layers must not mind another type than that of their weights."""

    def cast(_, inputs):
        return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)

    def normalize(norm, forward, x):
        weights = {name: weight.to(norm.running_mean.dtype) for name, weight in norm.named_parameters(recurse=False)}
        vars(norm).update(weights)
        try:
            return forward(x)
        finally:
            for name in weights:
                del vars(norm)[name]

    for module in model.modules():
        if getattr(module, "running_mean", None) is not None:
            module.forward = partial(normalize, module, module.forward)
        elif type(module).forward.__module__.startswith("torch.nn.") and list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(cast, prepend=True)
"#;

const REFUSE_OPTIONS: &str = r#"def _refuse_options(options, model, _, keywords):
    for option in options:
        asked = keywords.get(option)
        if getattr(getattr(model, "config", None), option, False) if asked is None else asked:
            raise ValueError(
                f"{option} would give only this rank's part, since the plan splits those tensors along `tp`\n"
                f"  help: plan with {option}=True among the example inputs, or on a mesh without `tp`"
            )
"#;

const STEP: &str = r#"@contextmanager
def _step(model):
    """Lets gathered weights stay from a forward pass to its backward, and leaves only shards however the step ends."""
    model._is_in_step = True
    try:
        yield
    finally:
        model._is_in_step = False
        model.set_requires_gradient_sync(True)
        model.set_reshard_after_backward(True)
        _reshard(model)
"#;

const RESHARD: &str = r#"def _reshard(model, *_):
    """If no backward pass came, gathered weights would stay where an optimizer looks for shards, and go stale."""
    if not (model._is_in_step and torch.is_grad_enabled()):
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
"#;

const SELECT: &str = "def _select(named, *patterns):
    return [item for name, item in named if any(_matches(name, pattern) for pattern in patterns)]
";

const MATCHES_INSIDE_PEFT: &str = r#"def _matches(name, pattern):
    parts, wanted = name.removeprefix("base_model.model.").split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
"#;

/// Each with the text that calls it. One calls only those after it.
const HELPERS: [(&str, &str); 8] = [
    ("_join(", JOIN),
    ("(_split,", SPLIT),
    ("_mix_types(", MIX_TYPES),
    ("(_refuse_options,", REFUSE_OPTIONS),
    ("_step(", STEP),
    ("_reshard(", RESHARD),
    ("_select(", SELECT),
    ("_matches(", MATCHES),
];

/// The code, followed by the helpers that it needs.
pub(super) fn with_those_used(mut code: String, may_be_wrapped: bool) -> String {
    for (call, helper) in HELPERS {
        if code.contains(call) {
            code += "\n\n";
            code += if may_be_wrapped && helper == MATCHES { MATCHES_INSIDE_PEFT } else { helper };
        }
    }
    code
}
