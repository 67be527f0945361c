//! A graph cut into blocks: its layers, and what lies between them.

use std::ops::Range;

use shardwright_ir::{Graph, LayerFinder};

/// Neighbouring nodes. Weights are gathered, and layers are computed again, a block at a time.
#[derive(Clone, Debug)]
pub struct Block {
    /// The indices of its values. Only ops say where a block begins, so a source lies in the block of the op before it.
    pub values: Range<usize>,
    /// Whether it is a module with a number in its path.
    pub is_layer: bool,
}

/// The blocks of a graph, in order. There is at least one.
pub fn blocks(graph: &Graph) -> Vec<Block> {
    let mut blocks = vec![Block { values: 0..0, is_layer: false }];
    let mut finder = LayerFinder::default();
    let mut current = None;
    for value in graph.values() {
        let node = graph.node(value);
        if !node.op().is_source() {
            let layer = finder.layer_of(node.path());
            if current.is_some_and(|current| current != layer) {
                blocks.push(Block { values: value.index()..value.index(), is_layer: false });
            }
            current = Some(layer);
        }
        let block = blocks.last_mut().expect("there is at least one");
        block.is_layer = current.is_some_and(|layer| layer.is_some());
        block.values.end += 1;
    }
    blocks
}
