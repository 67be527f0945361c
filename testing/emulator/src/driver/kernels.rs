//! Modules, and launches of their kernels.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::Arc;

use crate::failure::{
    Code, Failure, INVALID_HANDLE, INVALID_IMAGE, INVALID_VALUE, NO_BINARY_FOR_GPU, NOT_FOUND, Out, give, require,
};
use crate::image::{self, Kernel};
use crate::machine::{Handle, Machine, call};
use crate::streams::Work;

const MOST_BLOCKS: [c_uint; 3] = [i32::MAX as c_uint, 65_535, 65_535];
const MOST_THREADS: [c_uint; 3] = [1024, 1024, 64];
const ARGUMENT_BYTES: usize = 4096;
/// The dynamic shared memory that a kernel may have unless it asks for more, and the most that Hopper gives.
const USUAL_SHARED_BYTES: c_uint = 48 << 10;
const MOST_SHARED_BYTES: c_uint = 227 << 10;
/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
const SHARED_LIMIT: c_int = 8;

pub(crate) struct Module {
    gpu: usize,
    kernels: Vec<Kernel>,
}

#[derive(Clone, Copy)]
pub(crate) struct Function {
    gpu: usize,
    kernel: Kernel,
    shared_limit: c_uint,
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuModuleLoadData(out: Out<Handle>, cubin: *const u8) -> Code {
    call("cuModuleLoadData", |machine| {
        require!(!cubin.is_null(), INVALID_VALUE, "the image is null");
        // SAFETY: it is a whole image.
        let (gpu, (target, kernels)) = (machine.current()?, unsafe { image::load(cubin) }?);
        // Machine code runs on later GPUs of its major version, under a driver of its CUDA's major version or a later one.
        let (built, own) = (target.architecture, machine.settings.architecture);
        require!(built / 10 == own / 10 && built <= own, NO_BINARY_FOR_GPU, "it is for sm_{built}, not sm_{own}");
        require!(
            target.version / 1000 <= machine.settings.driver / 1000,
            INVALID_IMAGE,
            "it is too new for the driver"
        );
        let handle = machine.new_handle();
        machine.modules.insert(handle, Module { gpu, kernels });
        give(out, handle, INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn cuModuleGetFunction(out: Out<Handle>, module: Handle, name: *const c_char) -> Code {
    call("cuModuleGetFunction", |machine| {
        // SAFETY: the name is a C string.
        let (gpu, name) = (machine.current()?, unsafe { CStr::from_ptr(name) });
        let module = machine.modules.get(&module).filter(|module| module.gpu == gpu);
        let module =
            module.ok_or_else(|| Failure::misuse(INVALID_HANDLE, "the module is not loaded in this context"))?;
        let kernel = module.kernels.iter().find(|kernel| kernel.name == name);
        let kernel = *kernel.ok_or_else(|| Failure::misuse(NOT_FOUND, format!("there is no kernel {name:?}")))?;
        let handle = machine.new_handle();
        machine.functions.insert(handle, Function { gpu, kernel, shared_limit: USUAL_SHARED_BYTES });
        give(out, handle, INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: c_int, bytes: c_uint) -> Code {
    call("cuFuncSetAttribute", |machine| {
        require!(attribute == SHARED_LIMIT, INVALID_VALUE, "the attribute {attribute} is not emulated");
        require!(bytes <= MOST_SHARED_BYTES, INVALID_VALUE, "no block has {bytes} bytes of shared memory");
        let function = machine.functions.get_mut(&function);
        function.ok_or_else(|| Failure::misuse(INVALID_HANDLE, "there is no such function"))?.shared_limit = bytes;
        Ok(())
    })
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
pub(crate) unsafe extern "C" fn cuLaunchKernel(
    function: Handle, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint,
    stream: Handle, arguments: Option<&*const u8>, extra: usize,
) -> Code {
    call("cuLaunchKernel", |machine| {
        let ((gpu, stream), blocks, threads) = (machine.own_stream(stream)?, [gx, gy, gz], [bx, by, bz]);
        let function = machine.functions.get(&function).filter(|function| function.gpu == gpu);
        let Function { kernel, shared_limit, .. } = *function.ok_or_else(|| Failure::misuse(INVALID_HANDLE, "the function is not of this context"))?;
        let fits = |sizes: [c_uint; 3], most: [c_uint; 3]| sizes.iter().zip(most).all(|(size, most)| (1..=most).contains(size));
        require!(fits(blocks, MOST_BLOCKS), INVALID_VALUE, "there can be no grid of {blocks:?}");
        let is_allowed = fits(threads, MOST_THREADS) && bx * by * bz <= kernel.most_threads;
        require!(is_allowed, INVALID_VALUE, "{:?} takes no block of {threads:?}", kernel.name);
        require!(kernel.argument_bytes <= ARGUMENT_BYTES, INVALID_VALUE, "the argument has over {ARGUMENT_BYTES} bytes");
        require!(shared <= shared_limit, INVALID_VALUE, "{:?} may have {shared_limit} bytes of shared memory", kernel.name);
        require!(extra == 0, INVALID_VALUE, "`extra` is not emulated");
        let first = *arguments.ok_or_else(|| Failure::misuse(INVALID_VALUE, "there are no arguments"))?;
        let mut argument = vec![0u128; kernel.argument_bytes.div_ceil(16)];
        // SAFETY: the caller's argument has the size of the kernel's.
        unsafe { argument.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(first, kernel.argument_bytes) };
        let is_backwards = machine.settings.is_backwards.unwrap_or(machine.draw(machine.end_of(stream).count) & 1 == 1);
        let (most, spared) = &machine.settings.blocks;
        let is_spared = spared.iter().any(|name| name.as_bytes() == kernel.name.to_bytes());
        let blocks = if is_spared { blocks } else { [gx.min(*most), gy, gz] };
        let job = move |machine: &mut Machine| {
            machine.memory.open(Some(gpu));
            // SAFETY: the machine is locked while its work runs, and the launch has been checked.
            unsafe { kernel.run(&argument, blocks, threads, is_backwards) }?;
            machine.memory.check_ends()
        };
        machine.enqueue(stream, Work::Run("kernel", Arc::new(job)));
        Ok(())
    })
}
