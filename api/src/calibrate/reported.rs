//! Corrects a cluster by what its user has measured: collectives with nccl-tests, and a plan's step.

use std::path::PathBuf;

use shardwright_base::{Error, ensure};
use shardwright_comm::{Cluster, format_seconds};
use shardwright_frameworks::{Job, Pricer};

use super::nccl_tests::{self, Table};
use crate::AnyPlan;

/// A rate or a latency is multiplied or divided by at most this.
const LARGEST_FACTOR: f64 = 256.0;
/// A link that is measured at over this multiple of its predicted rate is of another kind. NVLink is predicted at 0.8 of its peak.
const FASTEST_LINK: f64 = 1.5;
/// A step that is matched within this share is taken to be met.
const TOLERANCE: f64 = 5e-3;

/// A cluster, with a line for each thing that was changed in it.
#[derive(Clone, Debug)]
pub struct Corrected {
    /// The cluster as corrected.
    pub cluster: Cluster,
    /// What was changed.
    pub notes: Vec<String>,
}

/// Runs on one host set the rate and the latency of the links, and then those on several set the network's.
pub fn correct_by_nccl_tests(cluster: &Cluster, files: &[PathBuf]) -> Result<Corrected, Error> {
    ensure!(!cluster.is_cpu(), "nccl-tests measure GPUs, and the cluster is {cluster}"; "give a --cluster such as h100:64");
    let mut tables = Vec::new();
    for file in files {
        for table in nccl_tests::read(file)? {
            let most = table.hosts.iter().copied().max().unwrap_or(0);
            ensure!(
                most <= cluster.devices_per_node(),
                "{} has {most} ranks on a host, and a node of the cluster has {}", file.display(), cluster.devices_per_node();
                "set `devices_per_node` in the cluster file"
            );
            cluster.with_devices(ranks_of(&table, cluster).max().map_or(1, |last| last + 1))?;
            tables.push(table);
        }
    }
    let mut corrected = Corrected { cluster: cluster.clone(), notes: Vec::new() };
    for (is_network, name) in [(false, "the links within a node"), (true, "the network")] {
        let before = corrected.cluster.clone();
        let crosses_nodes = |table: &&Table| ranks_of(table, &before).any(|rank| rank >= before.devices_per_node());
        let own: Vec<&Table> = tables.iter().filter(|table| crosses_nodes(table) == is_network).collect();
        if own.is_empty() {
            continue;
        }
        let [rate, latency] =
            least_at(|[rate, latency]| mean_error(&before.with_fabric_scaled(is_network, rate, latency), &own));
        ensure!(
            is_network || rate <= FASTEST_LINK,
            "nccl-tests ran {rate:.1} times as fast as the links of {cluster} can";
            "give the --cluster that they ran on, or set its [link] in a cluster file"
        );
        corrected.cluster = before.with_fabric_scaled(is_network, rate, latency);
        let [was, is] = [&before, &corrected.cluster].map(|cluster| 100.0 * mean_error(cluster, &own).exp_m1());
        corrected.notes.push(format!(
            "{name}: the rate times {rate:.2}, and latencies times {latency:.2}; the mean error goes from {was:.0}% to {is:.0}%"
        ));
    }
    Ok(corrected)
}

/// Each host is a node of its own, unless an NVLink domain of the cluster has room for several.
fn ranks_of<'t>(table: &'t Table, cluster: &Cluster) -> impl Iterator<Item = usize> + use<'t> {
    /// No host has more GPUs.
    const LARGEST_HOST: usize = 16;
    let node = cluster.devices_per_node();
    let stride = if node > LARGEST_HOST { table.hosts.iter().copied().max().unwrap_or(node) } else { node };
    table.hosts.iter().enumerate().flat_map(move |(host, &ranks)| host * stride..host * stride + ranks)
}

/// The mean of the logarithms of the ratios, each without its sign.
fn mean_error(cluster: &Cluster, tables: &[&Table]) -> f64 {
    let mut errors = Vec::new();
    for table in tables {
        let span = cluster.span(ranks_of(table, cluster));
        errors.extend(
            table
                .rows
                .iter()
                .map(|row| (cluster.collective_seconds(table.collective, row.bytes, span) / row.seconds).ln().abs()),
        );
    }
    errors.iter().sum::<f64>() / errors.len() as f64
}

/// The two factors at which an error is least. One that the rows say nothing of stays near 1.
fn least_at(error: impl Fn([f64; 2]) -> f64) -> [f64; 2] {
    const RESTRAINT: f64 = 0.01;
    let restrained =
        |factors: [f64; 2]| error(factors) + RESTRAINT * factors.iter().map(|factor| factor.ln().abs()).sum::<f64>();
    let mut best = [1.0; 2];
    let mut step: f64 = 2.0;
    while step > 1.001 {
        let moves = [step.recip(), 1.0, step];
        let around = moves.into_iter().flat_map(|a| moves.map(|b| [best[0] * a, best[1] * b]));
        let allowed =
            around.filter(|factors| factors.iter().all(|factor| factor.max(factor.recip()) <= LARGEST_FACTOR));
        match allowed.min_by(|a, b| restrained(*a).total_cmp(&restrained(*b))) {
            Some(better) if restrained(better) < restrained(best) => best = better,
            _ => step = step.sqrt(),
        }
    }
    best
}

impl AnyPlan {
    /// The devices that it was made for.
    pub fn cluster(&self) -> &Cluster {
        match self {
            Self::Program(planned) => &planned.0.task.cluster,
            Self::Setup(plan) => &plan.0.job.cluster,
        }
    }

    fn step_seconds_on(&self, cluster: &Cluster) -> Result<f64, Error> {
        match self {
            Self::Program(planned) => {
                let task = &planned.0.task;
                Ok(planned.program().step_seconds(&task.target.running_on(cluster), &task.phases)?)
            }
            Self::Setup(plan) => {
                let job = Job { cluster: cluster.with_tuned_attention(), ..plan.0.job.clone() };
                Ok(Pricer::new(plan.0.engine, &job).estimate(&plan.0.priced.setup).seconds())
            }
        }
    }
}

/// Scales the rates of the kernels until the plan's step is as it was measured. Collectives keep their cost, since one step cannot
/// tell the two apart.
pub fn correct_by_step(cluster: &Cluster, plan: &AnyPlan, measured: f64) -> Result<Corrected, Error> {
    ensure!(measured.is_finite() && measured > 0.0, "the measured step must be above 0 seconds");
    ensure!(!cluster.is_cpu(), "the plan is for {cluster}"; "run `shardwright calibrate` on that machine, with no plan");
    let trains = plan.report()?.training.is_some();
    let seconds_at = |factor: f64| plan.step_seconds_on(&cluster.with_kernels_scaled(factor, trains));
    let mut too_slow = LARGEST_FACTOR.recip();
    let mut fast_enough = LARGEST_FACTOR;
    while fast_enough > too_slow * (1.0 + TOLERANCE / 16.0) {
        let middle = (too_slow * fast_enough).sqrt();
        *(if seconds_at(middle)? > measured { &mut too_slow } else { &mut fast_enough }) = middle;
    }
    let reached = seconds_at(fast_enough)?;
    let [predicted, step] = [seconds_at(1.0)?, measured].map(format_seconds);
    ensure!(
        (reached / measured - 1.0).abs() <= TOLERANCE,
        "the step is predicted at {predicted}, and no rate of the kernels makes it {step}: the nearest is {}", format_seconds(reached);
        "give one whole step of this very plan, in seconds and not milliseconds; if the links are faster than the cluster says, add --nccl-tests"
    );
    let kernels = if trains { "the kernels of training" } else { "the kernels" };
    let note = format!("{kernels}: their rates times {fast_enough:.2}; the step goes from {predicted} to {step}");
    Ok(Corrected { cluster: cluster.with_kernels_scaled(fast_enough, trains), notes: vec![note] })
}
