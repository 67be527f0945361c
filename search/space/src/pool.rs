//! The layouts that any option gives to tensors of one type, and the routes between them.

use std::sync::OnceLock;

use hashbrown::HashMap;
use index_vec::IndexVec;
use shardwright_comm::{Pricer, Router};
use shardwright_ir::{Error, Layout, Route, TensorType};
use shardwright_passes::{FABRICS, fabric_of, padded};

use crate::index::index_type;

index_type!(pub(crate) PoolId);
index_type! {
    /// A layout within its pool.
    pub(crate) LayoutId
}

/// What a conversion takes, beside its seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Conversion {
    /// The bytes that its first step has in the arena, beside the source.
    pub(crate) first_bytes: u64,
    /// Those of its largest later step.
    pub(crate) later_bytes: u64,
    /// The seconds of its collectives over each fabric.
    pub(crate) traffic: [f64; FABRICS],
}

#[derive(Debug)]
pub(crate) struct Pool {
    pub(crate) ty: TensorType,
    pub(crate) layouts: IndexVec<LayoutId, Layout>,
    ids: HashMap<Layout, LayoutId>,
    local_bytes: IndexVec<LayoutId, u64>,
    /// Set once all layouts are known, if any link needs it.
    pub(crate) router: Option<Router>,
    /// For each source, a cell for each target. Few are ever needed.
    conversions: IndexVec<LayoutId, OnceLock<Box<[OnceLock<Conversion>]>>>,
}

impl Pool {
    pub(crate) fn new(ty: TensorType) -> Self {
        Self {
            ty,
            layouts: IndexVec::new(),
            ids: HashMap::new(),
            local_bytes: IndexVec::new(),
            router: None,
            conversions: IndexVec::new(),
        }
    }

    pub(crate) fn intern(&mut self, layout: &Layout) -> LayoutId {
        if let Some(&id) = self.ids.get(layout) {
            return id;
        }
        self.local_bytes.push(layout.local_bytes(&self.ty, &[]));
        self.conversions.push(OnceLock::new());
        let id = self.layouts.push(layout.clone());
        self.ids.insert(layout.clone(), id);
        id
    }

    /// The bytes of the largest shard, without padding.
    pub(crate) fn local_bytes(&self, layout: LayoutId) -> u64 {
        self.local_bytes[layout]
    }

    /// The room that the largest shard takes.
    pub(crate) fn bytes(&self, layout: LayoutId) -> u64 {
        padded(self.local_bytes[layout])
    }

    /// The seconds of a conversion over a step, or infinity if there is no route.
    pub(crate) fn seconds(&self, from: LayoutId, to: LayoutId) -> f64 {
        match &self.router {
            _ if from == to => 0.0,
            Some(router) => router.cost(from.index(), to.index()),
            None => f64::INFINITY,
        }
    }

    pub(crate) fn route(&self, from: LayoutId, to: LayoutId) -> Result<Route, Error> {
        if from == to {
            return Ok(Route::new(self.layouts[from].clone(), Vec::new()));
        }
        let route = self.router.as_ref().and_then(|router| router.route(from.index(), to.index()));
        route.ok_or_else(|| Error::new("the search chose a missing route"))
    }

    pub(crate) fn conversion(&self, pricer: &Pricer<'_>, from: LayoutId, to: LayoutId) -> Conversion {
        let targets = self.conversions[from].get_or_init(|| self.layouts.iter().map(|_| OnceLock::new()).collect());
        *targets[to.index()].get_or_init(|| {
            let mut conversion = Conversion::default();
            let Some(router) = &self.router else { return conversion };
            let mut hops = router.hops_backwards(&self.ty, from.index(), to.index()).peekable();
            while let Some((hop, seconds)) = hops.next() {
                let [input, output] = [hop.from, hop.to].map(|layout| padded(layout.local_bytes(&self.ty, &[])));
                let beside_the_input = output + input * u64::from(hop.packs()) + output * u64::from(hop.unpacks());
                if hops.peek().is_none() {
                    conversion.first_bytes = beside_the_input;
                } else {
                    conversion.later_bytes = conversion.later_bytes.max(input + beside_the_input);
                }
                if let Some(fabric) = fabric_of(pricer, &hop) {
                    conversion.traffic[fabric] += seconds;
                }
            }
            conversion
        })
    }
}
