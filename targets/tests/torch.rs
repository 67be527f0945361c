//! Plans for PyTorch, and exports. `cargo xtask python` runs them in their frameworks.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use shardwright::ir::{Collective, Recompute};
use shardwright::{Cluster, ErrorKind, Framework, Options, PlanFile, Progress, Target, TrainOptions, plan, verify};
use shardwright_fixtures::{fixture, on_cpus, open};

fn inferring(ranks: &str, batch: usize) -> Options {
    let mut options = on_cpus(ranks, [batch, 12, 4]);
    options.target = Target::Torch;
    options
}

fn training(ranks: &str, batch: usize) -> Options {
    let mut options = inferring(ranks, batch);
    (options.train, options.max_new_tokens) = (Some(TrainOptions::default()), None);
    options
}

fn with(mut options: Options, change: impl FnOnce(&mut Options)) -> Options {
    change(&mut options);
    options
}

fn on_gpus(options: Options, cluster: &str) -> Options {
    with(options, |options| (options.cluster, options.seq) = (Some(Cluster::preset(cluster).unwrap()), Some(2048)))
}

#[test]
fn every_plan_for_torch_exports_and_is_a_sound_plan() {
    for family in ["llama2", "llama3", "mistral", "qwen2", "qwen3", "gpt2"] {
        let model = open(&fixture(family));
        for options in [inferring("3", 2), inferring("dp=2,tp=2", 2), training("2", 2), training("dp=2,tp=2", 4)] {
            let free = plan(&model, &options).unwrap().report().unwrap();
            // A budget just under what the fastest plan takes leads to another.
            let tight = with(options.clone(), |tight| tight.param_memory = Some(free.parameter_bytes * 9 / 10));
            for options in [options, tight] {
                let planned = match plan(&model, &options) {
                    Err(error) if error.kind() == ErrorKind::NoFit && options.param_memory.is_some() => continue,
                    other => other.unwrap(),
                };
                let (report, code) = (planned.report().unwrap(), planned.export(Framework::Torch).unwrap());
                assert!(report.target.unwrap().native_step_seconds.unwrap() <= report.step_seconds);
                let file = PlanFile::from_json(&planned.to_file().to_json()).unwrap();
                assert_eq!(file.load(None, Progress::default()).unwrap().export(Framework::Torch).unwrap(), code);
                assert!(verify(&model, &options, None).unwrap().matches, "{family}\n{code}");
            }
        }
    }
}

#[test]
fn the_calls_for_activations_are_those_that_were_priced() {
    let options = with(on_gpus(training("tp=8", 1), "h100:8"), |options| {
        options.recipe = "tp".parse().ok();
        options.train.as_mut().unwrap().recompute = Some(Recompute::Full);
    });
    let planned = plan(&open("llama-3.1-8b"), &options).unwrap();
    let (report, program) = (planned.report().unwrap(), planned.program());
    assert!(report.collectives["reduce_scatter"] > 3 * 32);
    for kind in [Collective::AllGather, Collective::ReduceScatter] {
        assert_eq!(report.collectives[kind.key()], program.count(kind), "{kind}");
    }
}

#[test]
fn heads_are_split_only_where_they_divide() {
    let model = open(&fixture("llama3"));
    let heads = |mesh| {
        let options = with(inferring(mesh, 1), |options| options.recipe = "tp".parse().ok());
        plan(&model, &options).unwrap().report().unwrap().layouts["model.layers.0.self_attn.k_proj.weight"].clone()
    };
    assert_eq!(heads("tp=3"), "(tp, None)");
    assert!(!heads("tp=2").contains('@'));
}

#[test]
fn exports_read_well() {
    let model = open("llama-3.2-1b");
    let serving = with(on_gpus(inferring("tp=4", 1), "h100:4"), |options| options.recipe = "tp".parse().ok());
    let serving = plan(&model, &serving).unwrap();
    insta::assert_snapshot!("transformers", serving.export(Framework::Transformers).unwrap());

    let options = with(on_gpus(training("dp=2,tp=4", 8), "h100:8"), |options| {
        options.recipe = "fsdp+tp".parse().ok();
        options.hints.parallelize_module("...*_layernorm", "sequence_parallel");
        let train = options.train.as_mut().unwrap();
        (train.recompute, train.accumulate) = (Some(Recompute::Full), Some(2));
    });
    let planned = plan(&model, &options).unwrap();
    insta::assert_snapshot!("torch", planned.export(Framework::Torch).unwrap());
    insta::assert_snapshot!("jax", planned.export(Framework::Jax).unwrap());
}

#[test]
fn what_a_framework_cannot_do_is_refused_with_the_reason() {
    let (llama, gpt2) = (open(&fixture("llama3")), open(&fixture("gpt2")));
    let styled =
        |options, pattern, style| with(options, |options| _ = options.hints.parallelize_module(pattern, style));
    let trained =
        |mesh, change: &dyn Fn(&mut TrainOptions)| with(training(mesh, 4), |o| change(o.train.as_mut().unwrap()));
    let searches = [
        (&llama, styled(inferring("tp=2", 1), "...q_proj", "colwise")),
        (&gpt2, styled(inferring("tp=2", 1), "...c_fc", "colwise")),
        (&llama, training("dp=2", 3)),
        (&llama, training("tp=2,dp=2", 4)),
        (&llama, training("a=2,b=2,c=2", 8)),
        (&llama, inferring("dp=2,tp=2@0,2,1,3", 2)),
        (&llama, trained("2", &|train| train.recompute = Some(Recompute::Selective))),
        (&llama, trained("rep=2,dp=2", &|train| train.zero = "3@rep".parse().ok())),
    ];
    let mut errors: Vec<_> = searches.iter().map(|(model, options)| plan(model, options).unwrap_err()).collect();

    let native =
        |options| with(options, |options| (options.target, options.recipe) = (Target::Native, "tp".parse().ok()));
    let mixed =
        styled(styled(inferring("tp=3", 1), "", "replicate"), "model.layers.0.mlp.up_proj", "colwise(output=R)");
    let exports = [
        (&llama, native(inferring("tp=2", 1)), Framework::Torch),
        (&llama, native(inferring("tp=2", 1)), Framework::Jax),
        (&gpt2, styled(native(inferring("tp=2", 1)), "transformer.wte", "replicate"), Framework::Jax),
        (&llama, inferring("dp=2", 2), Framework::Transformers),
        (&llama, training("tp=3", 1), Framework::Transformers),
        (&llama, mixed, Framework::Transformers),
    ];
    errors.extend(exports.iter().map(|(model, options, to)| plan(model, options).unwrap().export(*to).unwrap_err()));
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::BadInput));
    insta::assert_snapshot!(errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n\n"));

    let network = open(&fixture("resnet"));
    let options = with(Options::default(), |options| options.target = Target::Torch);
    assert!(plan(&network, &options).unwrap_err().to_string().contains("give the nn.Module and example inputs"));
}

#[test]
fn a_stored_trace_opens_and_a_spoilt_one_does_not_panic() {
    let text = include_str!("fixtures/traced-plan-v1.json");
    let load = |text: &str| PlanFile::from_json(text)?.load(None, Progress::default())?.export(Framework::Torch);
    assert!(load(text).unwrap().contains(r#""blocks.*.up": ColwiseParallel()"#));
    assert!(
        load(&text.replace(r#"\"version\": 1"#, r#"\"version\": 3"#)).unwrap_err().to_string().contains("version 3")
    );

    let start = text.find("description").unwrap();
    let digits = text[start..]
        .match_indices(|c: char| c.is_ascii_digit())
        .take_while(|(at, _)| !text[start..start + at].contains('\n'));
    let spoil =
        |(at, _): (usize, _), with| load(&format!("{}{with}{}", &text[..start + at], &text[start + at + 1..])).is_err();
    let refused =
        digits.zip(["0", "7", "99999999999"].into_iter().cycle()).filter(|&(digit, with)| spoil(digit, with)).count();
    assert!(refused > 100, "{refused}");
}

#[test]
fn an_interrupted_search_fails() {
    let options = with(training("4", 4), |options| options.interrupt = Some(Arc::new(AtomicBool::new(true))));
    let error = plan(&open(&fixture("llama3")), &options).unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::Failed, "the search was interrupted"));
}
