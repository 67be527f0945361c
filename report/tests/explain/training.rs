use shardwright::ir::{DType, Recompute};
use shardwright::{Cluster, CollectiveCause, Explanation, Obstacle, Options, Planned, Recipe, TrainOptions, ZeroStage};
use shardwright::{Model, Progress, plan};

use crate::breakdown::assert_adds_up;
use crate::page::section;
use crate::{assert_close, on};

const LAYERS: usize = 3;
const CONFIG: &str = r#"{"model_type": "llama", "num_hidden_layers": 3, "hidden_size": 1024, "vocab_size": 4096,
    "intermediate_size": 4096, "num_attention_heads": 8, "max_position_embeddings": 4096}"#;

fn training(mesh: &str, zero: Option<u8>, recompute: Recompute, accumulate: usize) -> Options {
    let (mut options, mut train) = (on(mesh), TrainOptions::default());
    (train.zero, train.recompute, train.accumulate) = (zero.map(ZeroStage::new), Some(recompute), Some(accumulate));
    (options.batch, options.seq, options.train) = (Some(24), Some(2048), Some(train));
    options
}

fn on_a_cpu(mut options: Options, dtype: DType) -> Options {
    let ranks = options.mesh.as_ref().unwrap().ranks();
    (options.cluster, options.seq, options.dtype) =
        (Some(Cluster::cpu(ranks, 8 << 30).unwrap()), Some(16), Some(dtype));
    options
}

fn planned(options: &Options) -> Planned {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tiny.json");
    std::fs::write(&path, CONFIG).unwrap();
    plan(&Model::open(path.to_str().unwrap(), Progress::default()).unwrap(), options).unwrap()
}

fn fsdp_over_tp(recompute: Recompute, accumulate: usize) -> Planned {
    let mut options = training("dp=2,tp=2", None, recompute, accumulate);
    options.recipe = Some(Recipe::FsdpTp);
    planned(&options)
}

fn bytes(found: &Explanation, kind: &str) -> u64 {
    found.memory_by_kind.iter().find(|one| one.kind == kind).map_or(0, |one| one.bytes)
}

fn causes<'a>(found: &'a Explanation, part: &str, producer: &str) -> Vec<&'a CollectiveCause> {
    found.collectives.iter().filter(|cause| cause.part == part && cause.producer.starts_with(producer)).collect()
}

#[test]
fn every_breakdown_adds_up_at_every_stage() {
    for (stage, recompute, accumulate) in [
        (0, Recompute::None, 1),
        (1, Recompute::Selective, 3),
        (1, Recompute::None, 1),
        (2, Recompute::Full, 2),
        (3, Recompute::Full, 1),
    ] {
        let options = training("dp=2", Some(stage), recompute, accumulate);
        let dtype = if accumulate == 1 { DType::F32 } else { DType::Bf16 };
        for (options, overlaps) in [(options.clone(), true), (on_a_cpu(options, dtype), false)] {
            let found = assert_adds_up(&planned(&options));
            let in_part = |part: usize| found.time_by_kind.iter().map(|kind| kind.part_seconds[part]).sum::<f64>();
            assert_close((0..4).map(in_part).sum(), found.plan.step_seconds);
            assert!(in_part(2) > in_part(0) && in_part(0) > in_part(1) && in_part(3) > 0.0, "{found}");
            assert_eq!(in_part(1) > 0.0, recompute != Recompute::None, "{found}");
            assert_eq!(found.time_by_kind.iter().any(|kind| kind.hidden_seconds > 0.0), overlaps, "{found}");
        }
    }
}

#[test]
fn a_collectives_time_is_either_exposed_or_hidden() {
    let planned = fsdp_over_tp(Recompute::Full, 3);
    let (found, program) = (assert_adds_up(&planned), planned.program());
    let alone = program.seconds(&Cluster::preset("h100:4").unwrap(), &[]).unwrap();
    let collectives = || program.instructions().iter().zip(&alone).filter(|pair| pair.0.collective().is_some());
    let whole = collectives().map(|(one, seconds)| one.when.times(3) as f64 * seconds).sum::<f64>();
    let told = found.collectives.iter().map(|cause| cause.seconds + cause.hidden_seconds).sum::<f64>();
    // One that nothing hides is charged for slowing the main stream's on top of its own time.
    assert!((1.0 - 1e-9..1.01).contains(&(told / whole)), "{told} is not {whole}");
    let count = collectives().map(|pair| pair.0.when.times(3)).sum::<usize>();
    assert_eq!(found.collectives.iter().map(|cause| cause.step_count).sum::<usize>(), count);

    // Nothing runs before the first gather, and only weights and their gradients have a stream of their own.
    let first = causes(&found, "forward", "model.embed_tokens.weight")[0];
    assert!(first.seconds > 0.0 && first.hidden_seconds == 0.0, "{found}");
    assert!(causes(&found, "backward", "model.layers.*.mlp.up_proj.weight")[0].hidden_seconds > 0.0, "{found}");
    assert!(found.collectives.iter().all(|cause| cause.hidden_seconds == 0.0 || cause.carries.contains("weights")));
}

#[test]
fn each_collective_of_a_step_has_its_cause() {
    let found = fsdp_over_tp(Recompute::Full, 3).explain().unwrap();
    for (part, producer, kind, consumer) in [
        ("forward", "model.layers.*.mlp.up_proj.weight, split by ZeRO 3", "all_gather", "linear in mlp.up_proj"),
        ("backward", "model.layers.*.mlp.up_proj.weight,", "all_gather", "the backward of linear in mlp.up_proj"),
        ("backward", "the gradient of model.layers.*.mlp.up_proj.weight", "reduce_scatter", "the update"),
    ] {
        let [cause] = causes(&found, part, producer)[..] else { panic!("{part}, {producer}\n{found}") };
        assert_eq!((cause.kind, cause.step_count, &*cause.consumers[0]), (kind, 3 * LAYERS, consumer));
    }
    assert_eq!(causes(&found, "update", "the squares")[0].step_count, 1);
    assert!(!causes(&found, "backward", "a bucket").is_empty(), "{found}");
    assert!(!causes(&found, "recompute", "linear in model.layers.*.self_attn.o_proj").is_empty(), "{found}");
    let gradients = causes(&found, "backward", "the gradient of ");
    assert!(gradients.iter().any(|cause| cause.carries == "activations' gradients"), "{found}");
    assert!(gradients.iter().all(|cause| cause.consumers != ["the backward pass"]), "{found}");

    let found = planned(&training("dp=2", Some(1), Recompute::None, 3)).explain().unwrap();
    let refresh = causes(&found, "forward", "lm_head.weight, split by ZeRO 1")[0];
    assert_eq!((refresh.carries, refresh.step_count), ("updated weights", 1));
}

#[test]
fn a_value_that_is_kept_split_is_gathered_again_for_its_users_backward() {
    let mut options = training("dp=2,tp=2", None, Recompute::None, 1);
    options.recipe = Some(Recipe::FsdpTp);
    options.memory = Some(planned(&options).report().unwrap().peak_bytes / 100 * 98);
    let found = assert_adds_up(&planned(&options));
    let again = causes(&found, "backward", "rms_norm in model.layers.");
    assert!(!again.is_empty(), "{found}");
    for cause in again {
        assert_eq!((cause.kind, cause.carries), ("all_gather", "activations"));
        assert!(cause.consumers.iter().all(|user| user.starts_with("the backward of linear in ")), "{found}");
    }
}

#[test]
fn memory_tells_what_is_kept_from_what_is_passing() {
    let explain = |stage, recompute| planned(&training("dp=2", Some(stage), recompute, 1)).explain().unwrap();
    let (keeping, rerunning) = (explain(0, Recompute::None), explain(3, Recompute::Full));
    assert!(bytes(&keeping, "kept activations") > 5 * bytes(&rerunning, "kept activations"), "{keeping}\n{rerunning}");
    assert!(bytes(&rerunning, "activations") > bytes(&rerunning, "kept activations"), "{rerunning}");
    assert!(bytes(&rerunning, "gradients in flight") > 0 && bytes(&rerunning, "weight copies") > 0, "{rerunning}");
    assert_eq!(bytes(&keeping, "weight copies"), 0);

    let up = keeping.modules.iter().find(|module| module.path == "model.layers.*.mlp.up_proj").unwrap();
    let elements = (LAYERS * 1024 * 4096) as u64;
    assert_eq!([up.parameter_bytes, up.gradient_bytes, up.optimizer_bytes], [2, 2, 12].map(|each| each * elements));
}

#[test]
fn a_training_step_reads_well() {
    let mut options = on_a_cpu(training("dp=2", Some(2), Recompute::Selective, 2), DType::F32);
    options.recipe = Some(Recipe::Ddp);
    let text = planned(&options).explain().unwrap().to_string();
    insta::assert_snapshot!(text.split_once('\n').unwrap().1);
}

#[test]
fn alternatives_show_their_stage_and_the_plan_has_one_row() {
    let why = |options: &Options| {
        let planned = planned(options);
        let mut found = planned.why(&"model.layers.*.mlp.up_proj".parse().unwrap()).unwrap();
        let rows = found.decisions.remove(0).alternatives;
        assert!(rows[0].chosen && rows[1..].iter().all(|row| !row.chosen && row.placements != rows[0].placements));
        assert_eq!(rows[0].step_seconds, Some(planned.report().unwrap().step_seconds));
        rows
    };
    let rows = why(&training("dp=2", None, Recompute::None, 1));
    let stages = |placement: &str| {
        let row = rows.iter().find(|row| row.placements == [placement]).unwrap();
        Vec::from_iter(row.layouts.keys().map(|layout| layout.split_once(" ZeRO ").unwrap().1))
    };
    assert_eq!((stages("gathered"), stages("S0")), (vec!["3 over dp"], vec!["0"]));
    assert!(stages("R").iter().all(|stage| !stage.starts_with('3')));

    let rows = why(&training("dp=2", Some(3), Recompute::None, 1));
    assert_eq!(rows[0].placements, ["gathered"]);
    // As a hint could, a row may keep the weight whole at a lower stage; but ops must still read it whole.
    let obstacles: Vec<_> = rows[1..].iter().map(|row| (row.placements[0].as_str(), row.ruled_out)).collect();
    assert_eq!(obstacles, [("R", None), ("S0", Some(Obstacle::Pin)), ("S1", Some(Obstacle::Pin))]);
}

#[test]
fn a_row_that_says_gathered_is_so_even_where_ranks_do_not_divide_the_heads() {
    let options = training("dp=3,tp=2", None, Recompute::None, 1);
    let found = planned(&options).why(&"model.layers.*.self_attn.k_proj".parse().unwrap()).unwrap();
    let rows = &found.decisions[0].alternatives;
    assert!(rows.len() >= 7 && rows.iter().filter(|row| row.chosen).count() == 1, "{found}");
    for row in rows.iter().filter(|row| row.placements[0] == "gathered") {
        assert!(row.layouts.keys().any(|layout| layout.contains("ZeRO 3 over dp")), "{found}");
    }
}

#[test]
fn a_comparison_has_the_choices_that_differ() {
    let options = |stage, recompute, accumulate| {
        let mut options = on_a_cpu(training("dp=2", Some(stage), recompute, accumulate), DType::F32);
        options.recipe = Some(Recipe::Ddp);
        options
    };
    let this = planned(&options(1, Recompute::None, 1));
    let found = this.against(&planned(&options(3, Recompute::Full, 2))).unwrap();
    assert!(found.same_work);
    assert_close(found.seconds[1..].iter().map(|part| part.other).sum(), found.seconds[0].other);
    insta::assert_snapshot!(found.to_string().split_once("\n\n").unwrap().1);

    let mut smaller = options(1, Recompute::None, 1);
    smaller.batch = Some(12);
    assert!(!this.against(&planned(&smaller)).unwrap().same_work);
}

#[test]
fn the_page_shows_the_choices_and_the_overlap() {
    let html = fsdp_over_tp(Recompute::Selective, 6).html().unwrap();
    for (id, text) in [
        ("choices", "mlp.up_proj.weight in layers 0-2: ZeRO 3"),
        ("choices", "recompute in layers 0-2: selective recompute"),
        ("time", "<td>hidden</td>"),
        ("memory", "the last 4 of 6 micro-batches"),
        ("memory", "kept activations"),
        ("layer", "↻ silu"),
        ("layer", "all-gather dp"),
        ("curve", "with 6 micro-batches"),
        ("traffic", "the gradients' norm"),
    ] {
        assert!(section(&html, id).contains(text), "{id}: {text}");
    }
    assert!(!html.contains("NaN"));
}
