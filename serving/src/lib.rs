//! Deployments of a language model on an inference server: vLLM or SGLang.
//!
//! `cost` prices one step of a [`Replica`] from the model's sizes, and then a steady load on it in closed form. `search` goes
//! through all replicas and loads. A [`Server`] says how one engine differs from the other.
//!
//! This crate is internal. Its items are promised only as `shardwright` exports them.
#![allow(missing_docs, reason = "the sizes and degrees are named as everywhere else in the workspace")]

mod cost;
mod engines;
mod rates;
mod rules;
mod search;
mod service;

pub use cost::{Attention, Batch, Memory, Point, Pricer, all_reduce_seconds};
pub use engines::{Checkpoint, Launch, Server, Sglang, Vllm, script};
pub use rates::Rates;
pub use rules::check;
pub use search::{Answer, Choices, Demand, Limits, Pool, Space};
pub use service::{Replica, Role, Service};
