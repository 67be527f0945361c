//! NVRTC, which here calls the host's compiler.

use std::ffi::{CStr, c_char, c_int};

use crate::failure::{Code, Failure, Out, Result, give, require};
use crate::image::{Target, pack};
use crate::machine::{Locked, call};

const INVALID_INPUT: Code = 3;
const INVALID_PROGRAM: Code = 4;
const INVALID_OPTION: Code = 5;
const COMPILATION: Code = 6;

#[derive(Default)]
pub(crate) struct Program {
    source: String,
    /// With its last zero.
    log: Vec<u8>,
    cubin: Vec<u8>,
}

fn known<T>(program: Option<T>) -> Result<T> {
    program.ok_or_else(|| Failure::misuse(INVALID_PROGRAM, "the program is null"))
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcVersion(major: Out<c_int>, minor: Out<c_int>) -> Code {
    call("nvrtcVersion", |machine| {
        let version = machine.settings.nvrtc;
        give(major, version / 1000, INVALID_INPUT).and(give(minor, version % 1000 / 10, INVALID_INPUT))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetErrorString(code: Code) -> *const c_char {
    match code {
        INVALID_INPUT => c"NVRTC_ERROR_INVALID_INPUT",
        INVALID_PROGRAM => c"NVRTC_ERROR_INVALID_PROGRAM",
        INVALID_OPTION => c"NVRTC_ERROR_INVALID_OPTION",
        COMPILATION => c"NVRTC_ERROR_COMPILATION",
        _ => c"NVRTC_ERROR unknown",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCreateProgram(
    out: Out<Box<Program>>,
    source: *const c_char,
    _name: *const c_char,
    headers: c_int,
    _contents: usize,
    _names: usize,
) -> Code {
    call("nvrtcCreateProgram", |_| {
        require!(!source.is_null() && headers == 0, INVALID_INPUT, "it needs a source, and headers are not emulated");
        // SAFETY: the source is a C string.
        let source = unsafe { CStr::from_ptr(source) }.to_string_lossy().into_owned();
        give(out, Box::new(Program { source, log: vec![0], cubin: Vec::new() }), INVALID_PROGRAM)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvrtcCompileProgram(
    program: Option<&mut Program>,
    count: c_int,
    options: *const *const c_char,
) -> Code {
    // SAFETY: there are so many C strings.
    let option = |index: usize| unsafe { CStr::from_ptr(*options.add(index)) }.to_string_lossy();
    let options: Vec<_> = (0..count as usize).map(option).collect();
    // The machine is not locked meanwhile, so that threads compile side by side.
    let settings = Locked::new().settings.clone();
    let compile = |program: &mut Program| {
        let mut architecture = None;
        for option in options.iter().filter(|&option| option != "--std=c++17") {
            let target = option.strip_prefix("--gpu-architecture=sm_");
            let has_instructions = target == Some("90a") || !program.source.contains("wgmma.mma_async");
            require!(has_instructions, COMPILATION, "wgmma needs sm_90a, and not {option}");
            architecture = target.and_then(|target| target.trim_end_matches('a').parse().ok());
            require!(architecture.is_some(), INVALID_OPTION, "the option {option} is not emulated");
        }
        let architectures = if settings.nvrtc >= 13_000 { 75..=121 } else { 50..=120 };
        let architecture = architecture.filter(|number| architectures.contains(number));
        let target =
            Target { architecture: architecture.ok_or(Failure::befalls(INVALID_OPTION))?, version: settings.nvrtc };
        // NVRTC has no headers to find.
        let built =
            Some(&program.source).filter(|source| !source.contains("#include")).ok_or("no header can be opened".into());
        match built.and_then(|source| crate::compiler::build(source, &settings.cache, settings.misreads_mma)) {
            Ok(library) => program.cubin = pack(&library, target),
            Err(log) => program.log = log.bytes().chain([0]).collect(),
        }
        if program.cubin.is_empty() { Err(Failure::befalls(COMPILATION)) } else { Ok(()) }
    };
    let outcome = known(program).and_then(compile);
    call("nvrtcCompileProgram", |_| outcome)
}

/// Declares the two calls that hand over one of a program's results.
macro_rules! result {
    ($size:ident, $bytes:ident, $field:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $size(program: Option<&Program>, out: Out<usize>) -> Code {
            call(stringify!($size), |_| give(out, known(program)?.$field.len(), INVALID_INPUT))
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $bytes(program: Option<&Program>, out: *mut u8) -> Code {
            call(stringify!($bytes), |_| {
                let bytes = &known(program)?.$field;
                // SAFETY: the caller has asked for the size, and made room.
                unsafe { out.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                Ok(())
            })
        }
    };
}
result!(nvrtcGetProgramLogSize, nvrtcGetProgramLog, log);
result!(nvrtcGetCUBINSize, nvrtcGetCUBIN, cubin);

#[unsafe(no_mangle)]
extern "C" fn nvrtcDestroyProgram(program: Option<&mut Option<Box<Program>>>) -> Code {
    call("nvrtcDestroyProgram", |_| known(program.and_then(Option::take)).map(drop))
}
