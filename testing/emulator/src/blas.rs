//! cuBLAS: a handle, and the batched product of matrices in mixed precision.

use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;

use half::{bf16, f16};

use crate::failure::{Code, Failure, Out, Result, give, require};
use crate::machine::{CURRENT, Handle, Machine, call};
use crate::streams::Work;

const NOT_INITIALIZED: Code = 1;
const INVALID_VALUE: Code = 7;
const EXECUTION_FAILED: Code = 13;
const NOT_SUPPORTED: Code = 15;

/// The `cudaDataType`s that `CUBLAS_COMPUTE_32F` takes, beside 8-bit and complex ones.
const R_32F: c_int = 0;
const R_16F: c_int = 2;
const R_16BF: c_int = 14;
/// `CUBLAS_COMPUTE_32F` and `CUBLAS_COMPUTE_32F_PEDANTIC`.
const COMPUTE_32F: [c_int; 2] = [68, 69];
/// `CUBLAS_GEMM_DEFAULT` and `CUBLAS_GEMM_DEFAULT_TENSOR_OP`.
const ALGORITHMS: [c_int; 2] = [-1, 99];
const TF32_TENSOR_OP_MATH: c_int = 3;
const DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;

pub(crate) struct Blas {
    gpu: usize,
    stream: Handle,
    mode: c_int,
}

fn handle_of(machine: &mut Machine, handle: Handle) -> Result<&mut Blas> {
    let blas = machine.blas.get_mut(&handle);
    let blas =
        blas.ok_or_else(|| Failure::misuse(NOT_INITIALIZED, "the handle was never created, or has been destroyed"))?;
    require!(CURRENT.get() == Some(blas.gpu), EXECUTION_FAILED, "the handle's context is not current");
    Ok(blas)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn cublasCreate_v2(out: Out<Handle>) -> Code {
    call("cublasCreate_v2", |machine| {
        // The real one would take GPU 0, whichever was meant.
        let gpu = machine.current().map_err(|failure| failure.with_code(NOT_INITIALIZED))?;
        if machine.settings.nvrtc / 1000 > machine.settings.driver / 1000 {
            return Err(Failure::befalls(NOT_INITIALIZED));
        }
        let handle = machine.new_handle();
        machine.blas.insert(handle, Blas { gpu, stream: 0, mode: 0 });
        give(out, handle, INVALID_VALUE)
    })
}

/// It waits for the whole GPU, as its documentation says.
#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: Handle) -> Code {
    call("cublasDestroy_v2", |machine| {
        let gpu = handle_of(machine, handle)?.gpu;
        machine.blas.remove(&handle);
        let ends = machine.ends_on(gpu);
        machine.finish(&ends);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: Handle, stream: Handle) -> Code {
    call("cublasSetStream_v2", |machine| handle_of(machine, handle).map(|blas| blas.stream = stream))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetWorkspace_v2(handle: Handle, address: usize, bytes: usize) -> Code {
    call("cublasSetWorkspace_v2", |machine| {
        require!(address.is_multiple_of(256), INVALID_VALUE, "the workspace is not aligned to 256 bytes");
        let gpu = handle_of(machine, handle)?.gpu;
        machine.memory.check(gpu, address, bytes).map_err(|failure| failure.with_code(INVALID_VALUE))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetMathMode(handle: Handle, mode: c_int) -> Code {
    call("cublasSetMathMode", |machine| {
        require!(
            (0..=3).contains(&(mode & !DISALLOW_REDUCED_PRECISION_REDUCTION)),
            INVALID_VALUE,
            "there is no mode {mode}"
        );
        handle_of(machine, handle).map(|blas| blas.mode = mode)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusString(code: Code) -> *const c_char {
    let name: &CStr = match code {
        0 => c"CUBLAS_STATUS_SUCCESS",
        NOT_INITIALIZED => c"CUBLAS_STATUS_NOT_INITIALIZED",
        3 => c"CUBLAS_STATUS_ALLOC_FAILED",
        INVALID_VALUE => c"CUBLAS_STATUS_INVALID_VALUE",
        8 => c"CUBLAS_STATUS_ARCH_MISMATCH",
        EXECUTION_FAILED => c"CUBLAS_STATUS_EXECUTION_FAILED",
        14 => c"CUBLAS_STATUS_INTERNAL_ERROR",
        NOT_SUPPORTED => c"CUBLAS_STATUS_NOT_SUPPORTED",
        _ => c"<unknown>",
    };
    name.as_ptr()
}

/// A batch of column-major matrices, as they are stored.
#[derive(Clone, Copy, Debug)]
struct Matrices {
    address: usize,
    dtype: c_int,
    rows: usize,
    columns: usize,
    leading: usize,
    stride: i64,
    is_transposed: bool,
}

impl Matrices {
    fn new(
        name: &str,
        (address, dtype, leading, stride): (usize, c_int, c_int, i64),
        shape: [c_int; 2],
        op: c_int,
    ) -> Result<Self> {
        require!((0..=2).contains(&op), INVALID_VALUE, "{op} is no operation on {name}");
        let [rows, columns] = if op == 0 { shape } else { [shape[1], shape[0]] };
        require!(leading >= rows.max(1), INVALID_VALUE, "{name} has {rows} rows, and a leading dimension of {leading}");
        let [rows, columns, leading] = [rows, columns, leading].map(|size| size as usize);
        let matrices = Self { address, dtype, rows, columns, leading, stride, is_transposed: op != 0 };
        require!(address.is_multiple_of(matrices.width()), NOT_SUPPORTED, "{name} at {address:#x} is not aligned");
        Ok(matrices)
    }

    fn width(&self) -> usize {
        if self.dtype == R_32F { 4 } else { 2 }
    }

    /// The first byte of one matrix, and how many it spans.
    fn span(&self, index: usize) -> (usize, usize) {
        let start = self.address.wrapping_add_signed(index as isize * self.stride as isize * self.width() as isize);
        (
            start,
            if self.rows * self.columns == 0 {
                0
            } else {
                ((self.columns - 1) * self.leading + self.rows) * self.width()
            },
        )
    }

    /// The bytes of each column of each matrix.
    fn runs(&self, batch: usize) -> impl Iterator<Item = (usize, usize)> {
        let (step, length) = (self.leading * self.width(), self.rows * self.width());
        let starts =
            (0..batch).flat_map(move |index| (0..self.columns).map(move |column| self.span(index).0 + column * step));
        starts.map(move |start| (start, start + length))
    }

    /// One matrix after its operation, packed column by column.
    fn read(&self, machine: &mut Machine, gpu: usize, index: usize) -> Result<Vec<f32>> {
        let (start, length) = self.span(index);
        let (bytes, mut packed) = (machine.memory.bytes(gpu, start, length)?, vec![0.0; self.rows * self.columns]);
        let steps = if self.is_transposed { [self.columns, 1] } else { [1, self.rows] };
        for (column, bytes) in bytes.chunks(self.leading * self.width()).enumerate() {
            for (row, element) in bytes.chunks_exact(self.width()).take(self.rows).enumerate() {
                packed[row * steps[0] + column * steps[1]] = match (self.dtype, element) {
                    (R_16F, &[low, high]) => f16::from_le_bytes([low, high]).to_f32(),
                    (_, &[low, high]) => bf16::from_le_bytes([low, high]).to_f32(),
                    _ => bytemuck::pod_read_unaligned(element),
                };
            }
        }
        Ok(packed)
    }

    fn write(&self, machine: &mut Machine, gpu: usize, index: usize, packed: &[f32]) -> Result {
        let (start, length) = self.span(index);
        let columns = machine.memory.bytes(gpu, start, length)?.chunks_mut(self.leading * self.width());
        for (bytes, column) in columns.zip(packed.chunks(self.rows)) {
            for (element, &value) in bytes.chunks_exact_mut(self.width()).zip(column) {
                match self.dtype {
                    R_16F => element.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                    R_16BF => element.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                    _ => element.copy_from_slice(&value.to_le_bytes()),
                }
            }
        }
        Ok(())
    }
}

/// The products of a batch run at once, so no result may touch another, or an operand.
fn check_apart([a, b, c]: &[Matrices; 3], batch: usize) -> Result {
    let mut results: Vec<_> = c.runs(batch).collect();
    results.sort_unstable();
    require!(results.windows(2).all(|pair| pair[0].1 <= pair[1].0), INVALID_VALUE, "the matrices of C overlap");
    for (start, end) in a.runs(batch).chain(b.runs(batch)).filter(|(start, end)| start < end) {
        let next = results.get(results.partition_point(|result| result.1 <= start));
        require!(next.is_none_or(|result| end <= result.0), INVALID_VALUE, "C overlaps A or B");
    }
    Ok(())
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
pub(crate) extern "C" fn cublasGemmStridedBatchedEx(
    handle: Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Option<&f32>,
    a: usize, type_a: c_int, leading_a: c_int, stride_a: i64,
    b: usize, type_b: c_int, leading_b: c_int, stride_b: i64, beta: Option<&f32>,
    c: usize, type_c: c_int, leading_c: c_int, stride_c: i64,
    batch: c_int, compute: c_int, algorithm: c_int,
) -> Code {
    call("cublasGemmStridedBatchedEx", |machine| {
        require!(m.min(n).min(k).min(batch) >= 0, INVALID_VALUE, "a size is negative: {m} x {n} x {k}, {batch} times");
        require!(COMPUTE_32F.contains(&compute), NOT_SUPPORTED, "the compute type {compute} is not emulated");
        require!(ALGORITHMS.contains(&algorithm), NOT_SUPPORTED, "the algorithm {algorithm} is not emulated");
        let is_supported = [R_32F, R_16F, R_16BF].contains(&type_a) && type_b == type_a && [R_32F, type_a].contains(&type_c);
        require!(is_supported, NOT_SUPPORTED, "the types {type_a} x {type_b} do not give {type_c}");
        let matrices = [
            Matrices::new("A", (a, type_a, leading_a, stride_a), [m, k], op_a)?,
            Matrices::new("B", (b, type_b, leading_b, stride_b), [k, n], op_b)?,
            Matrices::new("C", (c, type_c, leading_c, stride_c), [m, n], 0)?,
        ];
        let factors = alpha.zip(beta).ok_or_else(|| Failure::misuse(INVALID_VALUE, "alpha or beta is null"))?;
        multiply(machine, handle, matrices, [*factors.0, *factors.1], batch as usize)
    })
}

fn multiply(
    machine: &mut Machine,
    handle: Handle,
    matrices: [Matrices; 3],
    [alpha, beta]: [f32; 2],
    batch: usize,
) -> Result {
    let (&mut Blas { gpu, stream, mode }, [a, b, c]) = (handle_of(machine, handle)?, matrices);
    let failed = |failure: Failure| failure.with_code(EXECUTION_FAILED);
    let stream = machine.current().and_then(|_| machine.stream(stream, gpu)).map_err(failed)?;
    if batch * c.rows * c.columns == 0 {
        return Ok(());
    }
    for (start, length) in matrices.iter().flat_map(|all| [all.span(0), all.span(batch - 1)]).filter(|span| span.1 > 0)
    {
        machine.memory.check(gpu, start, length).map_err(failed)?;
    }
    check_apart(&matrices, batch)?;
    // TF32 keeps ten bits of an operand's fraction.
    let kept = if mode & 15 == TF32_TENSOR_OP_MATH { !0x1fff } else { !0 };
    let job = move |machine: &mut Machine| {
        for index in 0..batch {
            let mut sides = [a.read(machine, gpu, index)?, b.read(machine, gpu, index)?];
            sides.iter_mut().flatten().for_each(|element| *element = f32::from_bits(element.to_bits() & kept));
            let mut result = product(&sides, c.rows, c.columns);
            result.iter_mut().for_each(|element| *element *= alpha);
            if beta != 0.0 {
                result.iter_mut().zip(c.read(machine, gpu, index)?).for_each(|(element, old)| *element += beta * old);
            }
            c.write(machine, gpu, index, &result)?;
        }
        Ok(())
    };
    machine.enqueue(stream, Work::Run("gemm", Arc::new(job)));
    Ok(())
}

fn product([left, right]: &[Vec<f32>; 2], rows: usize, columns: usize) -> Vec<f32> {
    let mut result = vec![0.0; rows * columns];
    for (sums, factors) in result.chunks_mut(rows).zip(right.chunks((right.len() / columns).max(1))) {
        for (terms, factor) in left.chunks(rows).zip(factors) {
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term * factor);
        }
    }
    result
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetProperty(property: c_int, out: Out<c_int>) -> Code {
    call("cublasGetProperty", |machine| {
        let version = machine.settings.nvrtc;
        give(out, if property == 0 { version / 1000 } else { version % 1000 / 10 }, INVALID_VALUE)
    })
}
