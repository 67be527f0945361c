//! The places at which a graph may be cut into pipeline stages.

use shardwright_ir::{Graph, Op, ValueId};
use shardwright_passes::blocks;

/// Any more are thinned out evenly. Llama 3.1 405B has 128.
const MOST_CUTS: usize = 512;

/// What is alive just before a node.
#[derive(Clone, Copy, Default)]
struct Live {
    /// The values that depend on both weights and inputs. Masks and tables do not count.
    activations: isize,
    /// The state that is read on both sides, and the values that share its bytes.
    states: isize,
}

struct Places {
    live: Vec<Live>,
    reads_a_weight: Vec<bool>,
}

/// The indices of the nodes at which a stage may begin, ascending. There are `wanted` or more if the graph has so many.
///
/// They lie between layers, and elsewhere where one activation is alive. A graph without layers is cut where more are, if it
/// must be. Some op between any two reads a weight.
pub(crate) fn possible_cuts(graph: &Graph, wanted: usize) -> Vec<usize> {
    let places = Places::new(graph);
    let blocks = blocks(graph);
    let has_layers = blocks.iter().filter(|block| block.is_layer).count() > 1;
    let mut usual = Vec::new();
    for block in &blocks {
        usual.push(block.values.start);
        if !(has_layers && block.is_layer) {
            let is_narrow = |&node: &usize| places.reads_a_weight[node] && places.live[node].activations <= 1;
            usual.extend(block.values.clone().skip(1).filter(is_narrow));
        }
    }
    let mut cuts = places.sound(usual);
    if cuts.len() < wanted && !has_layers {
        cuts = places.sound((0..places.live.len()).filter(|&node| places.reads_a_weight[node]).collect());
    }
    let step = cuts.len().div_ceil(MOST_CUTS.max(wanted.saturating_mul(2))).max(1);
    cuts.into_iter().step_by(step).collect()
}

impl Places {
    fn new(graph: &Graph) -> Self {
        let nodes = graph.values().len();
        let mut has_weights = Vec::with_capacity(nodes);
        let mut has_inputs = Vec::with_capacity(nodes);
        let mut reads_a_weight = Vec::with_capacity(nodes);
        let mut changes = vec![Live::default(); nodes + 2];
        for value in graph.values() {
            let node = graph.node(value);
            let operands = || node.operands().iter().map(|operand| operand.index());
            has_weights.push(*node.op() == Op::Parameter || operands().any(|operand| has_weights[operand]));
            has_inputs
                .push(matches!(node.op(), Op::Input | Op::State) || operands().any(|operand| has_inputs[operand]));
            reads_a_weight.push(node.operands().iter().any(|&operand| *graph.node(operand).op() == Op::Parameter));

            let is_output = graph.outputs().iter().any(|output| output.value == value);
            let readers = || graph.users(value).map(|(user, _)| user.index()).chain(is_output.then_some(nodes));
            let Some((first, last)) = readers().min().zip(readers().max()) else { continue };
            let born = if node.op().is_source() { first } else { value.index() };
            let states = isize::from(*graph.node(graph.storage(value)).op() == Op::State);
            let activations = isize::from(has_weights[value.index()] && has_inputs[value.index()]);
            for (node, sign) in [(born + 1, 1), (last + 1, -1)] {
                changes[node].states += sign * states;
                changes[node].activations += sign * activations;
            }
        }
        let sum = |live: &mut Live, change: &Live| {
            live.states += change.states;
            live.activations += change.activations;
            Some(*live)
        };
        Self { live: changes[..nodes].iter().scan(Live::default(), sum).collect(), reads_a_weight }
    }

    /// Those of some cuts that no state crosses, and that leave each part a weight.
    fn sound(&self, cuts: Vec<usize>) -> Vec<usize> {
        let mut kept: Vec<usize> = Vec::new();
        for cut in cuts {
            let before = kept.last().copied().unwrap_or(0)..cut;
            let has_weights = self.reads_a_weight[before].contains(&true) && self.reads_a_weight[cut..].contains(&true);
            if has_weights && self.live[cut].states == 0 {
                kept.push(cut);
            }
        }
        kept
    }
}

/// For another graph with the same weights in the same order, the cuts that give each chunk the same of those.
#[doc(hidden)]
pub fn matching_cuts(graph: &Graph, cuts: &[usize], other: &Graph) -> Option<Vec<usize>> {
    let readers_of_weights = |graph: &Graph| -> Vec<usize> {
        let reads_one = |&value: &ValueId| {
            graph.node(value).operands().iter().any(|&operand| *graph.node(operand).op() == Op::Parameter)
        };
        graph.values().filter(reads_one).map(ValueId::index).collect()
    };
    let ours = readers_of_weights(graph);
    let theirs = readers_of_weights(other);
    let possible = possible_cuts(other, cuts.len());
    let matching = |&cut: &usize| {
        let before = ours.partition_point(|&reader| reader < cut);
        possible.iter().copied().find(|&other| theirs.partition_point(|&reader| reader < other) == before)
    };
    cuts.iter().map(matching).collect()
}
