//! The predicted time of a step.

use shardwright_ir::{Collective, Recompute};

use crate::{Case, LAYERS};

#[track_caller]
fn assert_close(ours: f64, expected: f64) {
    assert!((ours - expected).abs() <= 1e-9 * expected, "{ours} is not {expected}");
}

#[test]
fn nothing_overlaps_in_inference() {
    let case = Case::tensor_parallel();
    let program = case.program();
    assert!(program.count(Collective::AllReduce) >= LAYERS - 1);
    let sum: f64 = program.seconds(&case.cluster, &[]).unwrap().iter().sum();
    assert_close(program.step_seconds(&case.cluster, &case.phases).unwrap(), sum);
    assert_close(program.objective(&case.cluster, &case.phases).unwrap(), sum);
}

#[test]
fn background_collectives_overlap_compute_but_cannot_shorten_it() {
    let case = Case::data_parallel(3, Recompute::None, 1);
    let program = case.program();
    let seconds = program.seconds(&case.cluster, &[]).unwrap();
    let timed = program.instructions().iter().zip(&seconds);
    let main_stream: f64 = timed.filter(|(instruction, _)| !instruction.background).map(|(_, seconds)| seconds).sum();
    let step = program.step_seconds(&case.cluster, &case.phases).unwrap();
    assert!(main_stream < step && step < seconds.iter().sum(), "{main_stream}, {step}");
}

#[test]
fn the_shares_of_instructions_and_the_clocks_of_micro_batches_add_up_to_the_step() {
    for case in Case::all() {
        let program = case.program();
        let [phase] = &case.phases;
        let step = program.step_seconds(&case.cluster, &case.phases).unwrap();
        assert_close(program.exposed_seconds(&case.cluster, phase).unwrap().iter().sum(), step);
        let clocks: Vec<_> =
            (0..phase.repeats).map(|repeat| program.clock(&case.cluster, phase, repeat).unwrap()).collect();
        assert!(clocks.iter().all(|clock| clock.is_sorted()));
        assert_close(clocks.iter().map(|clock| clock[clock.len() - 1]).sum(), step);
    }
}

#[test]
fn a_refresh_shares_the_call_of_the_other_gathers_only_in_a_step_of_one_micro_batch() {
    let first_gather_seconds = |case: &Case| {
        let program = case.program();
        let timed = program.instructions().iter().zip(program.seconds(&case.cluster, &[]).unwrap());
        let gathers = timed.filter(|(instruction, _)| instruction.collective() == Some(Collective::AllGather));
        gathers.take(2).map(|(_, seconds)| seconds).sum::<f64>()
    };
    for micro_batches in [1, 2] {
        let [mut mixed, refreshed] = [3, 2].map(|zero| Case::data_parallel(zero, Recompute::None, micro_batches));
        let in_one_call = first_gather_seconds(&mixed);
        let weight = mixed.graph.parameters().next().unwrap().index();
        mixed.plan.stages[0].nodes[weight] = refreshed.plan.stages[0].nodes[weight].clone();
        let ratio = first_gather_seconds(&mixed) / in_one_call;
        assert!(if micro_batches == 1 { (ratio - 1.0).abs() < 1e-9 } else { ratio > 1.01 }, "{micro_batches}: {ratio}");
    }
}

#[test]
fn a_cluster_that_is_smaller_than_the_mesh_is_refused() {
    let case = Case::tensor_parallel();
    assert!(case.program().step_seconds(&case.cluster.with_devices(2).unwrap(), &case.phases).is_err());
}
