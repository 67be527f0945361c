//! What happens to one weight once its gradient is computed: accumulation, reduction and the update.
//!
//! | Stage | The gradient lasts | It is reduced | The update runs on |
//! |---|---|---|---|
//! | 0 | as computed, in terms | once a step | the whole weight |
//! | 1 | the same | once a step, into a shard | a shard, which is then gathered |
//! | 2 | as a shard | on every micro-batch | the same |
//! | 3 | as a shard | on every micro-batch | the shard that is stored |
//!
//! At stages 1 and 2, a 16-bit weight is gathered from its master as the next step's forward pass nears it, where
//! compute hides that. An f32 weight has no master to gather from later, so it is gathered right after the update.

use shardwright_ir::{Axis, Collective, DType, Layout, Move, Reduction, Route, Step, TensorType, Training, ValueId};

use crate::{Action, Instruction, Part, Program, Source, Trained, When, padded};

/// A vector of at most so many elements is small.
const SMALL: usize = 1 << 16;
/// A bucket of small gradients goes out once it has so many bytes, or at the end of the backward pass.
pub const BUCKET_BYTES: usize = 4 << 20;

/// Whether a weight is so small that its gradient should be all-reduced in a bucket with others.
pub fn is_bucketed(ty: &TensorType) -> bool {
    ty.dims() <= 1 && ty.elements() <= SMALL
}

/// A weight that is trained, or frozen. The passes fill this in, and the schedule emits from it.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub(super) value: ValueId,
    pub(super) name: String,
    /// The buffer that it lasts in.
    pub(super) stored: usize,
    /// The buffer of its gradient on one micro-batch, as the backward pass leaves it.
    pub(super) local: usize,
    /// From there to the layout of the optimizer's state.
    pub(super) reduce: Route,
    /// If so it has no gradient, and is only stored and gathered as its stage says.
    pub(super) is_frozen: bool,
    /// Whether the optimizer keeps an f32 copy.
    pub(super) master: bool,
    /// That copy's buffer, if the weight is gathered from it.
    pub(super) source: Option<usize>,
    pub(super) stage: u8,
    /// From the layout of the optimizer's state to the one that the weight is read in.
    pub(super) gather: Vec<Step>,
}

impl Weight {
    pub(super) fn is_reduced_once(&self) -> bool {
        self.stage < 2
    }

    fn reduces(&self) -> When {
        if self.is_reduced_once() { When::Last } else { When::Always }
    }

    /// The all-reduce that its gradient shares with others, if it is small.
    pub(super) fn bucket_step(&self, program: &Program) -> Option<&Step> {
        let finishes =
            |step: &&Step| step.kind == Move::Collective(Collective::AllReduce) && step.to.reduction().is_none();
        self.reduce.steps.first().filter(finishes).filter(|_| is_bucketed(&program.buffers[self.local].ty))
    }
}

/// Marks instructions as background work, on some of the micro-batches.
fn send(instructions: &mut [Instruction], when: When) {
    for instruction in instructions {
        instruction.background = true;
        instruction.when = when;
    }
}

/// The all-reduce that finishes a pending sum, if anything is pending.
pub(super) fn finish(layout: &Layout) -> Vec<Step> {
    let step = Step::new(Move::Collective(Collective::AllReduce), layout.pending().to_vec(), layout.resolved());
    layout.reduction().map(|_| step).into_iter().collect()
}

impl Program {
    /// The buffer whose terms are reduced: up to stage 1, the one that lasts.
    pub(super) fn terms(&mut self, weight: &Weight, training: Training) -> usize {
        let start = self.instructions.len();
        let terms = if weight.is_reduced_once() { self.keep(weight, weight.local, training) } else { weight.local };
        send(&mut self.instructions[start..], When::Always);
        terms
    }

    /// Makes a micro-batch's gradient last: as it is if there is only one, and otherwise summed in f32.
    fn keep(&mut self, weight: &Weight, gradient: usize, training: Training) -> usize {
        if training.accumulation == 1 {
            self.buffers[gradient].source = Some(Source::Gradient);
            return gradient;
        }
        let total = self.like(gradient, DType::F32, Some(Source::Gradient));
        self.emit(weight.value, Action::Accumulate { restart: true }, &[gradient], total)
    }

    /// Reduces a weight's `terms`, and returns the buffer that the update reads. `bucketed` holds them after the
    /// first step, if a bucket took that.
    pub(super) fn reduce(
        &mut self,
        weight: &Weight,
        terms: usize,
        bucketed: Option<usize>,
        training: Training,
    ) -> usize {
        let (start, steps) = (self.instructions.len(), &weight.reduce.steps[usize::from(bucketed.is_some())..]);
        let reduced = self.convert(weight.value, bucketed.unwrap_or(terms), steps, None);
        let gradient = if !weight.is_reduced_once() {
            self.keep(weight, reduced, training)
        } else if reduced == terms {
            terms
        } else {
            let home = self.view(terms, &self.buffers[terms].ty.clone(), weight.reduce.to());
            self.emit(weight.value, Action::Sum, &[reduced], home)
        };
        send(&mut self.instructions[start..], weight.reduces());
        gradient
    }

    /// All-reduces the terms of small weights as one flat buffer, and returns the buffer that the update reads of each.
    /// They must agree in their axes, their type and how often they are reduced.
    pub(super) fn reduce_bucket(
        &mut self,
        members: &[(&Weight, usize)],
        axes: &[Axis],
        training: Training,
    ) -> Vec<usize> {
        let (start, (first, dtype)) = (self.instructions.len(), (members[0].0, self.buffers[members[0].1].ty.dtype()));
        let size = |terms: usize| padded(self.buffers[terms].layout.local_bytes(&self.buffers[terms].ty, &[])) as usize;
        let sizes: Vec<usize> = members.iter().map(|member| size(member.1)).collect();
        let bytes: usize = sizes.iter().sum();
        let (Ok(flat), Ok(pending)) = (
            TensorType::new(dtype, [bytes / dtype.bytes()]),
            Layout::replicated().with_pending(Reduction::Sum, axes.iter().map(|axis| axis.whole())),
        ) else {
            unreachable!("a bucket is small, and its axes come from a checked all-reduce")
        };
        let bucket = self.buffer(&flat, &pending, None);
        let place = |program: &mut Self, bucket: usize, member: usize, finished: bool| {
            let (ty, layout) =
                (program.buffers[members[member].1].ty.clone(), program.buffers[members[member].1].layout.clone());
            let view = program.view(bucket, &ty, &if finished { layout.resolved() } else { layout });
            program.buffers[view].within = sizes[..member].iter().sum();
            view
        };
        for (index, &(weight, terms)) in members.iter().enumerate() {
            let view = place(self, bucket, index, false);
            self.emit(weight.value, Action::Sum, &[terms], view);
        }
        let reduced = self.convert(first.value, bucket, &finish(&pending), None);
        send(&mut self.instructions[start..], first.reduces());
        let rest = |(index, &(weight, terms))| {
            let view = place(self, reduced, index, true);
            self.reduce(weight, terms, Some(view), training)
        };
        members.iter().enumerate().map(rest).collect()
    }

    /// Updates a weight, and returns its buffers and the shard that must then be gathered, if any.
    pub(super) fn update(
        &mut self,
        weight: &Weight,
        gradient: usize,
        squares: usize,
        training: Training,
    ) -> (Trained, Option<usize>) {
        let Weight { value, stored, ref name, .. } = *weight;
        let in_place = matches!(weight.stage, 0 | 3);
        let slice = || Step::new(Move::Slice, self.mesh.axes().collect(), weight.reduce.to().clone());
        let slice = (!in_place && !weight.master).then(slice).map(|slice| self.convert(value, stored, &[slice], None));
        let new_master = || weight.master.then(|| self.like(gradient, DType::F32, Some(Source::Master(name.clone()))));
        let (master, copy) = (weight.source.or_else(new_master), weight.master && in_place);
        let Training { optimizer, .. } = training;
        let moments: Vec<usize> =
            (0..optimizer.moments()).map(|_| self.like(gradient, DType::F32, Some(Source::Moment))).collect();
        let outputs = [&[master.or(slice).unwrap_or(stored)], &moments[..], copy.then_some(stored).as_slice()].concat();
        self.push(value, Action::Update { optimizer, copy }, &[gradient, squares], &outputs);
        (Trained { name: name.clone(), weight: master.unwrap_or(stored), gradient, moments }, slice)
    }

    /// At stages 1 and 2, gives a 16-bit weight its master, and refreshes the weight from it on a step's first
    /// micro-batch.
    pub(super) fn refresh(&mut self, weight: &mut Weight) {
        if !weight.master || !matches!(weight.stage, 1 | 2) {
            return;
        }
        let (start, ty) = (self.instructions.len(), self.buffers[weight.stored].ty.clone());
        let master =
            self.buffer(&ty.with_dtype(DType::F32), weight.reduce.to(), Some(Source::Master(weight.name.clone())));
        let rounded = self.cast(weight.value, master, ty.dtype());
        self.buffers[rounded].cold = true;
        self.convert(weight.value, rounded, &weight.gather, Some(weight.stored));
        send(&mut self.instructions[start..], When::First);
        weight.source = Some(master);
    }

    /// Gathers a weight's shards into a buffer, or into a new one.
    pub(super) fn gather(&mut self, weight: &Weight, shard: usize, into: Option<usize>) -> usize {
        let start = self.instructions.len();
        let whole = self.convert(weight.value, shard, &weight.gather, into);
        send(&mut self.instructions[start..], When::Always);
        whole
    }

    /// The scalar that the gradients' squares are added to.
    pub(super) fn squares(&mut self, scalar: &TensorType) -> usize {
        let terms = Layout::replicated().with_pending(Reduction::Sum, self.mesh.axes()).unwrap_or_default();
        self.buffer(scalar, &terms, None)
    }

    /// Marks the instructions from `start` on as the update's.
    pub(super) fn mark_update(&mut self, start: usize) {
        self.instructions[start..].iter_mut().for_each(|one| (one.part, one.when) = (Part::Update, When::Last));
    }
}
