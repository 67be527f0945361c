//! Named hardware: datasheet figures from the tables here, and the constants in `fitted.toml` on top of them.

use std::sync::LazyLock;

use shardwright_ir::Error;

use super::keys::Part;
use super::section::Section;
use super::{Cluster, Device, Gpu, Link, Network, Processor, bad_count, suggest};

/// A rack of 72 is rented as this many GPUs to a job whose size 72 does not divide, so that its groups do not straddle racks.
const PART_OF_A_RACK: usize = 64;

/// The fitted kernel constants of a GPU that has no measurements of its own.
pub(super) const DEFAULT_KERNELS: &str = "h100";

struct Preset {
    key: &'static str,
    name: &'static str,
    memory_gib: u64,
    /// Dense TFLOP/s in bf16 and in f32.
    teraflops: (f64, f64),
    memory_gbytes: f64,
    /// The bits of the narrowest floats that its tensor cores multiply.
    narrowest: u32,
    /// The fitted constants that it uses: for lone kernels, and for attention and training.
    kernels: &'static str,
    training: &'static str,
    /// The GPUs that one link joins.
    node: usize,
    link: &'static str,
    /// One GPU's share of the node's network: a NIC each, except in the PCIe boxes.
    network_gbits: f64,
}

#[rustfmt::skip]
const PRESETS: &[Preset] = &[
    Preset { key: "a100-40g", name: "A100-40G", memory_gib: 40, teraflops: (312.0, 19.5), memory_gbytes: 1555.0,
             narrowest: 16, kernels: "a100", training: "a100", node: 8, link: "nvlink3", network_gbits: 200.0 },
    Preset { key: "a100-80g", name: "A100-80G", memory_gib: 80, teraflops: (312.0, 19.5), memory_gbytes: 2039.0,
             narrowest: 16, kernels: "a100", training: "a100", node: 8, link: "nvlink3", network_gbits: 200.0 },
    Preset { key: "h100", name: "H100", memory_gib: 80, teraflops: (989.0, 67.0), memory_gbytes: 3350.0,
             narrowest: 8, kernels: "h100", training: "h100", node: 8, link: "nvlink4", network_gbits: 400.0 },
    Preset { key: "h200", name: "H200", memory_gib: 141, teraflops: (989.0, 67.0), memory_gbytes: 4800.0,
             narrowest: 8, kernels: "h100", training: "h100", node: 8, link: "nvlink4", network_gbits: 400.0 },
    Preset { key: "b200", name: "B200", memory_gib: 180, teraflops: (2250.0, 80.0), memory_gbytes: 7700.0,
             narrowest: 4, kernels: "h100", training: "b200", node: 8, link: "nvlink5", network_gbits: 400.0 },
    Preset { key: "gb200", name: "GB200", memory_gib: 185, teraflops: (2500.0, 80.0), memory_gbytes: 8000.0,
             narrowest: 4, kernels: "h100", training: "b200", node: 72, link: "nvlink5", network_gbits: 400.0 },
    Preset { key: "b300", name: "B300", memory_gib: 269, teraflops: (2250.0, 80.0), memory_gbytes: 7700.0,
             narrowest: 4, kernels: "h100", training: "b200", node: 8, link: "nvlink5", network_gbits: 800.0 },
    Preset { key: "pcie", name: "RTX PRO 6000", memory_gib: 96, teraflops: (468.0, 117.0), memory_gbytes: 1792.0,
             narrowest: 4, kernels: "h100", training: "h100", node: 8, link: "pcie5", network_gbits: 100.0 },
    Preset { key: "l40s", name: "L40S", memory_gib: 45, teraflops: (362.0, 91.6), memory_gbytes: 864.0,
             narrowest: 8, kernels: "h100", training: "h100", node: 8, link: "pcie4", network_gbits: 25.0 },
    Preset { key: "rtx4090", name: "RTX 4090", memory_gib: 24, teraflops: (165.15, 82.58), memory_gbytes: 1008.0,
             narrowest: 8, kernels: "a100", training: "a100", node: 8, link: "pcie4", network_gbits: 12.5 },
];

/// What our own attention is taken to reach, as a share of a matmul's rate. Nothing has measured it. It is half of the most
/// that FlashAttention-2 reports with the same instructions, which is 230 TFLOP/s on the A100 and 335 on the H100
/// (Dao, arXiv 2307.08691). Blackwell's gain needs other instructions, so it gets the H100's rate.
fn native_attention(generation: &str) -> f64 {
    match generation {
        "a100" => 0.4,
        "b200" => 0.1,
        _ => 0.22,
    }
}

/// Each kind of link, its nominal GB/s, and the fitted constants that it uses.
const LINKS: &[(&str, f64, &str)] = &[
    ("nvlink3", 300.0, "nvlink3"),
    ("nvlink4", 450.0, "nvlink4"),
    ("nvlink5", 900.0, "nvlink5"),
    ("pcie4", 32.0, "pcie5"),
    ("pcie5", 64.0, "pcie5"),
];

/// Each kind of network, and the fitted constants that it uses.
const NETWORKS: &[(&str, &str)] = &[("infiniband", "rdma"), ("roce", "rdma"), ("efa", "efa"), ("ethernet", "efa")];

/// No measurement here is of plain TCP. It is taken to reach this share of its link's rate, with EFA's latencies.
const ETHERNET_EFFICIENCY: f64 = 0.7;

static FITTED: LazyLock<toml::Table> = LazyLock::new(|| {
    concat!(include_str!("fitted.toml"), include_str!("fitted-training.toml"))
        .parse()
        .expect("the fit writes valid TOML")
});

impl Cluster {
    /// A named cluster: `h100:64` has 64 GPUs, and `h100` is one node. A node has 8 GPUs, but `gb200` is a rack of 72.
    ///
    /// The names are `a100-40g`, `a100-80g`, `h100`, `h200`, `b200`, `gb200`, `b300`, `l40s`, `rtx4090` and `pcie`, in either
    /// case.
    ///
    /// # Errors
    /// If the name is unknown, or the count is not from 1 to 1,048,576.
    pub fn preset(spec: &str) -> Result<Self, Error> {
        let (name, count) = spec.split_once(':').map_or((spec, None), |(name, count)| (name, Some(count.trim())));
        let name = name.trim();
        // NVIDIA's own spelling is A100-80GB.
        let key = name.to_ascii_lowercase().replace('_', "-").replace("0gb", "0g");
        let preset = PRESETS.iter().find(|preset| preset.key == key).ok_or_else(|| {
            let help = suggest(name, &PRESETS.iter().map(|preset| preset.key).collect::<Vec<_>>());
            Error::new(format!("unknown cluster preset `{name}`")).with_help(format!(
                "{help} (a count follows a colon, as in `h100:64`; other hardware needs a cluster file)"
            ))
        })?;
        let devices = count.map_or(Ok(preset.node), |count| count.parse().map_err(|_| bad_count(count)))?;
        let fills_parts_of_racks = preset.node > PART_OF_A_RACK
            && !devices.is_multiple_of(preset.node)
            && devices.is_multiple_of(PART_OF_A_RACK);
        let gpu = Gpu {
            matmul_flops: preset.teraflops.0 * 1e12,
            f32_flops: preset.teraflops.1 * 1e12,
            memory_bandwidth: preset.memory_gbytes * 1e9,
            has_fp8: preset.narrowest <= 8,
            has_fp4: preset.narrowest <= 4,
            ..gpu(preset.kernels, preset.training)?
        };
        let node = Self {
            devices: preset.node,
            devices_per_node: if fills_parts_of_racks { PART_OF_A_RACK } else { preset.node },
            device: Device {
                name: preset.name.into(),
                memory: preset.memory_gib << 30,
                processor: Processor::Gpu(gpu),
            },
            link: link(preset.link)?,
            network: Some(Network { bandwidth: preset.network_gbits * 1e9 / 8.0, ..network("infiniband")? }),
        };
        node.with_devices(devices)
    }
}

/// Whether a preset has a GPU of this name that multiplies floats of so many bits.
pub(super) fn multiplies_in(bits: u32, name: &str) -> bool {
    PRESETS.iter().any(|preset| preset.name == name && preset.narrowest <= bits)
}

/// A GPU with these fitted constants, and its datasheet figures still at zero.
pub(super) fn gpu(kernels: &str, training: &str) -> Result<Gpu, Error> {
    let unfitted = Gpu { native_attention: Some(native_attention(training)), ..Gpu::default() };
    fitted("training", training, fitted("device", kernels, unfitted)?)
}

/// The share of the memory's rate that eager PyTorch's elementwise ops reach, counted by the bytes that fused ones would move.
pub(super) fn eager_training_memory() -> f64 {
    FITTED["eager"]["training_memory"].as_float().expect("the fit writes a float")
}

pub(super) fn link(kind: &str) -> Result<Link, Error> {
    let found = LINKS.iter().find(|link| link.0.eq_ignore_ascii_case(kind));
    let &(_, gbytes, constants) = found.ok_or_else(|| unknown("link", kind, LINKS.iter().map(|link| link.0)))?;
    fitted("link", constants, Link { bandwidth: gbytes * 1e9, ..Link::default() })
}

/// A network of this kind, with its bandwidth still at zero.
pub(super) fn network(kind: &str) -> Result<Network, Error> {
    let found = NETWORKS.iter().find(|network| network.0.eq_ignore_ascii_case(kind));
    let &(_, constants) = found.ok_or_else(|| unknown("network", kind, NETWORKS.iter().map(|network| network.0)))?;
    let network = fitted("network", constants, Network::default())?;
    Ok(if kind.eq_ignore_ascii_case("ethernet") {
        Network { efficiency: ETHERNET_EFFICIENCY, ..network }
    } else {
        network
    })
}

fn fitted<P: Part>(section: &'static str, name: &str, mut part: P) -> Result<P, Error> {
    let constants = FITTED.get(section).and_then(|sets| sets.get(name)).and_then(toml::Value::as_table);
    let constants = constants.ok_or_else(|| {
        Error::new(format!("this build has no fitted constants for {section} `{name}`"))
            .with_help("run `cargo xtask fit` and build again")
    })?;
    part.read(&Section::new(section, constants), &[])?;
    Ok(part)
}

fn unknown<'a>(what: &str, kind: &str, known: impl Iterator<Item = &'a str>) -> Error {
    Error::new(format!("unknown kind of {what} `{kind}`")).with_help(suggest(kind, &known.collect::<Vec<_>>()))
}
