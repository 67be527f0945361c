//! Every way in which context parallelism splits attention, and the faults that users of other systems reported in those.

use std::cell::RefCell;
use std::collections::BTreeSet;

use shardwright_comm::Cluster;
use shardwright_exec::{Held, Hyperparameters, Session, Trainer};
use shardwright_ir::{
    AttentionVariant, Binary, Builder, ContextComm, DType, Error, Graph, Layout, Mask, Mesh, Op, Optimizer, Phase,
    Plan, Recompute, Reduction, Size, Tensor, ValueId,
};
use shardwright_passes::{Instruction, Lane, Program, check};
use shardwright_rules::{ContextSplit, Labels, RoleSettings, Roles, Strategy};
use shardwright_search::role_of;

use super::case::{batch, filled, floats};
use super::gradients::Confirmed;
use super::pipeline::assert_background_work_is_undisturbed;
use super::plans::Regime;
use super::{assert_close, gather, largest, lower, try_step};
use crate::dice::{Dice, for_cases};
use crate::plans::{Placed, Planner};
use crate::random_graph::{Tensors, TrainingCase};

const MESHES: &[&str] = &["cp=2", "cp=3", "cp=4", "cp=5", "cp=2,tp=2", "tp=2,cp=3", "dp=2,cp=2"];
const ZIGZAG: ContextSplit = ContextSplit::ZigzagOrRing;
const CHUNKS: ContextSplit = ContextSplit::ChunksOrRing;

/// The strategies of a node under the roles that the mesh's names give, where all inputs are `[batch, tokens, ..]`.
fn strategies(
    graph: &Graph,
    value: ValueId,
    mesh: &Mesh,
    context: ContextSplit,
    comm: Option<ContextComm>,
) -> Vec<Strategy> {
    let inputs: Vec<ValueId> = graph.values().filter(|&value| *graph.node(value).op() == Op::Input).collect();
    let axes: Vec<_> = mesh.axes().map(|axis| role_of(&mesh.name(axis))).collect();
    let [batch, sequence] = [0, 1].map(|dim| Labels::new(graph, &inputs, dim));
    let settings = RoleSettings { cp_comm: comm, ..RoleSettings::default() };
    Roles { axes: &axes, settings, context, batch: &batch, sequence: &sequence }.strategies(graph, value, mesh)
}

/// Every op splits the sequence, and attention does so in this way.
fn placed(graph: &Graph, planner: &Planner<'_>, context: ContextSplit, comm: ContextComm) -> Vec<Placed> {
    let mut placed = planner.replicated();
    for value in graph.values().filter(|&value| !graph.node(value).op().is_source()) {
        placed[value.index()] = Placed::by(&strategies(graph, value, planner.mesh, context, Some(comm))[0]);
    }
    placed
}

fn plan(graph: &Graph, mesh: &str, context: ContextSplit, comm: ContextComm, regime: Option<Regime<'_>>) -> Plan {
    let mesh = mesh.parse().unwrap();
    let planner = Planner::new(graph, &mesh, |hop| 1.0 + hop.bytes(&[]) as f64);
    let plan = planner.plan(&placed(graph, &planner, context, comm));
    regime.map_or(plan.clone(), |regime| regime.train(&planner, plan))
}

struct Shape {
    batch: usize,
    most_tokens: usize,
    tokens: usize,
    kv_heads: usize,
    group: usize,
    width: usize,
    mask: Mask,
    dropout: f32,
    dtype: DType,
    /// Which of the queries, keys and values depend on a weight.
    trained: [bool; 3],
}

impl Shape {
    fn random(dice: &Dice) -> Self {
        let most_tokens = dice.pick(&[12, 3, 7, 8, 13, 24]);
        Self {
            batch: 1 + dice.below(2),
            most_tokens,
            tokens: if dice.one_in(2) { 1 + dice.below(most_tokens) } else { most_tokens },
            kv_heads: 1 + dice.below(2),
            group: 1 + dice.below(2),
            width: dice.pick(&[4, 1, 6]),
            mask: dice.pick(&[Mask::Causal, Mask::Causal, Mask::None, Mask::Window(1 + dice.below(most_tokens))]),
            dropout: dice.pick(&[0.0, 0.25]),
            dtype: DType::F32,
            trained: dice.pick(&[
                [true; 3],
                [true; 3],
                [true, false, false],
                [false, true, false],
                [false, false, true],
            ]),
        }
    }

    /// Long enough to cross the kernels' tiles and blocks, and the two slabs of a wide head on a GPU.
    fn large(most_tokens: usize, width: usize, dtype: DType) -> Self {
        let trained = [true; 3];
        Self {
            batch: 1,
            most_tokens,
            tokens: most_tokens,
            kv_heads: 1,
            group: 2,
            width,
            mask: Mask::Causal,
            dropout: 0.1,
            dtype,
            trained,
        }
    }

    /// A layer of attention and dropout, whose result is weighed into a loss. Also returns the attention.
    fn case(&self) -> Result<(TrainingCase, ValueId), Error> {
        let mut b = Builder::new();
        let tokens = b.size("tokens", self.most_tokens)?;
        let sizes = |heads: usize| -> [Size; 4] { [self.batch.into(), tokens, heads.into(), self.width.into()] };
        let heads = [self.kv_heads * self.group, self.kv_heads, self.kv_heads];
        let (attention, dropped) = b.module("layers.0", |b| {
            let mut operands = Vec::new();
            for ((name, heads), is_trained) in ["q", "k", "v"].into_iter().zip(heads).zip(self.trained) {
                let mut operand = b.input(name, self.dtype, sizes(heads))?;
                if is_trained {
                    let weight = b.parameter(&format!("{name}_weight"), self.dtype, [heads, self.width])?;
                    operand = b.binary(Binary::Mul, operand, weight)?;
                }
                operands.push(operand);
            }
            let operands = [operands[0], operands[1], operands[2]];
            let attention = b.attention_with_dropout(operands, self.mask, 1.5, self.dropout)?;
            Ok::<_, Error>((attention, b.dropout(attention, 0.25)?))
        })?;
        let factors = b.input("factors", DType::F32, sizes(heads[0]))?;
        let wide = b.cast(dropped, DType::F32)?;
        let terms = b.binary(Binary::Mul, wide, factors)?;
        let loss = b.reduce(Reduction::Sum, terms, &[0, 1, 2, 3], false)?;
        b.output("loss", loss)?;
        Ok((TrainingCase { graph: b.finish()?, sizes: vec![self.tokens], ranges: Vec::new() }, attention))
    }
}

#[test]
fn every_way_to_split_attention_has_the_right_loss_and_gradients() {
    let seen = RefCell::new(BTreeSet::new());
    for_cases(64, |dice| {
        let (case, attention) = Shape::random(dice).case().unwrap();
        let (graph, mesh) = (&case.graph, dice.mesh(MESHES));
        let confirmed = Confirmed::new(&case);
        let planner = Planner::whimsical(graph, &mesh, dice);
        for context in [ZIGZAG, CHUNKS] {
            let mut placed = placed(graph, &planner, context, ContextComm::Ring);
            for strategy in strategies(graph, attention, &mesh, context, None) {
                placed[attention.index()] = Placed::by(&strategy);
                let regime = Regime { recompute: dice.pick(Recompute::ALL), ..Regime::default() };
                let plan = regime.train(&planner, planner.plan(&placed));
                confirmed.check(&plan);
                assert_background_work_is_undisturbed(&lower(graph, &plan));
                let splits_tokens = |layout: &Layout| !layout.splits_of(1).is_empty();
                let [queries, keys] = [0, 1].map(|operand| splits_tokens(&strategy.operands()[operand]));
                seen.borrow_mut().insert((queries, keys, strategy.result().has_zigzag()));
            }
        }
    });
    // By heads, and with gathered keys or as a ring in either kind of split.
    assert_eq!(seen.into_inner().len(), 5);
}

#[test]
fn a_ring_is_right_across_tiles_and_blocks() {
    for (shape, mesh) in [(Shape::large(590, 2, DType::F32), "cp=2"), (Shape::large(14, 132, DType::F32), "cp=3")] {
        let (case, _) = shape.case().unwrap();
        let confirmed = Confirmed::new(&case);
        for context in [ZIGZAG, CHUNKS] {
            confirmed.check(&plan(&case.graph, mesh, context, ContextComm::Ring, Some(Regime::default())));
        }
    }
}

#[test]
fn a_ring_in_16_bits_rounds_as_one_rank_does() {
    let (case, _) = Shape::large(40, 8, DType::Bf16).case().unwrap();
    let gradients = |plan: Plan| {
        let program = lower(&case.graph, &plan);
        let mut trainer = Trainer::new(&program, &case.weights()).unwrap();
        try_step(&mut trainer, &[case.batch(0)], 1.0, &Hyperparameters::new(Optimizer::Sgd)).unwrap();
        let names = program.training().unwrap().weights.iter().map(|weight| &weight.name);
        names.flat_map(|name| gather(&trainer, program.mesh(), name, Held::Gradient)).collect::<Vec<f32>>()
    };
    let wanted = gradients(Regime::default().on_one_rank(&case.graph));
    let found = gradients(plan(&case.graph, "cp=4", ZIGZAG, ContextComm::Ring, Some(Regime::default())));
    assert_close(&found, &wanted, 0.02 * largest(&wanted), String::new);
}

/// Attention alone, on inputs of one head.
fn attention_graph(tokens: usize, width: usize, mask: Mask, dtype: DType) -> Graph {
    let mut b = Builder::new();
    let tokens = b.size("tokens", tokens).unwrap();
    let operands =
        ["q", "k", "v"].map(|name| b.input(name, dtype, [1.into(), tokens, 1.into(), width.into()]).unwrap());
    let attended = b.attention(operands, None, mask, 1.0).unwrap();
    b.output("attended", attended).unwrap();
    b.finish().unwrap()
}

/// The first output of a graph with no weights.
fn run(graph: &Graph, plan: &Plan, inputs: &Tensors) -> Vec<f32> {
    let inputs: Vec<(&str, &Tensor)> = inputs.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    Session::new(&lower(graph, plan), &Tensors::new()).unwrap().run(&inputs).unwrap()[0].to_f32()
}

/// Each query's result in a ring, where every query is 1, so that the keys are the scores.
fn in_a_ring(mesh: &str, context: ContextSplit, mask: Mask, scores: &[f32], values: &[f32]) -> Vec<f32> {
    let shape = [1, scores.len(), 1, 1];
    let graph = attention_graph(scores.len(), 1, mask, DType::F32);
    let inputs = batch([("q", filled(&shape, 1.0)), ("k", floats(&shape, scores)), ("v", floats(&shape, values))]);
    run(&graph, &plan(&graph, mesh, context, ContextComm::Ring, None), &inputs)
}

#[track_caller]
fn assert_near(ours: f32, wanted: f32) {
    assert!((ours - wanted).abs() < 1e-3, "{ours} is not {wanted}");
}

#[test]
fn blocks_that_are_all_masked_merge_to_no_nan() {
    // The first query sees its own block, and then two in which all is masked.
    assert_near(in_a_ring("cp=3", CHUNKS, Mask::Causal, &[0.0; 3], &[5.0, 0.0, 0.0])[0], 5.0);
    // Where `tp` splits the queries first, some see two blocks in which all is masked before their own.
    let graph = attention_graph(6, 1, Mask::Window(1), DType::F32);
    let mesh: Mesh = "tp=2,cp=3".parse().unwrap();
    let attention = graph.outputs()[0].value;
    let layout = |text: &str| Layout::parse(text, graph.ty(attention), &mesh).unwrap();
    let [queries, keys] = ["(None, (tp, cp), None, None)", "(None, cp, None, None)"].map(layout);
    let planner = Planner::new(&graph, &mesh, |_| 1.0);
    let plan = planner.around(attention, Placed::new(vec![queries.clone(), keys.clone(), keys], queries));
    let zeros = filled(&[1, 6, 1, 1], 0.0);
    let inputs = batch([("q", zeros.clone()), ("k", zeros), ("v", filled(&[1, 6, 1, 1], 5.0))]);
    assert_eq!(run(&graph, &plan, &inputs), [5.0; 6]);
}

#[test]
fn blocks_merge_by_a_log_sum_exp_of_one_base() {
    for found in in_a_ring("cp=2", CHUNKS, Mask::None, &[0.0, 3_f32.ln()], &[0.0, 4.0]) {
        assert_near(found, 3.0);
    }
}

#[test]
fn a_ring_keeps_to_the_window() {
    for (mesh, context) in [("cp=2", CHUNKS), ("cp=2", ZIGZAG), ("cp=4", CHUNKS)] {
        assert_near(in_a_ring(mesh, context, Mask::Window(3), &[0.0; 4], &[1.0, 2.0, 3.0, 4.0])[3], 3.0);
    }
}

#[test]
fn a_sink_joins_the_softmax_once() {
    let mut b = Builder::new();
    let tokens = b.size("tokens", 4).unwrap();
    let [x, v] = ["x", "v"].map(|name| b.input(name, DType::F32, [1.into(), tokens, 1.into(), 1.into()]).unwrap());
    let sinks = b.constant(filled(&[1], 0.0)).unwrap();
    let variant = AttentionVariant { has_sinks: true, ..AttentionVariant::default() };
    let attended = b.attention_as(&[x, x, v, sinks], Mask::Causal, [1.0, 0.0], variant).unwrap();
    b.output("attended", attended).unwrap();
    let graph = b.finish().unwrap();
    let inputs = batch([("x", filled(&[1, 4, 1, 1], 0.0)), ("v", floats(&[1, 4, 1, 1], &[1.0, 2.0, 3.0, 4.0]))]);
    for (mesh, context) in [("cp=2", CHUNKS), ("cp=2", ZIGZAG), ("cp=4", CHUNKS)] {
        assert_near(run(&graph, &plan(&graph, mesh, context, ContextComm::AllGather, None), &inputs)[3], 2.0);
    }
}

#[test]
fn rotary_positions_are_those_of_the_whole_sequence() {
    let mut b = Builder::new();
    let tokens = b.size("tokens", 4).unwrap();
    let [x, v] = ["x", "v"].map(|name| b.input(name, DType::F32, [1.into(), tokens, 1.into(), 2.into()]).unwrap());
    let positions = b.input("positions", DType::I32, [1.into(), tokens]).unwrap();
    let turned = b.rotary(x, positions, &[1.0], 1.0).unwrap();
    let attended = b.attention([turned, turned, v], None, Mask::Causal, 1.0).unwrap();
    b.output("attended", attended).unwrap();
    let graph = b.finish().unwrap();
    let inputs = batch([
        ("x", floats(&[1, 4, 1, 2], &[1.0, 0.0].repeat(4))),
        ("v", floats(&[1, 4, 1, 2], &[1.0, 0.0, 2.0, 0.0, 3.0, 0.0, 4.0, 0.0])),
        ("positions", Tensor::from_i32(&[1, 4], &[0, 1, 2, 3]).unwrap()),
    ]);
    for comm in [ContextComm::Ring, ContextComm::AllGather] {
        assert_near(run(&graph, &plan(&graph, "cp=2", ZIGZAG, comm, None), &inputs)[6], 3.241);
    }
}

/// The mean loss of four tokens in zigzag on two ranks, and the gradient of the table whose rows are their logits.
fn token_losses(table: Tensor, ids: [i32; 4], labels: [i32; 4]) -> (f32, Vec<f32>) {
    let mut b = Builder::new();
    let tokens = b.size("tokens", 4).unwrap();
    let [id_input, label_input] = ["ids", "labels"].map(|name| b.input(name, DType::I32, [1.into(), tokens]).unwrap());
    let weight = b.parameter("table", DType::F32, table.shape().to_vec()).unwrap();
    let logits = b.embedding(weight, id_input, DType::F32).unwrap();
    let losses = b.cross_entropy(logits, label_input).unwrap();
    let loss = b.reduce(Reduction::Sum, losses, &[0, 1], false).unwrap();
    b.output("loss", loss).unwrap();
    let graph = b.finish().unwrap();
    let plan = plan(&graph, "cp=2", ZIGZAG, ContextComm::Ring, Some(Regime::default()));
    let program = lower(&graph, &plan);
    let first_rank = plan.stages[0].nodes[losses.index()].result.from.shard(graph.ty(losses), program.mesh(), 0);
    assert_eq!(first_rank.ranges(1), [0..1, 3..4]);

    let mut trainer = Trainer::new(&program, &batch([("table", table)])).unwrap();
    let row = |elements: [i32; 4]| Tensor::from_i32(&[1, 4], &elements).unwrap();
    let count = labels.iter().filter(|&&label| label >= 0).count() as f32;
    let inputs = [batch([("ids", row(ids)), ("labels", row(labels))])];
    let outcome = try_step(&mut trainer, &inputs, count, &Hyperparameters::new(Optimizer::Sgd)).unwrap();
    (outcome.loss, gather(&trainer, program.mesh(), "table", Held::Gradient))
}

#[test]
fn each_token_keeps_its_own_target_in_zigzag() {
    let (_, gradient) = token_losses(filled(&[10, 10], 0.0), [7, 3, 9, 4], [3, 9, 4, -100]);
    let pulled_up = (0..100).filter(|&at| gradient[at] < 0.0);
    assert_eq!(pulled_up.map(|at| (at / 10, at % 10)).collect::<Vec<_>>(), [(3, 9), (7, 3), (9, 4)]);
}

#[test]
fn a_shard_with_no_target_adds_nothing_to_the_mean() {
    // A token's loss is its id, if its label is 0.
    let logits: Vec<f32> = (0..5).flat_map(|loss| [0.0, (loss as f32).exp_m1().max(1e-9).ln()]).collect();
    assert_near(token_losses(floats(&[5, 2], &logits), [2, 1, 1, 4], [0, -100, -100, 0]).0, 3.0);
}

#[test]
fn the_checker_refuses_a_ring_that_would_miss_or_repeat_keys() {
    let graph = attention_graph(8, 2, Mask::Causal, DType::F32);
    let mesh: Mesh = "a=2,b=2".parse().unwrap();
    let attention = graph.outputs()[0].value;
    let planner = Planner::new(&graph, &mesh, |_| 1.0);
    for (tokens, fault) in [
        (["a", "a", "None"], "cut alike"),
        (["a", "a", "a@zigzag"], "cut alike"),
        (["(a, b)", "(a, b)", "(a, b)"], "cut alike"),
        (["b", "a", "a"], "must split its queries"),
    ] {
        let layout =
            |split| Layout::parse(&format!("(None, {split}, None, None)"), graph.ty(attention), &mesh).unwrap();
        let plan = planner.around(attention, Placed::new(tokens.map(layout).into(), layout(tokens[0])));
        let refusal = check(&graph, &plan).unwrap_err().to_string();
        assert!(refusal.contains(fault), "{refusal}");
    }
}

/// The program of one long attention on eight GPUs, with the seconds of its kernels, of its transfers, and of waiting for those.
fn timed(mask: Mask, context: ContextSplit) -> (Program, [f64; 3]) {
    let graph = attention_graph(1 << 20, 128, mask, DType::Bf16);
    let cluster = Cluster::preset("h100:8").unwrap();
    let plan = plan(&graph, "cp=8", context, ContextComm::Ring, None);
    let program = Program::new(&graph, &plan, &cluster).unwrap();
    let phase = Phase::new("step", vec![1 << 20], 1);
    let alone = program.seconds(&cluster, &phase.sizes).unwrap();
    let exposed = program.exposed_seconds(&cluster, &phase).unwrap();
    let sum = |seconds: &[f64], is_counted: &dyn Fn(&Instruction) -> bool| -> f64 {
        seconds.iter().zip(program.instructions()).filter(|(_, one)| is_counted(one)).map(|(seconds, _)| seconds).sum()
    };
    let is_transfer = |one: &Instruction| one.lane() == Lane::Ring;
    let seconds =
        [sum(&alone, &|one| one.collective().is_none()), sum(&alone, &is_transfer), sum(&exposed, &is_transfer)];
    (program, seconds)
}

#[test]
fn a_ring_hides_its_transfers_and_zigzag_evens_its_work() {
    let (_, [zigzag, transfers, waited_for]) = timed(Mask::Causal, ZIGZAG);
    assert!(transfers > 0.0 && waited_for == 0.0);
    // With plain chunks the last of c ranks has (2c - 1) / c times the mean.
    let (_, [chunks, ..]) = timed(Mask::Causal, CHUNKS);
    assert!((chunks / zigzag - 15.0 / 8.0).abs() < 0.03, "{}", chunks / zigzag);
}

#[test]
fn a_ring_stops_where_the_window_ends() {
    let chunk = 1 << 17;
    for (window, hops) in [(1, 0), (2, 1), (chunk + 1, 1), (chunk + 2, 2), (8 * chunk, 7)] {
        let (program, _) = timed(Mask::Window(window), CHUNKS);
        assert_eq!(program.instructions().iter().filter(|one| one.lane() == Lane::Ring).count(), 2 * hops);
    }
}
