//! Pipeline stages in inference, and the search's choice of cuts.

use std::collections::BTreeMap;

use shardwright_comm::Cluster;
use shardwright_exec::Session;
use shardwright_ir::{
    Binary, Builder, DType, Error, Graph, Optimizer, Phase, Pipelining, Recompute, Reduction, Tensor, Training, Unary,
};
use shardwright_passes::{Program, blocks};
use shardwright_search::{Candidate, Limits, Search, StageSettings};

use crate::dice::for_cases;
use crate::plans::{SCHEDULES, devices};

fn in_stages(search: Search<'_>, stages: usize) -> Search<'_> {
    search.in_stages(stages, StageSettings::default())
}

#[test]
fn inference_has_every_layer_once_where_the_stages_do_not_divide_them() {
    let mut b = Builder::new();
    let mut x = b.input("x", DType::F32, [1]).unwrap();
    let mut weights = BTreeMap::new();
    for layer in 1..=5 {
        weights.insert(format!("layers.{layer}.bias"), Tensor::from_f32(&[1], &[layer as f32]).unwrap());
        let add = |b: &mut Builder| {
            let bias = b.parameter("bias", DType::F32, [1])?;
            let twice = b.unary(Unary::Scale(2.0.into()), x)?;
            b.binary(Binary::Add, twice, bias)
        };
        x = b.module(&format!("layers.{layer}"), add).unwrap();
    }
    b.output("y", x).unwrap();
    let graph = b.finish().unwrap();
    let phases = [Phase::new("run", Vec::new(), 1)];
    for stages in 2..=5 {
        let candidate = Candidate::new("tp=1".parse().unwrap());
        let cluster = devices(&candidate.mesh).with_devices(stages).unwrap();
        let found =
            in_stages(Search::new(&graph, &cluster, &phases), stages).best(&[candidate], &Limits::default()).unwrap();
        assert_eq!(found.program.ranks(), stages);
        let mut session = Session::new(&found.program, &weights).unwrap();
        assert_eq!(session.run(&[("x", &Tensor::from_f32(&[1], &[0.0]).unwrap())]).unwrap()[0].to_f32(), [57.0]);
    }
}

/// A layer between each two widths.
fn mlps(widths: &[usize]) -> Result<Graph, Error> {
    let mut b = Builder::new();
    let mut x = b.input("x", DType::Bf16, [2048, widths[0]])?;
    for (layer, widths) in widths.windows(2).enumerate() {
        x = b.module(&format!("layers.{layer}"), |b| {
            let weight = b.parameter("weight", DType::Bf16, [widths[1], widths[0]])?;
            b.linear(x, weight, None).and_then(|y| b.unary(Unary::Silu, y))
        })?;
    }
    let wide = b.cast(x, DType::F32)?;
    let loss = b.reduce(Reduction::Sum, wide, &[0, 1], false)?;
    b.output("loss", loss)?;
    b.finish()
}

/// Every ascending choice of so many of some places.
fn choices(places: &[usize], count: usize) -> Vec<Vec<usize>> {
    let chosen = |set: usize| {
        places.iter().enumerate().filter(|(bit, _)| set >> bit & 1 == 1).map(|(_, &place)| place).collect()
    };
    (0..1_usize << places.len()).filter(|set| set.count_ones() as usize == count).map(chosen).collect()
}

#[test]
fn the_cuts_of_a_small_graph_are_those_of_brute_force() {
    for_cases(24, |dice| {
        let widths: Vec<usize> = (0..6 + dice.below(3)).map(|_| 512 << dice.below(5)).collect();
        let graph = mlps(&widths).unwrap();
        let stages = 2 + dice.below(2);
        let micro_batches = 1 + dice.below(8);
        let schedule = dice.pick(SCHEDULES);
        let virtual_stages = if schedule == shardwright_ir::Schedule::Interleaved && stages == 2 { 2 } else { 1 };
        let cluster = Cluster::preset(&format!("h100:{stages}")).unwrap();
        let phases = [Phase::new("micro-batch", Vec::new(), micro_batches)];
        let training = Training::new(Optimizer::AdamW, micro_batches);
        let settings = StageSettings { schedule: Some(schedule), virtual_stages: Some(virtual_stages), cuts: None };
        let search = Search::training(&graph, &cluster, &phases, training, Some(Recompute::None)).unwrap();
        let search = search.in_stages(stages, settings);
        let found = search.best(&[Candidate::new("dp=1".parse().unwrap())], &Limits::default()).unwrap();

        let layers = blocks(&graph).into_iter().filter(|block| block.is_layer);
        let starts: Vec<usize> = layers.skip(1).map(|layer| layer.values.start).collect();
        let seconds = |cuts: Vec<usize>| {
            let mut plan = found.plan.clone();
            plan.pipelining = Some(Pipelining::new(stages, cuts, schedule));
            Program::new(&graph, &plan, &cluster).unwrap().step_seconds(&cluster, &phases).unwrap()
        };
        let best = choices(&starts, stages * virtual_stages - 1).into_iter().map(seconds).fold(f64::INFINITY, f64::min);
        assert!(
            found.step_seconds <= best * (1.0 + 1e-9),
            "{} and not {best}: {widths:?} {schedule}",
            found.step_seconds
        );
        assert!(0.0 < found.lower_bound && found.lower_bound <= best);
    });
}
