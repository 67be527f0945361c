//! The cache in front of the rules.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::Arc;

use hashbrown::HashSet;
use lru::LruCache;
use shardwright_ir::{Axis, Demand, Graph, Layout, Mesh, Op, Placement, TensorType, ValueId};

use crate::choice::choices;
use crate::demand::{is_chunked, layouts, spread, strided};
use crate::strategy::{Strategy, combine};

const CAPACITY: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// An op, the types of its operands and result, and the mesh's axes.
type OpKey = (Op, Vec<TensorType>, Vec<Axis>);

/// Derives strategies and layouts, and remembers the most recent.
///
/// A key is an op, its types and the mesh's sizes, never a node's identity or name, so repeated layers share one entry.
#[derive(Debug)]
pub struct Rules {
    strategies: LruCache<OpKey, Arc<[Strategy]>>,
    placed: LruCache<(TensorType, Vec<Axis>, Axis, Placement), HashSet<Layout>>,
}

impl Default for Rules {
    fn default() -> Self {
        Self::new()
    }
}

/// Unlike `LruCache::new`, it allocates nothing yet. Each space makes its own, and fills little of it.
fn empty_cache<K: Hash + Eq, V>() -> LruCache<K, V> {
    let mut cache = LruCache::unbounded();
    cache.resize(CAPACITY);
    cache
}

impl Rules {
    /// An empty cache.
    pub fn new() -> Self {
        Self { strategies: empty_cache(), placed: empty_cache() }
    }

    /// Every strategy of a node on a mesh, in a fixed order, with the replicated one first.
    ///
    /// Their number grows as the op's factors to the power of the mesh's axes.
    pub fn strategies(&mut self, graph: &Graph, value: ValueId, mesh: &Mesh) -> Arc<[Strategy]> {
        let types = graph.types(value);
        let key = (graph.node(value).op().clone(), types.iter().map(|&ty| ty.clone()).collect(), mesh.axes().collect());
        let derive = || {
            let signature = graph.signature(value);
            let axes: Vec<_> = mesh.axes().map(|axis| (axis, choices(&signature, &types, axis))).collect();
            combine(&signature, &types, &axes).into()
        };
        self.strategies.get_or_insert(key, derive).clone()
    }

    /// The layouts that a value of this type can be stored in, with the replicated one first.
    pub fn layouts(&self, ty: &TensorType, mesh: &Mesh) -> Vec<Layout> {
        layouts(ty, mesh, None)
    }

    /// Whether a layout is as a pin demands, be it of the value as held or as read.
    pub fn meets(&mut self, layout: &Layout, demand: &Demand, ty: &TensorType, mesh: &Mesh) -> bool {
        let (axis, placement) = match *demand {
            Demand::Layout(ref exact) => return layout == exact,
            Demand::Held(axis, placement) | Demand::Reached(axis, placement) | Demand::Read(axis, placement) => {
                (axis, placement)
            }
            Demand::Chunked(axis, dim) => (axis, Placement::Split(dim)),
            _ => return false,
        };
        // A placement says which dim an axis splits, and not whether it does so in zigzag.
        let plain = || layout.straightened().resolved();
        match placement {
            Placement::Split(dim) | Placement::Strided { dim, .. } if dim >= ty.dims() => false,
            _ if axis.size() == 1 => true,
            Placement::Split(dim) if ty.sizes()[dim].bound() <= 1 => layout.placement(axis) == Placement::Replicate,
            // Where other splits leave a rank one index, there is nothing left to chunk.
            Placement::Split(dim) if matches!(demand, Demand::Chunked(..)) && !layout.is_split_on(axis) => {
                !layout.is_pending_on(axis) && layout.local_shape(ty, &[])[dim] <= 1
            }
            Placement::Strided { dim, parts, unit } => {
                let key = (ty.clone(), mesh.axes().collect(), axis, placement);
                self.placed.get_or_insert(key, || strided(ty, mesh, axis, dim, parts, unit)).contains(&plain())
            }
            _ if layout.placement(axis) != placement => false,
            Placement::Split(dim) if matches!(demand, Demand::Chunked(..)) => is_chunked(layout, axis, dim),
            Placement::Split(dim) => {
                let key = (ty.clone(), mesh.axes().collect(), axis, placement);
                self.placed.get_or_insert(key, || spread(ty, mesh, axis, dim)).contains(&plain())
            }
            _ => true,
        }
    }
}
