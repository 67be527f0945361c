//! Descriptions of the machines that a plan is for.

mod corrections;
mod cpu;
mod file;
mod hardware;
mod keys;
mod presets;
mod section;
mod usable;

use std::fmt;

use shardwright_ir::{DType, Error};

pub use corrections::TrainingRates;
pub use cpu::CpuMeasurements;
pub(crate) use hardware::{Cpu, Device, Gpu, Link, Network, Processor};
pub use usable::usable_gpu_memory;

const MAX_DEVICES: usize = 1 << 20;

/// Identical devices, grouped into nodes: a link joins the devices of a node, and a network joins the nodes.
///
/// Devices are numbered node by node, and the last node may be partly filled.
#[derive(Clone, Debug, PartialEq)]
pub struct Cluster {
    pub(crate) devices: usize,
    pub(crate) devices_per_node: usize,
    pub(crate) device: Device,
    pub(crate) link: Link,
    /// Present whenever the devices fill more than one node.
    pub(crate) network: Option<Network>,
}

impl Cluster {
    /// The same hardware with `devices` devices, from 1 to 1,048,576. CPU ranks stay on their one machine.
    ///
    /// # Errors
    /// If the count is out of range, or needs a network that the cluster's file did not describe.
    pub fn with_devices(&self, devices: usize) -> Result<Self, Error> {
        check_count(devices)?;
        let devices_per_node = if self.is_cpu() { devices } else { self.devices_per_node };
        if devices > devices_per_node && self.network.is_none() {
            let cause =
                format!("{devices} devices need several nodes of {devices_per_node}, but no network joins them");
            return Err(Error::new(cause).with_help(
                "add a [network] section to the cluster file, with `bandwidth_per_node = \"400 Gb/s\"` or your rate",
            ));
        }
        Ok(Self { devices, devices_per_node, ..self.clone() })
    }

    /// The number of devices.
    pub fn devices(&self) -> usize {
        self.devices
    }

    /// The devices of a full node: 8 for `h100:3` as for `h100:64`.
    pub fn devices_per_node(&self) -> usize {
        self.devices_per_node
    }

    /// One device's capacity in bytes.
    pub fn memory(&self) -> u64 {
        self.device.memory
    }

    /// Whether the devices are the cores of one machine.
    pub fn is_cpu(&self) -> bool {
        matches!(self.device.processor, Processor::Cpu(_))
    }

    /// Whether the devices multiply in FP8.
    #[doc(hidden)]
    pub fn has_fp8(&self) -> bool {
        matches!(&self.device.processor, Processor::Gpu(gpu) if gpu.has_fp8)
    }

    /// Whether they multiply in NVFP4.
    #[doc(hidden)]
    pub fn has_fp4(&self) -> bool {
        matches!(&self.device.processor, Processor::Gpu(gpu) if gpu.has_fp8 && gpu.has_fp4)
    }

    /// Whether anything joins its nodes.
    #[doc(hidden)]
    pub fn has_network(&self) -> bool {
        self.network.is_some()
    }

    /// The GPUs of one host. A node that is the NVLink domain of a rack is made of trays of four.
    #[doc(hidden)]
    pub fn host_devices(&self) -> usize {
        if self.devices_per_node > 16 { 4 } else { self.devices_per_node }
    }

    /// The nominal bytes a second of a device's link within its node.
    #[doc(hidden)]
    pub fn link_bandwidth(&self) -> f64 {
        self.link.bandwidth
    }

    /// Whether the link within a node is faster than any PCIe.
    #[doc(hidden)]
    pub fn has_nvlink(&self) -> bool {
        self.link.bandwidth > 150e9
    }

    /// The FLOPs that one device does in a second of matmuls in this type. For a GPU it is the datasheet's rate.
    #[doc(hidden)]
    pub fn peak_flops(&self, dtype: DType) -> f64 {
        match &self.device.processor {
            Processor::Gpu(gpu) if matches!(dtype, DType::Bf16 | DType::F16) => gpu.matmul_flops,
            Processor::Gpu(gpu) => gpu.f32_flops,
            Processor::Cpu(cpu) => cpu.matmul_flops,
        }
    }
}

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, name) = (self.devices, &self.device.name);
        f.pad(&match (self.is_cpu(), count) {
            (true, 1) => format!("1 {name} rank"),
            (true, _) => format!("{count} {name} ranks"),
            (false, _) => format!("{count} x {name}"),
        })
    }
}

fn check_count(devices: usize) -> Result<usize, Error> {
    if (1..=MAX_DEVICES).contains(&devices) { Ok(devices) } else { Err(bad_count(devices)) }
}

fn bad_count(count: impl fmt::Display) -> Error {
    Error::new(format!("`{count}` is not a possible number of devices"))
        .with_help(format!("give a whole number from 1 to {MAX_DEVICES}"))
}

/// The help for a misspelt name: the known names that it resembles, or else all of them.
fn suggest(name: &str, known: &[&str]) -> String {
    let name = name.to_lowercase();
    // Comparing is quadratic, and nothing this long is a typo.
    let likeness = |other: &str| if name.len() > 64 { 0.0 } else { strsim::jaro_winkler(&name, other) };
    let best = known.iter().map(|other| likeness(other)).fold(0.0, f64::max);
    let resembles = |other: &str| likeness(other) == best || (best < 1.0 && other.starts_with(&name));
    let quoted = |keep: &dyn Fn(&str) -> bool| -> Vec<String> {
        known.iter().filter(|other| keep(other)).map(|other| format!("`{other}`")).collect()
    };
    if best >= 0.8 {
        format!("did you mean {}?", quoted(&resembles).join(" or "))
    } else {
        format!("use one of {}", quoted(&|_| true).join(", "))
    }
}
