//! Changes of layout: what one step costs, and the cheapest sequence of steps.

mod hop;
mod lattice;
mod pricer;
mod router;

pub use hop::Hop;
pub use pricer::Pricer;
pub use router::Router;
