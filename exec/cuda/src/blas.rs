//! cuBLAS, for matmuls.
#![expect(unsafe_code, reason = "it calls cuBLAS")]

use std::ffi::{c_char, c_int, c_longlong, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublas::sys::{
    self, cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t, cudaDataType,
};
use shardwright_ir::{DType, Error};

use crate::driver::{Handle, Memory, Stream};
use crate::kernels::Gemm;
use crate::load::{Status, Wanted, call, functions, text};

functions! {
    Wanted::Blas;
    fn cublasCreate_v2(*mut cublasHandle_t) -> Status;
    fn cublasGetProperty(sys::libraryPropertyType, *mut c_int) -> Status;
    fn cublasDestroy_v2(cublasHandle_t) -> Status;
    fn cublasSetStream_v2(cublasHandle_t, sys::cudaStream_t) -> Status;
    fn cublasSetWorkspace_v2(cublasHandle_t, *mut c_void, usize) -> Status;
    fn cublasSetMathMode(cublasHandle_t, cublasMath_t) -> Status;
    fn cublasGemmStridedBatchedEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const c_void,
        *const c_void, cudaDataType, c_int, c_longlong,
        *const c_void, cudaDataType, c_int, c_longlong, *const c_void,
        *mut c_void, cudaDataType, c_int, c_longlong,
        c_int, cublasComputeType_t, cublasGemmAlgo_t
    ) -> Status;
    unchecked:
    fn cublasGetStatusString(Status) -> *const c_char;
}

impl Api {
    fn check(&self, call: &str, status: Status) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns static text.
        let error = Error::new(format!("{call} failed: {}", unsafe { text((self.cublasGetStatusString)(status)) }));
        if status == sys::cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as Status {
            return Err(error.with_help("the GPU is out of memory: plan under a smaller `--memory`"));
        }
        Err(error)
    }
}

/// cuBLAS on one stream. Sums are kept in f32 to the end, and f32 is not cut to TF32.
#[derive(Debug)]
pub struct Blas {
    handle: Handle<sys::cublasContext>,
    stream: Arc<Stream>,
    /// With room of its own, cuBLAS allocates nothing and chooses the same kernel every time.
    workspace: Memory,
}

impl Blas {
    /// The room that NVIDIA advises for Hopper, and more than for earlier GPUs.
    pub const WORKSPACE_BYTES: usize = 32 << 20;

    /// The major and minor version of the cuBLAS that was found.
    pub fn version() -> Result<[i32; 2], Error> {
        let mut version = [0; 2];
        // SAFETY: each writes one number.
        unsafe {
            call!(cublasGetProperty(sys::libraryPropertyType::MAJOR_VERSION, &mut version[0]))?;
            call!(cublasGetProperty(sys::libraryPropertyType::MINOR_VERSION, &mut version[1]))?;
        }
        Ok(version)
    }

    /// Loads cuBLAS, if that has not been done.
    pub fn load() -> Result<(), Error> {
        api().map(drop)
    }

    /// A handle for this stream.
    pub fn new(stream: Arc<Stream>) -> Result<Self, Error> {
        Self::load()?;
        let (workspace, mut handle) = (stream.gpu().allocate(Self::WORKSPACE_BYTES)?, null_mut());
        let raw = stream.enter()?;
        // SAFETY: it writes one handle.
        unsafe { call!(cublasCreate_v2(&mut handle)) }?;
        let blas = Self { handle: Handle(handle), stream, workspace };
        // SAFETY: the handle keeps its stream and its workspace alive. Setting the stream forgets the workspace.
        unsafe {
            call!(cublasSetStream_v2(handle, raw.cast()))?;
            call!(cublasSetWorkspace_v2(handle, blas.workspace.address() as *mut c_void, Self::WORKSPACE_BYTES))?;
            // A flag on top of the default mode, which is 0.
            call!(cublasSetMathMode(handle, cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))?;
        }
        Ok(blas)
    }

    /// Puts a batch of products on the stream.
    pub fn gemm(&mut self, gemm: &Gemm) -> Result<(), Error> {
        let Gemm { m, n, k, ref alpha, ref beta, a, b, c, batch, .. } = *gemm;
        let [left, right] =
            gemm.transposed.map(|is| if is { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N });
        let (a_type, b_type, c_type) = (data_type(a.dtype)?, data_type(b.dtype)?, data_type(c.dtype)?);
        let (alpha, beta) = (std::ptr::from_ref(alpha).cast(), std::ptr::from_ref(beta).cast());
        self.stream.enter()?;
        // SAFETY: of the host's memory it reads only the two factors, before it returns.
        #[rustfmt::skip]
        let outcome = unsafe {
            call!(cublasGemmStridedBatchedEx(
                self.handle.0, left, right, m, n, k, alpha,
                a.address as *const c_void, a_type, a.leading, a.stride,
                b.address as *const c_void, b_type, b.leading, b.stride, beta,
                c.address as *mut c_void, c_type, c.leading, c.stride,
                batch, cublasComputeType_t::CUBLAS_COMPUTE_32F, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            ))
        };
        outcome.map_err(|error| match self.stream.gpu().architecture() {
            ..80 if a.dtype == DType::Bf16 => error.with_help("GPUs before Ampere have no bf16: use `--dtype f16`"),
            _ => error,
        })
    }
}

fn data_type(dtype: DType) -> Result<cudaDataType, Error> {
    match dtype {
        DType::F32 => Ok(cudaDataType::CUDA_R_32F),
        DType::Bf16 => Ok(cudaDataType::CUDA_R_16BF),
        DType::F16 => Ok(cudaDataType::CUDA_R_16F),
        _ => Err(Error::new(format!("cuBLAS does not multiply {dtype}"))),
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        let _ = self.stream.enter().and_then(|_| unsafe { call!(cublasDestroy_v2(self.handle.0)) });
    }
}
