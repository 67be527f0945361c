//! Converting elements between types.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::DType;

impl DType {
    /// Converts elements of this type to f32. Panics unless `bytes` is aligned and holds as many elements as `out`.
    pub fn widen(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), out.len() * self.bytes());
        if out.is_empty() {
            return;
        }
        match self {
            Self::F32 => out.copy_from_slice(bytemuck::cast_slice(bytes)),
            Self::F16 => bytemuck::cast_slice::<u8, f16>(bytes).convert_to_f32_slice(out),
            Self::Bf16 => zip(bytemuck::cast_slice(bytes), out, |bits: u16| f32::from_bits(u32::from(bits) << 16)),
            Self::I32 => zip(bytemuck::cast_slice(bytes), out, |x: i32| x as f32),
            Self::I64 => zip(bytemuck::cast_slice(bytes), out, |x: i64| x as f32),
            Self::U8 => zip(bytes, out, f32::from),
            Self::Bool => zip(bytes, out, |x| f32::from(x != 0)),
        }
    }

    /// Rounds f32 elements to this type. Panics unless `out` is aligned and holds as many elements.
    pub fn narrow(self, elements: &[f32], out: &mut [u8]) {
        assert_eq!(out.len(), elements.len() * self.bytes());
        if out.is_empty() {
            return;
        }
        match self {
            Self::F32 => out.copy_from_slice(bytemuck::cast_slice(elements)),
            Self::F16 => bytemuck::cast_slice_mut::<u8, f16>(out).convert_from_f32_slice(elements),
            Self::Bf16 => zip(elements, bytemuck::cast_slice_mut(out), bf16::from_f32),
            Self::I32 => zip(elements, bytemuck::cast_slice_mut(out), |x: f32| x.round() as i32),
            Self::I64 => zip(elements, bytemuck::cast_slice_mut(out), |x: f32| x.round() as i64),
            Self::U8 => zip(elements, out, |x| x.round() as u8),
            Self::Bool => zip(elements, out, |x| u8::from(x != 0.0)),
        }
    }

    /// The element at `index` of integers or booleans of this type.
    #[doc(hidden)]
    #[inline]
    pub fn integer(self, bytes: &[u8], index: usize) -> i64 {
        match self {
            Self::I64 => i64::from_le_bytes(bytes.as_chunks().0[index]),
            Self::I32 => i32::from_le_bytes(bytes.as_chunks().0[index]).into(),
            Self::Bool => (bytes[index] != 0).into(),
            _ => bytes[index].into(),
        }
    }

    /// Writes the element at `index` of integers or booleans of this type. One that is too large wraps around.
    #[doc(hidden)]
    #[inline]
    pub fn set_integer(self, bytes: &mut [u8], index: usize, value: i64) {
        match self {
            Self::I64 => bytes.as_chunks_mut().0[index] = value.to_le_bytes(),
            Self::I32 => bytes.as_chunks_mut().0[index] = (value as i32).to_le_bytes(),
            Self::Bool => bytes[index] = (value != 0).into(),
            _ => bytes[index] = value as u8,
        }
    }

    /// Converts elements of this type as the cast op does. Panics unless both sides are aligned and hold as many.
    #[doc(hidden)]
    pub fn cast(self, bytes: &[u8], to: Self, out: &mut [u8]) {
        if out.is_empty() {
            return;
        }
        if !self.is_float() && !to.is_float() {
            return (0..out.len() / to.bytes()).for_each(|at| to.set_integer(out, at, self.integer(bytes, at)));
        }
        if to == Self::F32 {
            return self.widen(bytes, bytemuck::cast_slice_mut(out));
        }
        let mut wide = [0.0; 256];
        for (from, out) in bytes.chunks(wide.len() * self.bytes()).zip(out.chunks_mut(wide.len() * to.bytes())) {
            let wide = &mut wide[..out.len() / to.bytes()];
            self.widen(from, wide);
            if !to.is_float() && to != Self::Bool {
                wide.iter_mut().for_each(|x| *x = x.trunc());
            }
            to.narrow(wide, out);
        }
    }
}

fn zip<A: Copy, B>(from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from));
}
