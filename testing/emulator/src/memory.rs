//! Device memory, cut from one range of the host's addresses that is never used twice.
//!
//! A GPU's allocations can be touched only while its work runs, so the host and other GPUs fault on them, as anything
//! does on the gaps between them and on what was freed. New memory is all ones: NaN in every type of float.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};

use crate::failure::{Failure, ILLEGAL_ADDRESS, INVALID_VALUE, Result, require};

pub(crate) const POISON: u8 = 0xff;
/// All that `cuMemAlloc` promises.
const ALIGNMENT: usize = 256;
const RANGE: usize = 1 << 42;
/// The gap between allocations, and the size of the poison that each maps, copy on write, as often as it needs.
const CHUNK: usize = 4 << 20;
/// A multiple of any system's page.
const PAGE: usize = 64 << 10;

unsafe extern "C" {
    fn emulated_catch_faults(start: *mut c_void, length: usize);
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Allocation {
    pub(crate) bytes: usize,
    /// The GPU in whose context it was made.
    pub(crate) gpu: usize,
    /// The pages, at whose end it lies.
    start: usize,
    end: usize,
}

impl Allocation {
    fn protect(&self, protection: i32) {
        // SAFETY: the pages are this allocation's own.
        let status = unsafe { libc::mprotect(self.start as *mut c_void, self.end - self.start, protection) };
        assert_eq!(status, 0, "mprotect failed");
    }
}

pub(crate) struct Memory {
    range: std::ops::Range<usize>,
    next: usize,
    poison: File,
    allocations: BTreeMap<usize, Allocation>,
    /// The GPU whose allocations can be touched now.
    open: Option<usize>,
}

impl Memory {
    pub(crate) fn new() -> Self {
        let start = map(0, RANGE, libc::PROT_NONE, None).next_multiple_of(PAGE);
        // SAFETY: it only notes the range, and installs a handler.
        unsafe { emulated_catch_faults(start as *mut c_void, RANGE) };
        let poison = file_in_memory(&vec![POISON; CHUNK]);
        Self { range: start..start + RANGE - PAGE, next: start, poison, allocations: BTreeMap::new(), open: None }
    }

    pub(crate) fn used(&self, gpu: usize) -> usize {
        self.allocations.values().filter(|one| one.gpu == gpu).map(|one| one.bytes).sum()
    }

    pub(crate) fn allocate(&mut self, gpu: usize, bytes: usize) -> usize {
        let start = self.next + CHUNK;
        let end = start + bytes.next_multiple_of(PAGE);
        assert!(end + CHUNK < self.range.end, "the emulator has used all its addresses");
        for at in (start..end).step_by(CHUNK) {
            map(at, CHUNK.min(end - at), libc::PROT_NONE, Some(&self.poison));
        }
        let address = end - bytes.next_multiple_of(ALIGNMENT);
        self.next = end;
        self.allocations.insert(address, Allocation { bytes, gpu, start, end });
        address
    }

    pub(crate) fn free(&mut self, address: usize) -> Result {
        let unknown = || Failure::misuse(INVALID_VALUE, format!("{address:#x} is not the start of an allocation"));
        let Allocation { start, end, .. } = self.allocations.remove(&address).ok_or_else(unknown)?;
        map(start, end - start, libc::PROT_NONE, None);
        Ok(())
    }

    /// The allocation that holds all these bytes.
    pub(crate) fn find(&self, address: usize, bytes: usize) -> Result<Allocation> {
        let nearest = self.allocations.range(..=address).next_back().filter(|(_, one)| address < one.end + CHUNK);
        let Some((&start, &one)) = nearest else {
            return Err(Failure::misuse(INVALID_VALUE, format!("{address:#x} was never allocated, or has been freed")));
        };
        let (offset, size) = (address - start, one.bytes);
        require!(
            offset.saturating_add(bytes) <= size,
            INVALID_VALUE,
            "{bytes} bytes at {offset} overrun an allocation of {size}"
        );
        Ok(one)
    }

    /// Fails unless this GPU's work may touch these bytes.
    pub(crate) fn check(&self, gpu: usize, address: usize, bytes: usize) -> Result {
        let one = self.find(address, bytes)?;
        require!(one.gpu == gpu, INVALID_VALUE, "{address:#x} is memory of GPU {}, not of GPU {gpu}", one.gpu);
        Ok(())
    }

    pub(crate) fn check_host(&self, address: usize) -> Result {
        require!(
            address != 0 && !self.range.contains(&address),
            INVALID_VALUE,
            "{address:#x} is not memory of the host"
        );
        Ok(())
    }

    /// Lends bytes to a GPU's work as it runs.
    pub(crate) fn bytes(&mut self, gpu: usize, address: usize, bytes: usize) -> Result<&mut [u8]> {
        if bytes == 0 {
            return Ok(&mut []);
        }
        self.check(gpu, address, bytes).map_err(|failure| failure.with_code(ILLEGAL_ADDRESS))?;
        self.open(Some(gpu));
        // SAFETY: the bytes are mapped, and stay open for as long as `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, bytes) })
    }

    /// Lets one GPU's memory be touched, or none.
    pub(crate) fn open(&mut self, gpu: Option<usize>) {
        if gpu == self.open {
            return;
        }
        for one in self.allocations.values() {
            if Some(one.gpu) == gpu {
                one.protect(libc::PROT_READ | libc::PROT_WRITE);
            } else if Some(one.gpu) == self.open {
                one.protect(libc::PROT_NONE);
            }
        }
        self.open = gpu;
    }

    /// Fails if a kernel wrote between the end of an allocation and its guard page.
    pub(crate) fn check_ends(&self) -> Result {
        for (&address, one) in self.allocations.iter().filter(|(_, one)| Some(one.gpu) == self.open) {
            let end = address + one.bytes;
            // SAFETY: the rest of the last page is mapped, and open.
            let slack = unsafe { std::slice::from_raw_parts(end as *const u8, one.end - end) };
            require!(
                *slack == [POISON; ALIGNMENT][..slack.len()],
                ILLEGAL_ADDRESS,
                "a write beyond an allocation of {}",
                one.bytes
            );
        }
        Ok(())
    }
}

/// Maps a file privately, or else fresh pages: anywhere, or at an address within our range.
fn map(at: usize, length: usize, protection: i32, file: Option<&File>) -> usize {
    let flags = libc::MAP_PRIVATE
        | libc::MAP_NORESERVE
        | if at == 0 { 0 } else { libc::MAP_FIXED }
        | if file.is_some() { 0 } else { libc::MAP_ANONYMOUS };
    // SAFETY: a fixed address replaces only pages of our own range, which nothing borrows.
    let start =
        unsafe { libc::mmap(at as *mut c_void, length, protection, flags, file.map_or(-1, File::as_raw_fd), 0) };
    assert_ne!(start, libc::MAP_FAILED, "mmap failed");
    start as usize
}

pub(crate) fn file_in_memory(bytes: &[u8]) -> File {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"emulator".as_ptr(), libc::MFD_CLOEXEC) };
    assert!(descriptor >= 0, "memfd_create failed");
    // SAFETY: the descriptor is new, and ours alone.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(bytes).expect("memory has room");
    file
}
