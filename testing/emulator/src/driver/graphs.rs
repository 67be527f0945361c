//! Graphs that are captured from one stream.

use std::ffi::c_int;

use crate::failure::{Code, Failure, INVALID_HANDLE, INVALID_VALUE, Out, give, require};
use crate::machine::{Handle, call};
use crate::streams::Work;

const ILLEGAL_STATE: Code = 401;
pub(crate) const CAPTURE_UNSUPPORTED: Code = 900;

/// A recording, or what is made of one.
pub(crate) struct Graph {
    gpu: usize,
    pub(crate) work: Vec<Work>,
    is_launchable: bool,
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: c_int) -> Code {
    call("cuStreamBeginCapture_v2", |machine| {
        require!(stream > 1 && (0..3).contains(&mode), INVALID_VALUE, "it needs a mode, and a stream of its own");
        let stream = machine.live_stream(stream)?.1;
        machine.captures.insert(stream, Vec::new());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, out: Out<Handle>) -> Code {
    call("cuStreamEndCapture", |machine| {
        let (gpu, stream) = machine.own_stream(stream)?;
        let work = machine.captures.remove(&stream);
        let work = work.ok_or_else(|| Failure::misuse(ILLEGAL_STATE, "the stream is not being captured"))?;
        let handle = machine.new_handle();
        machine.graphs.insert(handle, Graph { gpu, work, is_launchable: false });
        give(out, handle, INVALID_VALUE)
    })
}

fn unknown() -> Failure {
    Failure::misuse(INVALID_HANDLE, "there is no such graph on this GPU")
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, flags: u64) -> Code {
    call("cuGraphInstantiateWithFlags", |machine| {
        require!(flags == 0, INVALID_VALUE, "no flags are emulated");
        let recorded = machine.graphs.get(&graph).filter(|graph| !graph.is_launchable).ok_or_else(unknown)?;
        let made = Graph { gpu: recorded.gpu, work: recorded.work.clone(), is_launchable: true };
        let handle = machine.new_handle();
        machine.graphs.insert(handle, made);
        give(out, handle, INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(graph: Handle, stream: Handle) -> Code {
    call("cuGraphLaunch", |machine| {
        let (gpu, stream) = machine.live_stream(stream)?;
        let graph = machine.graphs.get(&graph).filter(|graph| graph.is_launchable && graph.gpu == gpu);
        for work in graph.ok_or_else(unknown)?.work.clone() {
            machine.enqueue(stream, work);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Code {
    call("cuGraphDestroy", |machine| machine.graphs.remove(&graph).map(drop).ok_or_else(unknown))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(graph: Handle) -> Code {
    call("cuGraphExecDestroy", |machine| machine.graphs.remove(&graph).map(drop).ok_or_else(unknown))
}
