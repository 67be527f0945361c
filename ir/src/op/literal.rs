//! A tensor in an op's attributes.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use crate::Tensor;

/// The elements of a constant. Copies share them, and they compare by their bits, so that ops can be keys.
#[derive(Clone)]
pub struct Literal {
    tensor: Arc<Tensor>,
    hash: u64,
}

impl Literal {
    /// The elements.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }
}

impl From<Tensor> for Literal {
    fn from(tensor: Tensor) -> Self {
        let mut hasher = DefaultHasher::new();
        (tensor.dtype(), tensor.shape(), tensor.bytes()).hash(&mut hasher);
        Self { tensor: Arc::new(tensor), hash: hasher.finish() }
    }
}

impl PartialEq for Literal {
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (self.tensor(), other.tensor());
        std::ptr::eq(a, b)
            || (self.hash, a.dtype(), a.shape(), a.bytes()) == (other.hash, b.dtype(), b.shape(), b.bytes())
    }
}

impl Eq for Literal {}

impl Hash for Literal {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl fmt::Debug for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.tensor.dtype(), self.tensor.shape())
    }
}
