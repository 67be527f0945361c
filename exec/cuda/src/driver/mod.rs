//! The driver: GPUs, their memory and our kernels on them.
//!
//! Every call first makes its GPU's primary context current, so any thread may make any call. Contexts and modules last
//! as long as the process.
#![expect(unsafe_code, reason = "it calls the driver")]

mod graph;
mod stream;

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_uchar, c_uint, c_void};
use std::io::Write;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUmodule, CUresult, CUstream};
use shardwright_ir::Error;

pub use self::graph::Graph;
pub use self::stream::{Event, Stream};
use crate::kernels::{Address, Module};
use crate::load::{Status, Wanted, call, functions, text};

functions! {
    Wanted::Driver;
    fn cuInit(c_uint) -> Status;
    fn cuDriverGetVersion(*mut c_int) -> Status;
    fn cuDeviceGetCount(*mut c_int) -> Status;
    fn cuDeviceGet(*mut CUdevice, c_int) -> Status;
    fn cuDeviceGetName(*mut c_char, c_int, CUdevice) -> Status;
    fn cuDeviceGetAttribute(*mut c_int, sys::CUdevice_attribute, CUdevice) -> Status;
    fn cuDeviceGetUuid_v2(*mut sys::CUuuid, CUdevice) -> Status;
    fn cuDeviceTotalMem_v2(*mut usize, CUdevice) -> Status;
    fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> Status;
    fn cuCtxSetCurrent(CUcontext) -> Status;
    fn cuMemGetInfo_v2(*mut usize, *mut usize) -> Status;
    fn cuMemAlloc_v2(*mut CUdeviceptr, usize) -> Status;
    fn cuMemFree_v2(CUdeviceptr) -> Status;
    fn cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream) -> Status;
    fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream) -> Status;
    fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream) -> Status;
    fn cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream) -> Status;
    fn cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream) -> Status;
    fn cuStreamCreate(*mut CUstream, c_uint) -> Status;
    fn cuStreamDestroy_v2(CUstream) -> Status;
    fn cuStreamSynchronize(CUstream) -> Status;
    fn cuStreamQuery(CUstream) -> Status;
    fn cuStreamWaitEvent(CUstream, CUevent, c_uint) -> Status;
    fn cuEventCreate(*mut CUevent, c_uint) -> Status;
    fn cuEventDestroy_v2(CUevent) -> Status;
    fn cuEventRecord(CUevent, CUstream) -> Status;
    fn cuEventQuery(CUevent) -> Status;
    fn cuStreamBeginCapture_v2(CUstream, sys::CUstreamCaptureMode) -> Status;
    fn cuStreamEndCapture(CUstream, *mut sys::CUgraph) -> Status;
    fn cuGraphInstantiateWithFlags(*mut sys::CUgraphExec, sys::CUgraph, u64) -> Status;
    fn cuGraphLaunch(sys::CUgraphExec, CUstream) -> Status;
    fn cuGraphDestroy(sys::CUgraph) -> Status;
    fn cuGraphExecDestroy(sys::CUgraphExec) -> Status;
    fn cuModuleLoadData(*mut CUmodule, *const c_void) -> Status;
    fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> Status;
    fn cuFuncSetAttribute(CUfunction, sys::CUfunction_attribute, c_int) -> Status;
    fn cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    ) -> Status;
    unchecked:
    fn cuGetErrorName(Status, *mut *const c_char) -> Status;
    fn cuGetErrorString(Status, *mut *const c_char) -> Status;
}

impl Api {
    fn check(&self, call: &str, status: Status) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        let (mut name, mut meaning) = (null(), null());
        // SAFETY: each leaves null, or a pointer to static text.
        let (name, meaning) = unsafe {
            (self.cuGetErrorName)(status, &mut name);
            (self.cuGetErrorString)(status, &mut meaning);
            (text(name), text(meaning))
        };
        let name = if name.is_empty() { format!("error {status}") } else { name };
        Err(Error::new(format!("{call} failed with {name}: {meaning}")))
    }
}

/// A handle of one of NVIDIA's libraries.
#[derive(Debug)]
pub(crate) struct Handle<T>(pub(crate) *mut T);

// SAFETY: handles are not tied to threads. Those that two threads must not use at once are reached through `&mut`
// or a lock.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// The major versions of CUDA whose libraries this machine can run, best first. Without a driver, NVRTC still compiles.
pub(crate) fn usable_majors() -> &'static [u32] {
    // CUDA 13 needs a driver of its own, and dropped the GPUs before Turing.
    let is_old = |gpu: &Gpu| gpu.architecture < 75;
    if driver_version().is_ok_and(|version| version < 13_000) || Gpu::all().is_ok_and(|all| all.iter().any(is_old)) {
        return &[12];
    }
    &[13, 12]
}

/// As 12040 for CUDA 12.4.
pub fn driver_version() -> Result<c_int, Error> {
    let mut version = 0;
    // SAFETY: it writes one number.
    unsafe { call!(cuDriverGetVersion(&mut version)) }?;
    Ok(version)
}

/// One of this machine's GPUs.
#[derive(Debug)]
pub struct Gpu {
    index: usize,
    device: CUdevice,
    name: String,
    uuid: [u8; 16],
    memory: u64,
    architecture: u32,
    context: OnceLock<Result<Handle<sys::CUctx_st>, Error>>,
    loaded: Mutex<Loaded>,
    replays: AtomicU64,
}

#[derive(Debug, Default)]
struct Loaded {
    modules: BTreeMap<Module, Handle<sys::CUmod_st>>,
    functions: BTreeMap<(Module, &'static str), &'static Function>,
}

/// A kernel, loaded on one GPU.
#[derive(Debug)]
pub struct Function(Handle<sys::CUfunc_st>);

impl Gpu {
    /// The GPUs that this process may use. There is at least one. None of them is used yet.
    pub fn all() -> Result<&'static [Self], Error> {
        static ALL: OnceLock<Result<Vec<Gpu>, Error>> = OnceLock::new();
        ALL.get_or_init(Self::list).as_deref().map_err(Clone::clone)
    }

    fn list() -> Result<Vec<Self>, Error> {
        let (api, mut count) = (api()?, 0);
        // SAFETY: it takes no pointer.
        let status = unsafe { (api.cuInit)(0) };
        if status != CUresult::CUDA_ERROR_NO_DEVICE as Status {
            let help = "see whether `nvidia-smi` works; or run Shardwright with `--device cpu`";
            api.check("cuInit", status).map_err(|e| e.within("NVIDIA's driver did not start").with_help(help))?;
            // SAFETY: it writes one number.
            unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        }
        if count <= 0 {
            let help = match std::env::var("CUDA_VISIBLE_DEVICES") {
                Ok(visible) => {
                    format!("CUDA_VISIBLE_DEVICES is `{visible}`: change it, or run Shardwright with `--device cpu`")
                }
                Err(_) => "see whether `nvidia-smi` lists one; or run Shardwright with `--device cpu`".to_owned(),
            };
            return Err(Error::new("NVIDIA's driver finds no GPU").with_help(help));
        }
        let version = driver_version()?;
        if version < 12_000 {
            let cause =
                format!("NVIDIA's driver is for CUDA {}.{}, and 12 is needed", version / 1000, version % 1000 / 10);
            return Err(Error::new(cause).with_help("install a driver of version 525 or newer"));
        }
        (0..count).map(Self::describe).collect()
    }

    fn describe(index: c_int) -> Result<Self, Error> {
        use sys::CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
        };
        let (mut device, mut name, mut memory, mut major, mut minor) = (0, [0; 257], 0, 0, 0);
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: each writes one value, or less than all of `name`, which so ends with a zero.
        let name = unsafe {
            call!(cuDeviceGet(&mut device, index))?;
            call!(cuDeviceGetName(name.as_mut_ptr(), 256, device))?;
            call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory, device))?;
            call!(cuDeviceGetAttribute(&mut major, MAJOR, device))?;
            call!(cuDeviceGetAttribute(&mut minor, MINOR, device))?;
            text(name.as_ptr())
        };
        let (architecture, (context, loaded)) = ((10 * major + minor) as u32, Default::default());
        let (index, uuid) = (index as usize, bytemuck::cast(uuid.bytes));
        Ok(Self {
            index,
            device,
            name,
            uuid,
            memory: memory as u64,
            architecture,
            context,
            loaded,
            replays: AtomicU64::new(0),
        })
    }

    /// Its place among [`all`](Self::all).
    pub fn index(&self) -> usize {
        self.index
    }

    /// As in `NVIDIA H100 80GB HBM3`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What tells it from every other GPU, whichever of them a process sees.
    pub fn uuid(&self) -> [u8; 16] {
        self.uuid
    }

    /// All its bytes.
    pub fn memory(&self) -> u64 {
        self.memory
    }

    /// Its compute capability, as 90 for `sm_90`.
    pub fn architecture(&self) -> u32 {
        self.architecture
    }

    /// The bytes that no process has taken.
    pub fn free_memory(&self) -> Result<u64, Error> {
        self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two numbers.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free as u64)
    }

    /// Memory with any contents, at a multiple of 256.
    pub fn allocate(&'static self, bytes: usize) -> Result<Memory, Error> {
        self.enter()?;
        let (api, mut address) = (api()?, 0);
        // SAFETY: it writes one number.
        let status = unsafe { (api.cuMemAlloc_v2)(&mut address, bytes.max(1)) };
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status {
            let mib = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
            let (needed, free, all) = (mib(bytes as u64), mib(self.free_memory()?), mib(self.memory));
            let cause = format!("{self} is out of memory: {needed} are needed, and {free} of {all} are free");
            return Err(Error::new(cause).with_help("plan under a smaller `--memory`, use more GPUs, or free this one"));
        }
        api.check("cuMemAlloc_v2", status).map(|()| Memory { gpu: self, address })
    }

    /// One of our kernels. The first from a module compiles that, unless the cache has it.
    pub fn function(&self, module: Module, name: &'static str) -> Result<&'static Function, Error> {
        let Loaded { modules, functions } = &mut *self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = functions.get(&(module, name)) {
            return Ok(function);
        }
        self.enter()?;
        let loaded = match modules.get(&module) {
            Some(loaded) => loaded.0,
            None => {
                let (cubin, mut loaded) = (crate::cache::cubin(module, self.architecture)?, null_mut());
                // SAFETY: it is a whole cubin, as NVRTC made it, and lasts as long as the process.
                unsafe { call!(cuModuleLoadData(&mut loaded, cubin.as_ptr().cast())) }
                    .map_err(|error| error.within(format!("the `{}` kernels did not load on {self}", module.name())))?;
                modules.insert(module, Handle(loaded));
                loaded
            }
        };
        let (terminated, mut function) = (CString::new(name).unwrap_or_default(), null_mut());
        // SAFETY: the module is loaded, and the name ends with a zero.
        unsafe { call!(cuModuleGetFunction(&mut function, loaded, terminated.as_ptr())) }
            .map_err(|e| e.within(name))?;
        if module.shared_bytes() > 0 {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is loaded.
            unsafe { call!(cuFuncSetAttribute(function, limit, module.shared_bytes() as c_int)) }
                .map_err(|e| e.within(name))?;
        }
        Ok(functions.entry((module, name)).or_insert(Box::leak(Box::new(Function(Handle(function))))))
    }

    /// The kernels that have been asked for.
    pub fn functions(&self) -> Vec<(Module, &'static str)> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner).functions.keys().copied().collect()
    }

    /// Compiles these modules side by side, so that [`function`](Self::function) need not do so one by one.
    pub fn prepare(&self, modules: &[Module]) {
        crate::cache::prepare(modules, self.architecture);
    }

    /// Tells the user on stderr what the GPU does in place of something that has failed.
    pub fn warn(&self, what: std::fmt::Arguments<'_>) {
        // One write keeps the ranks' lines apart. If it fails, there is nowhere left to say so.
        let _ = std::io::stderr().write_all(format!("warning: {self} {what}\n").as_bytes());
    }

    fn context(&self) -> Result<CUcontext, Error> {
        let retain = || {
            let mut context = null_mut();
            // SAFETY: it writes one handle.
            let retained = unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, self.device)) };
            let help =
                "see in `nvidia-smi` whether other processes have taken it, and choose with CUDA_VISIBLE_DEVICES";
            retained.map_err(|error| error.within(format!("{self} cannot be used")).with_help(help))?;
            Ok(Handle(context))
        };
        self.context.get_or_init(retain).as_ref().map(|context| context.0).map_err(Clone::clone)
    }

    /// Makes it the GPU of this thread's next calls, to cuBLAS and NCCL as well.
    pub(crate) fn enter(&self) -> Result<(), Error> {
        let context = self.context()?;
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(context)) }
    }
}

impl std::fmt::Display for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GPU {} ({})", self.index, self.name)
    }
}

/// Bytes of a GPU. Work that uses them must be finished before they are dropped.
#[derive(Debug)]
pub struct Memory {
    gpu: &'static Gpu,
    address: Address,
}

impl Memory {
    /// Its first byte.
    pub fn address(&self) -> Address {
        self.address
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it is freed once. That fails only on a GPU that has failed already.
        let _ = self.gpu.enter().and_then(|()| unsafe { call!(cuMemFree_v2(self.address)) });
    }
}
