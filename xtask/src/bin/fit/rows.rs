//! Reads the measurements, says which hardware each ran on, and sets a third of them aside.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use shardwright_comm::{Cluster, Kernel, Span};
use shardwright_ir::{Collective, DType};

/// The rows that are scored together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    NvSwitch,
    AcrossNodes,
    Pcie,
    Matmul,
}

impl Class {
    pub(crate) const ALL: [Self; 4] = [Self::NvSwitch, Self::AcrossNodes, Self::Pcie, Self::Matmul];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::NvSwitch => "Collectives on NVSwitch",
            Self::AcrossNodes => "Collectives across nodes",
            Self::Pcie => "Collectives on PCIe",
            Self::Matmul => "Matmuls",
        }
    }
}

/// The hardware of a row: a preset, and the names of the sets of constants that it uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct System {
    pub(crate) preset: &'static str,
    pub(crate) device: &'static str,
    pub(crate) link: &'static str,
    pub(crate) network: Option<Fabric>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fabric {
    /// As a cluster file names it.
    pub(crate) kind: &'static str,
    pub(crate) constants: &'static str,
    pub(crate) gbytes_per_device: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    Collective(Collective, u64, Span),
    Kernel(Kernel),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub(crate) class: Class,
    pub(crate) system: System,
    pub(crate) work: Work,
    pub(crate) seconds: f64,
    /// Scored, and never shown to the fit.
    pub(crate) held_out: bool,
}

pub(crate) struct Measured {
    pub(crate) rows: Vec<Row>,
    pub(crate) excluded: usize,
}

#[derive(Deserialize)]
struct CollectiveRecord {
    gpu: String,
    nodes: u16,
    gpus_per_node: u8,
    inter_link: String,
    collective: String,
    bytes: u64,
    time_us: f64,
    #[serde(rename = "inter_GBps_per_node")]
    gbytes_per_node: Option<f64>,
}

#[derive(Deserialize)]
struct MatmulRecord {
    gpu: String,
    dtype: String,
    m: u64,
    n: u64,
    k: u64,
    time_us: f64,
}

pub(crate) fn load(folder: &Path, seed: u64) -> Result<Measured> {
    let collectives = read(&folder.join("collectives.csv"), collective_row)?;
    let excluded = collectives.iter().filter(|row| row.is_none()).count();
    let mut rows: Vec<Row> = collectives.into_iter().flatten().collect();
    rows.extend(read(&folder.join("gemm.csv"), matmul_row)?);
    hold_out(&mut rows, seed);
    Ok(Measured { rows, excluded })
}

pub(crate) fn read<R: DeserializeOwned, T>(path: &Path, convert: fn(R) -> Result<T>) -> Result<Vec<T>> {
    let mut reader = csv::Reader::from_path(path).with_context(|| format!("cannot read {}", path.display()))?;
    let convert = |record: csv::Result<R>| convert(record?);
    let lines = reader.deserialize().zip(2..);
    lines.map(|(record, line)| convert(record).with_context(|| format!("{}, line {line}", path.display()))).collect()
}

fn collective_row(record: CollectiveRecord) -> Result<Option<Row>> {
    // This host's bus bandwidth falls under 2 GB/s on 8 GPUs, which says nothing of a healthy PCIe box.
    if record.gpu == "L40S" {
        return Ok(None);
    }
    let mut system = system(&record.gpu)?;
    let node = Cluster::preset(system.preset)?;
    let (nodes, used, slots) = (usize::from(record.nodes), usize::from(record.gpus_per_node), node.devices_per_node());
    ensure!(used <= slots && nodes * used > 1, "{nodes} nodes of {used} GPUs make no group of the preset's hardware");
    let mut class = if system.link.starts_with("pcie") { Class::Pcie } else { Class::NvSwitch };
    if nodes > 1 {
        let rate = record.gbytes_per_node.context("a row on several nodes needs `inter_GBps_per_node`")?;
        let (kind, constants) =
            if record.inter_link.starts_with("EFA") { ("efa", "efa") } else { ("infiniband", "rdma") };
        // The column counts only the NICs of the GPUs that took part.
        system.network = Some(Fabric { kind, constants, gbytes_per_device: rate / used as f64 });
        class = Class::AcrossNodes;
    }
    let span = node.span((0..nodes).flat_map(|node| (0..used).map(move |gpu| node * slots + gpu)));
    row(class, system, Work::Collective(record.collective.parse()?, record.bytes, span), record.time_us).map(Some)
}

fn matmul_row(record: MatmulRecord) -> Result<Row> {
    let dtype: DType = record.dtype.parse()?;
    let (m, n, k) = (record.m as f64, record.n as f64, record.k as f64);
    let mut kernel = Kernel::new(dtype, 2.0 * m * n * k, dtype.bytes() as f64 * (m * k + k * n + m * n));
    kernel.matmul = Some([1, record.m, record.n, record.k]);
    row(Class::Matmul, system(&record.gpu)?, Work::Kernel(kernel), record.time_us)
}

fn row(class: Class, system: System, work: Work, time_us: f64) -> Result<Row> {
    ensure!(time_us.is_finite() && time_us > 0.0, "`time_us` is {time_us}; it must be positive");
    Ok(Row { class, system, work, seconds: time_us / 1e6, held_out: false })
}

pub(crate) fn system(gpu: &str) -> Result<System> {
    let (preset, device, link) = match gpu {
        "A100-SXM-80GB" => ("a100-80g", "a100", "nvlink3"),
        "H100-SXM" => ("h100", "h100", "nvlink4"),
        "H200-SXM" => ("h200", "h100", "nvlink4"),
        "B200-SXM" => ("b200", "h100", "nvlink5"),
        "RTX-PRO-6000" => ("pcie", "h100", "pcie5"),
        _ => bail!("no preset describes the GPU `{gpu}`; add one, and name it in the fit's rows.rs"),
    };
    Ok(System { preset, device, link, network: None })
}

/// Marks a third of each class.
fn hold_out(rows: &mut [Row], seed: u64) {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    for class in Class::ALL {
        let members = rows.iter_mut().filter(|row| row.class == class);
        a_third(members, &mut random).for_each(|row| row.held_out = true);
    }
}

/// Sorting by raw draws, whose stream is fixed, keeps the choice from changing with `rand`.
pub(crate) fn a_third<T, I: Iterator<Item = T>>(
    rows: I,
    random: &mut ChaCha8Rng,
) -> impl Iterator<Item = T> + use<T, I> {
    let mut drawn: Vec<_> = rows.map(|row| (random.next_u64(), row)).collect();
    drawn.sort_by_key(|row| row.0);
    let third = drawn.len().div_ceil(3);
    drawn.into_iter().take(third).map(|(_, row)| row)
}
