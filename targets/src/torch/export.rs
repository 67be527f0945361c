//! A plan as a module of stock PyTorch calls. `shardwright.parallelize` runs this very code.

use shardwright_ir::DType;

use super::helpers;
use super::{Applied, Lies, Site, Split, Styled, weight_name};
use crate::python::{Patterns, literal, literals, purpose, tuple};

const HEAD: &str = r#""""A Shardwright plan as stock PyTorch calls. It needs PyTorch 2.7 or later.

Start a process for each rank, as with torchrun, and give every rank the same weights and the same random state:

    mesh = make_mesh()
    model = parallelize(model, mesh)
    for (inputs,) in micro_batches(model, mesh, batch):
        ...
"""
"#;

/// Each is imported if the code names it.
const IMPORTS: [&[(&str, &[&str])]; 2] = [
    &[("contextlib", &["contextmanager"]), ("fnmatch", &["fnmatchcase"]), ("functools", &["partial"])],
    &[
        ("torch.distributed.device_mesh", &["init_device_mesh"]),
        ("torch.distributed.fsdp", &["FSDPModule", "MixedPrecisionPolicy", "fully_shard"]),
        ("torch.distributed.tensor", &["Replicate", "Shard"]),
        (
            "torch.distributed.tensor.parallel",
            &[
                "ColwiseParallel",
                "PrepareModuleInput",
                "PrepareModuleOutput",
                "RowwiseParallel",
                "SequenceParallel",
                "parallelize_module",
            ],
        ),
        ("torch.utils._pytree", &["tree_map_only"]),
        ("torch.utils.checkpoint", &["checkpoint"]),
    ],
];

/// At stage 0, an axis of size 1 to shard along, which leaves `fully_shard` only its all-reduce.
const WHOLE: &str = "_whole";

/// The longest line of patterns.
const WIDTH: usize = 116;

struct Writer<'a> {
    applied: &'a Applied<'a>,
    patterns: Patterns<'a>,
    /// The mesh's axes, and those of them that split the batch.
    axes: Vec<(String, usize)>,
    data: Vec<(String, usize)>,
    lines: Vec<String>,
}

pub(crate) fn module(applied: &Applied<'_>) -> String {
    let mut writer = Writer::new(applied);
    writer.mesh();
    writer.parallelize();
    writer.micro_batches();
    let body = writer.lines.join("\n") + "\n";
    // peft may wrap a built-in model, whose graph has only the model's own names.
    let graph = applied.planned.graph;
    let code = helpers::with_those_used(body, graph.has_frozen_weights() && !applied.sites.is_traced());
    let import = |&(module, names): &(&str, &[&str])| {
        let is_used = |name: &&str| {
            let uses = [format!("{name}("), format!("({name},"), format!(", {name})"), format!("@{name}")];
            uses.iter().any(|used| code.contains(used))
        };
        let used: Vec<&str> = names.iter().copied().filter(is_used).collect();
        match used.len() {
            0 => String::new(),
            1..=3 => format!("from {module} import {}\n", used.join(", ")),
            _ => format!("from {module} import (\n    {},\n)\n", used.join(",\n    ")),
        }
    };
    let [own, torch] = IMPORTS.map(|group| group.iter().map(import).collect::<String>());
    let purpose = purpose(&applied.planned);
    format!("{HEAD}\nimport os\n{own}\nimport torch\n{torch}\n{purpose}\n\n{code}")
}

fn placement(lies: Lies) -> String {
    match lies {
        Lies::Whole => "Replicate()".to_owned(),
        Lies::Cut(dim) => format!("Shard({dim})"),
    }
}

/// A module's style, and one more for its output. Only what differs from PyTorch's defaults is spelt out.
fn styles(style: Styled, trains: bool) -> [Option<String>; 2] {
    let Styled { site, split, input, output, takes_dtensor, gives_dtensor } = style;
    let given =
        |name: &str, lies: Lies, default: Lies| (lies != default).then(|| format!("{name}={}", placement(lies)));
    let local = || gives_dtensor.then(|| "use_local_output=False".to_owned());
    let call = |name: &str, options: &[Option<String>]| {
        Some(format!("{name}({})", options.iter().flatten().cloned().collect::<Vec<_>>().join(", ")))
    };
    let around = |name, usual_input, usual_output| {
        call(
            name,
            &[given("input_layouts", input, usual_input), given("output_layouts", output, usual_output), local()],
        )
    };
    let afterwards = |from: Lies, is_dtensor: bool| {
        let layouts = format!("output_layouts={}, desired_output_layouts={}", placement(from), placement(output));
        call("PrepareModuleOutput", &[Some(layouts), local()]).filter(|_| (from, is_dtensor) != (output, gives_dtensor))
    };
    match split {
        Split::Columns => [around("ColwiseParallel", Lies::Whole, Lies::Cut(-1)), None],
        Split::Rows => [around("RowwiseParallel", Lies::Cut(-1), Lies::Whole), None],
        // The style is there for the weight's gradient, which is a sum over the ranks.
        Split::Along(dim) => {
            let options = [
                (dim != 1).then(|| format!("sequence_dim={dim}")),
                (!takes_dtensor).then(|| "use_local_output=True".to_owned()),
            ];
            [call("SequenceParallel", &options).filter(|_| trains), afterwards(input, takes_dtensor)]
        }
        Split::None => {
            let layouts =
                format!("input_layouts={}, desired_input_layouts=Replicate(), use_local_output=True", placement(input));
            let gathers = site == Site::Linear && input != Lies::Whole;
            [call("PrepareModuleInput", &[Some(layouts)]).filter(|_| gathers), afterwards(Lies::Whole, false)]
        }
    }
}

fn dtype(dtype: DType) -> &'static str {
    match dtype {
        DType::Bf16 => "torch.bfloat16",
        DType::F16 => "torch.float16",
        _ => "torch.float32",
    }
}

impl<'a> Writer<'a> {
    fn new(applied: &'a Applied<'a>) -> Self {
        let mesh = applied.planned.program.mesh();
        let mut axes: Vec<(String, usize)> = mesh.axes().map(|axis| (mesh.name(axis), axis.size())).collect();
        let mut data: Vec<(String, usize)> = applied.axes.data.iter().map(|axis| axes[axis.index()].clone()).collect();
        let is_replicated = applied.units.stage == 0;
        if is_replicated {
            // No axis of a plan starts with an underscore.
            axes.insert(applied.axes.shard().map_or(0, |axis| axis.index() + 1), (WHOLE.to_owned(), 1));
        }
        // `fully_shard` replicates along one axis, so two become one.
        if let (true, &[major, minor]) = (is_replicated, &applied.axes.data[..]) {
            axes[minor.index()].1 *= major.size();
            data = vec![axes[minor.index()].clone()];
            axes.remove(major.index());
        }
        Self { applied, patterns: Patterns::new(applied.planned.graph), axes, data, lines: Vec::new() }
    }

    fn line(&mut self, depth: usize, text: impl AsRef<str>) {
        self.lines.push(format!("{}{}", "    ".repeat(depth), text.as_ref()));
    }

    fn paragraph(&mut self, comment: &str) {
        self.line(0, "");
        self.line(1, format!("# {comment}"));
    }

    fn accumulation(&self) -> Option<usize> {
        self.applied.planned.plan.training.map(|training| training.accumulation)
    }

    /// Opens a loop over the modules at these paths, with a line for each pattern if there are many.
    fn each_module(&mut self, variable: &str, paths: impl IntoIterator<Item = &'a str>) {
        let patterns = self.patterns.of(paths);
        let line = format!("for {variable} in _select(model.named_modules(), {}):", literals(&patterns));
        if line.len() <= WIDTH {
            return self.line(1, line);
        }
        self.line(1, format!("for {variable} in _select("));
        self.line(2, "model.named_modules(),");
        patterns.iter().for_each(|pattern| self.line(2, literal(pattern) + ","));
        self.line(1, "):");
    }

    fn mesh(&mut self) {
        let device = if self.applied.planned.cluster.is_cpu() { "cpu" } else { "cuda" };
        let sizes = tuple(self.axes.iter().map(|axis| axis.1.to_string()));
        let names = tuple(self.axes.iter().map(|axis| literal(&axis.0)));
        self.line(0, format!("def make_mesh(device_type=\"{device}\"):"));
        self.line(1, "_join(device_type)");
        self.line(1, format!("return init_device_mesh(device_type, {sizes}, mesh_dim_names={names})\n\n"));
    }

    fn parallelize(&mut self) {
        let trains = self.accumulation().is_some();
        let compute = self.applied.planned.dtype.unwrap_or(DType::F32);
        self.line(0, "def parallelize(model, mesh):");
        if !trains {
            self.line(1, "model.requires_grad_(False)  # Nothing would reduce a gradient.");
        }
        self.frozen_weights();
        self.line(1, "unsplit = {module: name for name, module in model.named_modules()}");
        let tables = self.tensor_parallel(trains);
        let stored = dtype(if trains { DType::F32 } else { compute });
        let frozen = if self.applied.planned.graph.has_frozen_weights() { dtype(compute) } else { stored };
        self.line(1, format!("split = partial(_split, unsplit, mesh, ({frozen}, {stored}), [{}])", tables.join(", ")));
        self.checkpoints();
        self.fully_shard(compute);
        self.copies();
        self.casts(compute);
        self.partial_outputs();
        if !trains {
            self.line(0, "");
            self.line(1, "if not any(weight.is_meta for weight in model.parameters()):");
            self.line(2, "model.to(mesh.device_type)");
        }
        self.line(1, "return model\n\n");
    }

    /// The plan has no room for their gradients.
    fn frozen_weights(&mut self) {
        let graph = self.applied.planned.graph;
        if !graph.has_frozen_weights() || self.accumulation().is_none() {
            return;
        }
        let frozen = graph.parameters().filter(|&weight| graph.node(weight).is_frozen());
        let mut names: Vec<String> = frozen.map(|weight| weight_name(graph, weight)).collect();
        names.dedup();
        self.line(1, "for weight in _select(");
        self.line(2, "model.named_parameters(),");
        for pattern in self.patterns.of(names.iter().map(String::as_str)) {
            self.line(2, literal(&pattern) + ",");
        }
        self.line(1, "):");
        self.line(2, "weight.requires_grad_(False)");
    }

    /// Writes the tables of styles, and returns their names.
    fn tensor_parallel(&mut self, trains: bool) -> Vec<&'static str> {
        let all: Vec<_> = self.applied.styles().map(|(path, style)| (path, styles(style, trains))).collect();
        let tables = [("styles", "Tensor parallelism."), ("outputs", "Convert an output once for all its users.")];
        let mut written = Vec::new();
        for (index, (name, comment)) in tables.into_iter().enumerate() {
            let entries =
                self.patterns.fold(all.iter().filter_map(|(path, styles)| Some((*path, styles[index].as_ref()?))));
            if entries.is_empty() {
                continue;
            }
            self.paragraph(comment);
            self.line(1, format!("{name} = {{"));
            entries.iter().for_each(|(pattern, style)| self.line(2, format!("{}: {style},", literal(pattern))));
            self.line(1, "}");
            written.push(name);
        }
        written
    }

    fn copies(&mut self) {
        let reasons = [
            (self.applied.overwritten(), "The model changes these outputs in place, so they cannot be views."),
            (self.applied.in_flight(), "A compiled layer loses the gradient of a collective that is still in flight."),
        ];
        for (paths, reason) in reasons.into_iter().filter(|(paths, _)| !paths.is_empty()) {
            self.paragraph(reason);
            self.each_module("module", paths);
            self.line(
                2,
                "module.register_forward_hook(lambda _, __, out: tree_map_only(torch.Tensor, torch.clone, out))",
            );
        }
    }

    /// The built-in language models cast what they take from buffers themselves.
    fn casts(&mut self, compute: DType) {
        if compute != DType::F32 && self.applied.sites.is_traced() {
            self.line(0, "");
            self.line(1, format!("_mix_types(model, {})", dtype(compute)));
        }
    }

    fn partial_outputs(&mut self) {
        let options = self.applied.partial_outputs();
        if !options.is_empty() {
            self.line(0, "");
            self.line(1, format!("refuse = partial(_refuse_options, [{}])", literals(options)));
            self.line(1, "model.register_forward_pre_hook(refuse, with_kwargs=True)");
        }
    }

    fn checkpoints(&mut self) {
        if self.applied.recomputed.is_empty() {
            return;
        }
        self.paragraph("Compute these layers again in the backward pass, which a KV cache would not survive.");
        self.each_module("layer", self.applied.recomputed.iter().copied());
        self.line(2, "layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)");
        self.line(1, "for module in model.modules():");
        self.line(2, "if hasattr(getattr(module, \"config\", None), \"use_cache\"):");
        self.line(3, "module.config.use_cache = False");
    }

    fn fully_shard(&mut self, compute: DType) {
        let (units, accumulation) = (&self.applied.units, self.accumulation());
        if units.list.is_empty() {
            self.line(1, "split(model)");
            return;
        }
        self.paragraph(&match (accumulation, units.stage) {
            (None, _) => "Store weights in shards, and gather them for each use.".to_owned(),
            (_, 0) => "Weights stay whole along the data axes; gradients are reduced once a step.".to_owned(),
            (_, stage) => format!("ZeRO stage {stage}."),
        });
        let axes = self.data.iter().map(|axis| axis.0.as_str()).chain((units.stage == 0).then_some(WHOLE));
        let mut options = format!("mesh=mesh[{}]", literals(axes));
        if accumulation.is_some() && compute != DType::F32 {
            let sums = accumulation > Some(1) && units.stage < 2;
            // What PyTorch reduces in by default has changed between releases.
            let reduce = dtype(if sums { DType::F32 } else { compute });
            self.line(
                1,
                format!("policy = MixedPrecisionPolicy(param_dtype={}, reduce_dtype={reduce})", dtype(compute)),
            );
            options += ", mp_policy=policy";
        }
        self.line(1, format!("shard = partial(fully_shard, {options})"));
        let mut ignored = "";
        if !units.whole.is_empty() {
            self.line(1, "whole = [");
            let graph = self.applied.planned.graph;
            let names: Vec<String> = units.whole.iter().map(|&weight| weight_name(graph, weight)).collect();
            for pattern in self.patterns.of(names.iter().map(String::as_str)) {
                self.line(2, literal(&pattern) + ",");
            }
            self.line(1, "]");
            ignored = ", ignored_params=set(_select(model.named_parameters(), *whole))";
        }
        let options =
            |reshards: bool| format!("reshard_after_forward={}{ignored}", if reshards { "True" } else { "False" });
        for reshards in [true, false] {
            let group = units.list.iter().filter(|unit| unit.reshards == reshards && !unit.path.is_empty());
            let paths: Vec<&str> = group.map(|unit| unit.path).collect();
            if !paths.is_empty() {
                self.each_module("module", paths);
                self.line(2, "split(module)");
                self.line(2, format!("shard(module, {})", options(reshards)));
            }
        }
        self.line(1, "split(model)");
        self.line(1, format!("shard(model, {})", options(accumulation.is_none())));
        if accumulation.is_some() {
            self.line(1, "model._is_in_step = False");
            self.line(1, "model.register_forward_hook(_reshard)");
        }
    }

    fn micro_batches(&mut self) {
        let (Applied { axes, sites, units, .. }, count) = (self.applied, self.accumulation().unwrap_or(1));
        let data = if sites.splits_batch(axes) { &self.data[..] } else { &[] };
        let rank = |axis: &(String, usize)| format!("mesh.get_local_rank({})", literal(&axis.0));
        let (replicas, replica) = match data {
            [] => (1, "0".to_owned()),
            [only] => (only.1, rank(only)),
            [major, minor, ..] => (major.1 * minor.1, format!("{} * {} + {}", rank(major), minor.1, rank(minor))),
        };
        self.line(0, "def micro_batches(model, mesh, *batch):");
        self.line(1, "\"\"\"This rank's share of a whole step's tensors, one micro-batch at a time.\"\"\"");
        self.line(1, format!("count, replicas = {count}, {replicas}"));
        self.line(1, format!("replica = {replica}"));
        self.line(1, "if any(len(tensor) % (count * replicas) for tensor in batch):");
        self.line(2, "raise ValueError(f\"the plan needs a batch that is a multiple of {count * replicas}\")");
        let trains = self.accumulation().is_some();
        if trains {
            self.line(1, "with _step(model):");
        }
        let depth = 1 + usize::from(trains);
        self.line(depth, "for index in range(count):");
        if count > 1 && units.stage < 2 {
            self.line(depth + 1, "model.set_requires_gradient_sync(index == count - 1)");
        }
        if count > 1 && matches!(units.stage, 1 | 2) {
            self.line(depth + 1, "model.set_reshard_after_backward(index == count - 1)");
        }
        self.line(
            depth + 1,
            "parts = (tensor.chunk(count * replicas)[index * replicas + replica] for tensor in batch)",
        );
        self.line(depth + 1, "yield tuple(part.to(mesh.device_type) for part in parts)");
    }
}
