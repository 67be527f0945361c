//! Shardwright's CUDA kernels, and the calls to NVIDIA's libraries. It serves `shardwright-exec`, and may change in any
//! release.
//!
//! Nothing is linked. The driver, NVRTC, cuBLAS and NCCL are each loaded when first needed, and one that is missing is an
//! error that says where to get it.

mod blas;
mod cache;
mod driver;
pub mod kernels;
mod load;
pub mod nccl;
pub mod nvrtc;
mod trial;

pub use blas::Blas;
pub use driver::{Event, Function, Gpu, Graph, Memory, Stream, driver_version};
pub use load::{LIBRARIES, loaded_files};
pub use trial::trusts;
