//! From a plan that trains to its program, one pass at a time.

mod flow;
mod gradients;
mod passes;
mod price;
mod schedule;
mod update;
mod weight;
mod weight_gradients;

use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use shardwright_comm::Cluster;
use shardwright_ir::{Error, Graph, Plan, Route, Training};

pub use self::flow::Flow;
pub(crate) use self::flow::trained_values;
pub use self::gradients::gradient_layout;
pub use self::price::{StepPricer, WeightCost, WeightRoutes};
pub(crate) use self::update::Sharing;
pub use self::weight::{BUCKET_BYTES, is_bucketed};
use self::weight::{Weight, finish};
pub(crate) use self::weight_gradients::gives_only_weight_gradients;
use crate::lower::Lowering;
use crate::{Instruction, Part};

/// The passes that make a training step, in the order that they must run.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumMessage, strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Pass {
    /// Each rank's forward and backward pass on one micro-batch, with plain all-reduces and a plain update.
    Partition,
    /// Gives 16-bit weights f32 masters, and scales the loss if gradients pass through f16.
    Amp,
    /// Makes layers compute values again rather than keep them.
    Recompute,
    /// Splits the optimizer's state, the gradients and the weights.
    Zero,
    /// Sums gradients over micro-batches.
    GradientMerge,
}

impl Pass {
    /// Every pass, in order.
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;
}

impl FromStr for Pass {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().replace(['_', ' '], "-");
        shardwright_ir::names::find(&name).ok_or_else(|| shardwright_ir::names::unknown::<Self>("pass", text))
    }
}

/// A block's turn in the forward or the backward pass.
#[derive(Clone, Debug, Default)]
struct Slot {
    /// The gathers of its weights, which start a slot earlier.
    gathers: Vec<Instruction>,
    work: Vec<Instruction>,
}

/// The positions of a block's forward and of its backward among the slots of some blocks.
fn slots_of(block: usize, blocks: &Range<usize>) -> [usize; 2] {
    let forward = block - blocks.start;
    [forward, 2 * blocks.len() - 1 - forward]
}

/// A training step on its way through the passes. [`Program::new`](crate::Program::new) runs them all.
///
/// Each pass carries out its own part of the plan. To see the program in between, print a clone's
/// [`finish`](Self::finish).
#[derive(Clone, Debug)]
pub struct Pipeline<'a> {
    lowering: Lowering<'a>,
    flow: Arc<Flow<'a>>,
    /// All the blocks, or those of one chunk of a pipeline.
    blocks: Range<usize>,
    /// Each block's forward in order, and then their backwards in reverse.
    slots: Vec<Slot>,
    weights: Vec<Weight>,
    /// The step so far, and the number of micro-batches that the plan asks for.
    training: Training,
    accumulation: usize,
    scales_loss: bool,
    done: Pass,
}

impl<'a> Pipeline<'a> {
    /// Checks a plan that trains, and partitions it. It must have no pipeline stages.
    pub fn new(graph: &'a Graph, plan: &'a Plan, cluster: &Cluster) -> Result<Self, Error> {
        let Some(training) = plan.training else {
            return Err(Error::new("the plan does not train, so it has no passes after partition"));
        };
        if plan.pipelining.is_some() {
            let error = Error::new("the plan has pipeline stages, each of which goes through the passes apart");
            return Err(error.with_help("use `Program::new`, or `Planned::program_after`"));
        }
        let lowering = Lowering::new(graph, plan, cluster)?;
        Ok(Self::partition(lowering, Arc::new(Flow::new(graph)?), training))
    }

    /// Emits each block's forward and backward pass, of the whole graph or of the lowering's chunk.
    pub(crate) fn partition(mut lowering: Lowering<'a>, flow: Arc<Flow<'a>>, asked: Training) -> Self {
        let graph = lowering.graph;
        let Training { optimizer, accumulation, .. } = asked;
        let blocks = lowering.chunk.as_ref().map_or(0..flow.blocks(), |chunk| flow.blocks_of(&chunk.nodes));
        let mut slots = Vec::new();
        lowering.begin_forward();
        for block in blocks.clone() {
            flow.block(block).iter().for_each(|&value| lowering.node(value));
            if block + 1 == blocks.end {
                lowering.end_forward();
            }
            slots.push(Slot { gathers: Vec::new(), work: lowering.program.take(Part::Forward) });
        }
        let [mut sums, mut copies] = [(); 2].map(|()| vec![None; graph.values().len()]);
        lowering.begin_backward(&flow, &mut sums);
        for block in blocks.clone().rev() {
            for &value in flow.block(block).iter().rev() {
                lowering.differentiate(&flow, value, &mut sums, &mut copies);
            }
            if block == blocks.start {
                lowering.end_backward(&flow, &sums);
            }
            slots.push(Slot { gathers: Vec::new(), work: lowering.program.take(Part::Backward) });
        }
        let weight = |value: shardwright_ir::ValueId| {
            let gradient = lowering.stage.nodes[value.index()].gradient.as_ref()?;
            let stored = lowering.nodes[value.index()].held?;
            let is_frozen = graph.node(value).is_frozen();
            let local = if is_frozen { stored } else { sums[value.index()]? };
            let plain = || Route::new(gradient.result.from.clone(), finish(&gradient.result.from));
            let reduce = if gradient.zero.is_some() { plain() } else { gradient.result.clone() };
            let name = graph.node(value).path().to_owned();
            Some(Weight {
                value,
                name,
                stored,
                local,
                reduce,
                is_frozen,
                master: false,
                source: None,
                stage: 0,
                gather: Vec::new(),
            })
        };
        Self {
            weights: graph.parameters().filter_map(weight).collect(),
            training: Training::new(optimizer, 1),
            scales_loss: false,
            done: Pass::Partition,
            accumulation,
            lowering,
            flow,
            blocks,
            slots,
        }
    }

    /// Runs every pass up to and including `last`.
    pub fn through(last: Pass, graph: &'a Graph, plan: &'a Plan, cluster: &Cluster) -> Result<Self, Error> {
        Self::new(graph, plan, cluster)?.up_to(last)
    }

    pub(crate) fn up_to(self, last: Pass) -> Result<Self, Error> {
        Pass::ALL[1..].iter().take_while(|&&pass| pass <= last).try_fold(self, |pipeline, &pass| pipeline.apply(pass))
    }

    /// Runs one pass. It fails if that or a later one has run, or if the plan conflicts with it.
    pub fn apply(mut self, pass: Pass) -> Result<Self, Error> {
        if pass <= self.done {
            let cause = format!("the {pass} pass cannot follow the {} pass", self.done);
            return Err(Error::new(cause).with_help("the order is partition, amp, recompute, zero, gradient-merge"));
        }
        let outcome = match pass {
            Pass::Partition => Ok(()),
            Pass::Amp => self.amp(),
            Pass::Recompute => self.recompute(),
            Pass::Zero => self.zero(),
            Pass::GradientMerge => self.merge(),
        };
        outcome.map_err(|error| error.within(format!("the {pass} pass")))?;
        self.done = pass;
        Ok(self)
    }
}
