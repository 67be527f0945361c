//! What is left when a rank panics: its message, and the locks that it held.

pub(crate) use shardwright_base::parallel::lock;
use shardwright_ir as ir;

pub(crate) fn panicked(panic: &(dyn std::any::Any + Send)) -> ir::Error {
    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    ir::Error::new(format!("it panicked: {}", message.unwrap_or("no message")))
}
