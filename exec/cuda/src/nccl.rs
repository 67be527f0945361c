//! NCCL, for collectives between GPUs.
#![expect(unsafe_code, reason = "it calls NCCL")]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, PoisonError, TryLockError};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::nccl::sys::{self, cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};
use shardwright_ir::{DType, Error, Reduction};

use crate::driver::{Gpu, Stream};
use crate::kernels::Address;
use crate::load::{Status, Wanted, call, functions, text};

functions! {
    Wanted::Nccl;
    fn ncclGetUniqueId(*mut ncclUniqueId) -> Status;
    fn ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status;
    fn ncclCommAbort(ncclComm_t) -> Status;
    fn ncclGetLastError(ncclComm_t) -> *const c_char;
    fn ncclGroupStart() -> Status;
    fn ncclGroupEnd() -> Status;
    fn ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) -> Status;
    fn ncclReduceScatter(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t
    ) -> Status;
    fn ncclReduce(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t, cudaStream_t
    ) -> Status;
    fn ncclAllGather(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, cudaStream_t) -> Status;
    fn ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Status;
    fn ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Status;
    unchecked:
    fn ncclCommGetAsyncError(ncclComm_t, *mut Status) -> Status;
    fn ncclGetErrorString(Status) -> *const c_char;
}

/// How long an abort waits for a call that another thread is making.
const LAST_CALL: Duration = Duration::from_secs(2);
const BYTE: ncclDataType_t = ncclDataType_t::ncclUint8;

impl Api {
    fn check(&self, call: &str, status: Status) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both return static text, and the second ignores its argument.
        let (meaning, detail) =
            unsafe { (text((self.ncclGetErrorString)(status)), text((self.ncclGetLastError)(null_mut()))) };
        let detail = if detail.trim().is_empty() { String::new() } else { format!(" ({})", detail.trim()) };
        let help = match status == ncclResult_t::ncclUnhandledCudaError as Status {
            true => {
                "NCCL may have found no room for its buffers: plan under a smaller `--memory`. NCCL_DEBUG=INFO tells"
            }
            false => "NCCL_DEBUG=INFO makes NCCL say more",
        };
        Err(Error::new(format!("{call} failed: {meaning}{detail}")).with_help(help))
    }
}

/// Loads NCCL, if that has not been done.
pub fn load() -> Result<(), Error> {
    api().map(drop)
}

/// What the ranks of one communicator find each other by.
pub type Id = [u8; 128];

/// An id for one communicator. This process must be among its ranks.
pub fn new_id() -> Result<Id, Error> {
    let mut id = ncclUniqueId { internal: [0; 128] };
    // SAFETY: it writes one id.
    unsafe { call!(ncclGetUniqueId(&mut id)) }?;
    Ok(bytemuck::cast(id.internal))
}

/// One rank's side of a group of GPUs. All its work must go on one stream.
#[derive(Debug)]
pub struct Communicator {
    gpu: &'static Gpu,
    /// Null once it is closed.
    handle: AtomicPtr<sys::ncclComm>,
    /// Held during each call.
    calling: Mutex<()>,
}

impl Communicator {
    /// Waits, with no limit, until all the ranks have come. No two may have the same GPU.
    pub fn join(gpu: &'static Gpu, id: &Id, rank: usize, ranks: usize) -> Result<Self, Error> {
        gpu.enter()?;
        let (id, mut handle) = (ncclUniqueId { internal: bytemuck::cast(*id) }, null_mut());
        // SAFETY: it writes one handle.
        unsafe { call!(ncclCommInitRank(&mut handle, ranks as c_int, id, rank as c_int)) }?;
        Ok(Self { gpu, handle: AtomicPtr::new(handle), calling: Mutex::new(()) })
    }

    /// Puts the calls that `make` makes on the stream, as one. The first use of a link waits for the peer.
    pub fn group(&self, stream: &Stream, make: impl FnOnce(&Calls) -> Result<(), Error>) -> Result<(), Error> {
        let _calling = self.calling.lock().unwrap_or_else(PoisonError::into_inner);
        let calls = Calls { handle: self.handle.load(Acquire), stream: stream.enter()?.cast() };
        if calls.handle.is_null() {
            return Err(Error::new("NCCL's communicator is closed"));
        }
        // SAFETY: they take no pointer.
        unsafe {
            call!(ncclGroupStart())?;
            let made = make(&calls);
            made.and(call!(ncclGroupEnd()))
        }
    }

    /// Fails if NCCL has met an error in the background, such as a lost connection. It never waits.
    pub fn check(&self) -> Result<(), Error> {
        let Ok(_calling) = self.calling.try_lock() else { return Ok(()) };
        let (handle, mut status) = (self.handle.load(Acquire), 0);
        if !handle.is_null() {
            // SAFETY: the handle is open, and it writes one number.
            unsafe { call!(ncclCommGetAsyncError(handle, &mut status)) }?;
        }
        if status == ncclResult_t::ncclInProgress as Status { Ok(()) } else { api()?.check("NCCL", status) }
    }

    /// Ends its work on the GPU, finished or not, and closes it.
    ///
    /// It may wait for the GPU's other communicators, so abort each on a thread of its own.
    pub fn abort(&self) {
        // NCCL asks that no call be under way. One that waits for a lost peer returns only through this abort, though.
        let start = Instant::now();
        let _calling = loop {
            match self.calling.try_lock() {
                Err(TryLockError::WouldBlock) if start.elapsed() < LAST_CALL => thread::sleep(Duration::from_millis(1)),
                outcome => break outcome,
            }
        };
        let handle = self.handle.swap(null_mut(), AcqRel);
        if !handle.is_null() {
            // SAFETY: it is closed once.
            let _ = self.gpu.enter().and_then(|()| unsafe { call!(ncclCommAbort(handle)) });
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}

/// The calls of one group. Lengths are in bytes, and a call of none does nothing.
#[derive(Debug)]
pub struct Calls {
    handle: ncclComm_t,
    stream: cudaStream_t,
}

/// Makes a call of a group, unless it moves no bytes.
macro_rules! enqueue {
    ($calls:expr, $bytes:expr, $name:ident($($argument:expr),*)) => {
        if $bytes == 0 {
            Ok(())
        } else {
            // SAFETY: the handles are open while there are `Calls`, and the addresses are the GPU's.
            unsafe { call!($name($($argument,)* $calls.handle, $calls.stream)) }
        }
    };
}

impl Calls {
    /// Every rank gets the reduction of all ranks' bytes.
    pub fn all_reduce(&self, how: (Reduction, DType), from: Address, to: Address, bytes: usize) -> Result<(), Error> {
        let (count, dtype, op) = terms(how, bytes)?;
        enqueue!(self, bytes, ncclAllReduce(from as _, to as _, count, dtype, op))
    }

    /// Every rank gives one part of `bytes` for each rank, end to end, and gets the reduction of its own.
    pub fn reduce_scatter(
        &self,
        how: (Reduction, DType),
        from: Address,
        to: Address,
        bytes: usize,
    ) -> Result<(), Error> {
        let (count, dtype, op) = terms(how, bytes)?;
        enqueue!(self, bytes, ncclReduceScatter(from as _, to as _, count, dtype, op))
    }

    /// One rank gets the reduction of all ranks' bytes. The others' `to` is not used.
    pub fn reduce(
        &self,
        how: (Reduction, DType),
        from: Address,
        (root, to): (usize, Address),
        bytes: usize,
    ) -> Result<(), Error> {
        let (count, dtype, op) = terms(how, bytes)?;
        enqueue!(self, bytes, ncclReduce(from as _, to as _, count, dtype, op, root as c_int))
    }

    /// Every rank gives `bytes`, and gets those of all ranks, end to end.
    pub fn all_gather(&self, from: Address, to: Address, bytes: usize) -> Result<(), Error> {
        enqueue!(self, bytes, ncclAllGather(from as _, to as _, bytes, BYTE))
    }

    /// Sends bytes to a rank, which must receive as many.
    pub fn send(&self, from: Address, peer: usize, bytes: usize) -> Result<(), Error> {
        enqueue!(self, bytes, ncclSend(from as _, bytes, BYTE, peer as c_int))
    }

    /// Receives bytes from a rank, which must send as many.
    pub fn receive(&self, peer: usize, to: Address, bytes: usize) -> Result<(), Error> {
        enqueue!(self, bytes, ncclRecv(to as _, bytes, BYTE, peer as c_int))
    }
}

fn terms((reduction, dtype): (Reduction, DType), bytes: usize) -> Result<(usize, ncclDataType_t, ncclRedOp_t), Error> {
    let unknown = || Error::new(format!("NCCL has no {reduction:?} of {dtype}"));
    let data = match dtype {
        DType::F32 => ncclDataType_t::ncclFloat32,
        DType::Bf16 => ncclDataType_t::ncclBfloat16,
        DType::F16 => ncclDataType_t::ncclFloat16,
        DType::I32 => ncclDataType_t::ncclInt32,
        DType::I64 => ncclDataType_t::ncclInt64,
        DType::U8 | DType::Bool => BYTE,
        _ => return Err(unknown()),
    };
    let op = match reduction {
        Reduction::Sum => ncclRedOp_t::ncclSum,
        Reduction::Max => ncclRedOp_t::ncclMax,
        Reduction::Min => ncclRedOp_t::ncclMin,
        _ => return Err(unknown()),
    };
    Ok((bytes / dtype.bytes(), data, op))
}
