//! The buffers of one folded graph's spaces so far. Most meshes have the same, since buffers only name what decides their sizes.

use std::sync::{Arc, Mutex};

use index_vec::IndexVec;
use shardwright_base::parallel::lock;

use crate::fold::BlockId;
use crate::{Buffer, Domain, Space, VariableId};

/// For each block, its buffers in each mode of recompute.
pub(super) type BlockBuffers = IndexVec<BlockId, Arc<[Vec<Buffer>; 3]>>;

/// It serves the spaces of one folded graph, which have one cluster and the same modes of recompute.
#[derive(Default)]
pub struct BufferMemo(Mutex<Vec<(Key, BlockBuffers)>>);

/// All that a run depends on, beside those.
#[derive(PartialEq)]
struct Key {
    producers: Vec<Option<VariableId>>,
    holders: Vec<Option<VariableId>>,
    outputs: Vec<Option<VariableId>>,
    needs: IndexVec<VariableId, Needs>,
}

/// The buffers that some option of a variable has, and that most variables lack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Needs {
    pub(super) working_room: bool,
    /// Bytes that it saves for its backward beside its tensors.
    pub(super) kept_bytes: bool,
    pub(super) regathering: bool,
}

impl Needs {
    fn of(domain: &Domain) -> Self {
        let overheads = || domain.options.iter().filter_map(|option| option.overheads.as_ref());
        Self {
            working_room: overheads().next().is_some(),
            kept_bytes: overheads().any(|both| both.forward.saved_bytes > 0),
            regathering: domain.options.iter().any(|option| option.regathers),
        }
    }
}

impl BufferMemo {
    pub(super) fn get_or_trace(
        &self,
        space: &Space<'_>,
        trace: impl FnOnce(&IndexVec<VariableId, Needs>) -> BlockBuffers,
    ) -> BlockBuffers {
        let of_domains: Vec<Needs> = space.domains.iter().map(Needs::of).collect();
        let key = Key {
            producers: space.producers.clone(),
            holders: space.holders.clone(),
            outputs: space.outputs.clone(),
            needs: space.variables.iter().map(|variable| of_domains[variable.domain.index()]).collect(),
        };
        if let Some((_, buffers)) = lock(&self.0).iter().find(|(known, _)| *known == key) {
            debug_assert!(*buffers == trace(&key.needs), "the key lacks something that the buffers depend on");
            return buffers.clone();
        }
        let buffers = trace(&key.needs);
        lock(&self.0).push((key, buffers.clone()));
        buffers
    }
}
