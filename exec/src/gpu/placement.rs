//! Which GPU each rank gets.

use shardwright_comm::usable_gpu_memory;
use shardwright_cuda::kernels::WORKSPACE_BYTES;
use shardwright_cuda::{Blas, Gpu};
use shardwright_ir as ir;
use shardwright_passes::Program;

use crate::Error;
use crate::job::Job;

/// The GPUs that ranks would run on. In a job it is the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpus {
    /// The name of the first.
    pub name: String,
    /// The number of ranks.
    pub ranks: usize,
    /// The most ranks on one host.
    pub ranks_per_host: usize,
    /// The bytes that a plan may give each rank.
    pub memory_per_rank: u64,
}

/// The GPUs for so many ranks: by default one for each GPU of this machine, or for each process of the job.
pub fn local_gpus(ranks: Option<usize>) -> Result<Gpus, Error> {
    let usable = |gpu: &Gpu, sharers: usize, uses_nccl: bool| {
        // Other processes may have some of it.
        let share = usable_gpu_memory(gpu.free_memory()?, uses_nccl) / sharers as u64;
        Ok(share.saturating_sub((WORKSPACE_BYTES + Blas::WORKSPACE_BYTES + super::copies::LANDING_BYTES) as u64).max(1))
    };
    let Some(job) = Job::current()? else {
        let all = Gpu::all().map_err(Error::Device)?;
        let ranks = ranks.unwrap_or(all.len()).max(1);
        let uses_nccl = (2..=all.len()).contains(&ranks);
        let each = all.iter().take(ranks).map(|gpu| usable(gpu, ranks.div_ceil(all.len()), uses_nccl));
        let memory = each.collect::<Result<Vec<u64>, _>>().map_err(Error::Device)?.into_iter().min().unwrap_or(1);
        return Ok(Gpus { name: all[0].name().to_owned(), ranks, ranks_per_host: ranks, memory_per_rank: memory });
    };
    let gpu = in_job(job)?;
    let own = job.settle("GPU's memory", usable(gpu, 1, true)).map_err(Error::of_device)?;
    let numbers = [own, job.local_ranks().len() as u64].map(u64::to_le_bytes);
    let all = job.all_gather("GPUs", &[numbers.as_flattened(), gpu.name().as_bytes()].concat())?;
    let each = |index: usize| all.iter().map(move |bytes| u64::from_le_bytes(bytes.as_chunks().0[index]));
    Ok(Gpus {
        name: String::from_utf8_lossy(&all[0][16..]).into_owned(),
        ranks: ranks.unwrap_or(job.ranks()),
        ranks_per_host: each(1).max().unwrap_or(1) as usize,
        memory_per_rank: each(0).min().unwrap_or(1),
    })
}

/// Each rank's GPU, and whether any two have the same. Neighbours in the mesh are the first to share.
pub(super) fn as_threads(program: &Program) -> Result<(Vec<&'static Gpu>, bool), ir::Error> {
    let all = Gpu::all()?;
    let ranks = program.ranks();
    let used = all.len().min(ranks);
    let device = |rank: usize| rank - program.position_of(rank) + program.mesh().device(program.position_of(rank));
    Ok(((0..ranks).map(|rank| &all[device(rank) * used / ranks]).collect(), ranks > used))
}

/// This process's GPU: the one with its number on the host, or the only one that its launcher lets it see.
pub(super) fn in_job(job: &Job) -> Result<&'static Gpu, Error> {
    let all = job.settle("GPU", Gpu::all()).map_err(Error::of_device)?;
    let gpu = &all[job.local_ranks().partition_point(|&rank| rank < job.rank()) % all.len()];
    // NCCL takes processes with different host ids to be on different hosts, and lets those share a GPU.
    let host = std::env::var("NCCL_HOSTID").unwrap_or_default();
    let ids = job.all_gather("GPU", &[&gpu.uuid(), host.as_bytes()].concat())?;
    let twin = |rank: usize| Some((ids[..rank].iter().position(|id| *id == ids[rank])?, rank));
    let Some((first, second)) = (0..job.ranks()).find_map(twin) else { return Ok(gpu) };
    let cause = format!("ranks {first} and {second} have the same GPU, and NCCL needs one for each process");
    let help = "start one process for each GPU; or one alone, whose --ranks may share GPUs";
    Err(Error::Device(ir::Error::new(cause).with_help(help)))
}
