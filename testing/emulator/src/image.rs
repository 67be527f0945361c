//! What stands in for a cubin: the host's shared library, and after it what it was compiled for.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::IntoRawFd;
use std::sync::Mutex;

use crate::failure::{Failure, INVALID_IMAGE, Result, require};
use crate::memory::file_in_memory;

const ELF: &[u8] = b"\x7fELF";

/// What NVRTC was asked for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub(crate) architecture: i32,
    /// NVRTC's own version, as in 12080.
    pub(crate) version: i32,
}

/// `struct emulated_kernel`.
#[repr(C)]
#[derive(Debug)]
struct Entry {
    name: *const c_char,
    run: usize,
    thread: usize,
    argument_bytes: u32,
    most_threads: u32,
    shared: [usize; 2],
    has_run: c_int,
}

unsafe extern "C" {
    fn emulated_launch(
        kernel: usize,
        argument: *const c_void,
        blocks: &[u32; 3],
        threads: &[u32; 3],
        is_backwards: c_int,
        message: *mut u8,
        room: usize,
    ) -> c_int;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    pub(crate) name: &'static CStr,
    pub(crate) argument_bytes: usize,
    pub(crate) most_threads: u32,
    entry: usize,
}

impl Kernel {
    /// # Safety
    /// The machine must be locked, the argument must have the kernel's size, and a block 1 to 1024 threads.
    pub(crate) unsafe fn run(
        &self,
        argument: &[u128],
        blocks: [u32; 3],
        threads: [u32; 3],
        is_backwards: bool,
    ) -> Result {
        let mut message = [0; 256];
        let (argument, text) = (argument.as_ptr().cast(), message.as_mut_ptr());
        // SAFETY: the caller's promise. The kernel's own faults come back as a code.
        match unsafe {
            emulated_launch(self.entry, argument, &blocks, &threads, is_backwards.into(), text, message.len())
        } {
            0 => Ok(()),
            code => {
                let why = CStr::from_bytes_until_nul(&message).unwrap_or_default();
                Err(Failure::misuse(code, format!("{}: {}", self.name.to_string_lossy(), why.to_string_lossy())))
            }
        }
    }
}

fn hash(bytes: &[u8]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes)
}

/// What `nvrtcGetCUBIN` gives.
pub(crate) fn pack(library: &[u8], Target { architecture, version }: Target) -> Vec<u8> {
    [library, &architecture.to_le_bytes(), &version.to_le_bytes(), &hash(library).to_le_bytes()].concat()
}

/// # Safety
/// It must point to a whole ELF file, or to text that ends in a zero, as `cuModuleLoadData` demands.
pub(crate) unsafe fn load(image: *const u8) -> Result<(Target, Vec<Kernel>)> {
    // SAFETY: an ELF file has zeros in its header.
    let text = unsafe { CStr::from_ptr(image.cast()) }.to_bytes();
    // A file from a cache may have been damaged, which is no fault of the caller's.
    if !text.starts_with(ELF) {
        return Err(Failure::befalls(INVALID_IMAGE));
    }
    // SAFETY: the file ends with its section headers, and our 16 bytes follow.
    unsafe {
        let header = image.cast::<libc::Elf64_Ehdr>().read_unaligned();
        require!(header.e_machine != 190, INVALID_IMAGE, "the cubin is a real one, for a real GPU");
        let length = header.e_shoff as usize + usize::from(header.e_shnum) * usize::from(header.e_shentsize);
        unpack(std::slice::from_raw_parts(image, length + 16))
    }
}

fn unpack(cubin: &[u8]) -> Result<(Target, Vec<Kernel>)> {
    static LOADED: Mutex<BTreeMap<u64, Vec<Kernel>>> = Mutex::new(BTreeMap::new());
    let (library, tail) = cubin.split_last_chunk::<16>().ok_or(Failure::befalls(INVALID_IMAGE))?;
    let ([architecture, version], key) = (bytemuck::pod_read_unaligned::<[i32; 2]>(&tail[..8]), hash(library));
    if tail[8..] != key.to_le_bytes() {
        return Err(Failure::befalls(INVALID_IMAGE));
    }
    let kernels = LOADED.lock().expect("nothing panics under it").entry(key).or_insert_with(|| open(library)).clone();
    Ok((Target { architecture, version }, kernels))
}

/// The library stays for good, and so does its descriptor, since the loader knows it by that name.
fn open(library: &[u8]) -> Vec<Kernel> {
    let path =
        CString::new(format!("/proc/self/fd/{}", file_in_memory(library).into_raw_fd())).expect("it has no zero");
    let mut kernels = Vec::new();
    // SAFETY: the library is one that we built. Its table ends with an entry that has no name.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
        let mut entry = libc::dlsym(library, c"emulated_kernels".as_ptr()).cast::<Entry>();
        while let Entry { name, argument_bytes, most_threads, .. } = *entry
            && !name.is_null()
        {
            let (name, argument_bytes) = (CStr::from_ptr(name), argument_bytes as usize);
            kernels.push(Kernel { name, argument_bytes, most_threads, entry: entry as usize });
            entry = entry.add(1);
        }
    }
    kernels
}
