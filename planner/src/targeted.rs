//! Plans for a target, beside the plan without its limits.

use std::time::Instant;

use shardwright_base::{Error, ErrorKind, ensure};
use shardwright_ir::{DType, Precision};
use shardwright_models::Model;
use shardwright_targets::Target;
use shardwright_targets::torch::{self, Applied};

use crate::{Planned, Request};

/// The model as the request supposes it. Fails on what the request's work, target or devices rule out.
pub(crate) fn assumed(model: &Model, request: &Request) -> Result<Model, Error> {
    let assumptions = request.assumptions;
    for (flag, given) in [("--weight-dtype", assumptions.weights), ("--kv-dtype", assumptions.cache)] {
        ensure!(
            request.train.is_none() || given.is_none_or(|given| given == Precision::Bf16),
            "{flag} conflicts with --train, which has 16-bit weights and no cache";
            "drop {flag}; --matmul-dtype fp8 prices training in FP8"
        );
    }
    for flag in assumptions.flags() {
        ensure!(model.is_language_model(), "{flag} applies only to a built-in language model"; "drop {flag}");
        let suits_the_target = match flag {
            "--lora-rank" => request.target.engine().is_none(),
            _ => request.target != Target::Torch,
        };
        let other = if flag == "--lora-rank" { Target::Torch } else { Target::Native };
        ensure!(suits_the_target, "{flag} conflicts with the target {}", request.target; "drop {flag}, or use the target {other}");
    }
    ensure!(request.train.is_some() || assumptions.lora_rank.is_none(), "--lora-rank applies only to training"; "add --train");
    let model = model.assuming(assumptions)?;
    ensure!(
        assumptions.matmul != Some(Precision::Fp8) || request.cluster.has_fp8(),
        "--matmul-dtype fp8 needs GPUs that multiply in FP8, and the plan is for {}", request.cluster;
        "drop --matmul-dtype; or to plan for another engine, use a --cluster such as h100, or write `fp8 = true` under [device] in the cluster file"
    );
    Ok(model)
}

/// Runs `search` for the target of the request, and then once more to learn what that costs.
pub(crate) fn plan(
    model: &Model,
    request: &Request,
    search: impl Fn(&Model, &Request) -> Result<Planned, Error>,
) -> Result<Planned, Error> {
    let described = |mut planned: Planned| {
        planned.task.description = model.description();
        planned
    };
    ensure!(
        request.target.server().is_none(),
        "the target {} serves a stream of requests, and not one batch", request.target;
        "use `shardwright size` with --input-len, --output-len and --concurrency in place of --seq, --max-new-tokens and --batch"
    );
    ensure!(
        request.target.engine().is_none(),
        "a plan for the target {} is a setup of that framework, and no program that our ranks run", request.target;
        "use `shardwright plan` and `export`, or in Rust `plan_for_framework`; or use the target native"
    );
    ensure!(
        request.state_dtype.is_none_or(|dtype| dtype == DType::F32),
        "--state-dtype applies only to the targets megatron and torchtitan";
        "drop it"
    );
    let model = &assumed(model, request)?;
    if request.target == Target::Native {
        return search(model, request).map(described);
    }
    if !model.is_language_model() && !model.is_traced() {
        return Err(torch::no_modules(model.name()));
    }
    ensure!(
        request.train.is_none() || !model.balances_experts(),
        "`output_router_logits` turns on a balance loss over the whole batch, of which each of PyTorch's ranks would see only its part";
        "set `output_router_logits` to false in the config, or use the target native"
    );
    if request.train.is_none() && model.check_not_quantized().is_err() {
        let cause = format!("the target {} takes no quantised weights, which {} has", request.target, model.name());
        return Err(Error::bad(cause).help("use the target native"));
    }
    if let Some((zero, mesh)) = request.zero().zip(request.mesh.as_ref()) {
        torch::check_zero_axis(zero, mesh)?;
    }
    let start = Instant::now();
    // PyTorch computes in the type that the weights are held in.
    let model = model.in_transformers(request.dtype)?;
    let mut limited = request.clone();
    limited.cluster = request.target.running_on(&request.cluster);
    if model.is_language_model() {
        // The model's own code, and the caller's, take the logits to be whole.
        limited.hints = request.hints.with_whole_output("lm_head");
    }
    let mut planned = described(search(&model, &limited)?);
    Applied::new(planned.view())?;

    let mut native = request.clone();
    // Only the limits are to differ, and not the kernels.
    native.cluster = limited.cluster;
    native.target = Target::Native;
    native.effort.time_limit = request.effort.time_limit.map(|limit| limit.saturating_sub(start.elapsed()));
    planned.result.native_step_seconds = match search(&model, &native) {
        Ok(native) => Some(native.result.step_seconds.min(planned.result.step_seconds)),
        Err(error) if error.kind() == ErrorKind::Failed => return Err(error),
        Err(_) => None,
    };
    Ok(planned)
}
