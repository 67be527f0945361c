//! Streams, and the events that order one after another.
//!
//! Addresses are the GPU's, so a wrong one fails there and cannot touch the host's memory.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUresult};
use shardwright_ir::Error;

use super::{Function, Gpu, Handle, api};
use crate::kernels::{Address, Kernel};
use crate::load::{Status, call};

/// A queue of work for a GPU, which is done in order. Only the calls that say so wait for it.
#[derive(Debug)]
pub struct Stream {
    gpu: &'static Gpu,
    handle: Handle<sys::CUstream_st>,
}

/// A point in a stream. One that was never recorded counts as reached.
#[derive(Debug)]
pub struct Event {
    gpu: &'static Gpu,
    handle: Handle<sys::CUevent_st>,
}

impl Stream {
    /// A stream that waits for no other.
    pub fn new(gpu: &'static Gpu) -> Result<Self, Error> {
        gpu.enter()?;
        let mut stream = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Self { gpu, handle: Handle(stream) })
    }

    /// Its GPU.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// Its handle, for a call from this thread.
    pub(crate) fn enter(&self) -> Result<sys::CUstream, Error> {
        self.gpu.enter().map(|()| self.handle.0)
    }

    /// Launches a kernel, whose function was loaded on this GPU.
    pub fn launch(&self, function: &Function, kernel: &Kernel) -> Result<(), Error> {
        let (stream, [gx, gy, gz], [bx, by, bz]) = (self.enter()?, kernel.grid, kernel.block);
        let mut arguments = [kernel.arguments().as_ptr().cast_mut().cast()];
        let (function, arguments) = (function.0.0, arguments.as_mut_ptr());
        let shared = kernel.module.shared_bytes() as u32;
        // SAFETY: each of our kernels takes one struct, which the driver copies before it returns.
        unsafe { call!(cuLaunchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, arguments, null_mut())) }
            .map_err(|error| error.within(kernel.name))
    }

    /// Sets bytes to zero.
    pub fn zero(&self, to: Address, bytes: usize) -> Result<(), Error> {
        let stream = self.enter()?;
        // SAFETY: it touches no memory of the host.
        if bytes == 0 { Ok(()) } else { unsafe { call!(cuMemsetD8Async(to, 0, bytes, stream)) } }
    }

    /// Copies bytes from this or another GPU. The two ranges must not overlap.
    pub fn copy(&self, (source, from): (&Gpu, Address), to: Address, bytes: usize) -> Result<(), Error> {
        let (theirs, own, stream) = (source.context()?, self.gpu.context()?, self.enter()?);
        // SAFETY: they touch no memory of the host.
        unsafe {
            match bytes {
                0 => Ok(()),
                _ if theirs == own => call!(cuMemcpyDtoDAsync_v2(to, from, bytes, stream)),
                _ => call!(cuMemcpyPeerAsync(to, own, from, theirs, bytes, stream)),
            }
        }
    }

    /// Copies bytes from the host, and waits for the stream.
    pub fn upload(&self, from: &[u8], to: Address) -> Result<(), Error> {
        if !from.is_empty() {
            let stream = self.enter()?;
            // SAFETY: the bytes are borrowed until the copy is done.
            unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream)) }?;
        }
        self.synchronize()
    }

    /// Copies bytes to the host, and waits for the stream.
    pub fn download(&self, from: Address, to: &mut [u8]) -> Result<(), Error> {
        if !to.is_empty() {
            let stream = self.enter()?;
            // SAFETY: the bytes are borrowed until the copy is done.
            unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), stream)) }?;
        }
        self.synchronize()
    }

    /// Moves an event of this GPU to the stream's present end.
    pub fn record(&self, event: &Event) -> Result<(), Error> {
        let stream = self.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(cuEventRecord(event.handle.0, stream)) }
    }

    /// Holds later work back until the point is reached where the event is now. It may be another GPU's.
    pub fn wait_for(&self, event: &Event) -> Result<(), Error> {
        let stream = self.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(cuStreamWaitEvent(stream, event.handle.0, 0)) }
    }

    /// Waits until all its work is done.
    pub fn synchronize(&self) -> Result<(), Error> {
        let stream = self.enter()?;
        // SAFETY: the handle is alive.
        unsafe { call!(cuStreamSynchronize(stream)) }
    }

    /// Whether all its work is done.
    pub fn is_idle(&self) -> Result<bool, Error> {
        let stream = self.enter()?;
        // SAFETY: the handle is alive.
        is_ready("cuStreamQuery", unsafe { (api()?.cuStreamQuery)(stream) })
    }
}

impl Event {
    /// An event that keeps no time.
    pub fn new(gpu: &'static Gpu) -> Result<Self, Error> {
        gpu.enter()?;
        let mut event = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self { gpu, handle: Handle(event) })
    }

    /// Whether all the work before it is done.
    pub fn is_reached(&self) -> Result<bool, Error> {
        self.gpu.enter()?;
        // SAFETY: the handle is alive.
        is_ready("cuEventQuery", unsafe { (api()?.cuEventQuery)(self.handle.0) })
    }
}

fn is_ready(call: &str, status: Status) -> Result<bool, Error> {
    if status == CUresult::CUDA_ERROR_NOT_READY as Status {
        Ok(false)
    } else {
        api()?.check(call, status).map(|()| true)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver keeps it until its work is done.
        let _ = self.enter().and_then(|stream| unsafe { call!(cuStreamDestroy_v2(stream)) });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver keeps it until it is reached.
        let _ = self.gpu.enter().and_then(|()| unsafe { call!(cuEventDestroy_v2(self.handle.0)) });
    }
}
