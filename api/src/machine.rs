//! The cores, GPUs and memory of this machine.

pub(crate) use shardwright_base::host_memory as memory;
pub(crate) use shardwright_base::parallel::cores;
use shardwright_comm::Cluster;
pub(crate) use shardwright_exec::local_gpus as gpus;
use shardwright_exec::{Gpus, Job};

use crate::{Device, Error};

/// So many ranks on this machine, which share its memory equally.
pub fn cluster(ranks: usize) -> Result<Cluster, Error> {
    Ok(Cluster::cpu(ranks, (memory() / ranks.max(1) as u64).max(1))?)
}

/// The ranks that a plan is for, unless it is given a cluster: by default those of the job, or else one a core or GPU.
pub(crate) fn ranks(count: Option<usize>, device: Device) -> Result<Cluster, Error> {
    match (device, Job::current()?) {
        (Device::Cuda, _) => gpu_cluster(&gpus(count)?, "", ""),
        (Device::Cpu, Some(job)) => Ok(Cluster::cpu(count.unwrap_or(job.ranks()), job.memory_per_rank())?),
        (Device::Cpu, None) => cluster(count.unwrap_or_else(cores)),
    }
}

/// These GPUs at the rates of the preset that is most like them, but for some lines of a cluster file's sections.
pub(crate) fn gpu_cluster(gpus: &Gpus, device: &str, link: &str) -> Result<Cluster, Error> {
    like_preset(&gpus.name, gpus.ranks, gpus.ranks_per_host, gpus.memory_per_rank, device, link)
}

/// GPUs that another library has found, at the rates of the preset that is most like them.
#[doc(hidden)]
pub fn these_gpus(name: &str, ranks: usize, ranks_per_host: usize, memory_per_rank: u64) -> Result<Cluster, Error> {
    like_preset(name, ranks, ranks_per_host, memory_per_rank, "", "")
}

fn like_preset(
    name: &str,
    ranks: usize,
    ranks_per_host: usize,
    memory_per_rank: u64,
    device: &str,
    link: &str,
) -> Result<Cluster, Error> {
    let (preset, name) = (preset_for(name), toml::Value::from(name.trim_start_matches("NVIDIA ")));
    Ok(Cluster::from_toml(&format!(
        "preset = '{preset}'\ndevices = {ranks}\ndevices_per_node = {ranks_per_host}\n\
         [device]\nname = {name}\nmemory = '{memory_per_rank} B'\n{device}\n[link]\n{link}"
    ))?)
}

/// By the driver's name for a GPU. One that is not known is taken to be a card on PCIe.
fn preset_for(name: &str) -> &'static str {
    let has = |models: &[&str]| name.split([' ', '-']).any(|word| models.contains(&word));
    let presets = [
        ("gb200", has(&["GB200", "GB300"])),
        ("b300", has(&["B300"])),
        ("b200", has(&["B200"])),
        ("h200", has(&["H200", "GH200"])),
        ("h100", has(&["H100", "H800"])),
        ("a100-40g", has(&["A100", "A800"]) && has(&["40GB"])),
        ("a100-80g", has(&["A100", "A800"])),
        ("l40s", has(&["L40S"])),
        ("rtx4090", has(&["4090"])),
    ];
    presets.into_iter().find(|preset| preset.1).map_or("pcie", |preset| preset.0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_gpu_gets_the_preset_of_its_model() {
        let names = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe", "NVIDIA RTX A1000"];
        assert_eq!(names.map(super::preset_for), ["h100", "a100-40g", "a100-80g", "pcie"]);
    }
}
