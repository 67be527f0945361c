//! Plans of real models for GPU clusters.

use std::time::Duration;

use shardwright::{Cluster, ErrorKind, Options, Planned, Recipe, Report, plan, verify};
use shardwright_fixtures::{fixture, on_cpus, open};
use shardwright_passes::Program;

fn on(cluster: &str, batch: usize) -> Options {
    let mut options = Options::default();
    (options.cluster, options.batch) = (Some(Cluster::preset(cluster).unwrap()), Some(batch));
    options
}

/// Plans, and checks what must hold of every plan.
fn planned(model: &str, options: &Options) -> (Planned, Report) {
    let planned = plan(&open(model), options).unwrap();
    let (report, cluster) = (planned.report().unwrap(), options.cluster.as_ref().unwrap());
    assert!(report.peak_bytes <= options.memory.unwrap_or(cluster.memory()), "{report}");
    assert!(report.lower_bound <= report.objective, "{report}");
    let sum: f64 = report.phases.iter().map(|phase| phase.repeats as f64 * phase.seconds).sum();
    assert!((report.objective - sum).abs() <= 1e-9 * sum, "{report}");
    for recipe in report.recipes.iter().filter(|recipe| recipe.fits && options.recipe.is_none()) {
        assert!(report.step_seconds <= recipe.step_seconds, "{report}");
    }
    let memory = Program::new(planned.graph(), planned.plan(), cluster).unwrap().memory();
    assert!(memory.live <= memory.arena && 10 * memory.arena <= 11 * memory.live, "{memory:?}\n{report}");
    (planned, report)
}

#[test]
fn decoding_a_70b_comes_out_column_then_row_parallel() {
    let (_, report) = planned("llama-3.1-70b", &on("h100:8", 1));
    assert_eq!(report.mesh.len(), 1);
    for (name, placement) in report.placements.iter().filter(|(name, _)| name.contains("_proj")) {
        assert_eq!(*placement, [if name.contains("o_proj") || name.contains("down") { "S1" } else { "S0" }], "{name}");
    }
    assert!(report.objective <= 1.01 * report.lower_bound, "{report}");
    assert!(report.recipes.iter().any(|recipe| recipe.fits) && report.recipes.iter().any(|recipe| !recipe.fits));
}

#[test]
fn sixteen_ranks_each_get_four_query_heads_and_their_kv_head() {
    let mut options = on("h100:16", 1);
    options.recipe = Some(Recipe::Tp);
    let (planned, _) = planned("llama-3.1-70b", &options);
    let (graph, stage) = (planned.graph(), &planned.plan().stages[0]);
    for (rank, layer) in (0..16).flat_map(|rank| [(rank, 0), (rank, 79)]) {
        let held = |name: &str, dim: usize| {
            let value = graph.find(&format!("model.layers.{layer}.self_attn.{name}")).unwrap();
            let shard = stage.nodes[value.index()].result.from.shard(graph.ty(value), &stage.mesh, rank);
            (shard.offset()[dim], shard.shape()[dim])
        };
        assert_eq!(held("q_proj.weight", 0), (rank * 4 * 128, 4 * 128));
        assert_eq!([held("k_proj.weight", 0), held("v_proj.weight", 0)], [(rank / 2 * 128, 128); 2]);
        assert_eq!([held("key_cache", 2), held("value_cache", 2)], [(rank / 2, 1); 2]);
    }
}

#[test]
fn a_model_too_small_to_gain_is_left_unsplit() {
    let mut options = on("h100:8", 1);
    options.seq = Some(16);
    let (_, report) = planned(&fixture("llama3"), &options);
    assert_eq!(report.collectives.values().sum::<usize>(), 0, "{report}");
}

#[test]
fn any_device_count_works() {
    for devices in [3, 6, 24] {
        let (_, report) = planned("llama-3.2-1b", &on(&format!("h100:{devices}"), 12));
        assert_eq!(report.mesh.iter().map(|axis| axis.size).product::<usize>(), devices);
        assert!(report.objective <= 1.01 * report.lower_bound, "{report}");
    }
}

#[test]
fn meshes_of_three_and_four_axes_give_plans_that_are_right() {
    for mesh in ["dp=2,x=2,tp=2", "dp=2,x=2,y=2,tp=2"] {
        let mut options = on_cpus(mesh, [2, 4, 2]);
        options.param_memory = Some(24_000);
        let verified = verify(&open(&fixture("qwen3")), &options, None).unwrap();
        assert!(verified.matches && verified.plan.parameter_bytes <= 24_000, "{}", verified.plan);
    }
}

#[test]
fn the_peak_stays_within_ever_tighter_budgets() {
    let mut options = on("a100-40g:4", 8);
    let (_, loose) = planned("llama-3.2-1b", &options);
    options.memory = Some(loose.peak_bytes - 1);
    let mut fitted = 0;
    while plan(&open("llama-3.2-1b"), &options).map_err(|error| assert_eq!(error.kind(), ErrorKind::NoFit)).is_ok() {
        let (_, tight) = planned("llama-3.2-1b", &options);
        assert!(tight.objective >= loose.objective * (1.0 - 1e-6));
        (options.memory, fitted) = (Some(tight.peak_bytes / 5 * 4), fitted + 1);
    }
    assert!(fitted > 0, "{loose}");
}

#[test]
fn the_plan_is_the_same_at_any_thread_count() {
    let with = |threads| {
        let mut options = on("h100:16", 16);
        (options.threads, options.param_memory) = (Some(threads), Some(400 << 20));
        let (planned, report) = planned("llama-3.2-1b", &options);
        (planned.plan().clone(), report.objective, report.lower_bound)
    };
    assert!(with(1) == with(5));
}

#[test]
fn a_search_with_no_time_still_returns_a_plan_and_a_true_bound() {
    let mut options = on("h100:32", 32);
    let (_, full) = planned("llama-3.2-1b", &options);
    options.time_limit = Some(Duration::ZERO);
    let (_, hasty) = planned("llama-3.2-1b", &options);
    assert!(hasty.timed_out && !full.timed_out);
    assert!(hasty.lower_bound <= full.objective && full.lower_bound <= hasty.objective, "{full}\n{hasty}");
}

#[test]
fn every_recipe_has_a_plan_on_any_mesh_with_its_axes() {
    for (name, batch) in [("llama2", 1), ("llama3", 2), ("mistral", 3), ("qwen2", 4), ("qwen3", 6)] {
        let model = open(&fixture(name));
        for (dp, tp) in [1, 2, 3, 4].into_iter().flat_map(|dp| [1, 2, 3, 4, 6, 8].map(|tp| (dp, tp))) {
            let report = plan(&model, &on_cpus(&format!("dp={dp},tp={tp}"), [batch, 4, 2])).unwrap().report().unwrap();
            assert_eq!(report.recipes.len(), Recipe::ALL.len(), "{name} on dp={dp},tp={tp}\n{report}");
        }
    }
}
