//! Deployments for vLLM and SGLang: a question as a service and a demand, and what the search of those comes to.

mod advice;
mod options;

use std::sync::Arc;

use shardwright_base::{Error, ensure};
use shardwright_ir::{DType, Precision, StoredParts};
use shardwright_models::{Assumptions, Model};
use shardwright_serving::{Answer, Checkpoint, Pool, Pricer, Server, Service, Space, script};
use shardwright_targets::Framework;

pub use self::options::SizeOptions;

/// The servers that take a load. `shardwright::Deployment` wraps it.
#[derive(Clone)]
pub struct Deployment {
    /// The model's name.
    pub name: String,
    /// The text that the model was made from, if it cannot be opened by its name.
    pub description: Option<Arc<str>>,
    /// What was asked.
    pub options: SizeOptions,
    /// The engine of their target.
    pub server: &'static dyn Server,
    /// The model and its requests.
    pub service: Service,
    /// The answer.
    pub best: Answer,
    /// The answers for other times per token, from the quickest on.
    pub frontier: Vec<Answer>,
    checkpoint: Checkpoint,
}

impl Deployment {
    /// Searches for the best answer.
    pub fn search(model: &Model, options: &SizeOptions) -> Result<Self, Error> {
        Self::with_answer(model, options, |server, service, space| {
            let best = space.best(options.demand(), options.limits());
            best.filter(|best| best.gpus() <= options.gpu_limit())
                .ok_or_else(|| advice::no_answer(server, service, space, options))
        })
    }

    /// The deployment whose answer `choose` gives.
    pub fn with_answer(
        model: &Model,
        options: &SizeOptions,
        choose: impl FnOnce(&dyn Server, &Service, &Space<'_>) -> Result<Answer, Error>,
    ) -> Result<Self, Error> {
        let target = options.target;
        let not_a_server =
            || Error::bad(format!("the target {target} is no inference server")).help("use vllm or sglang");
        let server = target.server().ok_or_else(not_a_server)?;
        let service = Self::service(model, options)?;
        let demand = options.demand();
        let space = Space::new(server, &service, options.choices(), demand.gpus());
        let best = choose(server, &service, &space)?;
        let frontier = space.frontier(demand, options.limits(), best);
        Ok(Self {
            name: model.name().to_owned(),
            description: model.description(),
            options: options.clone(),
            checkpoint: checkpoint(model, &service)?,
            server,
            service,
            best,
            frontier,
        })
    }

    /// The model as the options suppose it. It fails if they are bad.
    pub fn service(model: &Model, options: &SizeOptions) -> Result<Service, Error> {
        options.check()?;
        ensure!(model.is_language_model(), "{} is no built-in language model", model.name(); "use `plan` for its forward pass");
        let SizeOptions { input_len, output_len, ref cluster, .. } = *options;
        ensure!(
            input_len + output_len <= model.max_positions(),
            "{input_len} tokens in and {output_len} out are more than the {} positions of {}", model.max_positions(), model.name();
            "lower --input-len or --output-len"
        );
        ensure!(
            options.matmul_dtype != Some(Precision::Fp8) || cluster.has_fp8(),
            "--matmul-dtype fp8 needs GPUs that multiply in FP8, and the cluster is {cluster}";
            "drop --matmul-dtype, or use a --cluster such as h100"
        );
        // Both engines multiply FP8 weights in FP8 where they can.
        let usual_matmul = options.weight_dtype.filter(|&weights| weights == Precision::Fp8 && cluster.has_fp8());
        let assumptions = Assumptions {
            weights: options.weight_dtype,
            cache: options.kv_dtype,
            matmul: options.matmul_dtype.or(usual_matmul),
            imbalance: options.expert_imbalance,
            lora_rank: None,
        };
        let dtype = options.dtype.unwrap_or(DType::Bf16);
        let stored = model.assuming(assumptions)?.stored_parts(dtype)?;
        ensure!(
            options.matmul_dtype != Some(Precision::Fp8) || !is_in_16_bits(&stored),
            "a server multiplies 16-bit weights in 16 bits, and not in FP8";
            "add --weight-dtype fp8"
        );
        Ok(Service {
            model: model.architecture()?,
            stored,
            cluster: cluster.with_tuned_attention(),
            dtype,
            input_len,
            output_len,
            imbalance: assumptions.expert_imbalance(),
            memory: options.memory.map(|bytes| bytes.min(cluster.reported_memory())),
        })
    }

    /// What prices a replica of one of its pools.
    pub fn pricer(&self, pool: &Pool) -> Pricer<'_> {
        Pricer::new(self.server, &self.service, pool.replica, pool.role)
    }

    /// The shell commands that start it.
    pub fn commands(&self) -> String {
        script(self.server, &self.service, &self.best, &self.checkpoint)
    }

    /// Those as a script.
    pub fn export(&self, to: Framework) -> Result<String, Error> {
        let target = self.options.target;
        ensure!(
            to.to_string() == target.to_string(),
            "the deployment is for the target {target}, and cannot be exported to {to}";
            "use --to {target}, or run `size` again with another --target"
        );
        let engine = self.server.name();
        Ok(format!(
            "#!/bin/sh\n# A Shardwright deployment for {engine}. Further arguments go to the server.\n{}",
            self.commands()
        ))
    }
}

impl std::fmt::Debug for Deployment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Deployment").field("name", &self.name).field("best", &self.best).finish_non_exhaustive()
    }
}

fn precisions(stored: &StoredParts) -> [Precision; 3] {
    let parts = [stored.attention, stored.mlp, stored.experts];
    parts.map(|part| part.quantization.map_or(Precision::Bf16, |format| format.precision))
}

fn is_in_16_bits(stored: &StoredParts) -> bool {
    precisions(stored) == [Precision::Bf16; 3]
}

/// The model's own checkpoint, if a server can make the planned weights of it.
fn checkpoint(model: &Model, service: &Service) -> Result<Checkpoint, Error> {
    let own = model.stored_parts(service.dtype)?;
    let planned = &service.stored;
    let is_plain_fp8 = planned.attention.quantization.is_some_and(|format| {
        format.precision == Precision::Fp8 && format.multiplies_in_fp8 == service.cluster.has_fp8()
    });
    let is_rounded_to_fp8 = is_in_16_bits(&own) && is_plain_fp8;
    let in_fp8 = |stored: &StoredParts| {
        [stored.attention, stored.experts].map(|part| part.quantization.is_some_and(|format| format.multiplies_in_fp8))
    };
    let multiplies_alike = in_fp8(&own) == in_fp8(planned) || !service.cluster.has_fp8();
    let is_as_stored = precisions(&own) == precisions(planned) && multiplies_alike;
    let location = model.location().filter(|_| is_rounded_to_fp8 || is_as_stored);
    Ok(Checkpoint {
        revision: location.as_ref().and_then(|location| location.revision.clone()),
        name: location.map(|location| location.name),
        is_rounded_to_fp8,
    })
}
