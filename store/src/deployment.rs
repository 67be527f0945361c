//! Deployments on disk, as `docs/serving.md` describes them. A file is only ever a claim: loading checks its pools against the
//! model and the engine's rules, and prices them again.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardwright_base::{Error, ensure};
use shardwright_comm::Cluster;
use shardwright_models::Model;
use shardwright_planner::{Deployment, SizeOptions};
use shardwright_serving::{Answer, Pool, Pricer, Replica, Role, Server, Service, check};

use crate::header::Format;

/// The name and the version of the format.
pub const FORMAT: Format = Format {
    name: "shardwright-deployment",
    version: 1,
    what: "a deployment",
    remake: "make one with `shardwright size MODEL ... -o FILE`",
};
/// The most replicas of a pool, and the most requests of a replica.
const MOST: usize = 1 << 24;

/// Version 1. These types change only with the version.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    format: String,
    version: u64,
    model: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    /// It tells the model from another of the same name.
    parameters: u64,
    target: String,
    /// The lines of a cluster file, which has a version of its own.
    cluster: Vec<String>,
    question: Question,
    pool: StoredPool,
    prefill_pool: Option<StoredPool>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    input_len: usize,
    output_len: usize,
    ttft_seconds: Option<f64>,
    tpot_seconds: Option<f64>,
    rate: Option<f64>,
    concurrency: Option<usize>,
    dp: Option<usize>,
    tp: Option<usize>,
    pp: Option<usize>,
    ep: Option<usize>,
    disaggregate: Option<bool>,
    dtype: Option<String>,
    weight_dtype: Option<String>,
    kv_dtype: Option<String>,
    matmul_dtype: Option<String>,
    expert_imbalance: Option<f64>,
    memory: Option<u64>,
    price: Option<f64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredPool {
    replicas: usize,
    dp: usize,
    tp: usize,
    pp: usize,
    ep: usize,
    concurrency: usize,
    busy: f64,
    max_batch: usize,
}

impl File {
    /// A deployment as a file.
    pub fn new(deployment: &Deployment) -> Self {
        let Deployment { options, best, .. } = deployment;
        let limits = options.limits();
        let text = |precision: Option<shardwright_ir::Precision>| precision.map(|precision| precision.to_string());
        Self {
            format: FORMAT.name.to_owned(),
            version: FORMAT.version,
            model: deployment.name.clone(),
            description: deployment.description.as_deref().map(str::to_owned),
            parameters: deployment.service.stored.parameters,
            target: options.target.to_string(),
            cluster: options.cluster.to_toml().lines().map(str::to_owned).collect(),
            question: Question {
                input_len: options.input_len,
                output_len: options.output_len,
                ttft_seconds: limits.ttft,
                tpot_seconds: limits.tpot,
                rate: options.rate,
                concurrency: options.concurrency,
                dp: options.dp,
                tp: options.tp,
                pp: options.pp,
                ep: options.ep,
                disaggregate: options.disaggregate,
                dtype: options.dtype.map(|dtype| dtype.to_string()),
                weight_dtype: text(options.weight_dtype),
                kv_dtype: text(options.kv_dtype),
                matmul_dtype: text(options.matmul_dtype),
                expert_imbalance: options.expert_imbalance,
                memory: options.memory,
                price: options.price,
            },
            pool: StoredPool::new(best.pool),
            prefill_pool: best.prefill.map(StoredPool::new),
        }
    }

    /// The text of the file.
    pub fn to_json(&self) -> String {
        // Only maps with keys other than strings fail to serialise, and there are none.
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    /// The name of the model that it was made for.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// That model's config, if it cannot be opened by its name.
    pub fn description(&self) -> Option<&str> {
        self.description.as_deref()
    }

    /// The deployment, checked against a model. If today's prediction misses its targets, its report says so.
    pub fn for_model(&self, model: &Model) -> Result<Deployment, Error> {
        Deployment::with_answer(model, &self.options()?, |server, service, _| {
            let parameters = service.stored.parameters;
            ensure!(
                parameters == self.parameters,
                "the deployment is for a model of {} parameters, and {} has {parameters}", self.parameters, model.name();
                "run `size` again for this model"
            );
            let priced =
                |pool: StoredPool, role: Role| pool.priced(server, service, role, self.question.concurrency.is_some());
            let answer = match self.prefill_pool {
                Some(prefill) => Answer::of_two(priced(prefill, Role::Prefill)?, priced(self.pool, Role::Decode)?),
                None => Answer::of_one(priced(self.pool, Role::Both)?),
            };
            Ok(self.question.concurrency.map_or(answer, |clients| answer.with_clients(clients.min(answer.concurrency))))
        })
    }

    fn options(&self) -> Result<SizeOptions, Error> {
        let asked = &self.question;
        let cluster = Cluster::from_toml(&self.cluster.join("\n"));
        let cluster = cluster.map_err(|error| error.within("in the deployment's cluster"))?;
        let time = |seconds: Option<f64>| {
            let impossible = |_| Error::bad("a limit of the deployment is no possible time").help(FORMAT.remake);
            seconds.map(Duration::try_from_secs_f64).transpose().map_err(impossible)
        };
        let precision = |text: &Option<String>| text.as_deref().map(str::parse).transpose();
        let mut options = SizeOptions::new(cluster, asked.input_len, asked.output_len);
        options.target = self.target.parse()?;
        options.ttft = time(asked.ttft_seconds)?;
        options.tpot = time(asked.tpot_seconds)?;
        options.rate = asked.rate;
        options.concurrency = asked.concurrency;
        options.dp = asked.dp;
        options.tp = asked.tp;
        options.pp = asked.pp;
        options.ep = asked.ep;
        options.disaggregate = asked.disaggregate;
        options.dtype = asked.dtype.as_deref().map(str::parse).transpose()?;
        options.weight_dtype = precision(&asked.weight_dtype)?;
        options.kv_dtype = precision(&asked.kv_dtype)?;
        options.matmul_dtype = precision(&asked.matmul_dtype)?;
        options.expert_imbalance = asked.expert_imbalance;
        options.memory = asked.memory;
        options.price = asked.price;
        Ok(options)
    }
}

impl StoredPool {
    fn new(Pool { replica: Replica { dp, tp, pp, ep }, replicas, point, batch, .. }: Pool) -> Self {
        Self { replicas, dp, tp, pp, ep, concurrency: point.concurrency, busy: point.busy, max_batch: batch }
    }

    fn priced(self, server: &dyn Server, service: &Service, role: Role, is_closed_loop: bool) -> Result<Pool, Error> {
        let Self { replicas, dp, tp, pp, ep, concurrency, busy, max_batch } = self;
        let replica = Replica { dp, tp, pp, ep };
        let refusal = |rule: &str| {
            Error::bad(format!("{} cannot run the deployment: {rule}", server.name())).help("run `size` again")
        };
        check(server, service, replica, role).map_err(refusal)?;
        let are_counts = [replicas, concurrency, max_batch].iter().all(|count| (1..=MOST).contains(count));
        if !are_counts || !(1e-6..=1.0).contains(&busy) {
            return Err(refusal("its replicas, its batch or its share of the time is out of range"));
        }
        let pricer = Pricer::new(server, service, replica, role);
        let room = pricer.most_running();
        if room == 0 {
            return Err(refusal("a replica has no room for one request"));
        }
        let point = match role {
            Role::Both if is_closed_loop => pricer.closed_loop(concurrency),
            _ => pricer.point(concurrency.min(room), busy),
        };
        Ok(Pool { role, replica, replicas, point, batch: max_batch })
    }
}
