//! A plan with pipeline stages as a program: stage by stage, and chunk by chunk.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardwright_comm::Cluster;
use shardwright_ir::{Error, Graph, Pipelining, Plan, Training};

use super::chunk::{Chunk, chunks};
use super::{ChunkCode, Shape, StageCode, Stages, Timetable};
use crate::check::check_timetable;
use crate::lower::Lowering;
use crate::train::{Flow, Pass, Pipeline, Sharing};
use crate::{Program, TrainingStep, arena};

/// A plan that trains goes through the passes up to `last`.
pub(crate) fn lower(
    graph: &Graph,
    plan: &Plan,
    pipelining: &Pipelining,
    cluster: &Cluster,
    last: Pass,
) -> Result<Program, Error> {
    let program = Lowering::checked_program(graph, plan, cluster)?;
    let ranks = pipelining.stages * plan.mesh().ranks();
    if ranks > cluster.devices() {
        let cause = format!("the plan's stages have {ranks} ranks, and the cluster is only {cluster}");
        return Err(Error::new(cause).with_help("use fewer stages or a larger cluster"));
    }
    let merged = plan.training.filter(|_| last == Pass::GradientMerge);
    let shape = Shape {
        stages: pipelining.stages,
        virtual_stages: pipelining.virtual_stages(),
        micro_batches: merged.map_or(1, |training| training.accumulation.max(1)),
        schedule: plan.training.map(|_| pipelining.schedule),
    };
    let timetable = Timetable::new(shape)?;
    check_timetable(&timetable)?;

    let chunks: Vec<Arc<Chunk>> = chunks(graph, pipelining, shape).into_iter().map(Arc::new).collect();
    let mut stages = Stages { timetable, chunks: vec![ChunkCode::default(); chunks.len()], stages: Vec::new() };
    let whole = Whole { graph, plan, pipelining, chunks: &chunks };
    let mut program = match plan.training {
        Some(training) => whole.lower_training(program, &mut stages, training, last)?,
        None => whole.lower_inference(program, &mut stages),
    };
    arena::place_stages(&mut program, stages)?;
    Ok(program)
}

struct Whole<'a> {
    graph: &'a Graph,
    plan: &'a Plan,
    pipelining: &'a Pipelining,
    chunks: &'a [Arc<Chunk>],
}

/// Where the next instruction and the next buffer of a program will be.
#[derive(Clone, Copy)]
struct Mark {
    instruction: usize,
    buffer: usize,
}

impl Mark {
    fn of(program: &Program) -> Self {
        Self { instruction: program.instructions.len(), buffer: program.buffers.len() }
    }

    /// A stage that has all from here on.
    fn stage(self, program: &Program) -> StageCode {
        let end = Self::of(program);
        StageCode {
            instructions: self.instruction..end.instruction,
            update: end.instruction..end.instruction,
            buffers: self.buffer..end.buffer,
            ..StageCode::default()
        }
    }
}

impl<'a> Whole<'a> {
    fn lowering(&self, chunk: usize, program: Program) -> Lowering<'a> {
        Lowering::of(self.graph, self.plan, Some(Arc::clone(&self.chunks[chunk])), program)
    }

    fn lower_inference(&self, mut program: Program, stages: &mut Stages) -> Program {
        for (chunk, code) in stages.chunks.iter_mut().enumerate() {
            let start = Mark::of(&program);
            program = self.lowering(chunk, program).forward();
            let stage = start.stage(&program);
            code.forward = stage.instructions.clone();
            code.buffers = stage.buffers.clone();
            stages.stages.push(stage);
        }
        program
    }

    fn lower_training(
        &self,
        mut program: Program,
        stages: &mut Stages,
        asked: Training,
        last: Pass,
    ) -> Result<Program, Error> {
        let flow = Arc::new(Flow::cut_at(self.graph, &self.pipelining.cuts)?);
        let shape = stages.timetable.shape;
        let training = Training::new(asked.optimizer, shape.micro_batches);
        let mut scales_loss = false;
        let mut first_copies = BTreeMap::new();
        for stage in 0..shape.stages {
            let start = Mark::of(&program);
            let mut gradients = Vec::new();
            for chunk in (stage..shape.chunks()).step_by(shape.stages) {
                let first_buffer = program.buffers.len();
                // The passes take a block's instructions out of the program, so those so far must wait outside it.
                let earlier = std::mem::take(&mut program.instructions);
                let pipeline =
                    Pipeline::partition(self.lowering(chunk, program), Arc::clone(&flow), asked).up_to(last)?;
                let emitted = pipeline.emit_chunk(earlier, shape.last_work());
                program = emitted.program;
                scales_loss = emitted.scales_loss;
                gradients.extend(emitted.gradients);
                stages.chunks[chunk] = ChunkCode { buffers: first_buffer..program.buffers.len(), ..emitted.code };
            }
            let update_start = program.instructions.len();
            let sharing = Sharing { pipelining: self.pipelining, stage };
            let update = program.emit_update(&flow, &gradients, training, Some(sharing));
            for (weight, trained) in &update.trained {
                first_copies.entry(*weight).or_insert_with(|| trained.clone());
            }
            stages.stages.push(StageCode {
                update: update_start..program.instructions.len(),
                trained: update.trained.into_values().collect(),
                squares: Some(update.squares),
                ..start.stage(&program)
            });
        }
        program.step = stages.stages[0].squares.map(|squares| TrainingStep {
            training,
            scales_loss,
            weights: first_copies.into_values().collect(),
            squares,
            backward_start: stages.chunks[0].backward.start,
            exposure: 1.0,
        });
        Ok(program)
    }
}
