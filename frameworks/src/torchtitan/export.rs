//! A setup as a Python module with a torchtitan recipe.

use shardwright_ir::{ContextComm, Recompute, Schedule};

use crate::{Job, Setup};

/// A model that torchtitan has: its `model_type`, its sizes as `flavor` lists them, and its package and flavor there.
struct Flavor(&'static str, [usize; 7], &'static str, &'static str);

const FLAVORS: [Flavor; 18] = [
    Flavor("llama", [16, 2048, 128256, 8192, 32, 8, 0], "llama3", "1B"),
    Flavor("llama", [28, 3072, 128256, 8192, 24, 8, 0], "llama3", "3B"),
    Flavor("llama", [32, 4096, 128256, 14336, 32, 8, 0], "llama3", "8B"),
    Flavor("llama", [80, 8192, 128256, 28672, 64, 8, 0], "llama3", "70B"),
    Flavor("llama", [126, 16384, 128256, 53248, 128, 8, 0], "llama3", "405B"),
    Flavor("qwen3", [28, 1024, 151936, 3072, 16, 8, 0], "qwen3", "0.6B"),
    Flavor("qwen3", [28, 2048, 151936, 6144, 16, 8, 0], "qwen3", "1.7B"),
    Flavor("qwen3", [36, 2560, 151936, 9728, 32, 8, 0], "qwen3", "4B"),
    Flavor("qwen3", [36, 4096, 151936, 12288, 32, 8, 0], "qwen3", "8B"),
    Flavor("qwen3", [40, 5120, 151936, 17408, 40, 8, 0], "qwen3", "14B"),
    Flavor("qwen3", [64, 5120, 151936, 25600, 64, 8, 0], "qwen3", "32B"),
    Flavor("qwen3_moe", [48, 2048, 151936, 768, 32, 4, 128], "qwen3", "30B-A3B"),
    Flavor("qwen3_moe", [94, 4096, 151936, 1536, 64, 4, 128], "qwen3", "235B-A22B"),
    Flavor("deepseek_v2", [27, 2048, 102400, 1408, 16, 16, 64], "deepseek_v3", "16B"),
    Flavor("deepseek_v2", [60, 5120, 102400, 1536, 128, 128, 160], "deepseek_v3", "236B"),
    Flavor("deepseek_v3", [61, 7168, 129280, 2048, 128, 128, 256], "deepseek_v3", "671B"),
    Flavor("gpt_oss", [24, 2880, 201088, 2880, 64, 8, 32], "gpt_oss", "20b"),
    Flavor("gpt_oss", [36, 2880, 201088, 2880, 64, 8, 128], "gpt_oss", "120b"),
];

const RECIPE: &str = r#"    from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
    from torchtitan.components.data.text_datasets import DATASETS
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
    from torchtitan.config.transform import apply_transforms
    from torchtitan.models.common.config_utils import decoder_vocab_size
    from torchtitan.trainer import Trainer

    degrees = parallelism()
    model = build_model(parallelism=degrees, seq_len=SEQ_LEN, attn_backend="flex")
    loss = CrossEntropyLoss.Config(global_vocab_size=decoder_vocab_size(model))
    defaults = {
        "hf_assets_path": os.environ.get("HF_ASSETS_PATH", "./assets/hf"),
        "dataloader": GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"])),
        "optim": Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1.5e-4)])),
    }
    config = Trainer.Config(
        model=model,
        training=training(),
        activation_remat=activation_remat(),
        loss=ChunkedLossWrapper.Config(loss_fn=loss),
        **(defaults | settings),
    )
    # The degrees are valid only once the transforms have run.
    config.parallelism = degrees
    return apply_transforms(config, transforms())
"#;

pub(super) fn module(job: &Job, setup: &Setup, purpose: &str) -> String {
    let flavor = flavor(job);
    let start = if flavor.is_some() {
        "Put the model's tokenizer in $HF_ASSETS_PATH, and give `--module THIS_MODULE --config recipe` to torchtitan.train."
    } else {
        "torchtitan does not have this model at this length. Call `recipe` from your own, with a function that builds its config."
    };
    let head = format!(
        "\"\"\"A Shardwright plan as a recipe for torchtitan 0.4.0, on {ranks} ranks.\n\n{start}\n\"\"\"\n\n\
         # {purpose}\n\nimport os\n\n\
         from torchtitan.config import TrainingConfig\n\
         from torchtitan.config.parallelism import ParallelismConfig\n\n\
         SEQ_LEN = {seq}\n",
        ranks = job.cluster.devices(),
        seq = job.seq,
    );
    let parts =
        [head, parallelism(job, setup), training(job, setup), remat(setup), transforms(job, setup), recipe(flavor)];
    parts.join("\n\n")
}

fn flavor(job: &Job) -> Option<&'static Flavor> {
    let model = &job.model;
    let [inner, experts] = model.experts().map_or([model.inner, 0], |mixture| [mixture.inner, mixture.experts]);
    let sizes = [model.layers.len(), model.hidden, model.vocabulary, inner, model.heads, model.key_heads(), experts];
    let longest = |package: &str| match package {
        "deepseek_v3" => 16_384,
        "qwen3" => 40_960,
        _ => 131_072,
    };
    FLAVORS.iter().find(|flavor| flavor.0 == model.model_type && flavor.1 == sizes && job.seq <= longest(flavor.2))
}

/// A function with these imports, which returns a list or a call with a line for each item.
fn function(name: &str, imports: &[&str], [open, close]: [&str; 2], items: &[String]) -> String {
    let imports: String = imports.iter().map(|import| format!("    from torchtitan.{import}\n")).collect();
    let gap = if imports.is_empty() { "" } else { "\n" };
    let items: String = items.iter().map(|item| format!("\n        {item},")).collect();
    let end = if items.is_empty() { "" } else { "\n    " };
    format!("def {name}():\n{imports}{gap}    return {open}{items}{end}{close}\n")
}

fn boolean(value: bool) -> &'static str {
    if value { "True" } else { "False" }
}

fn parallelism(job: &Job, setup: &Setup) -> String {
    let mut imports = Vec::new();
    let mut items = vec![
        format!("data_parallel_replicate_degree={}", setup.copies),
        format!("data_parallel_shard_degree={}", setup.dp / setup.copies),
        format!("fsdp_reshard_after_forward=\"{}\"", if setup.zero == 3 { "default" } else { "never" }),
        format!("tensor_parallel_degree={}", setup.tp),
        format!("enable_sequence_parallel={}", boolean(setup.sequence_parallel)),
        format!("context_parallel_degree={}", setup.cp),
        format!("expert_parallel_degree={}", setup.ep),
        format!("pipeline_parallel_degree={}", setup.pp),
    ];
    if setup.cp > 1 && setup.cp_comm == ContextComm::AllGather {
        imports.push("distributed.context_parallel import HeadTailCPLoadBalancer");
        items.push("context_parallel_load_balancer=HeadTailCPLoadBalancer.Config()".to_owned());
    }
    if setup.pp > 1 {
        let schedule = match setup.schedule {
            Schedule::GPipe => "GPipe",
            Schedule::Interleaved => "Interleaved1F1B",
            _ => "1F1B",
        };
        items.push(format!("pipeline_parallel_schedule=\"{schedule}\""));
        items.push(format!("num_pp_microbatches={}", setup.accumulation(job)));
        items.push(format!(
            "pipeline_parallel_module_fqns_per_model_part=[{}\n        ]",
            modules_of_chunks(&setup.chunks)
        ));
    }
    function("parallelism", &imports, ["ParallelismConfig(", ")"], &items)
}

fn modules_of_chunks(chunks: &[usize]) -> String {
    let mut text = String::new();
    let mut first_layer = 0;
    for (chunk, &layers) in chunks.iter().enumerate() {
        let mut names: Vec<String> =
            (first_layer..first_layer + layers).map(|layer| format!("\"layers.{layer}\"")).collect();
        first_layer += layers;
        if chunk == 0 {
            names.insert(0, "\"tok_embeddings\"".to_owned());
        }
        if chunk + 1 == chunks.len() {
            names.push("\"norm\", \"lm_head\"".to_owned());
        }
        text += &format!("\n            [{}],", names.join(", "));
    }
    text
}

fn training(job: &Job, setup: &Setup) -> String {
    let mut items = vec![
        "max_context_length=SEQ_LEN".to_owned(),
        format!("num_tokens_per_microbatch_per_dp_rank={} * SEQ_LEN", setup.micro_batch),
        format!("num_tokens_per_train_step={} * SEQ_LEN", job.batch),
        // A graph's own pool of memory is not in the plan, and the experts' dispatch waits for the host.
        "disable_cuda_graphs=True".to_owned(),
    ];
    if job.has_narrow_state {
        items.extend(["dtype=\"bfloat16\"", "mixed_precision_reduce=\"bfloat16\""].map(str::to_owned));
    }
    function("training", &[], ["TrainingConfig(", ")"], &items)
}

fn remat(setup: &Setup) -> String {
    let name = "activation_remat";
    match setup.recompute {
        Recompute::Full => {
            let import = "distributed.activation_remat import FullActivationRematConfig";
            function(name, &[import], ["FullActivationRematConfig(", ")"], &[])
        }
        Recompute::Selective => {
            let import = "distributed.activation_remat import ActivationRematConfig";
            let items = ["save_regions=[\"*\"]", "recompute_regions=[\"*.w13.*\"]"].map(str::to_owned);
            function(name, &[import], ["ActivationRematConfig(", ")"], &items)
        }
        _ => function(name, &[], ["None", ""], &[]),
    }
}

fn transforms(job: &Job, setup: &Setup) -> String {
    let mut imports = Vec::new();
    let mut items = Vec::new();
    if setup.cp > 1 {
        imports.push("config.transform import ContextParallelTransform");
        let gathers = setup.cp_comm == ContextComm::AllGather;
        let pairs = if job.model.latent.is_some() {
            imports.push("models.common.attention import cp_mla, mla");
            format!(
                "mla.MLAAttention: cp_mla.{}",
                if gathers { "AllGatherKVMLAFlexAttention" } else { "UlyssesMLAAttention" }
            )
        } else {
            imports.extend(["models.common import attention", "models.common.attention import cp_attention"]);
            let way = if gathers { "AllGatherKV" } else { "Ulysses" };
            let has_windows = job.model.layers.iter().any(|layer| layer.window.is_some());
            let classes =
                ["FlexInnerAttention"].into_iter().chain(has_windows.then_some("SlidingWindowFlexInnerAttention"));
            classes.map(|class| format!("attention.{class}: cp_attention.{way}{class}")).collect::<Vec<_>>().join(", ")
        };
        items.push(format!("ContextParallelTransform(\n            inner_attention_map={{{pairs}}}\n        )"));
    }
    if setup.overlaps_tensor_collectives(job) {
        imports.push("config.transform import AsyncTensorParallelTransform");
        items.push(
            "AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)".to_owned(),
        );
    }
    if setup.uses_deep_ep(job) {
        imports.push("config.transform import TokenDispatcherTransform");
        imports.push("models.common.moe.token_dispatcher import DeepEPTokenDispatcher");
        let tokens = setup.stream_tokens(job);
        items.push(format!(
            "TokenDispatcherTransform(dispatcher=DeepEPTokenDispatcher, num_max_tokens_per_rank={tokens})"
        ));
    }
    function("transforms", &imports, ["[", "]"], &items)
}

fn recipe(flavor: Option<&Flavor>) -> String {
    let about = "    \"\"\"`settings` replace these of `Trainer.Config`, which train on C4 and are no part of the plan.\"\"\"\n";
    let Some(Flavor(_, _, package, name)) = flavor else {
        return format!("def recipe(build_model, **settings):\n{about}{RECIPE}");
    };
    format!(
        "def _build_model(**settings):\n    from torchtitan.models.{package} import build_model_config\n\n    \
         return build_model_config(\"{name}\", **settings)\n\n\n\
         def recipe(build_model=_build_model, **settings):\n{about}{RECIPE}"
    )
}
