//! The ranks' files: from whole weights to shards, and back.
//!
//! A shard keeps its elements in the order that they have in the whole weight. So one pass over a weight, front to
//! back and a block at a time, can append to every rank's file, however the weight is split.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use shardwright_base::Error;
use shardwright_ir::{self as ir, DType, Shape, Shard, Tensor, ValueId, Weights};
use shardwright_models::Checkpoint;
use shardwright_planner::Planned;

use super::manifest::{AGAIN, Entry, damaged, rank_file};
use crate::tensors::{Writer, read_whole};

/// The elements of a weight that are in memory at once.
const BLOCK: usize = 1 << 20;
/// The files that are open at once, well within a process's usual limit. More ranks take more passes.
const OPEN_FILES: usize = 128;

/// One rank's part of a weight.
#[derive(Debug)]
struct Part {
    shard: Shard,
    whole: Shape,
    local: Shape,
}

impl Part {
    /// A rank of another pipeline stage has none.
    fn new(planned: &Planned, weight: ValueId, rank: usize) -> Option<Self> {
        let program = &planned.program;
        let (ty, layout) = (planned.graph.ty(weight), planned.plan.node(weight).stored());
        let shard = layout.shard(ty, program.mesh(), program.position_of(rank));
        let is_held = planned.plan.stage_holds(program.stage_of_rank(rank), &planned.graph, weight);
        is_held.then(|| Self { whole: ty.shape(&[]), local: shard.shape(), shard })
    }

    /// From an element of the whole weight on: its place in the shard if it is held, and a number of elements that
    /// are all held in a row, or all not.
    fn run_at(&self, index: usize) -> (Option<usize>, usize) {
        // The elements in one step of the current dim, in the weight and in the shard.
        let (mut step, mut local_step) = (self.whole.iter().product::<usize>(), self.local.iter().product::<usize>());
        let (mut place, mut rest) = (0, index);
        if local_step == 0 {
            return (None, step - index);
        }
        let mut length = step;
        for (dim, (&size, &held)) in self.whole.iter().zip(&self.local).enumerate() {
            if step == local_step {
                break;
            }
            (step, local_step) = (step / size, local_step / held);
            let (at, ranges) = (rest / step, self.shard.ranges(dim));
            let (before, after) = ranges.split_at(ranges.partition_point(|range| range.end <= at));
            let Some(range) = after.first().filter(|range| range.start <= at) else {
                return (None, after.first().map_or(size, |next| next.start) * step - rest);
            };
            place += (before.iter().map(ExactSizeIterator::len).sum::<usize>() + at - range.start) * local_step;
            (length, rest) = ((range.end - at) * step, rest % step);
        }
        (Some(place + rest), length - rest)
    }
}

/// Writes every rank's file into a folder. A failure of the weights themselves comes as an [`Error`] inside.
pub(super) fn write(planned: &Planned, weights: &dyn Weights, folder: &Path) -> io::Result<BTreeMap<String, Entry>> {
    let graph = &planned.graph;
    let mut order: Vec<ValueId> = graph.parameters().collect();
    // The widest first, so that every tensor is aligned.
    order.sort_by_key(|&weight| std::cmp::Reverse(graph.ty(weight).dtype().bytes()));
    let (ranks, mut entries) = ((0..planned.program.ranks()).collect::<Vec<_>>(), BTreeMap::new());
    for ranks in ranks.chunks(OPEN_FILES) {
        let create = |&rank: &usize| {
            let shard = |&weight: &ValueId| {
                Some((
                    graph.node(weight).path(),
                    graph.ty(weight).dtype(),
                    Part::new(planned, weight, rank)?.local.to_vec(),
                ))
            };
            Writer::create(&folder.join(rank_file(rank)), order.iter().filter_map(shard))
        };
        let mut files = ranks.iter().map(create).collect::<io::Result<Vec<_>>>()?;
        for &weight in &order {
            let parts: Vec<Option<Part>> = ranks.iter().map(|&rank| Part::new(planned, weight, rank)).collect();
            let (node, elements) = (graph.node(weight), graph.ty(weight).elements());
            for start in (0..elements).step_by(BLOCK) {
                let block = read_block(weights, node, start, BLOCK.min(elements - start));
                let block = block.map_err(|error| io::Error::other(Error::from(error)))?;
                for (part, file) in parts.iter().zip(&mut files) {
                    part.iter().try_for_each(|part| append(part, &block, start, file))?;
                }
            }
        }
        for (&rank, file) in ranks.iter().zip(files) {
            entries.insert(rank_file(rank), Entry { bytes: file.bytes(), sha256: file.finish()? });
        }
    }
    Ok(entries)
}

/// Elements of a weight, in the type that the graph holds it in.
fn read_block(weights: &dyn Weights, node: &ir::Node, start: usize, count: usize) -> Result<Tensor, ir::Error> {
    let (name, ty) = (node.path(), node.ty());
    let (stored, shape) = weights.describe(name)?;
    if shape[..] != ty.shape(&[])[..] || stored != ty.dtype() && !(stored.is_float() && ty.dtype().is_float()) {
        return Err(ir::Error::new(format!("the weight `{name}` is {stored}{shape:?}, but the graph needs {ty}")));
    }
    let mut block = Tensor::zeros(stored, &[count])?;
    weights.read(name, start, block.bytes_mut())?;
    if stored == ty.dtype() { Ok(block) } else { block.cast(ty.dtype()) }
}

/// Appends what a rank holds of a block, which starts at this element of its weight.
fn append(part: &Part, block: &Tensor, start: usize, file: &mut Writer) -> io::Result<()> {
    let (width, mut done) = (block.dtype().bytes(), 0);
    while done < block.elements() {
        let (place, length) = part.run_at(start + done);
        let end = block.elements().min(done + length);
        if place.is_some() {
            file.append(&block.bytes()[done * width..end * width])?;
        }
        done = end;
    }
    Ok(())
}

/// The files of some ranks, seen as whole weights. Reading an element that none of them holds is an error.
#[derive(Debug)]
pub struct Shards {
    files: Vec<Checkpoint>,
    /// Each weight's type and shape, and its part in each of the files.
    weights: HashMap<String, Spread>,
}

type Spread = (DType, Vec<usize>, Vec<Option<Part>>);

impl Shards {
    /// Opens each rank's file, which must hold exactly that rank's shards.
    pub(super) fn open(planned: &Planned, paths: &[(usize, PathBuf)]) -> Result<Self, Error> {
        let open = |path| Checkpoint::open_file(path).map_err(|error| Error::from(error).help(AGAIN));
        let files = paths.iter().map(|(_, path)| open(path)).collect::<Result<Vec<_>, _>>()?;
        let mut weights = HashMap::new();
        for weight in planned.graph.parameters() {
            let (name, ty) = (planned.graph.node(weight).path(), planned.graph.ty(weight));
            let parts: Vec<Option<Part>> = paths.iter().map(|&(rank, _)| Part::new(planned, weight, rank)).collect();
            for ((part, file), (_, path)) in parts.iter().zip(&files).zip(paths) {
                let Some(part) = part else { continue };
                if file.describe(name).ok() != Some((ty.dtype(), part.local.to_vec())) {
                    return Err(damaged(path, format!("it has no `{name}` of {}{:?}", ty.dtype(), part.local)));
                }
            }
            weights.insert(name.to_owned(), (ty.dtype(), ty.shape(&[]).to_vec(), parts));
        }
        for (position, (file, (_, path))) in files.iter().zip(paths).enumerate() {
            let is_its_own = |name: &str| weights.get(name).is_some_and(|(_, _, parts)| parts[position].is_some());
            if let Some(name) = file.names().into_iter().find(|name| !is_its_own(name)) {
                return Err(damaged(path, format!("it has `{name}`, which the program lacks")));
            }
        }
        Ok(Self { files, weights })
    }

    /// The names of the weights, sorted.
    pub fn names(&self) -> Vec<&str> {
        self.files[0].names()
    }

    /// The bytes of the first rank's shards of all the weights.
    pub fn first_rank_bytes(&self) -> u64 {
        let bytes = |(dtype, _, parts): &Spread| Some((parts[0].as_ref()?.shard.elements() * dtype.bytes()) as u64);
        self.weights.values().filter_map(bytes).sum()
    }

    /// The indices that the first rank holds of a weight, and those elements.
    pub fn first_rank_shard(&self, name: &str) -> Result<(&Shard, Tensor), Error> {
        let elements = read_whole(&self.files[0], name)?;
        let part = self.weight(name)?.2[0].as_ref();
        Ok((&part.ok_or_else(|| Error::bad(format!("`{name}` is on another pipeline stage")))?.shard, elements))
    }

    fn weight(&self, name: &str) -> Result<&Spread, ir::Error> {
        self.weights.get(name).ok_or_else(|| ir::Error::new(format!("there is no weight named `{name}`")))
    }
}

impl Weights for Shards {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), ir::Error> {
        self.weight(name).map(|(dtype, shape, _)| (*dtype, shape.clone()))
    }

    fn read(&self, name: &str, mut start: usize, mut out: &mut [u8]) -> Result<(), ir::Error> {
        let (dtype, shape, parts) = self.weight(name)?;
        if start.saturating_add(out.len().div_ceil(dtype.bytes())) > shape.iter().product() {
            return Err(ir::Error::new(format!("a read goes past the end of `{name}`")));
        }
        while !out.is_empty() {
            let held = parts.iter().zip(&self.files).find_map(|(part, file)| {
                let (place, length) = part.as_ref()?.run_at(start);
                Some((file, place?, length))
            });
            let (file, place, length) =
                held.ok_or_else(|| ir::Error::new(format!("element {start} of `{name}` is in another rank's file")))?;
            let (now, later) = out.split_at_mut(out.len().min(length * dtype.bytes()));
            file.read(name, place, now)?;
            (start, out) = (start + length, later);
        }
        Ok(())
    }
}
