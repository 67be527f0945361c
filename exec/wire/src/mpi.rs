//! The wire over MPI.
//!
//! Only point-to-point calls that do not block are used. MPI's own collectives add in an order of their choosing, know
//! no 16-bit floats, and do not say whom they wait for. Every call holds one lock, so MPI need not be thread-safe, and
//! the watchdog gets its turn between two polls.
#![expect(unsafe_code, reason = "the crate's safe requests allocate, and panic on errors that must name a rank")]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use mpi::Threading;
use mpi::ffi::{self, MPI_Request, MPI_Status};
use mpi::traits::Communicator;
use shardwright_ir::Error;

use crate::wire::{LANES, Parcels, Part, Wait, Wire};
use shardwright_base::parallel::lock;

const DATA: c_int = 0;
const NOTE: c_int = 1;
const FIRST_LANE: c_int = 2;
/// A longer note is cut short. One this small is sent at once, so receiving it never waits for its sender.
const NOTE_BYTES: usize = 3000;

struct Request(MPI_Request);

// SAFETY: a request is a handle, which any thread may use while it holds the lock.
unsafe impl Send for Request {}

/// The right to call MPI.
struct Library {
    is_open: bool,
    /// Notes on their way, whose bytes MPI may still read.
    notes: Vec<(Request, Vec<u8>)>,
}

pub(crate) struct Mpi {
    rank: usize,
    ranks: usize,
    host: String,
    library: Mutex<Library>,
    /// Those of the current transfer, with the peer, and the bytes expected if it receives.
    requests: Mutex<Vec<(Request, usize, Option<usize>)>>,
    /// For each lane, the parcels on their way, the oldest first.
    parcels: Mutex<[VecDeque<Parcel>; LANES]>,
}

/// Bytes that MPI may still read.
struct Parcel {
    request: Request,
    peer: usize,
    bytes: Vec<u8>,
}

/// Whether the library is Open MPI. This may be asked before it is started.
pub(crate) fn is_open_mpi() -> bool {
    mpi::environment::library_version().is_ok_and(|version| version.contains("Open MPI"))
}

impl Mpi {
    pub(crate) fn open() -> Result<Self, Error> {
        let started = mpi::initialize_with_threading(Threading::Serialized);
        let (universe, threading) = started.ok_or_else(|| {
            Error::new("this program has started MPI itself").with_help("leave that to `Job::current`")
        })?;
        let world = universe.world();
        // Dropping it would wait for all ranks, even after a failure.
        std::mem::forget(universe);
        if threading < Threading::Serialized {
            return Err(Error::new("this MPI may be called from only one thread").with_help("use Open MPI"));
        }
        // SAFETY: MPI is open, and no other thread knows of it yet.
        unsafe { ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN) };
        let (rank, ranks) = (world.rank() as usize, world.size() as usize);
        Ok(Self {
            rank,
            ranks,
            host: mpi::environment::processor_name().unwrap_or_default(),
            library: Mutex::new(Library { is_open: true, notes: Vec::new() }),
            requests: Mutex::new(Vec::with_capacity(2 * ranks)),
            parcels: Mutex::default(),
        })
    }

    /// Waits for a request. One that receives must get the bytes that it expects.
    fn complete(
        &self,
        request: Request,
        peer: usize,
        expected: Option<usize>,
        wait: Wait<'_>,
    ) -> Result<(), (usize, String)> {
        let state = RefCell::new((request, Ok(None)));
        wait(peer, &|| {
            let (request, outcome) = &mut *state.borrow_mut();
            if matches!(outcome, Ok(None)) {
                let mut library = lock(&self.library);
                *outcome =
                    library.test(request).map(|status| status.map(|status| expected.map(|_| library.length(&status))));
            }
            !matches!(outcome, Ok(None))
        });
        if state.into_inner().1.map_err(|cause| (peer, cause))? != Some(expected) {
            return Err((peer, format!("it did not send the {} bytes expected", expected.unwrap_or(0))));
        }
        Ok(())
    }

    /// The lock, if MPI is open and can count so many bytes.
    fn library_for(&self, bytes: usize) -> Result<MutexGuard<'_, Library>, (usize, String)> {
        if c_int::try_from(bytes).is_err() {
            return Err((self.rank, format!("{bytes} bytes between two stages are over MPI's limit of 2 GiB")));
        }
        Some(lock(&self.library))
            .filter(|library| library.is_open)
            .ok_or_else(|| (self.rank, "it has left the job".to_owned()))
    }

    /// The lock, for the watchdog, which must go on even if the thread that holds it is stuck inside MPI.
    fn library_if_free(&self) -> Option<MutexGuard<'_, Library>> {
        let attempt = |_| self.library.try_lock().inspect_err(|_| thread::sleep(Duration::from_micros(100))).ok();
        (0..1000).find_map(attempt).filter(|library| library.is_open)
    }
}

impl Library {
    /// # Safety
    /// MPI is open, and `bytes` stay alive and unchanged until the request is complete or the process ends.
    unsafe fn send(&mut self, bytes: &[u8], peer: usize, tag: c_int) -> Result<Request, String> {
        let (from, count, peer) = (bytes.as_ptr().cast(), bytes.len() as c_int, peer as c_int);
        // SAFETY: the caller's promise.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            let code = ffi::MPI_Isend(from, count, ffi::RSMPI_UINT8_T, peer, tag, ffi::RSMPI_COMM_WORLD, &mut request);
            self.check(code).map(|()| Request(request))
        }
    }

    /// # Safety
    /// MPI is open, and nothing else touches `count` bytes at `to` until the request is complete or the process ends.
    unsafe fn receive(&mut self, to: *mut u8, count: usize, peer: usize, tag: c_int) -> Result<Request, String> {
        let (to, count, peer) = (to.cast(), count as c_int, peer as c_int);
        // SAFETY: the caller's promise.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            let code = ffi::MPI_Irecv(to, count, ffi::RSMPI_UINT8_T, peer, tag, ffi::RSMPI_COMM_WORLD, &mut request);
            self.check(code).map(|()| Request(request))
        }
    }

    /// Moves all requests along, and gives this one's status if it is complete. A request shows that MPI is open.
    fn test(&mut self, request: &mut Request) -> Result<Option<MPI_Status>, String> {
        let (mut done, mut status) = (0, MaybeUninit::zeroed());
        // SAFETY: the request is live, and a status is plain numbers.
        unsafe {
            let code = ffi::MPI_Test(&mut request.0, &mut done, status.as_mut_ptr());
            self.check(code).map(|()| (done != 0).then(|| status.assume_init()))
        }
    }

    /// The bytes in a message that was received or probed.
    fn length(&mut self, status: &MPI_Status) -> usize {
        let mut count = 0;
        // SAFETY: it only reads the status.
        unsafe { ffi::MPI_Get_count(status, ffi::RSMPI_UINT8_T, &mut count) };
        usize::try_from(count).unwrap_or(0)
    }

    fn check(&mut self, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut length) = ([0 as c_char; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
        // SAFETY: the buffer is longer than MPI may write, so it ends with a zero.
        unsafe {
            ffi::MPI_Error_string(code, text.as_mut_ptr(), &mut length);
            Err(CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned())
        }
    }
}

impl Parcels for Mpi {
    fn dispatch(&self, peer: usize, lane: usize, bytes: Vec<u8>) -> Result<(), (usize, String)> {
        let mut parcels = lock(&self.parcels);
        // SAFETY: the bytes are kept, where they are, until `reclaim` has seen the request complete.
        let request = unsafe { self.library_for(bytes.len())?.send(&bytes, peer, FIRST_LANE + lane as c_int) };
        parcels[lane].push_back(Parcel { request: request.map_err(|cause| (peer, cause))?, peer, bytes });
        Ok(())
    }

    fn reclaim(&self, lane: usize, wait: Wait<'_>) -> Result<Option<Vec<u8>>, (usize, String)> {
        let Some(Parcel { request, peer, bytes }) = lock(&self.parcels)[lane].pop_front() else { return Ok(None) };
        // After an error MPI may still read them, so they are then never freed.
        let bytes = ManuallyDrop::new(bytes);
        self.complete(request, peer, None, wait).map(|()| Some(ManuallyDrop::into_inner(bytes)))
    }

    fn collect(&self, peer: usize, lane: usize, bytes: &mut [u8], wait: Wait<'_>) -> Result<(), (usize, String)> {
        let tag = FIRST_LANE + lane as c_int;
        // SAFETY: as in `transfer`, an early return ends the process while the caller still holds the buffer.
        let request = unsafe { self.library_for(bytes.len())?.receive(bytes.as_mut_ptr(), bytes.len(), peer, tag) };
        self.complete(request.map_err(|cause| (peer, cause))?, peer, Some(bytes.len()), wait)
    }
}

impl Wire for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.ranks
    }

    fn host(&self) -> &str {
        &self.host
    }

    fn parcels(&self) -> Option<&dyn Parcels> {
        Some(self)
    }

    fn transfer(
        &self,
        (send, sends): (&[u8], &mut dyn Iterator<Item = Part>),
        (receive, receives): (&mut [u8], &mut dyn Iterator<Item = Part>),
        wait: Wait<'_>,
    ) -> Result<(), (usize, String)> {
        let mut requests = lock(&self.requests);
        let mut library = self.library_for(0)?;
        let (target, room) = (receive.as_mut_ptr(), receive.len());
        for (peer, part) in receives {
            assert!(part.start < part.end && part.end <= room);
            // SAFETY: the part lies within `receive`. This function returns before all requests are complete only
            // with an error or a panic, and either ends the process while the caller still holds the buffers.
            let request = unsafe { library.receive(target.add(part.start), part.len(), peer, DATA) };
            requests.push((request.map_err(|cause| (peer, cause))?, peer, Some(part.len())));
        }
        for (peer, part) in sends {
            // SAFETY: as above.
            let request = unsafe { library.send(&send[part], peer, DATA) };
            requests.push((request.map_err(|cause| (peer, cause))?, peer, None));
        }
        drop(library);
        for (request, peer, expected) in requests.drain(..) {
            self.complete(request, peer, expected, wait)?;
        }
        Ok(())
    }

    fn post_note(&self, peer: usize, mut note: Vec<u8>) {
        let Some(mut library) = self.library_if_free() else { return };
        note.truncate(NOTE_BYTES);
        // SAFETY: the note's bytes are kept, where they are, until its request is complete.
        if let Ok(request) = unsafe { library.send(&note, peer, NOTE) } {
            library.notes.push((request, note));
        }
    }

    fn take_note(&self) -> Option<(usize, Vec<u8>)> {
        let mut library = self.library_if_free()?;
        let mut notes = std::mem::take(&mut library.notes);
        notes.retain_mut(|(request, _)| matches!(library.test(request), Ok(None)));
        library.notes = notes;
        let (mut found, mut status) = (0, MaybeUninit::<MPI_Status>::zeroed());
        // SAFETY: MPI is open, a status is plain numbers, and the buffer is as long as the message that was probed.
        unsafe {
            let world = ffi::RSMPI_COMM_WORLD;
            // A probe looks before it moves things along, and a new TCP connection takes several such moves.
            for _ in 0..4 {
                if found == 0 {
                    library
                        .check(ffi::MPI_Iprobe(ffi::RSMPI_ANY_SOURCE, NOTE, world, &mut found, status.as_mut_ptr()))
                        .ok()?;
                }
            }
            let status = Some(status.assume_init()).filter(|_| found != 0)?;
            let (mut note, peer) = (vec![0u8; library.length(&status)], status.MPI_SOURCE);
            let (to, count) = (note.as_mut_ptr().cast(), note.len() as c_int);
            let code = ffi::MPI_Recv(to, count, ffi::RSMPI_UINT8_T, peer, NOTE, world, ffi::RSMPI_STATUS_IGNORE);
            library.check(code).ok().map(|()| (peer as usize, note))
        }
    }

    fn abort(&self, status: u8, _farewell: &[u8]) {
        if let Some(_library) = self.library_if_free() {
            // SAFETY: MPI is open.
            unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, status.into()) };
        }
    }

    fn close(&self) {
        let mut library = lock(&self.library);
        if std::mem::take(&mut library.is_open) {
            // SAFETY: MPI was open, and no call follows. The bytes of notes that are still on their way are kept.
            unsafe { ffi::MPI_Finalize() };
        }
    }
}
