//! Which constants are fitted, to which rows, and within what bounds.

use anyhow::{Context, Result, ensure};
use shardwright_comm::Cluster;

use crate::minimize::minimize;
use crate::rows::{Class, Row, System, Work};

/// Relative errors under this are mostly noise, and count quadratically; larger ones count linearly, so that an
/// outlier cannot drag the fit.
const NOISE: f64 = 0.05;

pub(crate) const HEADER: &str =
    "# Written by `cargo xtask fit`. docs/cost-model.md explains it and credits the measurements.\n";

/// A key of a cluster file, where its search starts, and the range in which it keeps its physical meaning.
/// Times are in microseconds.
struct Constant {
    key: &'static str,
    start: f64,
    bounds: (f64, f64),
}

const fn constant(key: &'static str, start: f64, low: f64, high: f64) -> Constant {
    Constant { key, start, bounds: (low, high) }
}

const DEVICE: &[Constant] = &[
    constant("compute_efficiency", 0.8, 0.3, 1.0),
    constant("memory_efficiency", 0.8, 0.3, 1.0),
    constant("launch", 3.0, 1.0, 10.0),
    constant("ramp", 0.5, 0.0, 2.0),
];

// Few rows across nodes are small enough to show a latency, and a free fit finds absurd ones. So the bounds on hops
// are those of NCCL's own table, from its fastest protocol to its slowest. A ramp of 2 is that of an ideal pipeline.
const REDUCING_LINK: &[Constant] = &[
    constant("latency", 6.6, 3.0, 14.0),
    constant("hop_latency", 1.0, 0.6, 5.7),
    constant("efficiency", 0.7, 0.2, 1.0),
    constant("pair_efficiency", 0.7, 0.2, 1.0),
    constant("ramp", 1.0, 0.0, 2.0),
    constant("in_switch_efficiency", 0.7, 0.2, 1.0),
    constant("in_switch_latency", 25.0, 12.5, 50.0),
];
const LINK: &[Constant] = REDUCING_LINK.split_at(5).0;

const RDMA: &[Constant] =
    &[constant("hop_latency", 5.0, 2.7, 14.0), constant("efficiency", 0.9, 0.5, 1.0), constant("ramp", 1.0, 0.0, 2.0)];
// NCCL adds the NIC's own latency to its table's, and EFA's is far above InfiniBand's.
const EFA: &[Constant] =
    &[constant("hop_latency", 20.0, 2.7, 75.0), constant("efficiency", 0.9, 0.5, 1.0), constant("ramp", 1.0, 0.0, 2.0)];

/// The constants of one piece of hardware: a section of a cluster file.
struct Set {
    section: &'static str,
    name: &'static str,
    constants: &'static [Constant],
}

/// In the order of fitting: rows across nodes depend on the links too, so the networks come last.
const SETS: &[Set] = &[
    Set { section: "device", name: "a100", constants: DEVICE },
    Set { section: "device", name: "h100", constants: DEVICE },
    Set { section: "link", name: "nvlink3", constants: LINK },
    Set { section: "link", name: "nvlink4", constants: REDUCING_LINK },
    Set { section: "link", name: "nvlink5", constants: REDUCING_LINK },
    Set { section: "link", name: "pcie5", constants: LINK },
    Set { section: "network", name: "rdma", constants: RDMA },
    Set { section: "network", name: "efa", constants: EFA },
];

impl Set {
    fn is_fitted_to(&self, row: &Row) -> bool {
        let (section, name) = match (row.class, row.system.network) {
            (Class::Matmul, _) => ("device", row.system.device),
            (_, None) => ("link", row.system.link),
            (_, Some(fabric)) => ("network", fabric.constants),
        };
        !row.held_out && (section, name) == (self.section, self.name)
    }

    fn lines(&self, values: &[f64]) -> String {
        let line = |(constant, value): (&Constant, &f64)| match constant.key {
            key if key == "launch" || key.ends_with("latency") => format!("{key} = \"{value} us\"\n"),
            key => format!("{key} = {value:?}\n"),
        };
        self.constants.iter().zip(values).map(line).collect()
    }
}

/// Values for the first few of [`SETS`]. The rest are left as the library has them.
pub(crate) struct Constants(Vec<Vec<f64>>);

impl Constants {
    /// The constants that the library was built with.
    pub(crate) fn committed() -> Self {
        Self(Vec::new())
    }

    /// Fits every set to its rows that are not held out. The result does not depend on the committed constants.
    pub(crate) fn fit(rows: &[Row]) -> Result<Self> {
        let mut fitted = Self(Vec::new());
        for (index, set) in SETS.iter().enumerate() {
            let rows: Vec<Row> = rows.iter().copied().filter(|row| set.is_fitted_to(row)).collect();
            let (count, needed) = (rows.len(), set.constants.len());
            ensure!(
                count >= needed,
                "{count} rows cannot fix the {needed} constants of {} `{}`",
                set.section,
                set.name
            );
            let start: Vec<f64> = set.constants.iter().map(|constant| constant.start).collect();
            let bounds: Vec<_> = set.constants.iter().map(|constant| constant.bounds).collect();
            fitted.0.push(Vec::new());
            let best = minimize(start, &bounds, |values| {
                fitted.0[index] = values.to_vec();
                Ok(fitted.predict(&rows)?.into_iter().zip(&rows).map(|(time, row)| loss(time, row.seconds)).sum())
            })?;
            // The scores are those of the constants as the file holds them.
            fitted.0[index] = best.into_iter().map(|value| (value * 1e3).round() / 1e3).collect();
        }
        Ok(fitted)
    }

    /// The seconds that the library predicts for each row.
    pub(crate) fn predict(&self, rows: &[Row]) -> Result<Vec<f64>> {
        let mut times = Vec::with_capacity(rows.len());
        for run in rows.chunk_by(|a, b| a.system == b.system) {
            let cluster = self.cluster(&run[0].system)?;
            times.extend(run.iter().map(|row| match row.work {
                Work::Collective(kind, bytes, span) => cluster.collective_seconds(kind, bytes, span),
                Work::Kernel(kernel) => cluster.kernel_seconds(&kernel),
            }));
        }
        Ok(times)
    }

    /// The file that the library embeds.
    pub(crate) fn to_toml(&self) -> String {
        let set = |(set, values): (&Set, &Vec<f64>)| format!("\n[{}.{}]\n{}", set.section, set.name, set.lines(values));
        let sets: String = SETS.iter().zip(&self.0).map(set).collect();
        format!("{HEADER}{sets}")
    }

    fn cluster(&self, system: &System) -> Result<Cluster> {
        let lines = |section: &str, name: &str| {
            let found = SETS.iter().zip(&self.0).find(|(set, _)| (set.section, set.name) == (section, name));
            found.map(|(set, values)| set.lines(values)).unwrap_or_default()
        };
        let (device, link) = (lines("device", system.device), lines("link", system.link));
        let mut file = format!("preset = \"{}\"\n[device]\n{device}[link]\n{link}", system.preset);
        if let Some(fabric) = system.network {
            let (kind, rate, network) = (fabric.kind, fabric.gbytes_per_device, lines("network", fabric.constants));
            file += &format!("[network]\nkind = \"{kind}\"\nbandwidth_per_device = \"{rate} GB/s\"\n{network}");
        }
        Cluster::from_toml(&file)
            .with_context(|| format!("cannot describe the cluster of a row on `{}`", system.preset))
    }
}

/// Like the logarithm of their ratio, this treats twice and half alike; unlike it, it rounds the same everywhere.
pub(crate) fn loss(predicted: f64, measured: f64) -> f64 {
    let error = (predicted - measured) / (predicted * measured).sqrt();
    (error * error + NOISE * NOISE).sqrt()
}
