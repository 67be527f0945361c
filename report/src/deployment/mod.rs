//! A deployment in figures.

pub(crate) mod text;

use std::fmt;

use serde::Serialize;
use shardwright_planner::Deployment;
use shardwright_serving::{Answer, Pool};

use crate::Degrees;

/// What `shardwright size` says. It prints as the command's text, and serialises as its JSON. All times are predictions.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeploymentReport {
    /// The model's name.
    pub model: String,
    /// The engine: `vllm` or `sglang`.
    pub target: String,
    /// The answer.
    pub best: Sizing,
    /// The answers for other times per token, from the quickest on. `best` is among them.
    pub frontier: Vec<Sizing>,
    /// What to read before acting on the figures.
    pub warnings: Vec<String>,
    /// The shell commands that start `best`.
    pub command: String,
    #[serde(skip)]
    text: String,
}

/// One deployment under one load.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Sizing {
    /// All its GPUs, those of a prefill pool too.
    pub gpus: usize,
    /// The servers that decode.
    pub replicas: usize,
    /// The degrees of one of them.
    pub degrees: Degrees,
    /// The requests that are under way, over all servers.
    pub concurrency: usize,
    /// The mean time to a request's first token.
    pub ttft_seconds: f64,
    /// The range around it in which four fifths of the published measurements lie.
    pub ttft_range_seconds: [f64; 2],
    /// The mean time for each later token.
    pub tpot_seconds: f64,
    /// The requests that end in a second at this concurrency.
    pub requests_per_second: f64,
    /// Their output tokens, over `gpus`.
    pub tokens_per_second_per_gpu: f64,
    /// Whether prompts have a pool of their own.
    pub disaggregated: bool,
    /// That pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill: Option<PrefillPool>,
    /// Whether it is within the limits that were given.
    pub meets_targets: bool,
    /// With a price, that of a million output tokens. Given a rate, it is at that rate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_per_million_tokens: Option<f64>,
}

/// The servers that only prefill.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PrefillPool {
    /// Their number.
    pub replicas: usize,
    /// The degrees of one.
    pub degrees: Degrees,
}

impl fmt::Display for DeploymentReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The deployment in figures.
pub fn report(deployment: &Deployment) -> DeploymentReport {
    let mut report = DeploymentReport {
        model: deployment.name.clone(),
        target: deployment.options.target.to_string(),
        best: sizing(deployment, &deployment.best),
        frontier: deployment.frontier.iter().map(|answer| sizing(deployment, answer)).collect(),
        warnings: warnings(deployment),
        command: deployment.commands(),
        text: String::new(),
    };
    report.text = text::screen(deployment, &report);
    report
}

fn degrees(Pool { replica, .. }: &Pool) -> Degrees {
    Degrees { dp: replica.dp, cp: 1, tp: replica.tp, ep: replica.ep, pp: replica.pp }
}

fn sizing(deployment: &Deployment, answer: &Answer) -> Sizing {
    let options = &deployment.options;
    let rates = deployment.server.rates();
    let output = options.output_len as f64;
    let tokens_an_hour = 3600.0 * options.rate.unwrap_or(answer.rate) * output;
    Sizing {
        gpus: answer.gpus(),
        replicas: answer.pool.replicas,
        degrees: degrees(&answer.pool),
        concurrency: answer.concurrency,
        ttft_seconds: answer.ttft,
        ttft_range_seconds: [rates.ttft_low, rates.ttft_high].map(|multiple| multiple * answer.ttft),
        tpot_seconds: answer.tpot,
        requests_per_second: answer.rate,
        tokens_per_second_per_gpu: answer.rate_per_gpu() * output,
        disaggregated: answer.prefill.is_some(),
        prefill: answer.prefill.map(|pool| PrefillPool { replicas: pool.replicas, degrees: degrees(&pool) }),
        meets_targets: options.limits().allow(answer.ttft, answer.tpot),
        cost_per_million_tokens: options.price.map(|price| 1e6 * price * answer.gpus() as f64 / tokens_an_hour),
    }
}

fn warnings(deployment: &Deployment) -> Vec<String> {
    let Deployment { best, options, service, .. } = deployment;
    let cluster = &service.cluster;
    let replicas = || best.prefill.iter().chain([&best.pool]).map(|pool| pool.replica);
    let mut warnings = Vec::new();
    if !options.limits().allow(best.ttft, best.tpot) || options.rate.is_some_and(|rate| best.rate < rate) {
        warnings.push("the saved deployment is no longer predicted to meet its targets; run `size` again".to_owned());
    }
    if best.prefill.is_some() {
        warnings.push(
            "the answer is unvalidated: no measured run is disaggregated; --disaggregate off keeps to one pool"
                .to_owned(),
        );
    }
    let unmeasured = [
        (replicas().any(|replica| replica.gpus() > cluster.host_devices()), "a replica on several nodes"),
        (replicas().any(|replica| replica.pp > 1), "stages"),
        (replicas().any(|replica| replica.dp > 1) && service.model.experts().is_some(), "data-parallel attention"),
        (!cluster.has_nvlink(), "GPUs without NVLink"),
    ];
    let unmeasured: Vec<&str> = unmeasured.into_iter().filter(|feature| feature.0).map(|feature| feature.1).collect();
    if !unmeasured.is_empty() {
        warnings
            .push(format!("the latency is extrapolated: no run that it is scored on has {}", unmeasured.join(", or ")));
    }
    let room = deployment.pricer(&best.pool).most_running();
    if best.pool.point.concurrency > room {
        let requests = best.pool.point.concurrency;
        warnings.push(format!(
            "a replica runs only {room} of its {requests} requests at once, and the others wait for their first token"
        ));
    }
    if let Some(gpus) = options.demand().gpus().filter(|&gpus| gpus > best.gpus()) {
        warnings.push(format!("{} of the {gpus} GPUs would add nothing, and are left idle", gpus - best.gpus()));
    }
    warnings
}
