//! Plans of training steps for real models on GPU clusters.

use shardwright::ir::{Collective, DType, Layout, Op, Optimizer, Recompute};
use shardwright::{
    Cluster, ErrorKind, Options, Pass, PlanFile, Planned, Recipe, Report, TrainOptions, ZeroStage, plan, verify,
};
use shardwright_fixtures::{fixture, open};

fn on(cluster: &str, mesh: &str, [batch, seq]: [usize; 2], set: impl FnOnce(&mut TrainOptions)) -> Options {
    let (mut options, mut train) = (Options::default(), TrainOptions::default());
    set(&mut train);
    (options.cluster, options.mesh) = (Some(Cluster::preset(cluster).unwrap()), mesh.parse().ok());
    (options.batch, options.seq, options.train) = (Some(batch), Some(seq), Some(train));
    options
}

/// Plans, and checks what must hold of every plan.
fn planned(model: &str, options: &Options) -> (Planned, Report) {
    let planned = plan(&open(model), options).unwrap();
    let (report, memory) = (planned.report().unwrap(), planned.program().memory());
    assert!(report.peak_bytes <= options.memory.unwrap_or(options.cluster.as_ref().unwrap().memory()), "{report}");
    assert!(report.lower_bound <= report.objective, "{report}");
    assert!(memory.live <= memory.arena && 10 * memory.arena <= 11 * memory.live, "{memory:?}\n{report}");
    let is_free =
        options.recipe.is_none() && options.hints.is_empty() && options.train.as_ref().unwrap().zero.is_none();
    for recipe in report.recipes.iter().filter(|recipe| recipe.fits && is_free) {
        assert!(report.step_seconds <= recipe.step_seconds, "{report}");
    }
    (planned, report)
}

fn refusal(model: &str, options: &Options) -> String {
    let error = plan(&open(model), options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadInput, "{error}");
    error.to_string()
}

#[test]
fn each_stage_holds_what_the_zero_paper_says() {
    // Neither count of ranks divides the 8 KV heads.
    for (ranks, recipe) in [(3, None), (64, Some(Recipe::Ddp))] {
        for (stage, [whole, split]) in [[16.0, 0.0], [4.0, 12.0], [2.0, 14.0], [0.0, 16.0]].into_iter().enumerate() {
            let mut options = on(&format!("h200:{ranks}"), &format!("dp={ranks}"), [ranks, 512], |train| {
                (train.zero, train.accumulate) = (Some(ZeroStage::new(stage as u8)), Some(1));
            });
            options.recipe = recipe;
            let (_, report) = planned("llama-3.1-8b", &options);
            let wanted = (whole + split / ranks as f64) * report.parameters as f64;
            assert!((report.state_bytes as f64 / wanted - 1.0).abs() < 0.002, "stage {stage}\n{report}");
            assert!(report.training.unwrap().zero.values().all(|&own| usize::from(own) == stage));
        }
    }
}

#[test]
fn a_tied_weight_is_whole_below_stage_3() {
    for stage in 0..3 {
        let options = on("h100:3", "dp=3", [2, 9], |train| train.zero = Some(ZeroStage::new(stage)));
        assert!(planned("llama-3.2-1b", &options).1.placements.values().all(|placements| *placements == ["R"]));
    }
}

#[test]
fn a_tighter_budget_recomputes_and_splits_only_what_it_must() {
    let within = |gib: u64| {
        let mut options = on("h200:8", "dp=8", [8, 8192], |train| train.accumulate = Some(1));
        options.memory = Some(gib << 30);
        planned("llama-3.1-8b", &options).1
    };
    let reports = [120, 60, 50, 42, 34].map(within);
    let recomputed =
        |report: &Report| report.training.as_ref().unwrap().recompute.values().filter(|mode| *mode != "none").count();
    assert_eq!(recomputed(&reports[0]), 0, "{}", reports[0]);
    for pair in reports.windows(2) {
        let [looser, tighter] = pair else { unreachable!() };
        assert!(tighter.objective >= looser.lower_bound && recomputed(tighter) >= recomputed(looser), "{tighter}");
        assert!(tighter.objective <= 1.02 * tighter.lower_bound, "{tighter}");
    }
    for report in reports.iter().filter(|report| recomputed(report) > 0) {
        let fills_its_budget = report.peak_bytes as f64 >= 0.97 * report.budget_bytes as f64;
        assert!(fills_its_budget, "it gave up speed for room that it left\n{report}");
    }
    assert!(reports.iter().any(|report| (1..32).contains(&recomputed(report))));
}

#[test]
fn a_batch_that_does_not_fit_is_cut_into_micro_batches() {
    let (_, report) = planned("llama-3.2-1b", &on("h100:2", "dp=2", [96, 4096], |_| ()));
    let training = report.training.as_ref().unwrap();
    assert!(training.accumulation > 1 && training.recompute.values().all(|mode| mode != "full"), "{report}");
    let (_, forced) = planned("llama-3.2-1b", &on("h100:2", "dp=2", [96, 4096], |train| train.accumulate = Some(96)));
    assert!(report.step_seconds < forced.step_seconds);
    let (_, small) = planned("llama-3.2-1b", &on("h100:2", "dp=2", [2, 1024], |_| ()));
    assert_eq!(small.training.unwrap().accumulation, 1);
}

#[test]
fn the_bound_holds_for_every_number_of_micro_batches_that_was_not_built() {
    let with = |accumulate: Option<usize>| {
        let mut options = on("h100:16", "dp=16", [128, 1024], |train| train.accumulate = accumulate);
        options.memory = Some(16 << 30);
        planned("llama-3.1-8b", &options).1
    };
    let searched = with(None);
    for count in [1, 2, 4, 8] {
        let fixed = with(Some(count));
        assert!(searched.lower_bound <= fixed.objective, "{searched}\n{fixed}");
        assert!(searched.objective <= 1.01 * fixed.objective, "{searched}\n{fixed}");
    }
}

#[test]
fn a_slow_recipe_is_priced_with_the_micro_batches_that_it_needs_to_fit() {
    // Its mesh has a sequence for each rank with up to 4 micro-batches, and it fits only with 4.
    let mut options = on("h100:512", "", [2048, 128], |_| ());
    (options.dp, options.cp, options.tp, options.memory) = (Some(64), Some(1), Some(8), Some((22 << 30) / 10));
    let report = plan(&open("llama-3.1-8b"), &options).unwrap().report().unwrap();
    assert!(report.recipes.iter().any(|recipe| recipe.name == "fsdp" && recipe.fits), "{report}");
}

#[test]
fn layers_take_turns_with_a_plan_that_two_neighbours_have_no_room_for() {
    let mut options = on("h100:2048", "dp_outer=256,dp=8", [8192, 4096], |train| train.accumulate = Some(1));
    options.dp = Some(2048);
    let (planned, report) = planned("deepseek-v3", &options);
    let is_whole = |value: &_| planned.plan().node(*value).result.to().splits().is_empty();
    let experts =
        planned.graph().parameters().filter(|&value| planned.graph().node(value).path().ends_with("experts.down_proj"));
    let are_whole: Vec<bool> = experts.map(|value| is_whole(&value)).collect();
    assert!(are_whole.windows(3).filter(|three| *three == [false, true, false]).count() >= 5, "{report}");
}

#[test]
fn gradients_are_reduced_once_a_step_unless_compute_hides_more() {
    let mut options = on("a100-80g:16", "dp=16", [128, 512], |train| train.accumulate = Some(8));
    let (_, overlapped) = planned("llama-3.2-1b", &options);
    let mut once = options.clone();
    once.train.as_mut().unwrap().zero = Some(ZeroStage::new(1));
    assert!(overlapped.step_seconds < planned("llama-3.2-1b", &once).1.step_seconds, "{overlapped}");

    options.cluster = Some(Cluster::cpu(16, 80 << 30).unwrap());
    let (_, report) = planned("llama-3.2-1b", &options);
    let stages = report.training.as_ref().unwrap().zero.iter().filter(|weight| weight.0.contains("proj"));
    assert!(stages.into_iter().all(|weight| *weight.1 <= 1), "{report}");
}

#[test]
fn zero_combines_with_a_replicated_axis_and_with_tensor_parallelism() {
    let mut options = on("h100:16", "rep=2,fsdp=4,tp=2", [8, 2048], |train| train.zero = "3@fsdp".parse().ok());
    options.hints.parallelize_module("model.layers.*.mlp.up_proj", "colwise@tp");
    options.hints.mark_sharding("model.layers.*.mlp.down_proj.weight", "(fsdp, tp)");
    let (_, report) = planned("llama-3.2-1b", &options);
    assert_eq!(report.placements["model.layers.3.mlp.down_proj.weight"], ["R", "S0", "S1"]);
    assert_eq!(report.placements["model.layers.3.mlp.up_proj.weight"][2], "S0");
    assert!(report.placements.values().all(|placements| placements[1] != "R"), "{report}");
}

#[test]
fn overlap_hides_most_of_fsdps_collectives_until_the_batch_is_too_small() {
    let hidden_share = |seq| {
        let mut options = on("h100:8", "dp=8", [8, seq], |train| train.recompute = Some(Recompute::None));
        options.recipe = Some(Recipe::Fsdp);
        let (planned, report) = planned("llama-3.1-8b", &options);
        let seconds = planned.program().seconds(options.cluster.as_ref().unwrap(), &[]).unwrap();
        let pairs = || seconds.iter().zip(planned.program().instructions());
        let [front, back] =
            [false, true].map(|is| pairs().filter(|pair| pair.1.background == is).map(|pair| pair.0).sum::<f64>());
        assert!(front.max(back) <= report.step_seconds && report.step_seconds < front + back);
        // The loss, the gradients' norm, and one bucket for the gradients of all 65 norms.
        assert!(planned.program().count(Collective::AllReduce) <= 3, "{report}");
        (front + back - report.step_seconds) / back
    };
    assert!(hidden_share(4096) > 0.85 && hidden_share(64) < 0.5);
}

#[test]
fn a_mark_binds_the_gradient_too() {
    let mut options = on("h100:4", "dp=2,tp=2", [4, 2048], |_| ());
    options.recipe = Some(Recipe::FsdpTp);
    options.hints.mark_sharding("model.layers.*.input_layernorm", "(dp, None, None)");
    let (planned, _) = planned("llama-3.2-1b", &options);
    let (graph, stage) = (planned.graph(), &planned.plan().stages[0]);
    let is_marked = |value: &_| {
        matches!(graph.node(*value).op(), Op::Norm { .. }) && graph.node(*value).path().ends_with("input_layernorm")
    };
    assert_eq!(graph.values().filter(is_marked).count(), 16);
    for value in graph.values().filter(is_marked) {
        let (node, wanted) =
            (&stage.nodes[value.index()], Layout::parse("(dp, None, None)", graph.ty(value), &stage.mesh).unwrap());
        assert_eq!([node.result.to(), &node.gradient.as_ref().unwrap().result.from], [&wanted; 2]);
    }
}

#[test]
fn a_saved_plan_loads_as_it_was_whatever_the_threads() {
    let mut options = on("h100:4", "", [16, 4096], |train| train.optimizer = Optimizer::Sgd);
    options.memory = Some(6 << 30);
    let (first, report) = planned("llama-3.2-1b", &options);
    options.threads = Some(1);
    assert_eq!(planned("llama-3.2-1b", &options).0.plan(), first.plan());
    let mut loading = Options::default();
    loading.plan = Some(PlanFile::from_json(&first.to_file().to_json()).unwrap());
    let loaded = plan(&open("llama-3.2-1b"), &loading).unwrap();
    assert_eq!((loaded.plan(), loaded.report().unwrap().to_string()), (first.plan(), report.to_string()));
    let peaks: Vec<u64> = Pass::ALL.iter().map(|&pass| loaded.program_after(pass).unwrap().memory().peak).collect();
    assert!(peaks[4] == report.peak_bytes && peaks[1] > peaks[0], "{peaks:?}");
}

#[test]
fn plans_for_gpus_give_one_ranks_gradients() {
    // Four ranks are more than the KV heads, so half an axis sums their gradients.
    for (mesh, recipe, dtype) in [("tp=4", Recipe::Tp, DType::F32), ("dp=2,tp=2", Recipe::FsdpTp, DType::F16)] {
        let mut options =
            on("h100:4", mesh, [4, 9], |train| (train.recompute, train.accumulate) = (Some(Recompute::Full), Some(2)));
        (options.recipe, options.dtype) = (Some(recipe), Some(dtype));
        for model in ["llama3", "qwen3", "gpt2"] {
            let verified = verify(&open(&fixture(model)), &options, None).unwrap();
            assert!(verified.matches && verified.max_abs_error > 0.0, "{model} on {mesh}: {}", verified.max_abs_error);
        }
    }
}

#[test]
fn the_search_does_not_lose_to_a_fixed_stage_where_collectives_outweigh_compute() {
    let step = |zero: Option<u8>| {
        let options = on("b200:16", "", [16, 1024], |train| train.zero = zero.map(ZeroStage::new));
        planned("qwen2.5-7b", &options).1.step_seconds
    };
    assert!(step(None) <= step(Some(2)));
}

#[test]
fn a_hint_on_a_weight_wins_over_a_stage() {
    for recipe in [None, Some(Recipe::Fsdp)] {
        let mut options = on("h100:2", "dp=2", [2, 512], |train| train.zero = Some(ZeroStage::new(3)));
        options.recipe = recipe;
        options.hints.parallelize_module("model.norm", "replicate");
        let (_, report) = planned("llama-3.2-1b", &options);
        let whole: Vec<&String> = report.placements.iter().filter(|one| *one.1 == ["R"]).map(|one| one.0).collect();
        assert_eq!(whole, ["model.norm.weight"]);
    }
}

#[test]
fn a_recipe_works_where_no_two_axes_can_act_alike() {
    let mut options = on("h100:8", "rep=2,dp=2,tp=2", [2, 8], |train| train.recompute = Some(Recompute::None));
    options.recipe = Some(Recipe::FsdpTp);
    let (_, report) = planned(&fixture("qwen2"), &options);
    assert_eq!(report.placements["model.layers.0.mlp.down_proj.weight"], ["R", "S0", "S1"]);
}

#[test]
fn a_stage_that_keeps_weights_whole_is_named_when_they_do_not_fit() {
    let mut options = on("h100:8", "dp=8", [8, 512], |train| train.zero = Some(ZeroStage::new(1)));
    options.param_memory = Some(1 << 30);
    let error = plan(&open("llama-3.2-1b"), &options).unwrap_err();
    let text = error.to_string();
    assert!(
        error.kind() == ErrorKind::NoFit && text.contains("needs 2.30 GiB of weights") && text.contains("--zero 3"),
        "{text}"
    );
}

#[test]
fn conflicts_are_refused_by_name() {
    let mut options = on("h100:2", "dp=2", [4, 64], |train| train.accumulate = Some(3));
    assert!(refusal("llama-3.2-1b", &options).contains("a batch of 4 cannot be cut into 3"));
    options = on("h100:2", "dp=2", [4, 64], |train| train.zero = Some(ZeroStage::new(1)));
    options.recipe = Some(Recipe::Fsdp);
    assert!(refusal("llama-3.2-1b", &options).contains("--zero 1 conflicts with the recipe fsdp"));
    options = on("h100:2", "dp=2", [4, 64], |train| train.zero = Some(ZeroStage::new(2).along("shard")));
    assert!(refusal("llama-3.2-1b", &options).contains("no axis `shard`"));
    options = on("h100:2", "dp=2", [4, 64], |train| train.zero = Some(ZeroStage::new(4)));
    assert!(refusal("llama-3.2-1b", &options).contains("no ZeRO stage 4"));
    options = on("h100:2", "dp=2", [4, 64], |_| ());
    options.max_new_tokens = Some(1);
    assert!(refusal("llama-3.2-1b", &options).contains("--max-new-tokens conflicts with --train"));
}

#[test]
fn a_budget_that_nothing_fits_says_what_would() {
    let mut options = on("h100:2", "dp=2", [4, 2048], |_| ());
    options.memory = Some(4 << 30);
    let error = plan(&open("llama-3.2-1b"), &options).unwrap_err();
    let text = error.to_string();
    assert!(error.kind() == ErrorKind::NoFit && text.contains("gradients") && text.contains("optimizer"), "{text}");
    let advised = text.split("--memory ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap();
    options.memory = Some(shardwright::parse_bytes(advised).unwrap());
    planned("llama-3.2-1b", &options);

    // The smallest plan is no larger than the leanest that people write by hand.
    options = on("h100:8", "dp=8", [16, 8192], |train| train.accumulate = Some(1));
    let mut by_hand = options.clone();
    (by_hand.recipe, by_hand.train.as_mut().unwrap().recompute) = (Some(Recipe::Fsdp), Some(Recompute::Full));
    options.memory = Some(planned("llama-3.1-8b", &by_hand).1.peak_bytes);
    planned("llama-3.1-8b", &options);
}
