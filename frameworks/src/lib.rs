//! Training plans for the frameworks that bring their own model code, and split every layer alike: Megatron-LM and torchtitan.
//!
//! All that such a framework lets a user choose is a [`Setup`]. So `cost` prices one in closed form from the model's sizes,
//! and `search` goes through them all. An [`Engine`] says how one framework differs from the other.
//!
//! This crate is internal. Its items are promised only as `shardwright` exports them.
#![allow(missing_docs, reason = "the sizes and degrees are named as everywhere else in the workspace")]

mod cost;
mod engine;
mod megatron;
pub mod projections;
mod rates;
mod rules;
mod search;
mod setup;
mod split;
mod torchtitan;

pub use cost::{Estimate, Kind, Pricer, Seconds, StageMemory};
pub use engine::Engine;
pub use megatron::Megatron;
pub use rates::Rates;
pub use rules::check;
pub use search::{Choices, Outcome, Priced, search, smallest};
pub use setup::{Job, Setup};
pub use torchtitan::Torchtitan;
