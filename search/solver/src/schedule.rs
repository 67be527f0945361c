//! The plan of a bucket elimination, without its numbers.
//!
//! Eliminating a node adds up the tables that mention it, takes the least over its options, and leaves a table over
//! its neighbours. A *step* describes that by table and stride, and names no node, so every layer that does the same
//! thing to the same tables gets the same step and the same result.
//!
//! Where the result would be too large, the bucket is split into *parts* that each take their own least. Invariant:
//! the parts' results add up to at most the true table, and to exactly that where no bucket below was split.

use std::ops::Range;

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::order::eliminate_all;
use crate::reduce::Reduced;

/// In [`Step::depends`], above a bit for each kind of memory: the table is only a lower bound.
pub(crate) const BOUNDED: u8 = 1 << 2;
/// A step may add up this many sums for each entry of the cap.
const WORK_PER_ENTRY: usize = 256;

/// The nodes that index a table, major first.
pub(crate) type Scope = SmallVec<[u32; 4]>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Input {
    /// One of the problem's tables or, counting on from those, the result of a step.
    pub(crate) table: usize,
    /// The stride along the eliminated node's options.
    pub(crate) stride: usize,
    /// The stride along each axis of the result; zero where this table lacks the axis.
    pub(crate) strides: SmallVec<[usize; 4]>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    /// The class whose costs and memory are charged here. Of a split bucket, only the first part has one.
    pub(crate) class: Option<usize>,
    pub(crate) options: usize,
    pub(crate) shape: SmallVec<[usize; 4]>,
    pub(crate) inputs: SmallVec<[Input; 3]>,
    /// Bit `k` is set if the result depends on the Lagrange multiplier of memory kind `k`; see also [`BOUNDED`].
    pub(crate) depends: u8,
}

/// One use of a step.
pub(crate) struct Part {
    pub(crate) step: usize,
    pub(crate) scope: Scope,
}

pub(crate) struct Schedule {
    /// Each comes after those that it reads.
    pub(crate) steps: Vec<Step>,
    pub(crate) parts: Vec<Part>,
    /// The nodes, first eliminated first.
    pub(crate) order: Vec<u32>,
    buckets: Vec<Range<usize>>,
}

impl Schedule {
    /// Plans with no table above `cap` entries, and lowers the cap until all tables together are within a few times
    /// the cap and the problem's own size.
    pub(crate) fn new(problem: &Reduced, mut cap: usize) -> Self {
        let given: usize = problem.tables.iter().map(|table| table.len()).sum();
        let room = 8 * cap + 4 * given;
        loop {
            let mut builder = Builder::new(problem, cap, if cap == 0 { usize::MAX } else { room });
            eliminate_all(&mut builder);
            if !builder.is_overfull() {
                return builder.schedule;
            }
            cap /= 8;
        }
    }

    pub(crate) fn is_bounded(&self) -> bool {
        self.parts.len() > self.order.len()
    }

    /// The size of the tables that each change of prices makes anew.
    pub(crate) fn priced_entries(&self) -> usize {
        let priced = self.steps.iter().filter(|step| step.depends & !BOUNDED != 0);
        priced.map(|step| step.shape.iter().product::<usize>()).sum()
    }

    pub(crate) fn bucket(&self, node: u32) -> &[Part] {
        &self.parts[self.buckets[node as usize].clone()]
    }

    /// All that the tables in a node's bucket depend on.
    pub(crate) fn depends(&self, node: u32) -> u8 {
        self.bucket(node).iter().fold(0, |depends, part| depends | self.steps[part.step].depends)
    }
}

/// A table that waits in the buckets of its scope for the first of them to be eliminated.
struct Factor {
    table: usize,
    scope: Scope,
    is_used: bool,
}

#[derive(Default)]
struct Pending {
    options: usize,
    /// Sorted.
    neighbours: SmallVec<[u32; 6]>,
    /// Used ones included.
    factors: SmallVec<[u32; 6]>,
    /// A sum of hashes of the node's class and its unused factors.
    signature: u64,
    /// All that the node's own options and its factors depend on.
    depends: u8,
}

/// A schedule in the making, and the graph of the nodes that remain.
pub(crate) struct Builder<'a> {
    problem: &'a Reduced,
    cap: usize,
    room: usize,
    entries: usize,
    class_depends: Vec<u8>,
    nodes: Vec<Pending>,
    factors: Vec<Factor>,
    known: HashMap<Step, usize>,
    schedule: Schedule,
}

impl<'a> Builder<'a> {
    fn new(problem: &'a Reduced, cap: usize, room: usize) -> Self {
        let spans = problem.classes.iter().map(|class| class.span());
        let class_depends: Vec<_> = spans.map(|span| u8::from(span[0] > 0) | u8::from(span[1] > 0) << 1).collect();
        let pending = |&class: &usize| Pending {
            options: problem.classes[class].choices.len(),
            signature: scramble(class, usize::MAX),
            depends: class_depends[class],
            ..Pending::default()
        };
        let nodes: Vec<_> = problem.class_of.iter().map(pending).collect();
        let count = nodes.len();
        let schedule = Schedule {
            steps: Vec::new(),
            parts: Vec::with_capacity(count),
            order: Vec::with_capacity(count),
            buckets: vec![0..0; count],
        };
        let factors = Vec::with_capacity(problem.links.len() + count);
        let mut builder =
            Self { problem, cap, room, entries: 0, class_depends, nodes, factors, known: HashMap::new(), schedule };
        for link in &problem.links {
            // A node with one option indexes nothing, so its edges tie nothing together.
            let ends = [link.from as u32, link.to as u32];
            let scope = match (builder.nodes[link.from].options, builder.nodes[link.to].options) {
                (_, 1) => &ends[..1],
                (1, _) => &ends[1..],
                _ => &ends[..],
            };
            builder.add_factor(link.table, Scope::from_slice(scope));
        }
        builder
    }

    pub(crate) fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn neighbours(&self, node: u32) -> &[u32] {
        &self.nodes[node as usize].neighbours
    }

    /// Equal for twins. A collision only changes the order.
    pub(crate) fn signature(&self, node: u32) -> u64 {
        self.nodes[node as usize].signature
    }

    pub(crate) fn is_memory_free(&self, node: u32) -> bool {
        self.nodes[node as usize].depends & !BOUNDED == 0
    }

    pub(crate) fn is_overfull(&self) -> bool {
        self.entries > self.room
    }

    /// The sums that it takes to eliminate a node into a table over `scope`, if the cap allows it.
    pub(crate) fn work(&self, node: u32, scope: &[u32]) -> Option<usize> {
        let entries = scope.iter().try_fold(1_usize, |entries, &axis| entries.checked_mul(self.options(axis)))?;
        let work = entries.checked_mul(self.options(node))?;
        (entries <= self.cap && work <= self.cap * WORK_PER_ENTRY).then_some(work)
    }

    pub(crate) fn eliminate(&mut self, node: u32) {
        let neighbours = std::mem::take(&mut self.nodes[node as usize].neighbours);
        let mut bucket = std::mem::take(&mut self.nodes[node as usize].factors);
        bucket.retain(|factor| !std::mem::replace(&mut self.factors[*factor as usize].is_used, true));
        for &factor in &bucket {
            let Factor { table, scope, .. } = &self.factors[factor as usize];
            for (axis, &member) in scope.iter().enumerate() {
                let signature = &mut self.nodes[member as usize].signature;
                *signature = signature.wrapping_sub(scramble(*table, axis));
            }
        }
        for &neighbour in &neighbours {
            let theirs = &mut self.nodes[neighbour as usize].neighbours;
            theirs.remove(theirs.partition_point(|&other| other < node));
        }
        // Twins must list their inputs alike, whichever order they arrived in.
        bucket.sort_unstable_by_key(|&factor| {
            let Factor { table, scope, .. } = &self.factors[factor as usize];
            (*table, scope.iter().position(|&member| member == node), factor)
        });

        let first_part = self.schedule.parts.len();
        let class = self.problem.class_of[node as usize];
        if neighbours.len() <= 1 || self.work(node, &neighbours).is_some() {
            self.add_part(node, Some(class), &bucket, 0);
        } else {
            let parts = self.split(node, &bucket);
            let bounded = if parts.len() > 1 { BOUNDED } else { 0 };
            for (index, part) in parts.iter().enumerate() {
                self.add_part(node, (index == 0).then_some(class), part, bounded);
            }
        }
        self.schedule.buckets[node as usize] = first_part..self.schedule.parts.len();
        self.schedule.order.push(node);
    }

    fn options(&self, node: u32) -> usize {
        self.nodes[node as usize].options
    }

    fn table_depends(&self, table: usize) -> u8 {
        table.checked_sub(self.problem.tables.len()).map_or(0, |step| self.schedule.steps[step].depends)
    }

    /// Adds to `scope` the nodes of a factor that it lacks, other than the one being eliminated.
    fn widen(&self, scope: &mut Scope, factor: u32, eliminated: u32) {
        for &member in &self.factors[factor as usize].scope {
            if member != eliminated && !scope.contains(&member) {
                scope.push(member);
            }
        }
    }

    /// Packs a bucket's factors into parts under the cap, each into the first part with room.
    ///
    /// Those that reach a hub go last, and so end up apart. Cutting a layer's tie to a hub loses little; cutting the
    /// chain would let each layer ignore the next.
    fn split(&self, node: u32, bucket: &[u32]) -> Vec<Vec<u32>> {
        let mut factors = bucket.to_vec();
        factors.sort_by_key(|&factor| {
            let scope = &self.factors[factor as usize].scope;
            let reaches_hub = scope.iter().any(|&member| member != node && self.problem.is_hub[member as usize]);
            (reaches_hub, std::cmp::Reverse(scope.len()))
        });
        let mut parts: Vec<(Scope, Vec<u32>)> = Vec::new();
        for factor in factors {
            let has_room = |(scope, _): &(Scope, _)| {
                let mut wider = scope.clone();
                self.widen(&mut wider, factor, node);
                wider.len() == scope.len() || self.work(node, &wider).is_some()
            };
            let part = parts.iter().position(has_room).unwrap_or(parts.len());
            if part == parts.len() {
                parts.push(Default::default());
            }
            self.widen(&mut parts[part].0, factor, node);
            parts[part].1.push(factor);
        }
        parts.into_iter().map(|(_, factors)| factors).collect()
    }

    fn add_part(&mut self, node: u32, class: Option<usize>, factors: &[u32], bounded: u8) {
        let mut scope = Scope::new();
        factors.iter().for_each(|&factor| self.widen(&mut scope, factor, node));
        let mut step = Step {
            class,
            options: self.options(node),
            shape: scope.iter().map(|&axis| self.options(axis)).collect(),
            inputs: SmallVec::new(),
            depends: bounded | class.map_or(0, |class| self.class_depends[class]),
        };
        for &factor in factors {
            let factor = &self.factors[factor as usize];
            let mut input = Input { table: factor.table, stride: 0, strides: SmallVec::from_elem(0, scope.len()) };
            let mut stride = 1;
            for member in factor.scope.iter().rev() {
                match scope.iter().position(|axis| axis == member) {
                    Some(axis) => input.strides[axis] = stride,
                    None => input.stride = stride,
                }
                stride *= self.options(*member);
            }
            step.depends |= self.table_depends(factor.table);
            step.inputs.push(input);
        }
        let step = *self.known.entry(step).or_insert_with_key(|step| {
            self.entries += step.shape.iter().product::<usize>();
            self.schedule.steps.push(step.clone());
            self.schedule.steps.len() - 1
        });
        self.add_factor(self.problem.tables.len() + step, scope.clone());
        self.schedule.parts.push(Part { step, scope });
    }

    fn add_factor(&mut self, table: usize, scope: Scope) {
        let depends = self.table_depends(table);
        for (axis, &member) in scope.iter().enumerate() {
            let pending = &mut self.nodes[member as usize];
            pending.factors.push(self.factors.len() as u32);
            pending.signature = pending.signature.wrapping_add(scramble(table, axis));
            pending.depends |= depends;
            for &other in scope.iter().filter(|&&other| other != member) {
                if let Err(at) = pending.neighbours.binary_search(&other) {
                    pending.neighbours.insert(at, other);
                }
            }
        }
        self.factors.push(Factor { table, scope, is_used: false });
    }
}

/// A hash that is the same on every machine, since the order of elimination depends on it.
fn scramble(item: usize, role: usize) -> u64 {
    let mixed = (((item as u64) << 8) | u64::from(role as u8)).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    mixed ^ (mixed >> 32)
}
