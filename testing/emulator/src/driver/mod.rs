//! The driver: GPUs, their contexts and their memory.

pub(crate) mod graphs;
pub(crate) mod kernels;
pub(crate) mod work;

use std::ffi::{c_char, c_int, c_uint};

pub(crate) use self::graphs::Graph;
pub(crate) use self::kernels::{Function, Module};
pub(crate) use self::work::Event;
use crate::failure::{
    Code, Failure, INVALID_CONTEXT, INVALID_DEVICE, INVALID_VALUE, NO_DEVICE, OUT_OF_MEMORY, Out, Result, describe,
    give, require,
};
use crate::machine::{CURRENT, Gpu, Handle, Machine, call};
use crate::streams::Stream;

const COMPUTE_CAPABILITY: [c_int; 2] = [75, 76];

impl Machine {
    fn device(&self, device: c_int) -> Result<usize> {
        self.check_initialised()?;
        require!((0..self.gpus.len() as c_int).contains(&device), INVALID_DEVICE, "there is no device {device}");
        Ok(device as usize)
    }

    pub(crate) fn gpu_of(&self, context: Handle) -> Result<usize> {
        let gpu = self.gpus.iter().position(|gpu| gpu.context == context && gpu.retained > 0);
        gpu.ok_or_else(|| Failure::misuse(INVALID_CONTEXT, "the context was never retained"))
    }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn cuInit(flags: c_uint) -> Code {
    call("cuInit", |machine| {
        require!(flags == 0, INVALID_VALUE, "the flags must be 0");
        for number in machine.settings.visible().into_iter().skip(machine.gpus.len()) {
            let (context, legacy, gpu) = (machine.new_handle(), machine.new_handle(), machine.gpus.len());
            machine.streams.insert(legacy, Stream::new(gpu, true));
            machine.gpus.push(Gpu { number, context, retained: 0, legacy, error: None });
        }
        if machine.gpus.is_empty() { Err(Failure::befalls(NO_DEVICE)) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(out: Out<c_int>) -> Code {
    call("cuDriverGetVersion", |machine| give(out, machine.settings.driver, INVALID_VALUE))
}

fn word(code: Code, which: usize, out: Out<*const c_char>) -> Code {
    let text = describe(code).map(|texts| texts[which].as_ptr());
    let given = give(out, text.unwrap_or(std::ptr::null()), INVALID_VALUE);
    if given.is_ok() && text.is_some() { 0 } else { INVALID_VALUE }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: Code, out: Out<*const c_char>) -> Code {
    word(code, 0, out)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: Code, out: Out<*const c_char>) -> Code {
    word(code, 1, out)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: Out<c_int>) -> Code {
    call("cuDeviceGetCount", |machine| {
        machine.check_initialised().and(give(out, machine.gpus.len() as c_int, INVALID_VALUE))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(out: Out<c_int>, ordinal: c_int) -> Code {
    call("cuDeviceGet", |machine| give(out, machine.device(ordinal)? as c_int, INVALID_VALUE))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(out: *mut u8, room: c_int, device: c_int) -> Code {
    call("cuDeviceGetName", |machine| {
        let name = b"Emulated GPU\0";
        require!(!out.is_null() && room >= name.len() as c_int, INVALID_VALUE, "there is no room for the name");
        // SAFETY: the caller has room for it.
        machine.device(device).map(|_| unsafe { out.copy_from_nonoverlapping(name.as_ptr(), name.len()) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: c_int) -> Code {
    call("cuDeviceGetUuid_v2", |machine| {
        give(out, (machine.gpus[machine.device(device)?].number as u128 + 1).to_le_bytes(), INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: Out<c_int>, attribute: c_int, device: c_int) -> Code {
    call("cuDeviceGetAttribute", |machine| {
        require!(COMPUTE_CAPABILITY.contains(&attribute), INVALID_VALUE, "the attribute {attribute} is not emulated");
        let number = machine.device(device).map(|_| machine.settings.architecture)?;
        give(out, if attribute == COMPUTE_CAPABILITY[0] { number / 10 } else { number % 10 }, INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(out: Out<usize>, device: c_int) -> Code {
    call("cuDeviceTotalMem_v2", |machine| machine.device(device).and(give(out, machine.settings.memory, INVALID_VALUE)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn cuDevicePrimaryCtxRetain(out: Out<Handle>, device: c_int) -> Code {
    call("cuDevicePrimaryCtxRetain", |machine| {
        let gpu = machine.device(device)?;
        machine.gpus[gpu].retained += 1;
        give(out, machine.gpus[gpu].context, INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn cuCtxSetCurrent(context: Handle) -> Code {
    call("cuCtxSetCurrent", |machine| {
        CURRENT.set((context != 0).then(|| machine.gpu_of(context)).transpose()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Code {
    call("cuMemGetInfo_v2", |machine| {
        let (used, all) = (machine.memory.used(machine.current()?), machine.settings.memory);
        give(free, all - used, INVALID_VALUE).and(give(total, all, INVALID_VALUE))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn cuMemAlloc_v2(out: Out<usize>, bytes: usize) -> Code {
    call("cuMemAlloc_v2", |machine| {
        let gpu = machine.current()?;
        require!(bytes > 0, INVALID_VALUE, "the size is zero");
        if bytes > machine.settings.memory - machine.memory.used(gpu) {
            return Err(Failure::befalls(OUT_OF_MEMORY));
        }
        give(out, machine.memory.allocate(gpu, bytes), INVALID_VALUE)
    })
}

/// It waits for the whole GPU.
#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: usize) -> Code {
    call("cuMemFree_v2", |machine| {
        let ends = machine.ends_on(machine.current()?);
        machine.finish(&ends);
        machine.memory.free(address)
    })
}
