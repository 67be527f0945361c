//! Loads NVIDIA's libraries, and looks up the functions that we call.
//!
//! The types and signatures are cudarc's, but not the loader. That one takes no path, so it cannot reach pip's wheels,
//! never tries `libnccl.so.2`, and panics on a missing library or symbol.
#![expect(unsafe_code, reason = "it loads C libraries")]

mod search;

use std::ffi::{CStr, c_char};
use std::sync::{Mutex, PoisonError};

use libloading::Library;
use shardwright_ir::Error;

/// The environment variable that names folders of NVIDIA's libraries, in place of the search.
pub const LIBRARIES: &str = "SHARDWRIGHT_CUDA_LIBRARIES";

/// What a library returns. cudarc's enums would be undefined for a code that is newer than they are.
pub(crate) type Status = u32;

static FILES: Mutex<Vec<(&str, String)>> = Mutex::new(Vec::new());

/// The title of each library that has been loaded, and its file. One that the system found has no folder.
pub fn loaded_files() -> Vec<(&'static str, String)> {
    FILES.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// One of NVIDIA's libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wanted {
    Driver,
    Nvrtc,
    Blas,
    Nccl,
}

/// A library that stays loaded as long as the process.
pub(crate) struct Loaded {
    wanted: Wanted,
    path: String,
    library: &'static Library,
}

impl Wanted {
    fn title(self) -> &'static str {
        match self {
            Self::Driver => "NVIDIA's driver",
            Self::Nvrtc => "NVRTC",
            Self::Blas => "cuBLAS",
            Self::Nccl => "NCCL",
        }
    }

    /// The name of its file, for a major version of CUDA.
    fn file(self, major: u32) -> String {
        match self {
            Self::Driver => "libcuda.so.1".to_owned(),
            Self::Nvrtc => format!("libnvrtc.so.{major}"),
            Self::Blas => format!("libcublas.so.{major}"),
            Self::Nccl => "libnccl.so.2".to_owned(),
        }
    }

    fn how_to_get(self, major: u32) -> String {
        let wheel = match (self, major) {
            (Self::Driver, _) => {
                return "install NVIDIA's driver, 525 or newer; give a container `--gpus all`; or run Shardwright with `--device cpu`"
                    .into();
            }
            (Self::Nvrtc, 12) => "nvidia-cuda-nvrtc-cu12".to_owned(),
            (Self::Blas, 12) => "nvidia-cublas-cu12".to_owned(),
            (Self::Nvrtc, _) => format!("'nvidia-cuda-nvrtc=={major}.*'"),
            (Self::Blas, _) => format!("'nvidia-cublas=={major}.*'"),
            (Self::Nccl, _) => format!("nvidia-nccl-cu{major}"),
        };
        format!("run `pip install {wheel}`, or name the folders of NVIDIA's libraries in {LIBRARIES}")
    }

    pub(crate) fn load(self) -> Result<Loaded, Error> {
        let majors = if self == Self::Driver { &[12][..] } else { crate::driver::usable_majors() };
        let mut files: Vec<String> = majors.iter().map(|&major| self.file(major)).collect();
        files.dedup();
        match search::find(self, &files) {
            Ok((path, library)) => {
                FILES.lock().unwrap_or_else(PoisonError::into_inner).push((self.title(), path.clone()));
                Ok(Loaded { wanted: self, path, library: Box::leak(Box::new(library)) })
            }
            Err(why) => {
                let cause = format!("{} ({}) {why}", self.title(), files.join(" or "));
                Err(Error::new(cause).with_help(self.how_to_get(majors[0])))
            }
        }
    }
}

impl Loaded {
    /// # Safety
    /// `F` is the type of the function with this name.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, Error> {
        // SAFETY: the caller's promise; and the library is never unloaded.
        unsafe { self.library.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| {
            let cause = format!("{} at {} has no `{name}`, so it is too old", self.wanted.title(), self.path);
            Error::new(cause).with_help(self.wanted.how_to_get(12))
        })
    }
}

/// Declares `Api`, a table of a library's functions, and `api()`, which loads it once.
///
/// The compiler checks each function's arguments against cudarc's, which are generated from NVIDIA's headers. Those
/// after `unchecked` take a [`Status`] where cudarc has an enum.
macro_rules! functions {
    ($wanted:expr; $(fn $name:ident($($argument:ty),*) -> $result:ty;)*
     unchecked: $(fn $other:ident($($given:ty),*) -> $returned:ty;)*) => {
        #[expect(non_snake_case, reason = "the names are NVIDIA's")]
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
            $($other: unsafe extern "C" fn($($given),*) -> $returned,)*
        }

        const _: () = {
            $(let _: unsafe fn($($argument),*) -> _ = sys::$name;)*
        };

        fn api() -> Result<&'static Api, Error> {
            static API: std::sync::OnceLock<Result<Api, Error>> = std::sync::OnceLock::new();
            let load = || {
                let library = $wanted.load()?;
                // SAFETY: the types are those of NVIDIA's headers.
                unsafe {
                    Ok(Api {
                        $($name: library.function(stringify!($name))?,)*
                        $($other: library.function(stringify!($other))?,)*
                    })
                }
            };
            API.get_or_init(load).as_ref().map_err(Clone::clone)
        }
    };
}
pub(crate) use functions;

/// Calls a function of this module's `api()`, and has its `Api::check` word a failure.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        api().and_then(|api| api.check(stringify!($name), (api.$name)($($argument),*)))
    };
}
pub(crate) use call;

/// # Safety
/// `pointer` is null, or leads to text that ends with a zero.
pub(crate) unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned() }
}
