//! CUDA graphs: a stream's work, recorded once and then launched with one call.

use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use cudarc::driver::sys;
use shardwright_ir::Error;

use super::{Gpu, Handle, Stream, api};
use crate::load::call;

/// Some launches, with the arguments that they were recorded with.
#[derive(Debug)]
pub struct Graph {
    gpu: &'static Gpu,
    handle: Handle<sys::CUgraphExec_st>,
}

impl Stream {
    /// Records what `issue` puts on this stream, and runs none of it. The stream can be used again whatever comes of it.
    pub fn capture<T, E: From<Error>>(&self, issue: impl FnOnce() -> Result<T, E>) -> Result<(Graph, T), E> {
        let stream = self.enter()?;
        // Other threads go on with their own calls.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the handle is alive.
        unsafe { call!(cuStreamBeginCapture_v2(stream, mode)) }?;
        let issued = issue();
        let mut recorded = null_mut();
        let mut launchable = null_mut();
        // SAFETY: each writes one handle. The recording is destroyed once, and what is made of it does not need it.
        unsafe {
            call!(cuStreamEndCapture(stream, &mut recorded))?;
            let made = call!(cuGraphInstantiateWithFlags(&mut launchable, recorded, 0));
            made.and(call!(cuGraphDestroy(recorded)))?;
        }
        Ok((Graph { gpu: self.gpu(), handle: Handle(launchable) }, issued?))
    }

    /// Launches a graph of this GPU.
    pub fn replay(&self, graph: &Graph) -> Result<(), Error> {
        let stream = self.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(cuGraphLaunch(graph.handle.0, stream)) }?;
        graph.gpu.replays.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

impl Gpu {
    /// How many times this process has launched a graph on it.
    pub fn replays(&self) -> u64 {
        self.replays.load(Ordering::Relaxed)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver keeps it until its launches are done.
        let _ = self.gpu.enter().and_then(|()| unsafe { call!(cuGraphExecDestroy(self.handle.0)) });
    }
}
