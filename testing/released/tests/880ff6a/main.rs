//! Code that was written against the release 880ff6a. It must compile unchanged in every later one.
//!
//! `items` names each public item with its signature, and `examples` are that release's own.

mod spellings;

use std::marker::PhantomData;

#[allow(warnings, clippy::all, reason = "generated code, which is compiled and never run")]
mod items {
    mod shardwright;
    mod shardwright_comm;
    mod shardwright_exec;
    mod shardwright_ir;
    mod shardwright_models;
    mod shardwright_passes;
    mod shardwright_rules;
    mod shardwright_search;
}

#[allow(dead_code, reason = "their `main`s are compiled and never run")]
mod examples {
    mod eager;
    mod llama;
    #[path = "llama-activations.rs"]
    mod llama_activations;
    mod mlp;
    mod resnet;
    mod train;
    mod wildcard;
}

/// `same::<T>(type_of(x))` compiles only if `x` refers to exactly a `T`, and not to what coerces to one.
fn same<T>(_: PhantomData<T>) {}

fn type_of<T>(_: &T) -> PhantomData<T> {
    PhantomData
}
