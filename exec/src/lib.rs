//! Runs a sharded program on CPU ranks.
