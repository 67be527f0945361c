//! A loaded program, ready to run many times.

use shardwright_ir::{self as ir, Tensor, TensorType, Weights};
use shardwright_passes::Program;

use crate::Error;
use crate::assembly::Assembly;
use crate::likeliest::Likeliest;
use crate::long_rope::LongRopeCheck;
use crate::rewind::RewindCheck;
use crate::team::Team;

/// Every rank of a program, with its weights loaded and its state at zero. On a CPU a run allocates nothing, unless the
/// shape of an output differs from the last run's. A program for GPUs runs on this machine's, and allocates nothing there.
///
/// In a [`Job`](crate::Job) it holds this process's rank alone. Every rank makes the same calls with the same inputs, and
/// gets the whole outputs.
pub struct Session {
    team: Team,
    output_types: Vec<TensorType>,
    outputs: Vec<Tensor>,
    /// In a job: each output's buffer, and how its shards come together.
    assemblies: Vec<(usize, Assembly)>,
    rewind_check: Option<RewindCheck>,
    long_rope_check: Option<LongRopeCheck>,
}

impl Session {
    /// Starts the ranks. Each reads only its own slices of the weights.
    pub fn new(program: &Program, weights: &dyn Weights) -> Result<Self, Error> {
        if program.training().is_some() {
            let error = ir::Error::new("the program is a training step, and a session runs only inference");
            return Err(error.with_help("use a trainer, or plan without training").into());
        }
        let output_types: Vec<_> = program.outputs().iter().map(|o| program.buffers()[o.1].ty.clone()).collect();
        let outputs = output_types.iter().map(|ty| Tensor::zeros(ty.dtype(), &[0])).collect::<Result<_, _>>()?;
        let team = Team::new(program, weights, &[])?;
        let assembly = |&(_, index): &(String, usize)| {
            let buffer = &program.buffers()[index];
            Some((
                index,
                Assembly::new(team.job?, &buffer.ty, &buffer.layout, program.mesh(), program.stage_of_buffer(index)),
            ))
        };
        let assemblies = program.outputs().iter().filter_map(assembly).collect();
        Ok(Self {
            team,
            output_types,
            outputs,
            assemblies,
            rewind_check: RewindCheck::of(program),
            long_rope_check: LongRopeCheck::of(program),
        })
    }

    /// Runs the program once on named inputs, and returns the whole outputs in the graph's order.
    ///
    /// If a rank fails, the others stop. The session can run again, but its state may be partly updated.
    /// GPU ranks can do so only after bad input, and not once a GPU or NCCL has failed.
    /// In a job, a rank that fails once the run has begun ends the job.
    pub fn run(&mut self, inputs: &[(&str, &Tensor)]) -> Result<&[Tensor], Error> {
        self.step(inputs)?;
        for (output, ty) in self.outputs.iter_mut().zip(&self.output_types) {
            let shape = ty.shape(&self.team.sizes);
            if output.shape() != &shape[..] {
                *output = Tensor::zeros(ty.dtype(), &shape)?;
            }
        }
        match self.team.job {
            None => self.team.ranks().try_for_each(|mut rank| rank.collect(&mut self.outputs))?,
            Some(_) => {
                for ((buffer, assembly), output) in self.assemblies.iter_mut().zip(&mut self.outputs) {
                    self.team.assemble(assembly, *buffer, &self.team.sizes, output.bytes_mut())?;
                }
            }
        }
        Ok(&self.outputs)
    }

    /// Runs a language model, and returns each sequence's likeliest token. The logits stay on their devices.
    #[doc(hidden)]
    pub fn run_greedily(&mut self, inputs: &[(&str, &Tensor)]) -> Result<Vec<Likeliest>, Error> {
        self.step(inputs)?;
        let mut best = vec![Likeliest::NONE; self.output_types[0].shape(&self.team.sizes)[0]];
        self.team.or_abort(self.team.ranks().try_for_each(|mut rank| rank.offer_likeliest(&mut best)))?;
        let Some(job) = self.team.job else { return Ok(best) };
        let own: Vec<u8> = best.iter().flat_map(|found| found.to_bytes()).collect();
        for theirs in job.all_gather("token", &own)? {
            for (best, found) in best.iter_mut().zip(theirs.as_chunks().0) {
                *best = best.or(Likeliest::from_bytes(found));
            }
        }
        Ok(best)
    }

    fn step(&mut self, inputs: &[(&str, &Tensor)]) -> Result<(), Error> {
        self.team.bind(inputs)?;
        self.long_rope_check.iter().try_for_each(|long_rope| long_rope.check(inputs))?;
        if let Some(rewind_check) = &self.rewind_check {
            rewind_check.check(inputs)?;
        }
        self.team.feed(inputs, None)?;
        self.team.run()?;
        if let Some(rewind_check) = &mut self.rewind_check {
            rewind_check.record(inputs);
        }
        Ok(())
    }

    /// The bytes that each rank of this process took from the others in the last run. For GPU ranks, those that it needed.
    pub fn bytes_received(&self) -> Vec<u64> {
        self.team.ranks().map(|rank| rank.received).collect()
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").field("ranks", &self.team.ranks().len()).finish_non_exhaustive()
    }
}
