//! What each pass of training does to a program.

use shardwright_ir::{Collective, Recompute};
use shardwright_passes::{Part, Pass, Pipeline, When};

use crate::{Case, PARAMETERS, RANKS};

#[test]
fn each_zero_stage_splits_what_the_zero_paper_says() {
    // Bytes for each parameter: 2 of weight, 2 of gradient, and 12 of master weight and moments.
    let split = |bytes: u64| bytes * PARAMETERS / RANKS as u64;
    let whole = |bytes: u64| bytes * PARAMETERS;
    let memory = |zero| Case::data_parallel(zero, Recompute::None, 1).program().memory();
    let stages = [0, 1, 2, 3].map(memory);
    assert_eq!(stages.map(|memory| memory.parameters), [whole(2), whole(2), whole(2), split(2)]);
    assert_eq!(stages.map(|memory| memory.optimizer), [whole(12), split(12), split(12), split(12)]);
    assert_eq!([0, 2, 3].map(|zero| stages[zero].gradients), [whole(2), split(2), split(2)]);
}

#[test]
fn recompute_trades_time_for_saved_activations() {
    let measure = |mode| {
        let case = Case::data_parallel(0, mode, 1);
        let program = case.program();
        let reruns = program.instructions().iter().filter(|one| one.part == Part::Recompute).count();
        (reruns, program.memory().arena, program.step_seconds(&case.cluster, &case.phases).unwrap())
    };
    let (no_reruns, large, fast) = measure(Recompute::None);
    let (reruns, small, slow) = measure(Recompute::Full);
    assert!(no_reruns == 0 && reruns > 0);
    assert!(small < large && fast < slow, "{small} and {large} bytes, {fast} and {slow} s");
}

#[test]
fn without_zero_gradients_are_reduced_once_a_step() {
    let case = Case::data_parallel(0, Recompute::None, 3);
    let program = case.program();
    let of_weights =
        program.instructions().iter().filter(|one| case.graph.parameters().any(|weight| weight == one.value));
    let reductions: Vec<_> = of_weights.filter(|one| one.collective() == Some(Collective::AllReduce)).collect();
    assert!(!reductions.is_empty() && reductions.iter().all(|one| one.when == When::Last), "{program}");
}

#[test]
fn amp_adds_the_masters_and_zero_splits_them() {
    let case = Case::data_parallel(1, Recompute::None, 1);
    let after = |pass| Pipeline::through(pass, &case.graph, &case.plan, &case.cluster).unwrap().finish().unwrap();
    let optimizer_bytes = [Pass::Partition, Pass::Amp, Pass::Zero].map(|pass| after(pass).memory().optimizer);
    assert_eq!(optimizer_bytes, [8 * PARAMETERS, 12 * PARAMETERS, 12 * PARAMETERS / RANKS as u64]);
    assert_eq!(after(Pass::GradientMerge).to_string(), case.program().to_string());
}
