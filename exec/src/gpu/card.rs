//! One rank's memory and streams on its GPU, and a run on them.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use shardwright_cuda::kernels::{self, Address, FAULT_BYTES, Launch, Script, Step, Tiling, WORKSPACE_BYTES};
use shardwright_cuda::{Blas, Event, Gpu, Memory, Stream};
use shardwright_ir::{Error, Op};
use shardwright_passes::{Action, Instruction, Program};

use super::courier::Courier;
use super::replay::Replay;
use super::status::SharedStatus;
use super::tasks::{Origin, Task, Tasks, Work};
use super::{Lanes, PROGRESS_EVERY, Peers};
use crate::error::Halt;
use crate::likeliest::Likeliest;
use crate::load::Slice;
use crate::panics::panicked;
use crate::rank::{Device, Frame, Slot};
use crate::wait::Patience;

/// The most of a weight that is in the host's memory at a time.
const UPLOAD_BYTES: usize = 16 << 20;
/// What the driver aligns an allocation to.
const ALIGNMENT: usize = 256;

pub(super) struct Card {
    rank: usize,
    gpu: &'static Gpu,
    /// The workspace, the record of a fault, the program's buffers, and then its constants.
    memory: Memory,
    streams: Lanes<Arc<Stream>>,
    blas: Blas,
    /// Where the main stream was as the latest batch of background work began, and the end of each batch.
    fork: Event,
    ends: Vec<Event>,
    tasks: Tasks,
    /// The kernels for tensor cores that have passed their trial.
    tilings: Vec<Tiling>,
    replay: Replay,
    /// For bytes on their way to or from the GPU. Words, so that it is aligned for any element.
    staging: Vec<u64>,
    status: Arc<SharedStatus>,
    patience: Patience,
}

impl Card {
    const RECORD: usize = WORKSPACE_BYTES;
    const BUFFERS: usize = Self::RECORD + ALIGNMENT;

    pub(super) fn load<'a>(
        (program, rank, frame): (&Program, usize, &Frame),
        streams: Lanes<Arc<Stream>>,
        slices: impl Iterator<Item = (usize, Slice<'a>)>,
        status: &Arc<SharedStatus>,
    ) -> Result<Self, Error> {
        let gpu = streams[0].gpu();
        let stage = program.stage_of_rank(rank);
        let planned = program.memory_of(stage);
        let mut literals = Vec::new();
        let mut bytes = Self::BUFFERS + (planned.peak as usize).next_multiple_of(ALIGNMENT);
        for index in program.instructions_of(stage) {
            if let Action::Compute(Op::Constant(literal)) = &program.instructions()[index].action {
                literals.push((index, bytes, literal.tensor().bytes()));
                bytes += literal.tensor().bytes().len().next_multiple_of(ALIGNMENT);
            }
        }
        let memory = gpu.allocate(bytes)?;

        let at = |offset: usize| memory.address() + offset as Address;
        let addresses: BTreeMap<usize, Address> = literals.iter().map(|literal| (literal.0, at(literal.1))).collect();
        let tasks = Tasks::new(program, rank, at(Self::BUFFERS), addresses)?;
        let ends = tasks.all.iter().filter(|task| matches!(task.work, Work::End(_))).map(|_| Event::new(gpu));
        let mut card = Self {
            rank,
            gpu,
            blas: Blas::new(streams[0].clone())?,
            fork: Event::new(gpu)?,
            ends: ends.collect::<Result<_, _>>()?,
            tilings: Vec::new(),
            replay: Replay::new(program, status.job.is_some()),
            staging: Vec::new(),
            status: status.clone(),
            patience: Patience::new(program.ranks()),
            memory,
            streams,
            tasks,
        };
        for candidates in tilings_of(program, stage) {
            let trains = program.training().is_some();
            for tiling in candidates {
                if shardwright_cuda::trusts(&card.streams[0], [card.at(0), card.at(Self::RECORD)], tiling, trains)? {
                    card.tilings.push(tiling);
                    break;
                }
            }
        }
        // A kernel that does not compile is found out before the weights are read.
        card.resize(frame)?;
        let (stream, mut room) = (&card.streams[0], vec![0u64; UPLOAD_BYTES / 8]);
        stream.zero(card.at(Self::RECORD), ALIGNMENT + (planned.peak - planned.arena) as usize)?;
        stream.synchronize()?;
        literals.iter().try_for_each(|&(_, offset, bytes)| stream.upload(bytes, card.at(offset)))?;
        for (buffer, slice) in slices {
            let mut next = Self::BUFFERS + frame.slots[buffer].offset;
            slice.stream(bytemuck::cast_slice_mut(&mut room), &mut |bytes| {
                next += bytes.len();
                stream.upload(bytes, card.at(next - bytes.len()))
            })?;
        }
        Ok(card)
    }

    pub(super) fn joined(self, peers: Box<dyn Peers>, courier: Box<dyn Courier>) -> Joined {
        Joined { parts: Some(Parts { peers, courier, card: self }) }
    }

    /// Where the offsets of its buffers count from.
    pub(super) fn buffers(&self) -> Address {
        self.at(Self::BUFFERS)
    }

    fn at(&self, offset: usize) -> Address {
        self.memory.address() + offset as Address
    }

    /// Loading a kernel may wait for the whole GPU, and so for a collective. Here none is under way.
    fn resize(&mut self, frame: &Frame) -> Result<(), Error> {
        self.replay.forget();
        self.tasks.resize(frame, self.script())?;
        let section = self.tasks.of(&frame.section);
        let mut modules = BTreeSet::new();
        for task in &self.tasks.all[section.clone()] {
            if let Work::Launches { launches, .. } = &task.work {
                modules.extend(launches.iter().filter_map(Launch::kernel).map(|kernel| kernel.module));
            }
        }
        self.gpu.prepare(&Vec::from_iter(modules));
        for task in &mut self.tasks.all[section] {
            if let Work::Launches { launches, functions, .. } = &mut task.work {
                let kernels = launches.iter().filter_map(Launch::kernel);
                *functions =
                    kernels.map(|kernel| self.gpu.function(kernel.module, kernel.name)).collect::<Result<_, _>>()?;
            }
        }
        Ok(())
    }

    fn script(&self) -> Script {
        Script::new(self.at(0), self.at(Self::RECORD)).with_tilings(&self.tilings)
    }

    /// Records the next run as a graph, if that is due. After any error on any rank, all go on with plain launches: NCCL needs
    /// a collective to be in a graph on all its ranks or on none.
    fn record(&mut self, frame: &Frame, peers: &mut dyn Peers, courier: &mut dyn Courier) {
        if !matches!(self.replay, Replay::Due) {
            return;
        }
        let recorded = if Replay::is_turned_off() {
            Err(Error::new("graphs are turned off"))
        } else {
            let recorded = self.streams[0].clone().capture(|| self.issue(frame, peers, courier));
            recorded.map_err(|halt| Replay::warn(self.gpu, halt))
        };
        let agreed = match self.status.job {
            Some(job) => job.settle("graph", recorded).ok(),
            None => recorded.ok(),
        };
        self.replay = agreed.map_or(Replay::Never, |(graph, received)| Replay::Ready(graph, received));
    }

    /// Starts a run: as a graph, if there is one that launches.
    fn start(&mut self, frame: &Frame, peers: &mut dyn Peers, courier: &mut dyn Courier) -> Result<u64, Halt> {
        match &self.replay {
            Replay::Ready(graph, received) => match self.streams[0].replay(graph) {
                Ok(()) => return Ok(*received),
                // Its peers have launched theirs.
                Err(error) if self.status.job.is_some() => return Err(error.into()),
                Err(error) => {
                    Replay::warn(self.gpu, error.into());
                    self.replay = Replay::Never;
                }
            },
            Replay::AfterNextRun => self.replay = Replay::Due,
            Replay::Never | Replay::Due => {}
        }
        self.issue(frame, peers, courier)
    }

    /// Puts a whole run on the streams, and returns the bytes that it takes from other ranks.
    fn issue(&mut self, frame: &Frame, peers: &mut dyn Peers, courier: &mut dyn Courier) -> Result<u64, Halt> {
        let key = |node: usize| frame.micro_batch.map_or(0, |micro_batch| micro_batch.key.with(node as u64).0);
        let step = frame.micro_batch.map(|micro_batch| Step {
            micro_batch: micro_batch.index,
            earlier: &frame.earlier,
            seed: micro_batch.seed,
            key: &key,
            rule: gpu_rule(micro_batch.rule),
        });
        let (mut received, mut issued) = (0, 0);
        let tasks = self.tasks.of(&frame.section);
        for Task { work, lane, .. } in self.tasks.all[tasks].iter_mut().filter(|task| frame.includes(task.when)) {
            let stream = &self.streams[*lane];
            match work {
                Work::Launches { of, launches, functions } => {
                    let mut functions = functions.iter();
                    if *lane == 0 && matches!(of, Origin::Kernels(..)) {
                        issued += 1;
                        (issued % PROGRESS_EVERY == 0).then(|| peers.mark_progress(stream)).transpose()?;
                    }
                    for launch in launches {
                        match launch {
                            Launch::Kernel(kernel) => {
                                step.iter().for_each(|step| kernel.patch(step));
                                stream.launch(functions.next().expect("a resize loads every kernel"), kernel)?;
                            }
                            Launch::Gemm(gemm) => self.blas.gemm(gemm)?,
                        }
                    }
                }
                Work::Exchange(trades) => {
                    self.status.check()?;
                    peers.exchange(*lane, stream, trades)?;
                    received += trades.iter().map(|trade| trade.remote.bytes_taken(self.rank)).sum::<u64>();
                }
                Work::Send(message) => courier.send(stream, message)?,
                Work::Receive(message) => {
                    courier.receive(stream, message)?;
                    received += message.bytes();
                }
                Work::Fork => self.streams[0].record(&self.fork).and_then(|()| stream.wait_for(&self.fork))?,
                Work::End(batch) => stream.record(&self.ends[*batch])?,
                Work::Join(batch) => stream.wait_for(&self.ends[*batch])?,
            }
        }
        Ok(received)
    }

    /// Waits until all streams are idle, or it is time to give up. Returns whether they are.
    fn drain(&self, gives_up: impl Fn() -> bool) -> Result<bool, Error> {
        let is_idle = || self.streams.iter().try_fold(true, |all, stream| Ok(all & stream.is_idle()?));
        self.patience.until(|| is_idle() != Ok(false) || gives_up());
        is_idle()
    }

    /// The bad input that the last run met, if any.
    fn fault(&self) -> Result<Option<Error>, Error> {
        let mut record = [0; FAULT_BYTES];
        self.streams[0].download(self.at(Self::RECORD), &mut record)?;
        let Some((instruction, error)) = kernels::fault(&record) else { return Ok(None) };
        self.streams[0].upload(&[0; FAULT_BYTES], self.at(Self::RECORD))?;
        Ok(Some(error.within(self.tasks.describe(instruction))))
    }

    /// A buffer's address, the main stream, and as many bytes on the host.
    fn staged(&mut self, slot: &Slot) -> Result<(Address, &Stream, &mut [u8]), Error> {
        self.status.check_usable()?;
        let address = self.at(Self::BUFFERS + slot.offset);
        self.staging.resize(self.staging.len().max(slot.length.div_ceil(8)), 0);
        Ok((address, &self.streams[0], &mut bytemuck::cast_slice_mut(&mut self.staging)[..slot.length]))
    }
}

/// For each kind of attention that a stage has, the tilings that could take it, the fastest first.
fn tilings_of(program: &Program, stage: usize) -> BTreeSet<Vec<Tiling>> {
    let of_instruction = |instruction: &Instruction| match &instruction.action {
        Action::Compute(op @ (Op::Attention { .. } | Op::WindowAttention { .. })) | Action::AttendBlock { op, .. } => {
            let [queries, values] = [0, 2].map(|input| &program.buffers()[instruction.inputs[input]].ty);
            let widths = [queries, values].map(|ty| ty.sizes()[ty.dims() - 1].bound());
            Some(Tiling::candidates(queries.dtype(), widths, op.attention_variant().cap.is_some()).collect())
        }
        _ => None,
    };
    program.instructions()[program.instructions_of(stage)].iter().filter_map(of_instruction).collect()
}

/// A card with its peers.
pub(super) struct Joined {
    /// Until it is dropped.
    parts: Option<Parts>,
}

/// The card is dropped last, since the others may still use its memory.
struct Parts {
    peers: Box<dyn Peers>,
    courier: Box<dyn Courier>,
    card: Card,
}

impl Joined {
    fn parts(&mut self) -> &mut Parts {
        self.parts.as_mut().expect("they are taken only as it is dropped")
    }
}

impl Device for Joined {
    fn resize(&mut self, frame: &Frame) -> Result<(), Error> {
        let card = &mut self.parts().card;
        card.status.check_usable()?;
        card.resize(frame)
    }

    fn write(&mut self, slot: &Slot, fill: &dyn Fn(&mut [u8])) -> Result<(), Error> {
        let (address, stream, bytes) = self.parts().card.staged(slot)?;
        fill(bytes);
        stream.upload(bytes, address)
    }

    fn read(&mut self, slot: &Slot) -> Result<&[u8], Error> {
        let (address, stream, bytes) = self.parts().card.staged(slot)?;
        stream.download(address, bytes).map(|()| &*bytes)
    }

    fn likeliest(&mut self, slot: &Slot, rows: usize) -> Result<Vec<Likeliest>, Error> {
        let card = &self.parts().card;
        card.status.check_usable()?;
        let mut script = card.script();
        let shape = [rows, slot.length / slot.dtype.bytes() / rows];
        let found = script.likeliest(card.at(Card::BUFFERS + slot.offset), slot.dtype, shape);
        let (found, parts) =
            found.ok_or_else(|| Error::new(format!("a batch of {rows} is too large to decode on a GPU")))?;
        for kernel in script.take().iter().filter_map(Launch::kernel) {
            card.streams[0].launch(card.gpu.function(kernel.module, kernel.name)?, kernel)?;
        }
        let mut bytes = vec![[0; 8]; rows * parts];
        card.streams[0].download(found, bytes.as_flattened_mut())?;
        let of_row = |parts: &[[u8; 8]]| parts.iter().map(Likeliest::from_bytes).fold(Likeliest::NONE, Likeliest::or);
        Ok(bytes.chunks(parts).map(of_row).collect())
    }

    fn run(&mut self, frame: &Frame) -> Result<u64, Halt> {
        let Parts { peers, courier, card } = self.parts();
        let (status, rank) = (card.status.clone(), card.rank);
        let _watching = status.job.map(|job| job.watching());
        // A rank that is running marks its progress with events, which a graph cannot hold.
        card.record(frame, &mut **peers, &mut **courier);
        status.set_running(true);
        peers.set_running(true);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let received = card.start(frame, &mut **peers, &mut **courier)?;
            card.drain(|| status.check().is_err())?;
            // An aborted collective ends as if it were done.
            status.check()?;
            Ok((received, card.fault()?))
        }));
        peers.set_running(false);
        status.set_running(false);
        match outcome.unwrap_or_else(|panic| Err(panicked(&*panic).into())) {
            Ok((received, None)) => Ok(received),
            Ok((_, Some(bad_input))) => Err(Halt::Failed(bad_input)),
            Err(Halt::Failed(cause)) => Err(status.pass(rank, cause.within(card.gpu))),
            // A peer has met bad input, at the end of a run whose last collective this rank had not yet issued.
            Err(Halt::Aborted) if status.check().is_ok() => card
                .drain(|| false)
                .and_then(|_| card.fault())
                .map_or_else(|cause| Err(status.pass(rank, cause)), |_| Err(Halt::Aborted)),
            Err(halt) => status.check().and(Err(halt)),
        }
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        let Some(mut parts) = self.parts.take() else { return };
        // Freeing waits for all of a GPU's work, so after a failure the memory is left to the end of the process.
        if parts.card.status.check().is_err() {
            parts.card.status.close();
            std::mem::forget(parts);
        } else {
            // NCCL does not close a communicator while a graph has its work.
            parts.card.replay = Replay::Never;
        }
    }
}

fn gpu_rule(rule: shardwright_cpu::Rule) -> shardwright_cuda::kernels::Rule {
    let shardwright_cpu::Rule { learning_rate, betas, epsilon, weight_decay, clip, loss_scale, corrections } = rule;
    shardwright_cuda::kernels::Rule { learning_rate, betas, epsilon, weight_decay, clip, loss_scale, corrections }
}
