//! NCCL: communicators, and groups of operations on them.

mod exchange;
mod reduce;
mod wire;

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};
use std::mem::MaybeUninit;

pub(crate) use self::exchange::Exchange;
use self::exchange::Operation;
use self::reduce::{REDUCTIONS, WIDTHS};
use self::wire::{Kind, Terms, Wire};
use crate::failure::{Code, Failure, Out, Result, give, require};
use crate::machine::{Handle, Machine, call};
use crate::streams::Work;

const UNHANDLED_CUDA_ERROR: Code = 1;
const SYSTEM_ERROR: Code = 2;
pub(crate) const INVALID_ARGUMENT: Code = 4;
pub(crate) const INVALID_USAGE: Code = 5;
const REMOTE_ERROR: Code = 6;
const IN_PROGRESS: Code = 7;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Id([u8; 128]);

pub(crate) struct Communicator {
    gpu: usize,
    wire: Wire,
    /// The stream of all its work so far, and where each operation that has not begun ends.
    stream: Option<Handle>,
    pub(crate) pending: std::collections::VecDeque<crate::streams::Mark>,
    /// Whether its calls wait. If not, a group reaches its stream only once the caller has asked after it.
    is_blocking: bool,
    in_progress: Option<(Handle, Exchange)>,
    is_stuck: bool,
    error: Code,
}

thread_local! {
    /// How deep in groups this thread is, and their operations with the stream of each.
    static GROUP: RefCell<(usize, Vec<(Operation, Handle)>)> = const { RefCell::new((0, Vec::new())) };
}

impl Machine {
    fn communicator_mut(&mut self, handle: Handle) -> &mut Communicator {
        self.communicators.get_mut(&handle).expect("it was there when the step began")
    }

    fn communicator(&mut self, handle: Handle) -> Result<&mut Communicator> {
        let found = self.communicators.get_mut(&handle);
        found.ok_or_else(|| Failure::misuse(INVALID_ARGUMENT, "the communicator was never made, or has been closed"))
    }

    /// Lets the work run that a peer has begun to wait for, as it would on a GPU whose host is busy.
    pub(crate) fn answer_peers(&mut self) {
        for handle in self.communicators.keys().copied().collect::<Vec<_>>() {
            while self.communicators[&handle].pending.front().is_some_and(|&mark| self.is_done(mark)) {
                self.communicator_mut(handle).pending.pop_front();
            }
            let Communicator { wire, pending, .. } = self.communicator_mut(handle);
            if let Some(&next) = pending.front() {
                wire.poll();
                wire.inboxes.iter().any(|inbox| !inbox.is_empty()).then(|| self.want(next));
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: Code) -> *const c_char {
    match code {
        UNHANDLED_CUDA_ERROR => c"unhandled cuda error",
        SYSTEM_ERROR => c"unhandled system error",
        INVALID_ARGUMENT => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"remote process exited or there was a network error",
        _ => c"unknown result code",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: Handle) -> *const c_char {
    c"".as_ptr()
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclGetUniqueId(out: Out<Id>) -> Code {
    call("ncclGetUniqueId", |machine| {
        let number = RandomState::new().hash_one((std::process::id(), machine.new_handle())) | 1;
        give(out, Id(bytemuck::cast([number; 16])), INVALID_ARGUMENT)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(out: Out<c_int>) -> Code {
    call("ncclGetVersion", |_| give(out, 22_705, INVALID_ARGUMENT))
}

/// The start of `ncclConfig_t`.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(out: Out<Handle>, ranks: c_int, id: Id, rank: c_int, config: &Config) -> Code {
    let mut handle = MaybeUninit::new(0);
    let joined = ncclCommInitRank(Some(&mut handle), ranks, id, rank);
    if joined != 0 {
        return joined;
    }
    call("ncclCommInitRankConfig", |machine| {
        let is_initialised =
            config.magic == 0xcafe_beef && config.size >= size_of::<Config>() && config.version >= 21_400;
        require!(is_initialised, INVALID_ARGUMENT, "the config was not made by NCCL_CONFIG_INITIALIZER");
        // SAFETY: it had a value from the start.
        let handle = unsafe { handle.assume_init() };
        machine.communicator(handle)?.is_blocking = config.blocking != 0;
        give(out, handle, INVALID_ARGUMENT)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(communicator: Handle) -> Code {
    call("ncclCommDestroy", |machine| {
        let uses_it = |work: &Work| matches!(work, Work::Exchange(exchange) if exchange.communicator == communicator);
        let is_in_a_graph = machine.graphs.values().any(|graph| graph.work.iter().any(uses_it));
        require!(!is_in_a_graph, INVALID_USAGE, "a graph still has its work, and NCCL would wait for ever");
        let pending = Vec::from(machine.communicator(communicator)?.pending.clone());
        machine.finish(&pending);
        machine.communicators.remove(&communicator);
        Ok(())
    })
}

/// It waits for all ranks.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommInitRank(out: Out<Handle>, ranks: c_int, id: Id, rank: c_int) -> Code {
    call("ncclCommInitRank", |machine| {
        let gpu = machine.current().map_err(|failure| failure.with_code(UNHANDLED_CUDA_ERROR))?;
        require!((0..ranks).contains(&rank), INVALID_ARGUMENT, "there is no rank {rank} of {ranks}");
        let numbers: [u64; 16] = bytemuck::cast(id.0);
        require!(numbers[0] != 0 && numbers == [numbers[0]; 16], INVALID_ARGUMENT, "the id is not one of NCCL's");
        let wire = Wire::join(&machine.settings.meetings, &format!("{:x}", numbers[0]), rank as usize, ranks as usize);
        let mut wire =
            wire.map_err(|error| Failure::misuse(INVALID_USAGE, format!("rank {rank} cannot join: {error}")))?;
        // NCCL tells GPUs apart by their host and their place on it.
        let place = (std::env::var_os("NCCL_HOSTID"), machine.gpus[gpu].number);
        let peer = BuildHasherDefault::<DefaultHasher>::new().hash_one(place) as usize;
        let own = Terms { kind: Kind::Hello, count: ranks as usize, dtype: 0, reduction: 0, peer };
        wire.post(own, &[]);
        machine.wait_until(|_| {
            wire.poll();
            wire.inboxes.iter().all(|inbox| !inbox.collectives.is_empty())
        });
        let all: Vec<Terms> =
            wire.inboxes.iter_mut().filter_map(|inbox| Some(inbox.collectives.pop_front()?.terms)).collect();
        require!(all.iter().all(|other| other.count == own.count), INVALID_USAGE, "the ranks disagree on their number");
        let is_shared = (1..all.len()).any(|rank| all[..rank].iter().any(|other| other.peer == all[rank].peer));
        require!(!is_shared, INVALID_USAGE, "two ranks have the same GPU");
        let (handle, pending) = (machine.new_handle(), Default::default());
        machine.communicators.insert(
            handle,
            Communicator {
                gpu,
                wire,
                stream: None,
                pending,
                is_blocking: true,
                in_progress: None,
                is_stuck: false,
                error: 0,
            },
        );
        give(out, handle, INVALID_ARGUMENT)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommAbort(communicator: Handle) -> Code {
    call("ncclCommAbort", |machine| {
        machine.communicator(communicator)?;
        machine.communicators.remove(&communicator);
        machine.run();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ncclCommGetAsyncError(communicator: Handle, out: Out<Code>) -> Code {
    call("ncclCommGetAsyncError", |machine| {
        let own = machine.communicator(communicator)?;
        let Some((stream, exchange)) = own.in_progress.take() else { return give(out, own.error, INVALID_ARGUMENT) };
        machine.enqueue(stream, Work::Exchange(exchange));
        give(out, IN_PROGRESS, INVALID_ARGUMENT)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Code {
    GROUP.with_borrow_mut(|group| group.0 += 1);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Code {
    call("ncclGroupEnd", |machine| {
        let depth = GROUP.with_borrow_mut(|group| std::mem::replace(&mut group.0, 0));
        require!(depth > 0, INVALID_USAGE, "no group has started");
        GROUP.with_borrow_mut(|group| group.0 = depth - 1);
        flush(machine)
    })
}

/// Puts the thread's operations on their stream, unless it is in a group.
fn flush(machine: &mut Machine) -> Result {
    let all = GROUP.with_borrow_mut(|(depth, all)| if *depth == 0 { std::mem::take(all) } else { Vec::new() });
    let Some(&(Operation { communicator, .. }, stream)) = all.first() else { return Ok(()) };
    let is_simple = all.iter().all(|(operation, on)| (operation.communicator, *on) == (communicator, stream));
    require!(is_simple, INVALID_USAGE, "only groups of one communicator and one stream are emulated");
    let own = machine.communicator(communicator)?;
    // NCCL would run such operations one after another, and so stall the second stream.
    require!(*own.stream.get_or_insert(stream) == stream, INVALID_USAGE, "the communicator has had another stream");
    let exchange = Exchange::new(own.gpu, communicator, all.into_iter().map(|one| one.0).collect());
    if !own.is_blocking {
        require!(own.in_progress.is_none(), INVALID_USAGE, "the communicator's last call is still in progress");
        own.in_progress = Some((stream, exchange));
        return Err(Failure::befalls(IN_PROGRESS));
    }
    machine.enqueue(stream, Work::Exchange(exchange));
    Ok(())
}

/// The input's address and the output's; and then the type, the reduction and the peer or the root.
fn operate(
    (name, kind): (&'static str, Kind),
    ([from, to], count): ([usize; 2], usize),
    numbers: [c_int; 3],
    [communicator, stream]: [Handle; 2],
) -> Code {
    call(name, |machine| {
        let own = machine.communicator(communicator)?;
        let (gpu, rank, ranks) = (own.gpu, own.wire.rank, own.wire.inboxes.len());
        let [dtype, reduction, peer] = numbers.map(|number| number as usize);
        require!(
            dtype < WIDTHS.len() && reduction < REDUCTIONS,
            INVALID_ARGUMENT,
            "no such type or reduction: {numbers:?}"
        );
        require!(peer < ranks, INVALID_ARGUMENT, "there is no rank {} of {ranks}", numbers[2]);
        let stream = machine.stream(stream, gpu).map_err(|failure| failure.with_code(UNHANDLED_CUDA_ERROR))?;
        let bytes = count * WIDTHS[dtype];
        let parts = match kind {
            Kind::Send => [1, 0],
            Kind::Recv => [0, 1],
            Kind::AllGather => [1, ranks],
            Kind::ReduceScatter => [ranks, 1],
            _ => [1, usize::from(kind != Kind::Reduce || peer == rank)],
        };
        let [input, output] = [from..from + parts[0] * bytes, to..to + parts[1] * bytes];
        for buffer in [&input, &output].into_iter().filter(|buffer| !buffer.is_empty()) {
            machine
                .memory
                .check(gpu, buffer.start, buffer.len())
                .map_err(|failure| failure.with_code(INVALID_ARGUMENT))?;
            require!(
                buffer.start.is_multiple_of(WIDTHS[dtype]),
                INVALID_ARGUMENT,
                "{:#x} is not aligned",
                buffer.start
            );
        }
        let are_apart = input.is_empty() || output.is_empty() || input.end <= output.start || output.end <= input.start;
        require!(are_apart, INVALID_ARGUMENT, "the input and the output overlap, which is not emulated");
        let operation = Operation { communicator, terms: Terms { kind, count, dtype, reduction, peer }, input, output };
        GROUP.with_borrow_mut(|group| group.1.push((operation, stream)));
        flush(machine)
    })
}

/// Declares operations, each with its arguments up to the communicator and the stream.
macro_rules! operations {
    ($($name:ident($($argument:ident: $ty:ty),*) = $kind:ident, $buffers:expr, $numbers:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) extern "C" fn $name($($argument: $ty,)* communicator: Handle, stream: Handle) -> Code {
            operate((stringify!($name), Kind::$kind), $buffers, $numbers, [communicator, stream])
        }
    )*};
}

operations! {
    ncclAllReduce(from: usize, to: usize, count: usize, dtype: c_int, op: c_int) = AllReduce, ([from, to], count), [dtype, op, 0];
    ncclReduceScatter(from: usize, to: usize, count: usize, dtype: c_int, op: c_int) = ReduceScatter, ([from, to], count), [dtype, op, 0];
    ncclReduce(from: usize, to: usize, count: usize, dtype: c_int, op: c_int, root: c_int) = Reduce, ([from, to], count), [dtype, op, root];
    ncclAllGather(from: usize, to: usize, count: usize, dtype: c_int) = AllGather, ([from, to], count), [dtype, 0, 0];
    ncclSend(from: usize, count: usize, dtype: c_int, peer: c_int) = Send, ([from, 0], count), [dtype, 0, peer];
    ncclRecv(to: usize, count: usize, dtype: c_int, peer: c_int) = Recv, ([0, to], count), [dtype, 0, peer];
}
