//! What a search takes, and why it may fail.

use std::time::Instant;

use shardwright_ir::{Error, Mesh, Pin};
use shardwright_rules::{AxisRole, RoleSettings};
use shardwright_space::ZeroPin;

/// A mesh to try, and the pins that hold on it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// The mesh.
    pub mesh: Mesh,
    /// Constraints that the plan must meet.
    pub pins: Vec<Pin>,
    /// In training, the ZeRO stage of every weight. Without it each takes its own.
    pub zero: Option<ZeroPin>,
    /// The role of each axis. With none, every axis may do anything.
    #[doc(hidden)]
    pub roles: Vec<AxisRole>,
    /// What the user has fixed about those roles.
    #[doc(hidden)]
    pub settings: RoleSettings,
}

impl Candidate {
    /// A mesh with no pins.
    pub fn new(mesh: Mesh) -> Self {
        Self { mesh, pins: Vec::new(), zero: None, roles: Vec::new(), settings: RoleSettings::default() }
    }
}

/// What a search may use.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct Limits<'a> {
    /// Bytes for everything on one rank. The default is the device's memory.
    pub memory: Option<u64>,
    /// Bytes for the weights on one rank.
    pub param_memory: Option<u64>,
    /// From then on, return as soon as there is a plan that fits.
    pub deadline: Option<Instant>,
    /// The default is one a core. The plan does not depend on it.
    pub threads: Option<usize>,
    /// Told how many of how many meshes are done.
    pub progress: Option<&'a (dyn Fn(usize, usize) + Sync)>,
}

/// Why a search has no plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SearchError {
    /// A mesh or a pin cannot be used.
    #[error(transparent)]
    BadInput(#[from] Error),
    /// No plan that fits was found. [`Search::smallest`](crate::Search::smallest) says what one would need.
    #[error("no plan fits the memory budget")]
    NoFit,
}

impl From<SearchError> for shardwright_base::Error {
    fn from(error: SearchError) -> Self {
        match error {
            SearchError::BadInput(cause) => cause.into(),
            SearchError::NoFit => Self::new(shardwright_base::ErrorKind::NoFit, error.to_string()),
        }
    }
}
