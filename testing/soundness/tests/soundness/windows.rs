//! Every strategy of the two ops of a sliding window's cache.

use std::collections::BTreeMap;

use shardwright_ir::{Builder, DType, Error, Op, Tensor};
use shardwright_rules::Rules;

use crate::dice::{Dice, for_cases};
use crate::plans::{Expected, Placed, Planner};
use crate::random_graph::Sample;

const BATCH: usize = 3;
const MOST_TOKENS: usize = 7;
const CONTEXT: usize = 20;

/// Each sequence starts at a position of its own, and has its own padding.
fn sample(dice: &Dice) -> Result<Sample, Error> {
    let length = 1 + dice.below(MOST_TOKENS);
    let window = dice.pick(&[4, 1, 2, 9]);
    let dtype = dice.pick(&[DType::F32, DType::Bf16]);
    let mut b = Builder::new();
    let tokens = b.size("tokens", MOST_TOKENS)?;
    let mut sources = BTreeMap::new();
    let mut floats = |name: &str, rows: shardwright_ir::Size, heads: usize| {
        let shape = [BATCH, rows.at(&[length]), heads, 4];
        let elements: Vec<f32> = (0..shape.iter().product()).map(|_: usize| dice.below(17) as f32 / 8.0).collect();
        sources.insert(name.to_owned(), Tensor::from_f32(&shape, &elements)?.cast(dtype)?);
        b.input(name, dtype, [BATCH.into(), rows, heads.into(), 4.into()])
    };
    let qkv = [floats("q", tokens, 4)?, floats("k", tokens, 2)?, floats("v", tokens, 2)?];
    let rings = [floats("keys", window.into(), 2)?, floats("values", window.into(), 2)?];

    let starts = [0; BATCH].map(|_| dice.below(CONTEXT - length + 1) as i32);
    let positions: Vec<i32> = starts.into_iter().flat_map(|start| (start..).take(length)).collect();
    sources.insert("positions".to_owned(), Tensor::from_i32(&[BATCH, length], &positions)?);
    // Runs start anywhere, and are repeated, which a session would refuse under a decoder's name for this input.
    sources.insert("ends".to_owned(), Tensor::from_i32(&[BATCH], &[0; BATCH].map(|_| dice.below(length) as i32))?);
    let positions = b.input("positions", DType::I32, [BATCH.into(), tokens])?;
    let last = b.input("ends", DType::I32, [BATCH])?;

    let attended =
        b.window_attention(&[&qkv[..], &[positions], &rings].concat(), CONTEXT.into(), 0.25, Default::default())?;
    b.output("attended", attended)?;
    let ring = b.state("ring", dtype, [BATCH, window, 2, 4])?;
    let written = b.ring_write(ring, qkv[1], positions, last)?;
    b.output("written", written)?;
    Ok(Sample { graph: b.finish()?, sources, sizes: vec![length] })
}

#[test]
fn every_strategy_of_a_windows_cache_is_right() {
    for_cases(16, |dice| {
        let mesh = dice.mesh(&["a=2", "a=3", "a=4", "a=2,b=2"]);
        let sample = sample(dice).unwrap();
        let graph = &sample.graph;
        let expected = Expected::new(&sample);
        let planner = Planner::whimsical(graph, &mesh, dice);
        let is_tested = |&value: &_| matches!(graph.node(value).op(), Op::WindowAttention { .. } | Op::RingWrite);
        for value in graph.values().filter(is_tested) {
            for strategy in Rules::new().strategies(graph, value, &mesh).iter() {
                expected.check(&planner.around(value, Placed::by(strategy)));
            }
        }
    });
}

#[test]
fn attention_cannot_read_a_ring_as_it_was_before_a_write_that_is_done() {
    let mut b = Builder::new();
    let x = b.input("x", DType::F32, [1, 3, 1, 4]).unwrap();
    let positions = b.input("positions", DType::I32, [1, 3]).unwrap();
    let last = b.input("last", DType::I32, [1]).unwrap();
    let ring = b.state("ring", DType::F32, [1, 2, 1, 4]).unwrap();
    b.ring_write(ring, x, positions, last).unwrap();
    let attended =
        b.window_attention(&[x, x, x, positions, ring, ring], CONTEXT.into(), 1.0, Default::default()).unwrap();
    b.output("attended", attended).unwrap();
    assert!(b.finish().unwrap_err().to_string().contains("all else must read the updated value"));
}
