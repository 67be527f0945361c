//! The cluster file. It is read in layers: a preset, then each section's `kind`, then the keys that are spelt out.

use shardwright_base::units::{Quantity, exact_bytes};
use shardwright_ir::Error;

use super::keys::{Part, line};
use super::section::{Section, scalar};
use super::{Cluster, Device, Gpu, Link, Network, Processor, presets, suggest};

/// The latest version. Version 2 adds the keys `fp8`, `fp4` and `native_attention`.
const VERSION: u64 = 2;
const TOP_KEYS: &[&str] = &["version", "preset", "devices", "nodes", "devices_per_node", "device", "link", "network"];

/// On the A100 and H100, f32 arithmetic is about this many times slower than the tensor cores.
const F32_SLOWDOWN: f64 = 16.0;

impl Cluster {
    /// Reads a cluster file, which may start from a preset and change parts of it.
    ///
    /// ```
    /// let cluster = shardwright_comm::Cluster::from_toml(
    ///     r#"
    ///     preset = "h100"
    ///     nodes = 4
    ///
    ///     [network]
    ///     bandwidth_per_node = "800 Gb/s"
    ///     "#,
    /// )?;
    /// assert_eq!(cluster.to_string(), "32 x H100");
    /// # Ok::<(), shardwright_ir::Error>(())
    /// ```
    ///
    /// # Errors
    /// If it is not TOML, is of a newer version, or has a key that is unknown, missing, ambiguous or out of range.
    pub fn from_toml(text: &str) -> Result<Self, Error> {
        // TOML forbids these, but they are invisible: an error that pointed at one would show a line that looks right.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
        let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            Error::new(error.to_string().trim_end())
                .with_help("a cluster file is TOML, with names and units in straight quotes: memory = \"80 GiB\"")
        })?;
        let top = Section::new("", &table);
        // The version goes first: a newer file's new keys are not misspellings.
        top.get("version", |value| check_version(&scalar(value)?))?;
        top.allow(TOP_KEYS)?;
        let (device, link, network) = (top.section("device")?, top.section("link")?, top.section("network")?);

        let preset = top.text("preset")?.map(Self::preset).transpose()?;
        let mut cluster = if is_cpu(&device)? {
            cpu_base(&top, &device)?
        } else if let Some(preset) = preset {
            preset
        } else {
            gpu_base(&top, &device, &link)?
        };
        read_device(&mut cluster.device, &device)?;
        read_link(&mut cluster.link, &link)?;
        cluster.devices_per_node = top.count("devices_per_node")?.unwrap_or(cluster.devices_per_node);
        if network.is_given() {
            cluster.network = Some(read_network(cluster.network.take(), cluster.devices_per_node, &network)?);
        }
        cluster.with_devices(count_devices(&top, &cluster)?)
    }

    /// Writes a cluster file that reads back as exactly this cluster. It spells out every constant, so it means the
    /// same after the presets have been fitted again.
    pub fn to_toml(&self) -> String {
        // Without their keys, the device's name says which types it has.
        let narrow_types = match &self.device.processor {
            Processor::Gpu(gpu) => vec![(8, gpu.has_fp8), (4, gpu.has_fp4)],
            Processor::Cpu(_) => Vec::new(),
        };
        let stated =
            narrow_types.into_iter().filter(|&(bits, has)| has != presets::multiplies_in(bits, &self.device.name));
        let mut stated: String = stated.map(|(bits, has)| format!("fp{bits} = {has}\n")).collect();
        if let Processor::Gpu(Gpu { native_attention: Some(share), .. }) = self.device.processor {
            stated += &line("native_attention", Quantity::Efficiency, share);
        }

        let version = if stated.is_empty() { 1 } else { 2 };
        let mut text = format!("version = {version}\ndevices = {}\n", self.devices);
        let (kind, numbers) = match &self.device.processor {
            Processor::Gpu(gpu) => {
                text += &format!("devices_per_node = {}\n", self.devices_per_node);
                ("gpu", gpu.lines() + &stated)
            }
            Processor::Cpu(cpu) => {
                let total =
                    cpu.total_memory_bandwidth.map(|total| line("total_memory_bandwidth", Quantity::Bandwidth, total));
                ("cpu", total.unwrap_or_default() + &cpu.lines())
            }
        };
        let (name, memory) = (toml::Value::from(self.device.name.as_str()), exact_bytes(self.device.memory));
        text += &format!("\n[device]\nkind = \"{kind}\"\nname = {name}\nmemory = \"{memory}\"\n{numbers}");
        text += &format!("\n[link]\n{}", self.link.lines());
        if let Some(network) = &self.network {
            text += &format!("\n[network]\n{}", network.lines());
        }
        text
    }
}

fn check_version(version: &str) -> Result<(), Error> {
    match version.trim().parse::<u64>() {
        Ok(1..=VERSION) => Ok(()),
        Ok(newer) if newer > VERSION => Err(Error::new(format!(
            "this is a version {newer} cluster file, and this release reads up to version {VERSION}"
        ))
        .with_help("upgrade Shardwright")),
        _ => Err(Error::new(format!("there is no version `{version}`")).with_help("write `version = 1`")),
    }
}

fn is_cpu(device: &Section<'_>) -> Result<bool, Error> {
    match device.text("kind")?.map(str::to_ascii_lowercase).as_deref() {
        None | Some("gpu") => Ok(false),
        Some("cpu") => Ok(true),
        Some(kind) => Err(Error::new(format!("unknown kind of device `{kind}`"))
            .with_help(suggest(kind, &["gpu", "cpu"]) + " (a model of GPU goes in `preset`, at the top of the file)")),
    }
}

/// Ordinary cores, for the file to correct.
fn cpu_base(top: &Section<'_>, device: &Section<'_>) -> Result<Cluster, Error> {
    if let Some(key) = ["preset", "nodes", "devices_per_node", "network"].into_iter().find(|key| top.has(key)) {
        return Err(Error::new(format!("`{key}` does not apply to CPU ranks, which are threads on one machine"))
            .with_help("remove it, and give the number of ranks as `devices`"));
    }
    let mut cluster = Cluster::cpu(1, 1)?;
    // A misspelt key is reported as that, not as a missing one.
    read_device(&mut cluster.device, device)?;
    top.require("devices", "4")?;
    device.require("memory", "\"4 GiB\"")?;
    Ok(cluster)
}

/// A GPU that no preset describes. The file must give its datasheet; the efficiencies are borrowed.
fn gpu_base(top: &Section<'_>, device: &Section<'_>, link: &Section<'_>) -> Result<Cluster, Error> {
    let mut gpu = presets::gpu(presets::DEFAULT_KERNELS, presets::DEFAULT_KERNELS)?;
    gpu.f32_flops = device.quantity("matmul_flops", Quantity::Flops)?.unwrap_or(0.0) / F32_SLOWDOWN;
    let mut cluster = Cluster {
        devices: 1,
        devices_per_node: 1,
        device: Device { name: "GPU".into(), memory: 0, processor: Processor::Gpu(gpu) },
        link: presets::link("pcie5")?,
        network: None,
    };
    // A misspelt key is reported as that, not as a missing one.
    read_device(&mut cluster.device, device)?;
    read_link(&mut cluster.link, link)?;
    if !device.is_given() {
        return Err(Error::new("the cluster file names no hardware")
            .with_help("start it with a line such as `preset = \"h100\"`, or describe a [device]"));
    }
    device.require("memory", "\"80 GiB\"")?;
    device.require("memory_bandwidth", "\"3350 GB/s\"")?;
    device.require("matmul_flops", "\"989 TFLOP/s\"")?;
    top.require("devices_per_node", "8")?;
    // NVLink reaches twice the share of its nominal rate that PCIe does, so a rate alone does not describe a link.
    if top.count("devices_per_node")? != Some(1) && !(link.has("bandwidth") && link.has("efficiency")) {
        link.require("kind", "\"pcie5\"")?;
    }
    Ok(cluster)
}

fn read_device(device: &mut Device, section: &Section<'_>) -> Result<(), Error> {
    match &mut device.processor {
        Processor::Gpu(gpu) => {
            gpu.read(section, &["kind", "name", "memory", "fp8", "fp4", "native_attention"])?;
            // A file that gives one rate for attention means it for every target.
            let has_one_rate = section.quantity("attention_efficiency", Quantity::Efficiency)?.is_some();
            let otherwise = gpu.native_attention.filter(|_| !has_one_rate);
            gpu.native_attention = section.quantity("native_attention", Quantity::Efficiency)?.or(otherwise);

            let name = section.text("name")?;
            let flag = |value: &toml::Value| value.as_bool().ok_or_else(|| Error::new("it must be true or false"));
            for (key, bits, has) in [("fp8", 8, &mut gpu.has_fp8), ("fp4", 4, &mut gpu.has_fp4)] {
                let is_known_to = *has || name.is_some_and(|name| presets::multiplies_in(bits, name));
                *has = section.get(key, flag)?.unwrap_or(is_known_to);
            }
        }
        Processor::Cpu(cpu) => {
            cpu.read(section, &["kind", "name", "memory", "total_memory_bandwidth"])?;
            cpu.total_memory_bandwidth = section.quantity("total_memory_bandwidth", Quantity::Bandwidth)?;
        }
    }
    device.memory = section.capacity("memory")?.unwrap_or(device.memory);
    if let Some(name) = section.text("name")? {
        device.name = name.split_whitespace().collect::<Vec<_>>().join(" ");
    }
    Ok(())
}

fn read_link(link: &mut Link, section: &Section<'_>) -> Result<(), Error> {
    if let Some(kind) = section.text("kind")? {
        *link = presets::link(kind)?;
    }
    link.read(section, &["kind"])?;
    if section.has("efficiency") && !section.has("pair_efficiency") {
        link.pair_efficiency = link.efficiency;
    }
    Ok(())
}

fn read_network(base: Option<Network>, devices_per_node: usize, section: &Section<'_>) -> Result<Network, Error> {
    let mut network = match (section.text("kind")?, base) {
        (None, Some(base)) => base,
        (kind, base) => {
            let bandwidth = base.map_or(0.0, |base| base.bandwidth);
            Network { bandwidth, ..presets::network(kind.unwrap_or("infiniband"))? }
        }
    };
    network.read(section, &["kind", "bandwidth_per_node"])?;
    if let Some(per_node) = section.quantity("bandwidth_per_node", Quantity::Bandwidth)? {
        if section.has("bandwidth_per_device") {
            return Err(Error::new("[network] gives both `bandwidth_per_node` and `bandwidth_per_device`")
                .with_help("keep one: the other follows from `devices_per_node`"));
        }
        network.bandwidth = Quantity::Bandwidth.check(per_node / devices_per_node as f64)?;
    } else if network.bandwidth == 0.0 {
        section.require("bandwidth_per_node", "\"400 Gb/s\"")?;
    }
    Ok(network)
}

/// The count that `devices`, `nodes` and a preset such as `h100:64` agree on; one node if none gives any.
fn count_devices(top: &Section<'_>, cluster: &Cluster) -> Result<usize, Error> {
    let per_node = cluster.devices_per_node;
    let from_preset = top.text("preset")?.filter(|spec| spec.contains(':')).map(|_| cluster.devices);
    let from_nodes = top.count("nodes")?.map(|nodes| nodes.saturating_mul(per_node));
    let counts = [("devices", top.count("devices")?), ("nodes", from_nodes), ("preset", from_preset)];
    let mut given = counts.into_iter().filter_map(|(key, count)| Some((key, count?)));
    let Some((key, count)) = given.next() else { return Ok(per_node) };
    match given.find(|other| other.1 != count) {
        None => Ok(count),
        Some((other_key, other)) => {
            Err(Error::new(format!("`{key}` makes {count} devices, but `{other_key}` makes {other}"))
                .with_help("give the size of the cluster once"))
        }
    }
}
