use shardwright::ir::DType;
use shardwright::{Explanation, KindTime, ModuleCost, Options, Planned, Recipe};

use crate::{assert_close, on, plan_preset, plan_stack};

fn fsdp_over_tp() -> Planned {
    let mut options = on("dp=2,tp=4");
    (options.batch, options.recipe) = (Some(4), Some(Recipe::FsdpTp));
    plan_preset("llama-3.2-1b", &options)
}

/// Heads split unevenly, and the kernels need f32 copies of 16-bit tensors.
fn uneven_on_a_cpu() -> Planned {
    let mut options = Options::default();
    (options.ranks, options.seq, options.dtype) = (Some(2), Some(64), Some(DType::Bf16));
    plan_preset("smollm2-135m", &options)
}

#[track_caller]
pub(crate) fn assert_adds_up(planned: &Planned) -> Explanation {
    let (report, found) = (planned.report().unwrap(), planned.explain().unwrap());
    let (kinds, modules) = (&found.time_by_kind, &found.modules);
    assert_close(kinds.iter().map(|kind| kind.seconds).sum(), report.step_seconds);
    assert_close(modules.iter().map(|m| m.compute_seconds + m.collective_seconds).sum(), report.step_seconds);
    assert_close(modules.iter().map(|m| m.hidden_seconds).sum(), kinds.iter().map(|kind| kind.hidden_seconds).sum());
    for (index, phase) in report.phases.iter().enumerate() {
        assert_close(kinds.iter().map(|kind| kind.phase_seconds[index]).sum(), phase.repeats as f64 * phase.seconds);
    }

    let talking = report.phases.iter().map(|phase| phase.repeats as f64 * phase.collective_seconds).sum();
    let time =
        |keep: fn(&KindTime) -> bool| kinds.iter().filter(|kind| keep(kind)).map(|kind| kind.seconds).sum::<f64>();
    let causes: f64 = found.collectives.iter().map(|cause| cause.seconds).sum();
    assert_close(time(|kind| kind.collective), talking);
    assert_close(modules.iter().map(|module| module.collective_seconds).sum(), talking);
    assert_close(causes + time(|kind| kind.kind == "background kernels"), talking);
    for (&kind, &count) in &report.collectives {
        let causes = found.collectives.iter().filter(|cause| cause.kind == kind);
        assert_eq!(causes.map(|cause| cause.count).sum::<usize>(), count, "{kind}");
    }

    let held = |bytes: fn(&ModuleCost) -> u64| modules.iter().map(bytes).sum::<u64>();
    let gaps = found.memory_by_kind.iter().find(|kind| kind.kind == "gaps").map_or(0, |kind| kind.bytes);
    let trained = report.training.as_ref().map_or((0, 0), |one| (one.gradient_bytes, one.optimizer_bytes));
    assert_eq!(found.memory_by_kind.iter().map(|kind| kind.bytes).sum::<u64>(), report.peak_bytes);
    assert_eq!(held(|module| module.parameter_bytes), report.parameter_bytes);
    assert_eq!(held(|module| module.cache_bytes), report.cache_bytes);
    assert_eq!((held(|module| module.gradient_bytes), held(|module| module.optimizer_bytes)), trained);
    assert_eq!(report.state_bytes + report.cache_bytes + held(|m| m.transient_bytes) + gaps, report.peak_bytes);
    found
}

#[test]
fn every_breakdown_adds_up_to_the_plan() {
    for planned in [fsdp_over_tp(), uneven_on_a_cpu(), plan_stack(3, &[], &on("tp=4")), plan_stack(1, &[], &on("tp=1"))]
    {
        assert!(assert_adds_up(&planned).time_by_kind.iter().all(|kind| kind.hidden_seconds == 0.0));
    }
}

#[test]
fn an_explanation_reads_well() {
    insta::assert_snapshot!(plan_stack(3, &[], &on("tp=4")).explain().unwrap());
}

#[test]
fn a_gather_is_blamed_on_its_weight_and_the_op_that_reads_it() {
    let found = fsdp_over_tp().explain().unwrap();
    let cause = found.collectives.iter().find(|cause| cause.producer == "model.layers.*.mlp.down_proj.weight").unwrap();
    assert_eq!((cause.kind, cause.count, &cause.axes[..]), ("all_gather", 16, &["dp".to_owned()][..]));
    assert_eq!((&*cause.has, &*cause.needs), ("(dp, tp)", "(None, tp)"));
    assert_eq!(cause.consumers, ["linear in mlp.down_proj"]);
    assert_eq!(cause.bytes, 2048 * 8192 / 4 * 2);
}

#[test]
fn a_comparison_has_both_plans_figures_and_what_differs() {
    let (this, other) = (plan_stack(3, &[], &on("tp=4")), plan_stack(3, &[], &on("tp=1")));
    let found = this.against(&other).unwrap();
    let steps = [&this, &other].map(|planned| planned.report().unwrap().step_seconds);
    for changes in [&found.time_by_kind[..], &found.time_by_module, &found.seconds[..1], &found.seconds[1..]] {
        assert_close(changes.iter().map(|change| change.this).sum(), steps[0]);
        assert_close(changes.iter().map(|change| change.other).sum(), steps[1]);
    }
    insta::assert_snapshot!(found);

    // A kind that only the second plan has must not be lost.
    assert_close(other.against(&this).unwrap().time_by_kind.iter().map(|change| change.other).sum(), steps[0]);
    assert!(this.against(&this).unwrap().layouts.is_empty());
    assert!(found.same_work && !this.against(&plan_stack(2, &[], &on("tp=4"))).unwrap().same_work);
}
