//! How a call fails, and the driver's codes for it.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;

/// A `CUresult`, `nvrtcResult`, `cublasStatus_t` or `ncclResult_t`. Zero is success in each.
pub(crate) type Code = c_int;
pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;
/// Where a call puts its result.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) code: Code,
    /// Set if the caller broke a rule, and unset for what may befall correct code.
    pub(crate) misuse: Option<String>,
}

impl Failure {
    pub(crate) fn befalls(code: Code) -> Self {
        Self { code, misuse: None }
    }

    pub(crate) fn misuse(code: Code, why: impl Into<String>) -> Self {
        Self { code, misuse: Some(why.into()) }
    }

    /// The same, in the terms of another library.
    pub(crate) fn with_code(self, code: Code) -> Self {
        Self { code, ..self }
    }

    /// Misuse is printed, so that a test sees it even where the caller drops the code.
    #[expect(clippy::print_stderr, reason = "a library behind a C interface has no other way to say why")]
    pub(crate) fn report(self, place: &str) -> Code {
        if let Some(why) = self.misuse {
            eprintln!("emulator: refused: {place}: {why}");
        }
        self.code
    }
}

/// Refuses the call unless the condition holds.
macro_rules! require {
    ($condition:expr, $code:expr, $($why:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::failure::Failure::misuse($code, format!($($why)+)));
        }
    };
}
pub(crate) use require;

/// Hands a result back. `code` is the library's for a null pointer.
pub(crate) fn give<T>(out: Out<'_, T>, value: T, code: Code) -> Result {
    out.ok_or_else(|| Failure::misuse(code, "the pointer for the result is null"))?.write(value);
    Ok(())
}

macro_rules! driver_codes {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(#[allow(dead_code, reason = "some are only injected, by number")] pub(crate) const $name: Code = $code;)*

        /// The name of a driver's code, and its description.
        pub(crate) fn describe(code: Code) -> Option<[&'static CStr; 2]> {
            let name = match code {
                0 => return Some([c"CUDA_SUCCESS", c"no error"]),
                $($code => (concat!("CUDA_ERROR_", stringify!($name), "\0"), $text),)*
                _ => return None,
            };
            Some([CStr::from_bytes_with_nul(name.0.as_bytes()).ok()?, name.1])
        }
    };
}

driver_codes! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"initialization error";
    STUB_LIBRARY = 34, c"CUDA driver is a stub library";
    DEVICE_UNAVAILABLE = 46, c"CUDA-capable device(s) is/are busy or unavailable";
    NO_DEVICE = 100, c"no CUDA-capable device is detected";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_IMAGE = 200, c"device kernel image is invalid";
    INVALID_CONTEXT = 201, c"invalid device context";
    NO_BINARY_FOR_GPU = 209, c"no kernel image is available for execution on the device";
    ECC_UNCORRECTABLE = 214, c"uncorrectable ECC error encountered";
    INVALID_PTX = 218, c"a PTX JIT compilation failed";
    UNSUPPORTED_PTX_VERSION = 222, c"the provided PTX was compiled with an unsupported toolchain.";
    INVALID_HANDLE = 400, c"invalid resource handle";
    NOT_FOUND = 500, c"named symbol not found";
    NOT_READY = 600, c"device not ready";
    ILLEGAL_ADDRESS = 700, c"an illegal memory access was encountered";
    LAUNCH_OUT_OF_RESOURCES = 701, c"too many resources requested for launch";
    CONTEXT_IS_DESTROYED = 709, c"context is destroyed";
    MISALIGNED_ADDRESS = 716, c"misaligned address";
    LAUNCH_FAILED = 719, c"unspecified launch failure";
    NOT_SUPPORTED = 801, c"operation not supported";
    SYSTEM_DRIVER_MISMATCH = 803, c"system has unsupported display driver / cuda driver combination";
    UNKNOWN = 999, c"unknown error";
}
