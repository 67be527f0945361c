//! NCCL, for collectives between GPUs.
//!
//! Communicators are non-blocking, since only those may be aborted while a call is under way. A call returns at once, and is
//! then polled until NCCL has put its work on the stream.
#![expect(unsafe_code, reason = "it calls NCCL")]

mod settings;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::thread;

use cudarc::nccl::sys::{self, cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};
use shardwright_ir::{DType, Error, Reduction};

use crate::driver::{Gpu, Handle, Stream, driver_version};
use crate::kernels::Address;
use crate::load::{Status, Wanted, call, functions, text};

functions! {
    Wanted::Nccl;
    fn ncclGetUniqueId(*mut ncclUniqueId) -> Status;
    fn ncclGetVersion(*mut c_int) -> Status;
    fn ncclCommDestroy(ncclComm_t) -> Status;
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
    fn ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut Config) -> Status;
    fn ncclCommGetAsyncError(ncclComm_t, *mut Status) -> Status;
    fn ncclGetErrorString(Status) -> *const c_char;
}

/// The start of `ncclConfig_t`, as NCCL 2.14 has it. Later releases go by its size and its version, and fill in the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

/// The first version with non-blocking communicators, as NCCL counts it.
const OLDEST: c_int = 21_400;
const IN_PROGRESS: Status = ncclResult_t::ncclInProgress as Status;
const BYTE: ncclDataType_t = ncclDataType_t::ncclUint8;

impl Api {
    fn check(&self, call: &str, status: Status) -> Result<(), Error> {
        if status == 0 || status == IN_PROGRESS {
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
    static SETTINGS: Once = Once::new();
    let version = version()?;
    if version < OLDEST {
        let cause = format!("NCCL has the version {version}, and 2.14 or newer is needed");
        return Err(Error::new(cause).with_help("run `pip install --upgrade nvidia-nccl-cu12`"));
    }
    SETTINGS.call_once(|| settings::apply(version));
    Ok(())
}

/// Has NCCL start a GPU's kernels in the order of the calls, across communicators. It must come before the first of those.
pub fn order_launches() -> Result<(), Error> {
    static SETTING: Once = Once::new();
    let (nccl, driver) = (version()?, driver_version()?);
    SETTING.call_once(|| settings::order_launches(nccl, driver));
    Ok(())
}

/// As 22705 for 2.27.5.
pub fn version() -> Result<i32, Error> {
    let mut version = 0;
    // SAFETY: it writes one number.
    unsafe { call!(ncclGetVersion(&mut version)) }?;
    Ok(version)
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
    /// Null once it is closed. It is held during each call, and no call waits for a peer.
    handle: Mutex<Handle<sys::ncclComm>>,
}

impl Communicator {
    /// Waits, with no limit, until all the ranks have come. No two may have the same GPU.
    pub fn join(gpu: &'static Gpu, id: &Id, rank: usize, ranks: usize) -> Result<Self, Error> {
        gpu.enter()?;
        let id = ncclUniqueId { internal: bytemuck::cast(*id) };
        let mut config =
            Config { size: size_of::<Config>(), magic: 0xcafe_beef, version: OLDEST as c_uint, blocking: 0 };
        let mut handle = null_mut();
        // SAFETY: it writes one handle, and reads no more of the config than its size.
        unsafe { call!(ncclCommInitRankConfig(&mut handle, ranks as c_int, id, rank as c_int, &mut config)) }?;
        let joined = Self { gpu, handle: Mutex::new(Handle(handle)) };
        joined.finish_call().map(|()| joined)
    }

    /// Puts the calls that `make` makes on the stream, as one. The first use of a link waits for the peer, or for an abort.
    pub fn group(&self, stream: &Stream, make: impl FnOnce(&Calls) -> Result<(), Error>) -> Result<(), Error> {
        let handle = self.open()?;
        let calls = Calls { handle: handle.0, stream: stream.enter()?.cast() };
        // SAFETY: they take no pointer.
        unsafe {
            call!(ncclGroupStart())?;
            let made = make(&calls);
            made.and(call!(ncclGroupEnd()))?;
        }
        drop(handle);
        self.finish_call()
    }

    /// Fails if NCCL has met an error in the background, such as a lost connection. It never waits.
    pub fn check(&self) -> Result<(), Error> {
        match self.handle.try_lock() {
            Ok(handle) if !handle.0.is_null() => is_in_progress(&handle).map(drop),
            _ => Ok(()),
        }
    }

    /// Ends its work on the GPU, finished or not, and closes it.
    ///
    /// It may wait for the GPU's other communicators, so abort each on a thread of its own.
    pub fn abort(&self) {
        // SAFETY: a handle is taken once.
        self.take().inspect(|&handle| drop(unsafe { call!(ncclCommAbort(handle)) }));
    }

    /// Closes it once its work is done. Like an abort, it may wait for the other communicators.
    pub fn close(&self) {
        // SAFETY: a handle is taken once.
        self.take().inspect(|&handle| drop(unsafe { call!(ncclCommDestroy(handle)) }));
    }

    fn take(&self) -> Option<ncclComm_t> {
        let handle = std::mem::replace(&mut self.open().ok()?.0, null_mut());
        // A GPU that has failed is still this thread's.
        let _ = self.gpu.enter();
        Some(handle)
    }

    fn open(&self) -> Result<MutexGuard<'_, Handle<sys::ncclComm>>, Error> {
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        if handle.0.is_null() { Err(Error::new("NCCL's communicator is closed")) } else { Ok(handle) }
    }

    fn finish_call(&self) -> Result<(), Error> {
        while is_in_progress(&*self.open()?)? {
            thread::yield_now();
        }
        Ok(())
    }
}

/// Whether the last call on an open communicator is still under way.
fn is_in_progress(handle: &Handle<sys::ncclComm>) -> Result<bool, Error> {
    let mut status = 0;
    // SAFETY: the handle is open, and it writes one number.
    unsafe { call!(ncclCommGetAsyncError(handle.0, &mut status)) }?;
    api()?.check("NCCL", status).map(|()| status == IN_PROGRESS)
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
