//! Every kernel of a training step on every instruction set that this processor has, at sizes that fill vectors and
//! leave remainders. That the widest is right is shown elsewhere, against differences.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardwright_comm::Cluster;
use shardwright_cpu::Cpu;
use shardwright_ir::{
    Binary, Builder, DType, Error, GradientPlan, Graph, Layout, Mask, NodePlan, Optimizer, Plan, Reduction, Route,
    Tensor, Training, Unary,
};
use shardwright_passes::{Flow, Program};

use super::{Held, Hyperparameters, Trainer};

const TOKENS: usize = 41;
const WIDTH: usize = 36;
const CLASSES: usize = 1100;

fn graph(dtype: DType) -> Result<Graph, Error> {
    let mut b = Builder::new();
    let ids = b.input("ids", DType::I32, [2, TOKENS])?;
    let (table, gain) = (b.parameter("table", dtype, [CLASSES, WIDTH])?, b.parameter("gain", dtype, [WIDTH])?);
    let x = b.embedding(table, ids, DType::F32)?;
    let mut x = b.layer_norm(x, gain, Some(gain), 0.01)?;
    for function in [Unary::Silu, Unary::GeluTanh, Unary::Sigmoid, Unary::Tanh, Unary::Exp] {
        let y = b.unary(function, x)?;
        let y = b.binary(Binary::Mul, y, gain)?;
        x = b.binary(Binary::Sub, x, y)?;
    }
    let x = b.rms_norm(x, gain, 0.01)?;
    let x = b.dropout(x, 0.25)?;
    let x = b.reshape(x, [2, TOKENS, 2, WIDTH / 2])?;
    let q = b.rotary(x, ids, &[0.1; WIDTH / 4], 1.0)?;
    let (k, v) = (b.slice(x, 2, 0..1)?, b.slice(x, 2, 1..2)?);
    let k = b.softmax(k, 3)?;
    let x = b.attention_with_dropout([q, k, v], Mask::Causal, 1.0, 0.25)?;
    let x = b.reshape(x, [2, TOKENS, WIDTH])?;
    let logits = b.linear(x, table, None)?;
    let losses = b.cross_entropy(logits, ids)?;
    let loss = b.reduce(Reduction::Sum, losses, &[0, 1], false)?;
    b.output("loss", loss)?;
    b.finish()
}

fn on_one_rank(graph: &Graph, optimizer: Optimizer) -> Result<Program, Error> {
    let (flow, stay) = (Flow::new(graph)?, || Route::new(Layout::replicated(), Vec::new()));
    let node = |value| {
        let operands = 0..graph.node(value).operands().len();
        let mut node = NodePlan::new(vec![stay(); operands.len()], stay());
        let routes = operands.map(|operand| flow.wants(value, operand).then(stay)).collect();
        node.gradient = flow.flows(value).then(|| GradientPlan::new(routes, stay()));
        Arc::new(node)
    };
    let mut plan = Plan::new("a=1".parse()?, graph.values().map(node).collect(), vec![stay()]);
    plan.training = Some(Training::new(optimizer, 2));
    Program::new(graph, &plan, &Cluster::cpu(1, 1 << 30)?)
}

#[test]
fn every_instruction_set_takes_the_same_step() -> Result<(), Box<dyn std::error::Error>> {
    let waves = |shape: &[usize]| {
        let elements: Vec<f32> = (0..shape.iter().product()).map(|at: usize| ((at * at % 1013) as f32).sin()).collect();
        Tensor::from_f32(shape, &elements)
    };
    let weights = BTreeMap::from([("table".into(), waves(&[CLASSES, WIDTH])?), ("gain".into(), waves(&[WIDTH])?)]);
    let ids = Tensor::from_i32(&[2, TOKENS], &Vec::from_iter((0..2 * TOKENS).map(|at| (at * 97 % CLASSES) as i32)))?;
    for (dtype, optimizer, tolerance) in [(DType::F32, Optimizer::AdamW, 1e-4), (DType::Bf16, Optimizer::Sgd, 2e-2)] {
        let (program, mut settings) = (on_one_rank(&graph(dtype)?, optimizer)?, Hyperparameters::new(optimizer));
        (settings.learning_rate, settings.epsilon, settings.clip) = (1.0, 0.1, Some(1.0));
        let mut widest = None;
        for cpu in Cpu::available() {
            let mut trainer = Trainer::new(&program, &weights)?;
            trainer.team.ranks().for_each(|mut rank| rank.device.choose(cpu));
            let outcome = trainer.step(&[&[("ids", &ids)][..]; 2], 4.0 * TOKENS as f32, &settings)?;
            let mut found = vec![vec![outcome.loss, outcome.grad_norm]];
            for (name, held) in weights.keys().flat_map(|name| [(name, Held::Gradient), (name, Held::Weight)]) {
                found.push(trainer.gather(name, held)?.to_f32());
            }
            for (ours, theirs) in found.iter().zip(widest.get_or_insert_with(|| found.clone())) {
                let allowed = tolerance * theirs.iter().fold(0.0, |most: f32, x| x.abs().max(most));
                let close = ours.iter().zip(theirs).all(|(ours, theirs)| (ours - *theirs).abs() < allowed);
                assert!(close, "{cpu:?} differs in {dtype}");
            }
        }
    }
    Ok(())
}
