//! Every plan for one folded graph on one mesh.
//!
//! A *variable* is one decision: an op's strategy, the layout that a weight or state is stored in, that of an output, or
//! the one that a value with several users is held in, so that one conversion serves them all. In training, its options
//! also say in which layouts gradients lie, and a weight's ZeRO stage. A *link* between two variables takes the cheapest
//! route between their layouts. Inputs have no variable, since a rank can take any slice of one.
//!
//! Variables that are alike share one domain of options, and links share tables.
//!
//! This crate is internal, and may change in any release.

mod allowed;
mod buffers;
mod calls;
mod domains;
mod enumerate;
mod fold;
mod index;
mod links;
mod liveness;
mod partial;
mod plan;
mod pool;
mod restriction;
mod table;
mod timeline;
mod usage;
mod variables;
mod weights;
mod zero;

use std::sync::Arc;

use index_vec::IndexVec;
use shardwright_comm::Pricer;
use shardwright_ir::{Error, Graph, Mesh, Recompute, Training, ValueId};
use shardwright_passes::{Overhead, WeightCost, WeightRoutes};
use shardwright_rules::Roles;
use shardwright_solver::Transfer;
use smallvec::SmallVec;

pub use self::allowed::Allowed;
pub use self::buffers::{Buffer, Reach, Size};
pub use self::fold::{BlockId, Demands, Ends, Folded, Kind, Layers};
pub use self::liveness::BufferMemo;
pub use self::partial::PartialSpace;
pub use self::plan::Chain;
use self::pool::{LayoutId, Pool, PoolId};
pub use self::restriction::{ExtraBytes, Passage, Restriction};
pub use self::table::LinkCosts;
use self::table::Table;
pub use self::timeline::{Moment, Slots, Timeline};
pub use self::usage::{Usage, add_scaled};
pub use self::zero::{ZeroPin, ZeroRule};
use crate::index::index_type;

index_type! {
    /// A variable of the space.
    pub VariableId
}
index_type! {
    /// A domain of the space.
    pub DomainId
}
index_type! {
    /// An option within its domain.
    pub OptionId
}
index_type!(pub(crate) TableId);
index_type! {
    /// A variable as one block numbers it. Equal blocks number theirs alike.
    pub Local
}
index_type! {
    /// A link within its block.
    pub LinkId
}

/// The option of a [shared](Member::is_shared) variable that is still open. A link from it costs the least that it could.
pub const UNDECIDED: OptionId = OptionId::new(u32::MAX as usize);

/// The search sees an op on a pending sum as dearer by this share. Putting a reduction off often costs exactly nothing,
/// and rounding would otherwise choose the layer where it starts.
pub const TIE_BREAK: f64 = 1e-7;

/// One way to decide a variable. Seconds are totals over a step.
#[derive(Clone, Debug, Default)]
pub struct VariableOption {
    /// The layout of each of its tensors, which are its *ports*: an op's operands, if any, and last the result.
    layouts: SmallVec<[LayoutId; 5]>,
    /// For each port, the layout of its gradient, if it has one.
    gradients: SmallVec<[Option<LayoutId>; 5]>,
    /// The value is saved for the backward pass as it is produced, and not as it is held. Its op and its holder agree.
    regathers: bool,
    /// For a view of a value that its own op saves, whether that is converted on the way. The view then has bytes of its own.
    is_copy: Option<bool>,
    forward: f64,
    backward: f64,
    /// The seconds to add one more user's gradient to its value's.
    addition: f64,
    /// The bytes that last from run to run, and those of them that are weights.
    persistent: u64,
    parameters: u64,
    weight: Option<Arc<WeightOption>>,
    overheads: Option<Arc<Overheads>>,
}

/// What a ring, or an op with a workspace, needs in each pass.
#[derive(Debug)]
struct Overheads {
    forward: Overhead,
    backward: Overhead,
}

impl Overheads {
    fn of_a_framework(extra: ExtraBytes) -> Self {
        Self {
            forward: Overhead { working_bytes: extra.forward, saved_bytes: extra.saved, ..Overhead::default() },
            backward: Overhead { working_bytes: extra.backward, ..Overhead::default() },
        }
    }
}

/// How a weight is trained, or kept if it is frozen.
#[derive(Debug)]
struct WeightOption {
    routes: Arc<WeightRoutes>,
    /// Its ZeRO stage.
    stage: u8,
    /// The layout that it is stored in, by which pins judge it.
    stored: LayoutId,
    /// The mesh axes that ZeRO splits it along, a bit for each.
    zero_axes: usize,
    cost: WeightCost,
    /// How many times larger than its collectives the calls are that they are priced in.
    dilution: f64,
}

/// The options of a variable.
#[derive(Debug)]
pub struct Domain {
    /// The pool of each port.
    pools: SmallVec<[PoolId; 5]>,
    /// The options.
    pub options: IndexVec<OptionId, VariableOption>,
    /// The least seconds of any strategy, including those that tied axes leave out, over the least of those offered.
    untied_share: f64,
}

impl Domain {
    fn result_port(&self) -> usize {
        self.pools.len() - 1
    }
}

/// One decision.
#[derive(Debug)]
pub struct Variable {
    value: ValueId,
    /// Its options.
    pub domain: DomainId,
    /// The block that decides it.
    pub block: BlockId,
}

/// A variable that a block decides or reads.
#[derive(Debug)]
pub struct Member {
    /// The variable.
    pub variable: VariableId,
    /// Its options.
    pub domain: DomainId,
    /// Whether the block decides it. Otherwise an earlier block does.
    pub is_own: bool,
    /// Whether a layer of a stack reads it beside its entry, as it may a mask. It is decided after the layers.
    pub is_shared: bool,
    /// Whether it is a weight that no other block reads.
    pub is_private_weight: bool,
    /// For each mode of recompute, whether its op runs again.
    reruns: [bool; 3],
    /// How many gradients the block adds to its value's.
    additions: u32,
    /// For a weight that is trained, how often ZeRO 3 gathers it for this block: for the forward, and for the backward.
    gathers: u32,
}

/// The conversion of one variable's result for a port of another, and that of its gradient on the way back.
#[derive(Debug)]
pub struct Link {
    /// The variable whose result is converted.
    pub from: Local,
    /// The variable that reads it.
    pub to: Local,
    table: TableId,
    /// For each mode of recompute, how often the backward pass converts the value again.
    repeats: [u8; 3],
}

/// The decisions of one block, and what they cost.
#[derive(Debug, Default)]
pub struct BlockSpace {
    /// The variables that it decides or reads.
    pub members: IndexVec<Local, Member>,
    /// The links that end in its own variables.
    pub links: IndexVec<LinkId, Link>,
    /// The modes of recompute that it may take, the fastest first.
    pub modes: SmallVec<[Recompute; 3]>,
    /// For each mode, the buffers that it is certain to have in the arena.
    buffers: Arc<[Vec<Buffer>; 3]>,
    /// What it costs under any plan.
    overhead: Usage,
    /// Set for a layer of a stack.
    pub stacked: Option<Stacked>,
}

/// How a layer of a stack is solved.
#[derive(Debug)]
pub struct Stacked {
    /// The value that it takes from the layer before.
    pub entry: Local,
    /// The value that it hands on.
    pub exit: Local,
    /// The order in which its other variables are eliminated.
    pub transfer: Transfer,
}

/// All decisions of one block.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BlockPlan {
    /// What it computes again.
    pub mode: Recompute,
    /// The option of each member.
    pub options: IndexVec<Local, OptionId>,
}

/// All that a space is made from.
pub struct Setting<'s, 'a> {
    /// The graph.
    pub folded: Arc<Folded>,
    /// The buffers of its earlier spaces.
    pub buffers: &'s BufferMemo,
    /// The cluster, the mesh and the phases.
    pub pricer: Pricer<'a>,
    /// The demands that add options, on the values of the whole graph.
    pub demands: &'s Demands,
    /// Set if any axis has a role.
    pub roles: Option<Roles<'s>>,
    /// For each axis, its group if it is tied. The axes of one group must do the same.
    pub ties: &'s [Option<bool>],
    /// The limits of the target, if it has any.
    pub restriction: Option<Arc<dyn Restriction + 'a>>,
    /// Set if it trains.
    pub training: Option<Training>,
    /// The modes of recompute that a layer may take.
    pub modes: &'s [Recompute],
}

/// Every plan for one folded graph on one mesh.
pub struct Space<'a> {
    /// The graph.
    pub folded: Arc<Folded>,
    /// The cluster, the mesh and the phases.
    pub pricer: Pricer<'a>,
    restriction: Option<Arc<dyn Restriction + 'a>>,
    /// Set if it trains.
    pub training: Option<Training>,
    /// Whether routes pass only through layouts that the options refine.
    has_narrow_routes: bool,
    pools: IndexVec<PoolId, Pool>,
    /// The distinct sets of options.
    pub domains: IndexVec<DomainId, Domain>,
    /// The decisions.
    pub variables: IndexVec<VariableId, Variable>,
    /// For each value, the pool of its type.
    pool_of: Vec<PoolId>,
    /// For each value, the variable that produces it and the one that holds it. An input has neither, unless it is pinned.
    producers: Vec<Option<VariableId>>,
    holders: Vec<Option<VariableId>>,
    outputs: Vec<Option<VariableId>>,
    tables: IndexVec<TableId, Table>,
    /// The decisions of each block of the folded graph.
    pub blocks: IndexVec<BlockId, BlockSpace>,
    /// The moments at which memory is counted.
    pub timeline: Timeline,
    /// What puts time and memory on one scale.
    pub seconds_per_persistent_byte: f64,
}

/// A graph of at most so many nodes is small. An exact search of it takes milliseconds.
const SMALL_GRAPH: usize = 16;

impl<'a> Space<'a> {
    /// The space, or none if a layer of a stack has too many options to be solved apart from the rest.
    pub fn new(setting: &Setting<'_, 'a>) -> Result<Option<Self>, Error> {
        PartialSpace::unordered(setting)?.complete(setting)
    }

    fn graph(&self) -> &Graph {
        &self.folded.graph
    }

    fn mesh(&self) -> &Mesh {
        self.pricer.mesh()
    }

    /// Whether the graph is so small that its search goes on until it has the optimum.
    pub fn is_small(&self) -> bool {
        self.graph().values().len() <= SMALL_GRAPH
    }

    /// The micro-batches of a step. Inference has one.
    pub fn micro_batches(&self) -> f64 {
        self.training.map_or(1, |training| training.accumulation) as f64
    }

    /// Whether weights are gathered, and gradients reduced, while other work goes on.
    pub fn overlaps(&self) -> bool {
        self.training.is_some() && !self.pricer.cluster().is_cpu()
    }

    /// Whether a plan of one block is also one of the other.
    pub fn are_interchangeable(&self, a: BlockId, b: BlockId) -> bool {
        let domains = |block: BlockId| self.blocks[block].members.iter().map(|member| member.domain);
        let are_equal_layers =
            self.folded.blocks[a].kind == self.folded.blocks[b].kind && self.blocks[a].stacked.is_some();
        a == b || (are_equal_layers && domains(a).eq(domains(b)))
    }

    /// Whether two options of a member have the same layouts, so that its links cost the same under both.
    pub fn are_alike_to_links(&self, member: &Member, a: OptionId, b: OptionId) -> bool {
        let [a, b] = [a, b].map(|option| self.option(member, option));
        a.gradients == b.gradients && a.layouts == b.layouts && a.regathers == b.regathers && a.is_copy == b.is_copy
    }

    /// The variables that layers of a stack read beside their entries.
    pub fn shared_variables(&self) -> Vec<VariableId> {
        let members = self.blocks.iter().flat_map(|block| &block.members);
        let mut shared: Vec<VariableId> =
            members.filter(|member| member.is_shared).map(|member| member.variable).collect();
        shared.sort_unstable();
        shared.dedup();
        shared
    }

    /// The bytes of the value that a variable holds, under one option.
    pub fn held_bytes(&self, variable: VariableId, option: OptionId) -> u64 {
        let domain = self.domain(variable);
        self.pools[domain.pools[domain.result_port()]].bytes(domain.options[option].layouts[domain.result_port()])
    }

    /// The fewest bytes in which a repeated layer can hand its value on, if there is such a layer.
    pub fn least_bytes_between_layers(&self) -> Option<u64> {
        let of_block = |(id, block): (BlockId, &BlockSpace)| {
            let exit = &block.members[block.stacked.as_ref().filter(|_| self.folded.blocks[id].is_repeated)?.exit];
            self.domains[exit.domain].options.indices().map(|option| self.held_bytes(exit.variable, option)).min()
        };
        self.blocks.iter_enumerated().filter_map(of_block).min()
    }

    /// Whether there are stacks, and a rank has just one sample of each value that their layers hand on.
    pub fn hands_on_one_sample(&self, chain: &Chain) -> bool {
        let samples = |(&block, plan): (&BlockId, &Arc<BlockPlan>)| {
            let block = &self.blocks[block];
            let exit = block.stacked.as_ref()?.exit;
            let domain = &self.domains[block.members[exit].domain];
            let pool = &self.pools[domain.pools[domain.result_port()]];
            let layout = &pool.layouts[domain.options[plan.options[exit]].layouts[domain.result_port()]];
            layout.local_shape(&pool.ty, &[]).first().copied()
        };
        self.folded.chain.iter().zip(chain).filter_map(samples).max() == Some(1)
    }

    /// What the restriction says, or true if there is none.
    fn allows(&self, ask: impl FnOnce(&dyn Restriction) -> bool) -> bool {
        self.restriction.as_deref().is_none_or(ask)
    }

    fn domain(&self, variable: VariableId) -> &Domain {
        &self.domains[self.variables[variable].domain]
    }

    pub(crate) fn option(&self, member: &Member, option: OptionId) -> &VariableOption {
        &self.domains[member.domain].options[option]
    }
}

impl BlockSpace {
    /// The number that the block gives a variable, if it decides or reads it.
    pub fn local(&self, variable: VariableId) -> Option<Local> {
        self.members.position(|member| member.variable == variable)
    }

    /// The buffers that it is certain to have in the arena in this mode.
    pub fn buffers(&self, mode: Recompute) -> &[Buffer] {
        &self.buffers[mode as usize]
    }
}
