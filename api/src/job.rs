//! Whether the ranks that a workflow needs can run here, in a job or in a process that is alone.

use shardwright_comm::{Cluster, format_bytes};
use shardwright_exec::{Job, Session};
use shardwright_ir::Weights;
use shardwright_passes::Program;

use crate::{Error, ErrorKind, machine};

/// Fails in a job, for work that is made of threads.
pub(crate) fn check_alone(work: &str) -> Result<(), Error> {
    let Some(job) = Job::current()? else { return Ok(()) };
    let cause = format!("{work} runs its ranks as threads, and cannot be one of {} processes", job.ranks());
    Err(Error::bad(cause).help(format!("start it once, with no launcher, and with --ranks {}", job.ranks())))
}

/// Fails unless there are such ranks here, and a job has as many, before anything is fetched or searched for.
pub(crate) fn check_ranks(cluster: &Cluster) -> Result<(), Error> {
    match Job::current()? {
        _ if !cluster.is_cpu() => drop(machine::gpus(None)?),
        Some(job) => job.check_carries_tensors()?,
        None => {}
    }
    let planned = cluster.devices();
    let Some(started) = Job::current()?.map(Job::ranks).filter(|&started| started != planned) else { return Ok(()) };
    Err(Error::bad(format!("the job has {started} ranks, but the plan is for {planned}"))
        .help(format!("plan for {started} ranks, or launch with -n {planned}")))
}

pub(crate) fn start(program: &Program, weights: &dyn Weights) -> Result<Session, Error> {
    check_room(program)?;
    Ok(Session::new(program, weights)?)
}

/// Refuses ranks that would not fit this machine together, which would otherwise be killed with no word of why.
pub(crate) fn check_room(program: &Program) -> Result<(), Error> {
    // No room would help a plan that cannot run at all.
    shardwright_exec::check_not_quantized(program)?;
    let here = Job::current()?.map_or_else(|| (0..program.ranks()).collect(), |job| job.local_ranks().to_vec());
    let peak_of = |&rank: &usize| program.memory_of(program.stage_of_rank(rank).min(program.stage_count() - 1)).peak;
    let needed = here.iter().map(peak_of).fold(0, u64::saturating_add);
    let available = machine::memory();
    if program.is_for_cpu() && needed > available {
        let (ranks, each) = (here.len(), format_bytes(needed / here.len() as u64));
        let cause = format!("{ranks} x {each} of ranks do not fit this machine's {}", format_bytes(available));
        return Err(Error::new(ErrorKind::NoFit, cause).help("use a smaller model, or a lower --memory"));
    }
    Ok(())
}
