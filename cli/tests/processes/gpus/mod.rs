//! `--device cuda`, on the emulator.

mod commands;
mod failures;
mod jobs;

/// In bf16, so that the products go to cuBLAS.
const NARROW: &str = "generate MODEL --prompt shard ranks --max-new-tokens 6 --ignore-eos";
const GENERATE: &str = "generate MODEL --prompt shard ranks --max-new-tokens 6 --ignore-eos --dtype f32";
