//! Time, by what it is spent on.

use std::ops::{Add, AddAssign, Index, IndexMut, Mul};

use strum::{EnumCount, VariantArray};

/// What a GPU does, or waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumCount, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    #[strum(to_string = "linear")]
    Matmuls,
    Experts,
    Attention,
    #[strum(to_string = "elementwise ops")]
    Elementwise,
    #[strum(to_string = "waiting for the host")]
    Launches,
    #[strum(to_string = "collectives over tp")]
    TensorCollectives,
    #[strum(to_string = "collectives over cp")]
    ContextCollectives,
    #[strum(to_string = "collectives over ep")]
    ExpertCollectives,
    #[strum(to_string = "collectives of weights")]
    WeightCollectives,
    #[strum(to_string = "transfers between stages")]
    Transfers,
    Bubble,
    Optimizer,
}

impl Kind {
    pub const ALL: &[Self] = Self::VARIANTS;

    pub fn communicates(self) -> bool {
        matches!(
            self,
            Self::TensorCollectives
                | Self::ContextCollectives
                | Self::ExpertCollectives
                | Self::WeightCollectives
                | Self::Transfers
        )
    }
}

/// The seconds of each kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Seconds([f64; Kind::COUNT]);

impl Seconds {
    pub(crate) fn of(kind: Kind, seconds: f64) -> Self {
        let mut only = Self::default();
        only[kind] = seconds;
        only
    }

    pub fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    pub fn in_collectives(&self) -> f64 {
        Kind::ALL.iter().filter(|kind| kind.communicates()).map(|&kind| self[kind]).sum()
    }
}

impl Index<Kind> for Seconds {
    type Output = f64;

    fn index(&self, kind: Kind) -> &f64 {
        &self.0[kind as usize]
    }
}

impl IndexMut<Kind> for Seconds {
    fn index_mut(&mut self, kind: Kind) -> &mut f64 {
        &mut self.0[kind as usize]
    }
}

impl Add for Seconds {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|kind| self.0[kind] + other.0[kind]))
    }
}

impl AddAssign for Seconds {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Mul<f64> for Seconds {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0.map(|seconds| seconds * factor))
    }
}
