//! Streams, events and copies.

use std::ffi::c_uint;
use std::sync::{Arc, OnceLock};

use super::graphs::CAPTURE_UNSUPPORTED;
use crate::failure::{Code, Failure, INVALID_HANDLE, INVALID_VALUE, NOT_READY, Out, Result, give, require};
use crate::machine::{Handle, Locked, Machine, call};
use crate::streams::{Mark, Stream, Work};

const NON_BLOCKING: c_uint = 1;

pub(crate) struct Event {
    gpu: usize,
    /// Where it was last recorded.
    mark: Option<Mark>,
}

impl Machine {
    /// The calling thread's GPU, and a stream that must be that one's.
    pub(crate) fn own_stream(&self, stream: Handle) -> Result<(usize, Handle)> {
        let gpu = self.current()?;
        Ok((gpu, self.stream(stream, gpu)?))
    }

    /// The same for a call that cannot be part of a graph, or is not emulated as part of one.
    pub(crate) fn live_stream(&self, stream: Handle) -> Result<(usize, Handle)> {
        require!(!self.captures.contains_key(&stream), CAPTURE_UNSUPPORTED, "the stream is being captured");
        self.own_stream(stream)
    }

    fn event(&mut self, event: Handle) -> Result<&mut Event> {
        let found = self.events.get_mut(&event);
        found.ok_or_else(|| Failure::misuse(INVALID_HANDLE, "the event was never created, or has been destroyed"))
    }
}

/// Asking lets the work run, as a GPU would have meanwhile.
fn query(machine: &mut Locked, gpu: usize, mark: Mark) -> Result {
    let was_done = machine.is_done(mark);
    machine.want(mark);
    machine.run();
    machine.check_well(gpu)?;
    if was_done { Ok(()) } else { Err(Failure::befalls(NOT_READY)) }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn cuStreamCreate(out: Out<Handle>, flags: c_uint) -> Code {
    call("cuStreamCreate", |machine| {
        require!(flags <= NON_BLOCKING, INVALID_VALUE, "there are no flags {flags}");
        let (gpu, handle) = (machine.current()?, machine.new_handle());
        machine.streams.insert(handle, Stream::new(gpu, flags != NON_BLOCKING));
        give(out, handle, INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Code {
    call("cuStreamDestroy_v2", |machine| {
        let stream = machine.own_stream(stream)?.1;
        machine.streams.entry(stream).and_modify(|stream| stream.is_destroyed = true);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn cuStreamSynchronize(stream: Handle) -> Code {
    call("cuStreamSynchronize", |machine| {
        let (gpu, stream) = machine.live_stream(stream)?;
        let end = machine.end_of(stream);
        machine.finish(&[end]);
        machine.check_well(gpu)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn cuStreamQuery(stream: Handle) -> Code {
    call("cuStreamQuery", |machine| {
        let (gpu, stream) = machine.live_stream(stream)?;
        let end = machine.end_of(stream);
        query(machine, gpu, end)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint) -> Code {
    call("cuStreamWaitEvent", |machine| {
        require!(flags == 0, INVALID_VALUE, "the flags must be 0");
        let (stream, mark) = (machine.live_stream(stream)?.1, machine.event(event)?.mark);
        mark.into_iter().for_each(|mark| _ = machine.enqueue(stream, Work::Wait(mark)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<Handle>, flags: c_uint) -> Code {
    call("cuEventCreate", |machine| {
        require!(flags < 4, INVALID_VALUE, "the flags {flags} are not emulated");
        let (gpu, handle) = (machine.current()?, machine.new_handle());
        machine.events.insert(handle, Event { gpu, mark: None });
        give(out, handle, INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Code {
    call("cuEventDestroy_v2", |machine| machine.event(event).map(drop).map(|()| _ = machine.events.remove(&event)))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Code {
    call("cuEventRecord", |machine| {
        let (gpu, stream) = machine.live_stream(stream)?;
        let (end, event) = (machine.end_of(stream), machine.event(event)?);
        require!(event.gpu == gpu, INVALID_HANDLE, "the event is of GPU {}, and the stream of GPU {gpu}", event.gpu);
        event.mark = Some(end);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Code {
    call("cuEventQuery", |machine| {
        let Event { gpu, mark } = *machine.event(event)?;
        mark.map_or(Ok(()), |mark| query(machine, gpu, mark))
    })
}

/// Puts a copy on a stream, once the bytes that it writes are known to be that GPU's.
fn write(
    machine: &mut Machine,
    (to, bytes, stream): (usize, usize, Handle),
    read: impl Fn(&mut Machine) -> Result<Vec<u8>> + Send + Sync + 'static,
) -> Result {
    let (gpu, stream) = machine.own_stream(stream)?;
    machine.memory.check(gpu, to, bytes)?;
    let job = move |machine: &mut Machine| {
        let source = read(machine)?;
        machine.memory.bytes(gpu, to, bytes).map(|target| target.copy_from_slice(&source))
    };
    machine.enqueue(stream, Work::Run("copy", Arc::new(job)));
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn cuMemsetD8Async(to: usize, value: u8, bytes: usize, stream: Handle) -> Code {
    call("cuMemsetD8Async", |machine| write(machine, (to, bytes, stream), move |_| Ok(vec![value; bytes])))
}

/// Memory that is not pinned has been read by the time that it returns.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, bytes: usize, stream: Handle) -> Code {
    call("cuMemcpyHtoDAsync_v2", |machine| {
        machine.memory.check_host(from as usize)?;
        // SAFETY: the caller has so many bytes there.
        let staged = unsafe { std::slice::from_raw_parts(from, bytes) }.to_vec();
        write(machine, (to, bytes, stream), move |_| Ok(staged.clone()))
    })
}

/// Into memory that is not pinned, it returns only once the copy is done.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: usize, bytes: usize, stream: Handle) -> Code {
    call("cuMemcpyDtoHAsync_v2", |machine| {
        let (gpu, stream) = machine.live_stream(stream)?;
        machine.memory.check_host(to as usize).and(machine.memory.check(gpu, from, bytes))?;
        let staged = Arc::new(OnceLock::new());
        let landing = staged.clone();
        let job = move |machine: &mut Machine| {
            machine.memory.bytes(gpu, from, bytes).map(|read| drop(landing.set(read.to_vec())))
        };
        let mark = machine.enqueue(stream, Work::Run("copy", Arc::new(job)));
        machine.finish(&[mark]);
        // SAFETY: the caller has room for so many bytes there.
        staged.get().inspect(|staged| unsafe { to.copy_from_nonoverlapping(staged.as_ptr(), bytes) });
        machine.check_well(gpu)
    })
}

fn copy(machine: &mut Machine, to: usize, (source, from): (usize, usize), bytes: usize, stream: Handle) -> Result {
    machine.memory.check(source, from, bytes)?;
    require!(to.abs_diff(from) >= bytes, INVALID_VALUE, "the source and the target overlap");
    write(machine, (to, bytes, stream), move |machine| Ok(machine.memory.bytes(source, from, bytes)?.to_vec()))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle) -> Code {
    call("cuMemcpyDtoDAsync_v2", |machine| {
        machine.current().and_then(|gpu| copy(machine, to, (gpu, from), bytes, stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    to: usize,
    target: Handle,
    from: usize,
    source: Handle,
    bytes: usize,
    stream: Handle,
) -> Code {
    call("cuMemcpyPeerAsync", |machine| {
        machine.memory.check(machine.gpu_of(target)?, to, bytes)?;
        machine.gpu_of(source).and_then(|gpu| copy(machine, to, (gpu, from), bytes, stream))
    })
}
