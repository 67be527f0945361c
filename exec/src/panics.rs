//! What is left when a rank panics: its message, and the locks that it held.

use std::sync::{Mutex, MutexGuard, PoisonError};

use shardwright_ir as ir;

/// A rank that panicked holds only bytes, which the next run overwrites, so poison means nothing here.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn panicked(panic: &(dyn std::any::Any + Send)) -> ir::Error {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    ir::Error::new(format!("it panicked: {}", message.unwrap_or("no message")))
}
