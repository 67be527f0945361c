//! Configs, graphs, recipes, tokenizers and weights, on tiny models of each family.

mod common;
mod configs;
mod folders;
mod graphs;
mod recipes;
mod tokenizers;
mod training;
mod weights;
