//! The cheapest plan of a space at given prices.
//!
//! Each layer of a stack is solved once for every pair of boundary layouts, however many layers it stands for. The general
//! solver then gets those tables as a chain of edges, among all blocks that lie in no stack.

use std::sync::Arc;

use hashbrown::HashMap;
use index_vec::IndexVec;
use petgraph::unionfind::UnionFind;
use shardwright_ir::{Error, Recompute};
use shardwright_solver::{Choice, Problem, SolveSettings, TransferTable, Unsolved};
use shardwright_space::{Allowed, BlockId, BlockPlan, Chain, Local, OptionId, Space, Stacked, Usage, VariableId};
use smallvec::SmallVec;

use super::cells::{Cell, local_peak};
use super::constraints::Prices;
use super::subspace::{Costs, Subspace, price_of};

/// The most times that the cells of one relaxation are refined. Inference on two free axes needs up to about 40.
const MOST_REFINEMENTS: usize = 48;

/// The cells of every layer of a stack, and the cap that those of the folded ones are held to.
#[derive(Clone, Debug)]
pub(super) struct Oracle {
    cells: IndexVec<BlockId, Vec<Cell>>,
    cap: u64,
    refinements: usize,
}

/// The cheapest plan that was found, and the least that any could cost.
pub(super) struct Cheapest {
    pub(super) chain: Chain,
    pub(super) least: f64,
}

/// So many layers of a chain that one block stands for have this plan.
pub(super) struct Share<'c> {
    pub(super) block: BlockId,
    pub(super) plan: &'c Arc<BlockPlan>,
    pub(super) count: usize,
}

pub(super) fn shares<'c>(space: &Space<'_>, chain: &'c Chain) -> Vec<Share<'c>> {
    let mut shares: Vec<Share<'c>> = Vec::new();
    for (&block, plan) in space.folded.chain.iter().zip(chain) {
        let earlier = if space.folded.blocks[block].is_folded { &mut shares[..] } else { &mut [] };
        match earlier.iter_mut().rfind(|share| share.block == block && share.plan == plan) {
            Some(share) => share.count += 1,
            None => shares.push(Share { block, plan, count: 1 }),
        }
    }
    shares
}

impl Oracle {
    pub(super) fn new(space: &Space<'_>, allowed: &Allowed, cap: u64) -> Self {
        let cells = |block: BlockId| {
            let modes = allowed.modes[block].iter().filter(|_| space.blocks[block].stacked.is_some());
            modes
                .map(|&mode| Cell { subspace: Subspace::new(space, allowed, block, mode), tight_moments: Vec::new() })
                .collect()
        };
        Self { cells: space.blocks.indices().map(cells).collect(), cap, refinements: 0 }
    }

    /// The oracle of fewer plans, under a cap that is no higher. No branch splits a folded layer, so its cells still hold.
    pub(super) fn narrowed(&self, space: &Space<'_>, allowed: &Allowed, cap: u64) -> Self {
        let mut narrowed = Self::new(space, allowed, cap);
        for block in space.blocks.indices().filter(|&block| space.folded.blocks[block].is_folded) {
            narrowed.cells[block].clone_from(&self.cells[block]);
        }
        narrowed
    }

    /// The cheapest plan, or none if no plan is allowed.
    pub(super) fn cheapest(
        &mut self,
        space: &Space<'_>,
        allowed: &Allowed,
        prices: &Prices,
    ) -> Result<Option<Cheapest>, Error> {
        let mut layers: IndexVec<BlockId, Layer<'_>> =
            space.blocks.indices().map(|block| Layer::new(space, block)).collect();
        loop {
            for (layer, cells) in layers.iter_mut().zip(&self.cells) {
                layer.solve(cells, prices, allowed.keeps_boundaries);
            }
            let outer = Outer::new(space, allowed, prices, &layers, false)?;
            let solution = match outer.problem.solve([u64::MAX; 2], &SolveSettings::default()) {
                Ok(solution) => solution,
                Err(Unsolved::Forbidden | Unsolved::NotFound { .. }) => return Ok(None),
                Err(error) => return Err(Error::new(format!("a cost is out of range: {error}"))),
            };
            let chain = outer.chain(&solution.choices, &layers);
            if !self.refine(space, &chain, &mut layers) {
                let overhead = space.blocks.indices().map(|block| space.overhead(block).dot(&prices.blocks[block]));
                return Ok(Some(Cheapest { chain, least: solution.lower_bound + overhead.sum::<f64>() }));
            }
        }
    }

    /// Refines the cell of a folded layer's plan that breaks the cap, and says whether there was one.
    fn refine(&mut self, space: &Space<'_>, chain: &Chain, layers: &mut IndexVec<BlockId, Layer<'_>>) -> bool {
        if self.cap == u64::MAX || self.refinements == MOST_REFINEMENTS {
            return false;
        }
        let mut folded = shares(space, chain);
        folded.retain(|share| space.folded.blocks[share.block].is_folded);
        folded.sort_by_key(|share| std::cmp::Reverse(share.count));
        for Share { block, plan, .. } in folded {
            let peak = local_peak(space, block, plan);
            let holds_it = |cell: &Cell| cell.subspace.mode == plan.mode && cell.subspace.contains(space, plan);
            if let Some(position) = self.cells[block].iter().position(holds_it).filter(|_| peak.bytes > self.cap) {
                let cell = self.cells[block].remove(position);
                layers[block].forget(position);
                self.cells[block].extend(cell.without(space, plan, peak, self.cap));
                self.refinements += 1;
                return true;
            }
        }
        false
    }
}

/// The problem of a space with no stacks, in which every second counts in full.
pub fn problem(space: &Space<'_>, allowed: &Allowed) -> Result<Problem, Error> {
    let mut prices = Prices::zero(space);
    prices.blocks.raw.fill(Usage::every_second(1.0));
    Ok(Outer::new(space, allowed, &prices, &IndexVec::new(), true)?.problem)
}

/// Whether any mode but the fastest can win. The others only save memory.
fn prices_memory(space: &Space<'_>, block: BlockId, mode: Recompute, prices: &Prices) -> bool {
    prices.are_on_buffers() && space.blocks[block].buffers(mode).iter().any(|buffer| price_of(buffer, prices) > 0.0)
}

/// A layer of a stack, solved for every pair of boundary layouts.
struct Layer<'s> {
    space: &'s Space<'s>,
    stacked: Option<&'s Stacked>,
    /// For each cell so far, its solution, unless it cannot win.
    solved: Vec<Option<Solved<'s>>>,
    /// For each pair, the least cost, and the cell that has it.
    table: Arc<[f64]>,
    winners: Vec<usize>,
    boundaries: usize,
}

/// The solution of one cell.
struct Solved<'s> {
    /// The part of the cell that has its cheapest plans.
    part: Subspace,
    table: TransferTable<'s>,
    /// The least cost for each pair of its boundary layouts.
    costs: Vec<f64>,
}

impl<'s> Layer<'s> {
    fn new(space: &'s Space<'s>, block: BlockId) -> Self {
        let about = &space.blocks[block];
        let stacked = about.stacked.as_ref();
        let boundaries = stacked.map_or(0, |stacked| space.domains[about.members[stacked.exit].domain].options.len());
        Self { space, stacked, solved: Vec::new(), table: Arc::default(), winners: Vec::new(), boundaries }
    }

    fn forget(&mut self, cell: usize) {
        self.solved.remove(cell);
        self.winners.clear();
    }

    /// Solves the cells that are new.
    fn solve(&mut self, cells: &[Cell], prices: &Prices, keeps_boundaries: bool) {
        let Some(stacked) = self.stacked.filter(|_| self.winners.is_empty()) else { return };
        let is_unbeaten = |cell: &Cell| {
            let is_faster = |other: &Cell| other.tight_moments.is_empty() && other.subspace.mode < cell.subspace.mode;
            let faster = cells.iter().find(|other| is_faster(other)).map(|other| &other.subspace);
            faster.is_none_or(|faster| prices_memory(self.space, faster.block, faster.mode, prices))
        };
        self.solved.resize_with(cells.len(), || None);
        let mut table = vec![f64::INFINITY; self.boundaries * self.boundaries];
        self.winners = vec![0; table.len()];
        for (position, (cell, solved)) in
            cells.iter().zip(&mut self.solved).enumerate().filter(|(_, (cell, _))| is_unbeaten(cell))
        {
            let solved = solved.get_or_insert_with(|| {
                let (part, Costs { members, links }) = cell.subspace.cheapest_part(self.space, prices);
                let table = stacked.transfer.solve(members, links);
                Solved { part, costs: table.costs(), table }
            });
            let exits = &solved.part.options[stacked.exit];
            for (entry, costs) in solved.part.options[stacked.entry].iter().zip(solved.costs.chunks_exact(exits.len()))
            {
                for (exit, &cost) in exits.iter().zip(costs).filter(|&(exit, _)| !keeps_boundaries || exit == entry) {
                    let pair = entry.index() * self.boundaries + exit.index();
                    if cost < table[pair] {
                        table[pair] = cost;
                        self.winners[pair] = position;
                    }
                }
            }
        }
        self.table = table.into();
    }

    fn plan(&self, entry: OptionId, exit: OptionId) -> Option<BlockPlan> {
        let stacked = self.stacked?;
        let winner = self.winners[entry.index() * self.boundaries + exit.index()];
        let Solved { part, table, .. } = self.solved[winner].as_ref()?;
        let row = part.position(stacked.entry, entry)?;
        let column = part.position(stacked.exit, exit)?;
        Some(part.plan(table.choices(row, column)))
    }
}

/// A variable as a node of the solver's problem. Its options come once for each mode of its block.
#[derive(Clone)]
struct Node {
    index: usize,
    modes: SmallVec<[Recompute; 3]>,
    options: Arc<[OptionId]>,
}

impl Node {
    fn options(&self) -> impl Iterator<Item = OptionId> {
        self.modes.iter().flat_map(|_| self.options.iter().copied())
    }

    fn option(&self, choices: &[usize]) -> OptionId {
        self.options[choices[self.index] % self.options.len()]
    }

    fn mode(&self, choices: &[usize]) -> Recompute {
        self.modes[choices[self.index] / self.options.len()]
    }
}

/// The problem of the whole graph, in which a layer of a stack is one edge.
struct Outer<'s> {
    space: &'s Space<'s>,
    problem: Problem,
    nodes: HashMap<VariableId, Node>,
    /// For each layer of a stack in the chain, the nodes of its entry and its exit.
    boundaries: Vec<[Node; 2]>,
}

impl<'s> Outer<'s> {
    /// If it `states_memory`, options have their persistent bytes and those of their weights.
    fn new(
        space: &'s Space<'s>,
        allowed: &Allowed,
        prices: &Prices,
        layers: &IndexVec<BlockId, Layer<'_>>,
        states_memory: bool,
    ) -> Result<Self, Error> {
        let mut outer = Self { space, problem: Problem::new(), nodes: HashMap::new(), boundaries: Vec::new() };
        let mut previous_exit = None::<Node>;
        for (position, &block) in space.folded.chain.iter().enumerate() {
            let about = &space.blocks[block];
            let Some(stacked) = &about.stacked else {
                outer.add_block(block, allowed, prices, states_memory)?;
                continue;
            };
            let layer = &layers[block];
            let first_entry = || outer.nodes[&about.members[stacked.entry].variable].clone();
            let is_first = previous_exit.is_none();
            let entry = previous_exit.take().unwrap_or_else(first_entry);
            let exit = outer.add_boundary(layer.boundaries, (!is_first).then_some(&entry));
            let rows = || {
                entry.options().flat_map(|option| &layer.table[option.index() * layer.boundaries..][..layer.boundaries])
            };
            let table = if is_first { rows().copied().collect() } else { Arc::clone(&layer.table) };
            outer.add_edge(entry.index, exit.index, table)?;
            outer.boundaries.push([entry, exit.clone()]);
            if space.blocks[space.folded.chain[position + 1]].stacked.is_some() {
                previous_exit = Some(exit);
            } else {
                // The last layer of the folded stack gives the value that later blocks read.
                let last = &space.blocks[space.folded.chain[position + 1] - 1];
                outer.nodes.extend(last.stacked.as_ref().map(|stacked| (last.members[stacked.exit].variable, exit)));
            }
        }
        Ok(outer)
    }

    fn add_boundary(&mut self, count: usize, alike: Option<&Node>) -> Node {
        let options = alike.map_or_else(|| (0..count).map(OptionId::new).collect(), |node| Arc::clone(&node.options));
        let index = self.problem.add_node(vec![Choice { cost: 0.0, memory: [0; 2] }; count].into());
        Node { index, modes: [Recompute::None][..].into(), options }
    }

    fn add_edge(&mut self, from: usize, to: usize, table: Arc<[f64]>) -> Result<(), Error> {
        self.problem.add_edge(from, to, table).map_err(|error| Error::new(format!("a cost is out of range: {error}")))
    }

    fn add_block(
        &mut self,
        block: BlockId,
        allowed: &Allowed,
        prices: &Prices,
        states_memory: bool,
    ) -> Result<(), Error> {
        let space = self.space;
        let about = &space.blocks[block];
        let mut modes = allowed.modes[block].clone();
        if !prices_memory(space, block, modes[0], prices) {
            modes.truncate(1);
        }
        let in_mode = |mode: Recompute| Subspace::new(space, allowed, block, mode);
        // A node has the same options in every mode.
        let (subspace, mut costs) = if modes.len() == 1 && !states_memory {
            let (part, costs) = in_mode(modes[0]).cheapest_part(space, prices);
            (part, vec![costs])
        } else {
            (in_mode(modes[0]), modes.iter().map(|&mode| in_mode(mode).costs(space, prices)).collect())
        };
        for (local, member) in about.members.iter_enumerated().filter(|(_, member)| member.is_own) {
            let choice = |(&cost, &option): (&f64, &OptionId)| {
                let usage =
                    states_memory.then(|| space.member_usage(member, option, modes[0])).flatten().unwrap_or_default();
                Choice { cost, memory: [usage.persistent as u64, usage.parameters as u64] }
            };
            let options = Arc::clone(&subspace.options[local]);
            let choices = costs.iter().flat_map(|costs| costs.members[local.index()].iter().zip(options.iter()));
            let index = self.problem.add_node(choices.map(choice).collect());
            self.nodes.insert(member.variable, Node { index, modes: modes.clone(), options });
        }
        let mut tied = UnionFind::new(about.members.len());
        for (id, link) in about.links.iter_enumerated() {
            let [from, to] = [link.from, link.to].map(|local| &self.nodes[&about.members[local].variable]);
            let is_inner = about.members[link.from].is_own;
            let width = to.options.len();
            let mut table = Vec::new();
            for (row, option) in from.options().enumerate() {
                for (mode, costs) in costs.iter().enumerate() {
                    let agrees = !is_inner || row / from.options.len() == mode;
                    let Some(source) = subspace.position(link.from, option).filter(|_| agrees) else {
                        table.resize(table.len() + width, f64::INFINITY);
                        continue;
                    };
                    // What the block pays for a variable of another, it pays on the first link from that.
                    let outer_cost = if is_inner { 0.0 } else { costs.members[link.from.index()][source] };
                    table.extend(
                        costs.links[id.index()][source * width..][..width].iter().map(|cost| cost + outer_cost),
                    );
                }
            }
            if is_inner {
                tied.union(link.from.index(), link.to.index());
            } else {
                costs.iter_mut().for_each(|costs| costs.members[link.from.index()].fill(0.0));
            }
            self.add_edge(from.index, to.index, table.into())?;
        }
        if modes.len() > 1 {
            self.tie_modes(block, tied)?;
        }
        Ok(())
    }

    /// Parts of a layer that share no value of their own must still agree in their mode.
    fn tie_modes(&mut self, block: BlockId, mut tied: UnionFind<usize>) -> Result<(), Error> {
        let members = &self.space.blocks[block].members;
        let own: Vec<Local> = members.indices().filter(|&local| members[local].is_own).collect();
        for pair in own.windows(2).filter(|pair| tied.union(pair[0].index(), pair[1].index())) {
            let [from, to] = [pair[0], pair[1]].map(|local| &self.nodes[&members[local].variable]);
            let modes = |node: &Node| -> Vec<Recompute> {
                node.modes.iter().flat_map(|&mode| node.options.iter().map(move |_| mode)).collect()
            };
            let columns = modes(to);
            let row =
                |ours: Recompute| columns.iter().map(move |&theirs| if ours == theirs { 0.0 } else { f64::INFINITY });
            self.add_edge(from.index, to.index, modes(from).into_iter().flat_map(row).collect())?;
        }
        Ok(())
    }

    fn chain(&self, choices: &[usize], layers: &IndexVec<BlockId, Layer<'_>>) -> Chain {
        let mut boundaries = self.boundaries.iter();
        let mut known: HashMap<(BlockId, [OptionId; 2]), Arc<BlockPlan>> = HashMap::new();
        let mut chain = Chain::new();
        for &block in &self.space.folded.chain {
            let about = &self.space.blocks[block];
            if let Some(nodes) = about.stacked.as_ref().and_then(|_| boundaries.next()) {
                let ends @ [entry, exit] = nodes.each_ref().map(|node| node.option(choices));
                let plan = || Arc::new(layers[block].plan(entry, exit).expect("its cost is finite"));
                chain.push(Arc::clone(known.entry((block, ends)).or_insert_with(plan)));
                continue;
            }
            let own = about.members.iter().find(|member| member.is_own);
            chain.push(Arc::new(BlockPlan {
                mode: own.map_or(about.modes[0], |member| self.nodes[&member.variable].mode(choices)),
                options: about.members.iter().map(|member| self.nodes[&member.variable].option(choices)).collect(),
            }));
        }
        chain
    }
}
