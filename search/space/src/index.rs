//! Indices with a type of their own, for `index_vec`'s vectors.

/// Defines an index. The macro of `index_vec` would also let a `usize` be compared with it, and that breaks type inference in
/// every crate that depends on this one.
macro_rules! index_type {
    ($(#[$doc:meta])* $visibility:vis $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $visibility struct $name(u32);

        #[allow(dead_code, reason = "each index needs only some of these")]
        impl $name {
            /// The index at this position.
            $visibility const fn new(index: usize) -> Self {
                Self(index as u32)
            }

            /// Its position.
            $visibility const fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl index_vec::Idx for $name {
            fn from_usize(index: usize) -> Self {
                Self::new(index)
            }

            fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl std::ops::Add<usize> for $name {
            type Output = Self;

            fn add(self, steps: usize) -> Self {
                Self::new(self.index() + steps)
            }
        }

        impl std::ops::AddAssign<usize> for $name {
            fn add_assign(&mut self, steps: usize) {
                *self = *self + steps;
            }
        }

        impl std::ops::Sub<usize> for $name {
            type Output = Self;

            fn sub(self, steps: usize) -> Self {
                Self::new(self.index() - steps)
            }
        }
    };
}

pub(crate) use index_type;
