//! The modules of a graph, and the values that cross their edges.

use hashbrown::{HashMap, HashSet};

use crate::{Graph, Op, ValueId};

/// A part of a graph with a dotted path, like PyTorch's `nn.Module`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Module {
    /// Its path. The root's is empty.
    pub path: String,
    /// Its ops and those of its submodules, in order.
    pub ops: Vec<ValueId>,
    /// The parameters that are named under it, or that its ops read.
    pub parameters: Vec<ValueId>,
    /// For each time that it is called, the first value that it reads from outside, weights and state aside.
    pub inputs: Vec<ValueId>,
    /// The values that it computes, and that are used or returned after it ends.
    pub outputs: Vec<ValueId>,
}

impl Graph {
    /// Every module, each before its submodules. A dotted name such as `layers.0` makes a module of `layers` too.
    pub fn modules(&self) -> Vec<Module> {
        let (mut modules, mut places) = (Vec::new(), HashMap::new());
        let mut enter = |modules: &mut Vec<Module>, path| {
            *places.entry(path).or_insert_with(|| {
                modules.push(Module { path: str::to_owned(path), ..Module::default() });
                modules.len() - 1
            })
        };
        let mut starts: HashMap<usize, Vec<usize>> = HashMap::new();
        for (path, start) in &self.calls {
            let own = lineage(path).map(|path| enter(&mut modules, path)).last();
            starts.entry(own.unwrap_or_default()).or_default().push(*start);
        }
        for value in self.values() {
            let node = self.node(value);
            let owner = if node.op.is_source() { node.path.rsplit_once('.').unwrap_or_default().0 } else { &node.path };
            for path in lineage(owner) {
                let place = enter(&mut modules, path);
                modules[place].ops.extend((!node.op.is_source()).then_some(value));
                modules[place].parameters.extend((node.op == Op::Parameter).then_some(value));
            }
        }
        let returned = self.outputs.iter().map(|output| output.value).collect();
        for (place, module) in modules.iter_mut().enumerate() {
            self.find_edges(module, starts.get(&place).map_or(&[], Vec::as_slice), &returned);
        }
        modules
    }

    /// The path of each module, as often as it is called.
    #[doc(hidden)]
    pub fn calls(&self) -> impl Iterator<Item = &str> {
        self.calls.iter().map(|call| &*call.0)
    }

    /// `starts` holds the index of the first node of each call.
    fn find_edges(&self, module: &mut Module, starts: &[usize], returned: &HashSet<ValueId>) {
        let call = |value: &ValueId| starts.partition_point(|&start| start <= value.index());
        for ops in module.ops.chunk_by(|a, b| call(a) == call(b)) {
            let outside = |value: &ValueId| ops.binary_search(value).is_err();
            let mut read = ops.iter().flat_map(|&op| self.node(op).operands()).copied().filter(outside);
            module.parameters.extend(read.clone().filter(|&value| self.node(value).op == Op::Parameter));
            module.inputs.extend(read.find(|&value| !matches!(self.node(value).op, Op::Parameter | Op::State)));
            let leaves = |op: &ValueId| returned.contains(op) || self.users(*op).any(|(user, _)| outside(&user));
            module.outputs.extend(ops.iter().copied().filter(leaves));
        }
        module.parameters.sort_unstable();
        module.parameters.dedup();
    }
}

/// A path cut at its first numbered segment: `model.layers.3.mlp` is `model.layers.`, 3 and `.mlp`.
#[doc(hidden)]
pub fn layer_of(path: &str) -> Option<(&str, usize, &str)> {
    let mut start = 0;
    for segment in path.split('.') {
        // Only a number that prints back the same, so that folding loses nothing.
        let is_plain = segment == "0" || segment.starts_with(|first: char| matches!(first, '1'..='9'));
        if is_plain && let Ok(number) = segment.parse::<usize>() {
            return Some((&path[..start], number, &path[start + segment.len()..]));
        }
        start += segment.len() + 1;
    }
    None
}

/// Finds the layers of a graph's paths in order, where most lie in the same layer as the one before.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct LayerFinder<'p> {
    /// The latest layer's own path, with its prefix and its number.
    latest: Option<(&'p str, &'p str, usize)>,
}

impl<'p> LayerFinder<'p> {
    /// The prefix and the number that [`layer_of`] gives.
    pub fn layer_of(&mut self, path: &'p str) -> Option<(&'p str, usize)> {
        let lies_in =
            |layer: &str| path.strip_prefix(layer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        if !self.latest.is_some_and(|(layer, ..)| lies_in(layer)) {
            self.latest =
                layer_of(path).map(|(prefix, number, rest)| (&path[..path.len() - rest.len()], prefix, number));
        }
        self.latest.map(|(_, prefix, number)| (prefix, number))
    }
}

/// The root, and then each module down to this one.
fn lineage(path: &str) -> impl Iterator<Item = &str> {
    let parents = path.match_indices('.').map(|(end, _)| &path[..end]);
    [""].into_iter().chain(parents.chain([path]).filter(|path| !path.is_empty()))
}
