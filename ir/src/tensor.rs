//! Whole tensors in host memory, and the trait through which weights are read.

use std::collections::BTreeMap;

use crate::error::ensure;
use crate::{DType, Error, TensorType};

/// A row-major tensor in host memory: an input, a result, or a weight made by hand.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    /// Words, so that the bytes are aligned for every element type.
    words: Vec<u64>,
}

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self, Error> {
        let ty = TensorType::new(dtype, shape.iter().copied())?;
        let (mut words, length) = (Vec::new(), (ty.elements() * dtype.bytes()).div_ceil(8));
        ensure!(words.try_reserve_exact(length).is_ok(), "there is not enough memory for a tensor of {ty}");
        words.resize(length, 0);
        Ok(Self { dtype, shape: shape.to_vec(), words })
    }

    /// An f32 tensor with these elements.
    pub fn from_f32(shape: &[usize], elements: &[f32]) -> Result<Self, Error> {
        Self::from_bytes(DType::F32, shape, bytemuck::cast_slice(elements))
    }

    /// An i32 tensor with these elements.
    pub fn from_i32(shape: &[usize], elements: &[i32]) -> Result<Self, Error> {
        Self::from_bytes(DType::I32, shape, bytemuck::cast_slice(elements))
    }

    /// An i64 tensor with these elements.
    pub fn from_i64(shape: &[usize], elements: &[i64]) -> Result<Self, Error> {
        Self::from_bytes(DType::I64, shape, bytemuck::cast_slice(elements))
    }

    /// A tensor with these little-endian elements.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, Error> {
        let ty = TensorType::new(dtype, shape.iter().copied())?;
        let (wanted, given) = (ty.elements(), bytes.len() / dtype.bytes());
        ensure!(wanted * dtype.bytes() == bytes.len(), "{ty} has {wanted} elements, but {given} were given");
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        Ok(tensor)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each dim.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.elements() * self.dtype.bytes()]
    }

    /// The elements' bytes, to write.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let length = self.elements() * self.dtype.bytes();
        &mut bytemuck::cast_slice_mut(&mut self.words)[..length]
    }

    /// The elements as f32, whatever their type.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut elements = vec![0.0; self.elements()];
        self.dtype.widen(self.bytes(), &mut elements);
        elements
    }

    /// The elements as i64. Floating-point ones round toward zero.
    pub fn to_i64(&self) -> Vec<i64> {
        let mut elements = vec![0; self.elements()];
        self.dtype.cast(self.bytes(), DType::I64, bytemuck::cast_slice_mut(&mut elements));
        elements
    }

    /// The tensor in another element type, converted as by [`Builder::cast`](crate::Builder::cast).
    pub fn cast(&self, dtype: DType) -> Result<Self, Error> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        let mut tensor = Self::zeros(dtype, &self.shape)?;
        self.dtype.cast(self.bytes(), dtype, tensor.bytes_mut());
        Ok(tensor)
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

/// A source of weights. Each rank reads only the ranges of its own shards, and all ranks read at once.
pub trait Weights: Sync {
    /// The stored element type and shape of a weight.
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), Error>;

    /// Fills `out` with the weight's stored bytes, row-major and little-endian, starting at element `start`.
    fn read(&self, name: &str, start: usize, out: &mut [u8]) -> Result<(), Error>;
}

impl Weights for BTreeMap<String, Tensor> {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), Error> {
        named(self, name).map(|tensor| (tensor.dtype, tensor.shape.clone()))
    }

    fn read(&self, name: &str, start: usize, out: &mut [u8]) -> Result<(), Error> {
        let tensor = named(self, name)?;
        let rest = tensor.bytes().get(start.saturating_mul(tensor.dtype.bytes())..);
        let bytes = rest.and_then(|rest| rest.get(..out.len()));
        out.copy_from_slice(bytes.ok_or_else(|| Error::new(format!("a read goes past the end of `{name}`")))?);
        Ok(())
    }
}

fn named<'a>(weights: &'a BTreeMap<String, Tensor>, name: &str) -> Result<&'a Tensor, Error> {
    weights.get(name).ok_or_else(|| Error::new(format!("there is no weight named `{name}`")))
}
