//! Every op's gradient against central differences of the f64 reference, and then under every strategy.

use std::collections::BTreeMap;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use shardwright_exec::{Held, Hyperparameters, Trainer};
use shardwright_ir::{Binary, Builder, DType, Error, Mask, Optimizer, Plan, Reduction, Unary, ValueId};
use shardwright_passes::{Program, check};
use shardwright_rules::Rules;

use super::plans::Regime;
use super::{assert_close, gather, largest, lower, try_step};
use crate::dice::for_cases;
use crate::plans::{Placed, Planner};
use crate::random_graph::{KINDS, RandomGraph, Tensors, TrainingCase};
use crate::reference::interpret;

/// A training case's first loss and gradients on one rank, which differences have confirmed.
pub(super) struct Confirmed<'a> {
    training_case: &'a TrainingCase,
    weights: Tensors,
    batch: [Tensors; 1],
    /// The loss and the gradients' norm, and then each weight's gradient.
    found: ([f32; 2], BTreeMap<String, Vec<f32>>),
}

impl<'a> Confirmed<'a> {
    pub(super) fn new(training_case: &'a TrainingCase) -> Self {
        let mut own = Self {
            training_case,
            weights: training_case.weights(),
            batch: [training_case.batch(0)],
            found: Default::default(),
        };
        own.found = own.run(&lower(&training_case.graph, &Regime::default().on_one_rank(&training_case.graph)));
        let (([loss, norm], gradients), graph) = (&own.found, &training_case.graph);
        let all: Vec<f32> = gradients.values().flatten().copied().collect();
        let wanted = [own.loss("", &[], 0.0) as f32, all.iter().map(|x| x * x).sum::<f32>().sqrt()];
        assert_close(&[*loss, *norm], &wanted, 1e-4 * largest(&wanted).max(1.0), || graph.to_string());
        // Along a random direction, an error in any one element shows, unless others happen to cancel it.
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for (name, weight) in &own.weights {
            let direction: Vec<f64> = weight
                .to_f32()
                .iter()
                .map(|_| random.random_range(0.5..1.5) * if random.random() { 1.0 } else { -1.0 })
                .collect();
            let slope = (own.loss(name, &direction, 1e-7) - own.loss(name, &direction, -1e-7)) / 2e-7;
            let gradient = gradients.get(name).map_or(&[][..], Vec::as_slice);
            let ours: f64 = gradient.iter().zip(&direction).map(|(&gradient, along)| f64::from(gradient) * along).sum();
            let allowed = 1e-4 * f64::from(norm.max(1.0));
            assert!((ours - slope).abs() <= allowed, "`{name}` has the slope {ours} and not {slope}\n{graph}");
        }
        own
    }

    /// The reference's loss, with one weight moved along a direction.
    fn loss(&self, moved: &str, direction: &[f64], distance: f64) -> f64 {
        let source = |name: &str| {
            let elements = self.weights.get(name).unwrap_or_else(|| &self.batch[0][name]).to_f32().into_iter();
            let shift = |at: usize| if name == moved { distance * direction[at] } else { 0.0 };
            elements.enumerate().map(|(at, element)| f64::from(element) + shift(at)).collect()
        };
        interpret(&self.training_case.graph, &source, &self.training_case.sizes, true)[0].elements[0]
    }

    fn run(&self, program: &Program) -> ([f32; 2], BTreeMap<String, Vec<f32>>) {
        let mut trainer = Trainer::new(program, &self.weights).unwrap();
        let outcome = try_step(&mut trainer, &self.batch, 1.0, &Hyperparameters::new(Optimizer::Sgd));
        let outcome = outcome.unwrap_or_else(|error| panic!("{error} on {}\n{program}", program.mesh()));
        let names = program.training().unwrap().weights.iter().map(|weight| &weight.name);
        let gradients = names.map(|name| (name.clone(), gather(&trainer, program.mesh(), name, Held::Gradient)));
        ([outcome.loss, outcome.grad_norm], gradients.collect())
    }

    /// Panics unless the plan passes the checker and finds the same.
    pub(super) fn check(&self, plan: &Plan) {
        let program = lower(&self.training_case.graph, plan);
        let context = |what: &str| format!("{what} on {} at {:?}\n{program}", program.mesh(), self.training_case.sizes);
        let (totals, gradients) = self.run(&program);
        for (name, wanted) in &self.found.1 {
            assert_close(&gradients[name], wanted, 1e-4 * largest(wanted).max(1.0), || context(name));
        }
        assert_close(&totals, &self.found.0, 1e-4 * largest(&totals).max(1.0), || context("the loss and the norm"));
    }
}

fn every_strategy_has_the_right_gradient(meshes: &[&str], cases: u32) {
    for kind in 0..KINDS {
        for_cases(cases, |dice| {
            // The seed is the same for every kind, and the meshes and shapes should not be.
            (0..kind).for_each(|_| _ = dice.below(1));
            let (mesh, mut random_graph) = (dice.mesh(meshes), RandomGraph::new(dice));
            (random_graph.terms, random_graph.trains) = (Some(mesh.ranks()), true);
            let value = random_graph.op(kind);
            let training_case = random_graph.training_case(&[value]);
            let (confirmed, planner) =
                (Confirmed::new(&training_case), Planner::whimsical(&training_case.graph, &mesh, dice));
            for strategy in Rules::new().strategies(&training_case.graph, value, &mesh).iter() {
                let plan = Regime::default().train(&planner, planner.around(value, Placed::by(strategy)));
                let unfinished = strategy.result().reduction().is_some_and(|kind| kind != Reduction::Sum);
                if unfinished && plan.stages[0].nodes[value.index()].gradient.is_some() {
                    assert!(check(&training_case.graph, &plan).unwrap_err().to_string().contains("needs it finished"));
                } else {
                    confirmed.check(&plan);
                }
            }
        });
    }
}

/// Four and six ranks are more than many dims have elements, and twice or three times as many as there are KV heads.
#[test]
fn every_strategy_on_one_axis_has_the_right_gradient() {
    every_strategy_has_the_right_gradient(&["a=2", "a=3", "a=4", "a=4", "a=6", "a=1,b=4"], 12);
}

/// Replication is one of each axis's choices, so these include the strategies that leave an axis unused.
#[test]
fn every_strategy_on_two_axes_has_the_right_gradient() {
    every_strategy_has_the_right_gradient(&["a=2,b=2", "a=2,b=3", "a=4,b=2"], 2);
}

/// Confirms the gradient of one op on weights of these shapes, which are positive if it needs that.
fn confirm(shapes: &[&[usize]], positive: bool, op: impl FnOnce(&mut Builder, &[ValueId]) -> Result<ValueId, Error>) {
    let mut b = Builder::new();
    let weight =
        |(index, shape): (usize, &&[usize])| b.parameter(&format!("w{index}"), DType::F32, shape.to_vec()).unwrap();
    let weights: Vec<ValueId> = shapes.iter().enumerate().map(weight).collect();
    let value = op(&mut b, &weights).unwrap();
    let sizes = b.ty(value).sizes().to_vec();
    let factors = b.input("factors", DType::F32, sizes.clone()).unwrap();
    let terms = b.binary(Binary::Mul, value, factors).unwrap();
    let loss = b.reduce(Reduction::Sum, terms, &Vec::from_iter(0..sizes.len()), false).unwrap();
    b.output("loss", loss).unwrap();
    let ranges = weights.into_iter().map(|weight| (weight, if positive { 2..24 } else { -16..16 })).collect();
    Confirmed::new(&TrainingCase { graph: b.finish().unwrap(), sizes: Vec::new(), ranges });
}

/// The random cases need not draw every function, and their rows are shorter than a vector.
#[test]
fn every_function_has_the_right_gradient() {
    use Unary::{Abs, Exp, GeluTanh, Neg, Offset, Relu, Scale, Sigmoid, Silu, Sqrt, Tanh};
    for function in [Neg, Abs, Relu, Silu, GeluTanh, Sigmoid, Tanh, Exp, Sqrt, Scale(3.0.into()), Offset(2.0.into())] {
        confirm(&[&[3, 37]], function == Sqrt, |b, w| b.unary(function, w[0]));
    }
    for function in [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max, Binary::Min] {
        for shapes in [[&[2, 300][..], &[2, 300]], [&[2, 1], &[300]], [&[2, 300], &[]]] {
            confirm(&shapes, function == Binary::Div, |b, w| b.binary(function, w[0], w[1]));
        }
    }
    for dim in 0..3 {
        confirm(&[&[3, 4, 21]], false, |b, w| b.softmax(w[0], dim));
        confirm(&[&[3, 4, 21]], false, |b, w| b.mean(w[0], &[dim], false));
        confirm(&[&[3, 4, 21]], false, |b, w| b.reduce(Reduction::Max, w[0], &[dim], true));
        confirm(&[&[3, 4, 21]], false, |b, w| b.reduce(Reduction::Min, w[0], &[dim, (dim + 1) % 3], false));
    }
    confirm(&[&[3, 37], &[37]], false, |b, w| b.rms_norm(w[0], w[1], 0.01));
    confirm(&[&[3, 37], &[37], &[37]], false, |b, w| b.layer_norm(w[0], w[1], Some(w[2]), 0.01));
    confirm(&[&[2, 1, 3, 5], &[4, 5, 2], &[3, 1]], false, |b, w| b.add_matmul(w[2], w[0], w[1], -0.5, 0.25));
}

#[test]
fn attention_has_the_right_gradient_across_tiles_and_blocks() {
    confirm(&[&[1, 40, 2, 2], &[1, 270, 1, 2], &[1, 270, 1, 2]], false, |b, w| {
        b.attention_with_dropout([w[0], w[1], w[2]], Mask::None, 1.0, 0.25)
    });
    confirm(&[&[1, 290, 1, 1][..]; 3], false, |b, w| b.attention([w[0], w[1], w[2]], None, Mask::Window(250), 1.0));
}
