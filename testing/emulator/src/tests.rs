//! The emulator refuses what the real libraries would, and defers its work. Otherwise no test on it would mean much.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::thread;

use crate::blas::{cublasCreate_v2, cublasGemmStridedBatchedEx};
use crate::driver::kernels::{cuLaunchKernel, cuModuleGetFunction, cuModuleLoadData};
use crate::driver::work::{
    cuMemcpyDtoDAsync_v2, cuMemcpyDtoHAsync_v2, cuMemsetD8Async, cuStreamCreate, cuStreamQuery, cuStreamSynchronize,
};
use crate::driver::{cuCtxSetCurrent, cuDevicePrimaryCtxRetain, cuInit, cuMemAlloc_v2};
use crate::failure::{Code, ILLEGAL_ADDRESS, INVALID_CONTEXT, INVALID_VALUE, LAUNCH_FAILED, MISALIGNED_ADDRESS, Out};
use crate::image::{Target, pack};
use crate::machine::{Handle, Locked};
use crate::nccl::{
    self, ncclAllGather, ncclAllReduce, ncclCommAbort, ncclCommGetAsyncError, ncclCommInitRank, ncclGetUniqueId,
};

fn made<T>(call: impl FnOnce(Out<T>) -> Code) -> T {
    let mut out = MaybeUninit::uninit();
    assert_eq!(call(Some(&mut out)), 0);
    // SAFETY: a call that succeeds gives its result.
    unsafe { out.assume_init() }
}

/// Makes a GPU current, and returns a stream and 1 KiB of it. Each test has GPUs of its own, since errors stay.
fn enter(gpu: i32) -> (Handle, usize) {
    Locked::new().settings.change("gpus=16");
    assert_eq!(cuInit(0), 0);
    assert_eq!(cuCtxSetCurrent(made(|out| cuDevicePrimaryCtxRetain(out, gpu))), 0);
    (made(|out| cuStreamCreate(out, 1)), made(|out| cuMemAlloc_v2(out, 1024)))
}

fn first_byte(address: usize, stream: Handle) -> u8 {
    let mut byte = 0;
    // SAFETY: there is room for one byte.
    assert_eq!(unsafe { cuMemcpyDtoHAsync_v2(&mut byte, address, 1, stream) }, 0);
    byte
}

#[test]
fn a_stream_does_nothing_until_it_is_waited_for() {
    let (stream, memory) = enter(0);
    let other = made(|out| cuStreamCreate(out, 1));
    assert_eq!(cuMemsetD8Async(memory, 7, 1024, stream), 0);
    assert_eq!([other, stream, other].map(|stream| first_byte(memory, stream)), [0xff, 7, 7]);
}

#[test]
fn copies_stay_within_a_buffer_and_a_context() {
    let ((_, foreign), (stream, memory)) = (enter(1), enter(2));
    assert_eq!(cuMemsetD8Async(memory + 1, 0, 1024, stream), INVALID_VALUE);
    assert_eq!(cuMemcpyDtoDAsync_v2(memory, foreign, 4, stream), INVALID_VALUE);
    assert_eq!(cuMemcpyDtoDAsync_v2(memory, memory + 2, 4, stream), INVALID_VALUE);
    assert_eq!(cuCtxSetCurrent(0), 0);
    assert_eq!(cuMemsetD8Async(memory, 0, 4, stream), INVALID_CONTEXT);
}

#[test]
fn a_product_needs_its_leading_dimensions_its_types_and_room() {
    let (memory, blas) = (enter(3).1, made(|out| cublasCreate_v2(out)));
    // A of 4 x 2 in f32, times B of 2 x 3.
    let gemm = |[lda, ldb, ldc]: [i32; 3], b_type: i32, c: usize| {
        let (one, a, b) = (Some(&1.0), memory, memory + 256);
        cublasGemmStridedBatchedEx(
            blas,
            0,
            0,
            4,
            3,
            2,
            one,
            a,
            0,
            lda,
            0,
            b,
            b_type,
            ldb,
            0,
            one,
            memory + c,
            0,
            ldc,
            0,
            1,
            68,
            -1,
        )
    };
    assert_eq!([[4, 2, 4], [3, 2, 4], [4, 1, 4], [4, 2, 3]].map(|leading| gemm(leading, 0, 512)), [0, 7, 7, 7]);
    assert_eq!([(14, 512), (0, 1000), (0, 4)].map(|(b_type, c)| gemm([4, 2, 4], b_type, c)), [15, 13, 7]);
}

/// The codes of a launch, and of waiting for it.
fn launch(gpu: i32, body: &str, [blocks, threads]: [u32; 2]) -> [Code; 2] {
    let ((stream, memory), folder) = (enter(gpu), tempfile::tempdir().unwrap());
    let source = format!("extern \"C\" __global__ void __launch_bounds__(256) kernel(int* x) {{ {body} }}");
    let cubin = pack(
        &crate::compiler::build(&source, folder.path(), false).unwrap(),
        Target { architecture: 80, version: 12080 },
    );
    let (name, argument) = (CString::new("kernel").unwrap(), std::ptr::from_ref(&memory).cast());
    // SAFETY: the image is whole, the name ends with a zero, and the argument is one pointer.
    unsafe {
        let module = made(|out| cuModuleLoadData(out, cubin.as_ptr()));
        let function = made(|out| cuModuleGetFunction(out, module, name.as_ptr()));
        [
            cuLaunchKernel(function, 1, blocks, 1, threads, 1, 1, 0, stream, Some(&argument), 0),
            cuStreamSynchronize(stream),
        ]
    }
}

#[test]
fn a_kernel_keeps_to_the_launch_limits_its_buffers_and_its_barriers() {
    let fill = "x[threadIdx.x] = 1;";
    let sizes = [[1, 256], [1, 257], [1, 0], [65_536, 1]];
    assert_eq!(sizes.map(|sizes| launch(4, fill, sizes)[0]), [0, INVALID_VALUE, INVALID_VALUE, INVALID_VALUE]);
    assert_eq!(launch(5, "x[threadIdx.x + 1] = 1;", [1, 256]), [0, ILLEGAL_ADDRESS]);
    assert_eq!(launch(6, "*(long long*)(x + 1) = 1;", [1, 1]), [0, MISALIGNED_ADDRESS]);
    assert_eq!(launch(7, "if (threadIdx.x < 9) __syncthreads();\nelse __syncthreads();", [1, 64]), [0, LAUNCH_FAILED]);
}

/// Two ranks on these GPUs each make some calls. Returns an error of either communicator, or 0 once both have ended.
fn on_two_ranks(gpus: [i32; 2], calls: impl Fn(usize, Handle, (Handle, usize)) -> Code + Sync) -> Code {
    let (id, found) = (made(|out| ncclGetUniqueId(out)), std::sync::OnceLock::new());
    let rank = |rank: usize| {
        let ((stream, memory), mut communicator) = (enter(gpus[rank]), MaybeUninit::new(0));
        let code = ncclCommInitRank(Some(&mut communicator), 2, id, rank as i32);
        // SAFETY: it began as zero.
        let communicator = unsafe { communicator.assume_init() };
        let mut code = if code == 0 { calls(rank, communicator, (stream, memory)) } else { code };
        while code == 0 && found.get().is_none() && cuStreamQuery(stream) != 0 {
            code = made(|out| ncclCommGetAsyncError(communicator, out));
        }
        (code != 0).then(|| found.set(code));
        (communicator != 0).then(|| ncclCommAbort(communicator));
    };
    thread::scope(|scope| drop([0, 1].map(|number| scope.spawn(move || rank(number)))));
    found.get().copied().unwrap_or(0)
}

#[test]
fn the_ranks_of_a_collective_must_agree() {
    let folder = tempfile::tempdir().unwrap();
    Locked::new().settings.meetings = folder.path().into();
    let reduce = |count, communicator, (stream, at): (Handle, usize)| {
        ncclAllReduce(at, at + 512, count, 7, 0, communicator, stream)
    };
    let gather = |communicator, (stream, at): (Handle, usize)| ncclAllGather(at, at + 512, 8, 7, communicator, stream);
    assert_eq!(
        on_two_ranks([8, 9], |_, communicator, own| reduce(8, communicator, own) + gather(communicator, own)),
        0
    );
    assert_eq!(
        on_two_ranks([8, 9], |rank, communicator, own| reduce(8 + rank, communicator, own)),
        nccl::INVALID_USAGE
    );
    let swapped = |rank, communicator, own| match rank {
        0 => reduce(8, communicator, own) + gather(communicator, own),
        _ => gather(communicator, own) + reduce(8, communicator, own),
    };
    assert_eq!(on_two_ranks([8, 9], swapped), nccl::INVALID_USAGE);
    assert_eq!(on_two_ranks([8, 9], |_, communicator, own| reduce(129, communicator, own)), nccl::INVALID_ARGUMENT);
    assert_eq!(on_two_ranks([8, 8], |_, _, _| 0), nccl::INVALID_USAGE);
}
