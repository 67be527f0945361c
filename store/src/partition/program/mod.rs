//! `program.json`: the graphs and their plans. As a plan file is, it is only a claim, and loading checks all of it.

mod names;
mod read;
mod v1;
mod write;

use std::path::Path;

use shardwright_base::Error;
use shardwright_comm::format_bytes;
use shardwright_ir::{Graph, Literal};
use shardwright_planner::{HintReport, Planned};

use self::write::Constants;
use super::manifest::{MAX_FILE_BYTES, check_header, damaged};
use crate::PlanFile;
use crate::plan_file::{has_newer_decoder_ops, has_windowed_cache};
use crate::tensors::Encoded;

const FORMAT: &str = "shardwright-program";
/// The latest version. Version 2 adds the ops of a cache that holds only a sliding window, version 3 pipeline stages, and
/// version 4 experts and the variants of attention, rotation and the norm.
const VERSION: u64 = 4;

/// What a partition can do. Both plans store every weight alike, so one file serves a rank for both.
#[derive(Clone, Debug)]
pub struct Programs {
    /// The plan of one forward pass.
    pub run: Planned,
    /// Set for a language model.
    pub generate: Option<Planned>,
}

impl Programs {
    /// The plan that the partition is reported by. A language model's is the one that generates.
    pub fn main(&self) -> &Planned {
        self.generate.as_ref().unwrap_or(&self.run)
    }

    pub(super) fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        self.check()?;
        let mut constants = Constants::default();
        let mut store = |planned: &Planned| {
            let graph = write::graph(&planned.graph, &mut constants)?;
            // Better refused now than found on another host to compute something else.
            if let Some(changed) = difference(&planned.graph, &read::graph(&graph, &constants.list)?) {
                return Err(Error::failed(format!("{changed} cannot be stored in a partition")));
            }
            let hints = planned.result.outcomes.iter().cloned();
            let hints =
                hints.map(|HintReport { hint, matches, notes, .. }| v1::Hint { hint, matches, notes }).collect();
            Ok(v1::Program { graph, plan: PlanFile::new(planned).into_stored(), hints })
        };
        let (run, generate) = (store(&self.run)?, self.generate.as_ref().map(store).transpose()?);
        let constants = constants.list.iter().map(|literal| Encoded::new(literal.tensor())).collect();
        let mut all = self.generate.iter().chain([&self.run]);
        let version = if has_newer_decoder_ops(&self.run.graph) {
            4
        } else if self.run.plan.pipelining.is_some() {
            3
        } else if all.any(|planned| has_windowed_cache(&planned.graph)) {
            2
        } else {
            1
        };
        let file = v1::File { format: FORMAT.to_owned(), version, run, generate, constants };
        // Only maps with keys other than strings fail to serialise, and there are none.
        let bytes = serde_json::to_vec(&file).unwrap_or_default();
        if bytes.len() as u64 > MAX_FILE_BYTES {
            let cause = format!("the program and its constants are over the limit of {}", format_bytes(MAX_FILE_BYTES));
            return Err(Error::bad(cause).help("partition for smaller inputs"));
        }
        Ok(bytes)
    }

    pub(super) fn read(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        check_header(path, bytes, FORMAT, VERSION)?;
        let file = serde_json::from_slice(bytes).map_err(|error| damaged(path, error))?;
        Self::rebuild(file).map_err(|error| error.within(path.display()).help("partition the model again"))
    }

    fn rebuild(v1::File { run, generate, constants, .. }: v1::File) -> Result<Self, Error> {
        let constants = constants.iter().map(|stored| stored.decode().map(Literal::from));
        let constants = constants.collect::<Result<Vec<_>, _>>().map_err(|error| error.within("a constant"))?;
        let load = |v1::Program { graph, plan, hints }| -> Result<Planned, Error> {
            let mut planned = PlanFile::from_stored(plan)?.unpinned(read::graph(&graph, &constants)?)?;
            let outcomes =
                hints.into_iter().map(|v1::Hint { hint, matches, notes }| HintReport::new(hint, matches, notes));
            planned.result.outcomes = outcomes.collect();
            Ok(planned)
        };
        let programs = Self { run: load(run)?, generate: generate.map(load).transpose()? };
        programs.check().map(|()| programs)
    }

    fn check(&self) -> Result<(), Error> {
        let Self { run, generate } = self;
        if run.task.workload.generates_or_trains()
            || generate.iter().chain([run]).any(|planned| planned.plan.training.is_some())
        {
            return Err(Error::bad("a plan is not for the task that it is stored for"));
        }
        let Some(generate) = generate else { return Ok(()) };
        let stored = |planned: &Planned| -> Vec<_> {
            let Planned { graph, plan, .. } = planned;
            let describe = |weight| {
                let node = graph.node(weight);
                let holders: Vec<bool> =
                    (0..plan.pipeline_stages()).map(|stage| plan.stage_holds(stage, graph, weight)).collect();
                (
                    node.path().to_owned(),
                    node.ty().dtype(),
                    node.ty().shape(&[]),
                    plan.node(weight).stored().clone(),
                    holders,
                )
            };
            graph.parameters().map(describe).collect()
        };
        if run.program.mesh() != generate.program.mesh() || stored(run) != stored(generate) {
            return Err(Error::bad("the plans for `run` and for `generate` store the weights differently"));
        }
        // A generator sizes its own buffers by the workload.
        let graph = &generate.graph;
        let agrees = generate.task.workload.generation().zip(graph.find("input_ids")).is_some_and(|(workload, ids)| {
            let logits = graph.ty(graph.outputs()[0].value);
            graph.ty(ids).shape(&[])[..] == [workload.batch, workload.seq]
                && graph.sizes().iter().map(|size| size.bound).eq([workload.seq, workload.context()])
                && matches!(logits.shape(&[])[..], [rows, vocabulary] if rows == workload.batch && vocabulary > 0)
        });
        if agrees { Ok(()) } else { Err(Error::bad("the graph for `generate` does not have its plan's sizes")) }
    }
}

/// The first node of a graph that its copy does not have.
fn difference(graph: &Graph, copy: &Graph) -> Option<String> {
    let parts = |graph: &Graph, value| {
        let node = graph.node(value);
        (node.op().clone(), node.operands().to_vec(), node.ty().clone(), node.path().to_owned())
    };
    let differs = |&value: &shardwright_ir::ValueId| {
        value.index() >= copy.values().len() || parts(graph, value) != parts(copy, value)
    };
    graph.values().find(differs).map(|value| graph.describe(value))
}
