//! Time limits.

use std::time::Instant;

/// Whether there is a deadline, and its time has come.
pub fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}
