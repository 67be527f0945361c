//! NVRTC, which compiles our kernels. It needs no GPU and no driver.
#![expect(unsafe_code, reason = "it calls NVRTC")]

use std::ffi::{CString, c_char, c_int};
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys::{self, nvrtcProgram};
use shardwright_ir::Error;

use crate::kernels::{Module, OPTIONS};
use crate::load::{LIBRARIES, Status, Wanted, call, functions, text};

functions! {
    Wanted::Nvrtc;
    fn nvrtcVersion(*mut c_int, *mut c_int) -> Status;
    fn nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
    ) -> Status;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> Status;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> Status;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> Status;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> Status;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> Status;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> Status;
    unchecked:
    fn nvrtcGetErrorString(Status) -> *const c_char;
}

impl Api {
    fn check(&self, call: &str, status: Status) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns static text.
        let error = Error::new(format!("{call} failed with {}", unsafe { text((self.nvrtcGetErrorString)(status)) }));
        if status == sys::nvrtcResult::NVRTC_ERROR_INVALID_OPTION as Status {
            return Err(error.with_help(format!("if the GPU is newer than NVRTC, name a newer one in {LIBRARIES}")));
        }
        Err(error)
    }
}

/// The major and minor version of the NVRTC that was found.
pub fn version() -> Result<[i32; 2], Error> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two numbers.
    unsafe { call!(nvrtcVersion(&mut major, &mut minor)) }?;
    Ok([major, minor])
}

/// Compiles a module to machine code for an architecture, as 90 for `sm_90`, with no cache.
///
/// A cubin, unlike PTX, also loads on a driver that is older than NVRTC, within one major version.
pub fn compile(module: Module, architecture: u32) -> Result<Vec<u8>, Error> {
    compile_with(module, architecture, &[]).map(|(cubin, _)| cubin)
}

/// The same, with what the assembler reports of each kernel: its registers, its spills and its shared memory.
pub fn compile_with_report(module: Module, architecture: u32) -> Result<(Vec<u8>, String), Error> {
    compile_with(module, architecture, &["--ptxas-options=--verbose"])
}

fn compile_with(module: Module, architecture: u32, more: &[&str]) -> Result<(Vec<u8>, String), Error> {
    let terminated = |text: &str| CString::new(text).map_err(|_| Error::new("a kernel's source holds a zero byte"));
    let name = module.name();
    let target = format!("--gpu-architecture={}", module.target(architecture));
    let options =
        OPTIONS.iter().chain(more).copied().chain([&*target]).map(terminated).collect::<Result<Vec<_>, _>>()?;
    let pointers: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
    let (source, file, mut program) =
        (terminated(&module.source())?, terminated(&format!("{name}.cu"))?, Program(null_mut()));
    // SAFETY: all text ends with a zero and outlives the calls, and each buffer has the length that NVRTC asked for.
    unsafe {
        call!(nvrtcCreateProgram(&mut program.0, source.as_ptr(), file.as_ptr(), 0, null(), null()))?;
        let mut length = 0;
        let compiled = call!(nvrtcCompileProgram(program.0, pointers.len() as c_int, pointers.as_ptr()));
        call!(nvrtcGetProgramLogSize(program.0, &mut length))?;
        let mut log = vec![0; length + 1];
        call!(nvrtcGetProgramLog(program.0, log.as_mut_ptr()))?;
        let log = text(log.as_ptr());
        if let Err(error) = compiled {
            let [major, minor] = version()?;
            let what = format!("NVRTC {major}.{minor} did not compile the `{name}` kernels for sm_{architecture}");
            return Err(error.within(format!("{what} ({})", log.trim())));
        }
        call!(nvrtcGetCUBINSize(program.0, &mut length))?;
        let mut cubin = vec![0u8; length];
        call!(nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()))?;
        Ok((cubin, log))
    }
}

struct Program(nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: it is destroyed once.
            let _ = unsafe { call!(nvrtcDestroyProgram(&mut self.0)) };
        }
    }
}
