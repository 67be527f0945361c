//! A stand-in for NVIDIA's driver, NVRTC, cuBLAS and NCCL, for tests on a machine without a GPU. It never ships.
//!
//! It is one shared library with the entry points that the back end calls, and is loaded as theirs are. Kernels are the
//! back end's own source, built by `g++`. What NVIDIA's documentation forbids is refused with the library's code, and
//! with a line on stderr that starts with `emulator: refused`. It says nothing of speed.
//!
//! [`Installed`] makes a program use it. Its settings are words, in the variable `CUDA_EMULATOR`:
//!
//! | Word | Meaning |
//! |---|---|
//! | `gpus=4`, `memory=BYTES`, `sm=90` | The machine. The default is one GPU of 16 GiB, at `sm_80` |
//! | `driver=13000`, `nvrtc=12080` | The CUDA version of the driver, and of the libraries |
//! | `streams=oldest`, `newest`, `mixed` | Which stream runs first, when several could |
//! | `threads=forwards`, `backwards` | The order of a kernel's threads and blocks, which otherwise varies |
//! | `blocks=2,NAME` | Cuts the grids of all kernels but those named, so that they must loop as at real sizes |
//! | `mma=misread` | The tensor cores take a left side's registers in another order, and Hopper's undo no swizzle, as if the kernels had misread the manual |
//! | `fail=WHAT:N:CODE`, `skip=WHAT:N`, `stall=WHAT:N` | The Nth of something on each GPU, or `all`, fails, is left out or never ends |
//!
//! `WHAT` is an entry point, or a stream's `kernel`, `gemm`, `copy` or `exchange`. `WHAT@2` is only that of GPU 2.
#![cfg(target_os = "linux")]
#![expect(unsafe_code, reason = "it is a C library, and runs code that it has compiled")]

mod blas;
mod compiler;
mod driver;
mod failure;
mod image;
mod install;
mod machine;
mod memory;
mod nccl;
mod nvrtc;
mod settings;
mod streams;
#[cfg(test)]
mod tests;

pub use install::{Installed, is_inside};
