//! Whatever the rules, the route finder, the checker and the search allow must compute what one device would.
//!
//! The tests draw graphs and plans, run them on ranks, and compare with a naive interpreter. Their seed is fixed;
//! set `PROPTEST_CASES` and `PROPTEST_RNG_SEED` to look further.

mod checker;
mod dice;
mod gpus;
mod graphs;
mod pitfalls;
mod plans;
mod random_graph;
mod reference;
mod routes;
mod search;
mod session;
mod stages;
mod training;
mod windows;
