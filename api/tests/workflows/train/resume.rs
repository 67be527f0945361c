//! A run that is saved and resumed is the run that never stopped.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use shardwright::ir::{DType, Optimizer};
use shardwright::{ErrorKind, Options, Recipe, TrainSettings};
use shardwright_fixtures::{fixture, open};

use super::{Job, assert_close, figures, on};

impl Job {
    fn saving(&self, steps: u64) -> TrainSettings {
        let mut settings = self.settings(steps);
        settings.save = Some(self.path("saved"));
        settings
    }

    fn resuming(&self, steps: u64) -> TrainSettings {
        let mut settings = self.settings(steps);
        settings.resume = Some(self.path("saved"));
        settings
    }

    fn manifest(&self) -> Value {
        serde_json::from_slice(&fs::read(self.path("saved/checkpoint.json")).unwrap()).unwrap()
    }
}

fn following(recipe: Recipe, mut options: Options) -> Options {
    options.recipe = Some(recipe);
    options
}

#[test]
fn any_plan_goes_on_from_any_other_with_the_stored_settings() {
    let plans = [
        on("1", 0, 1),
        following(Recipe::FsdpTp, on("dp=2,tp=2", 3, 2)),
        following(Recipe::Tp, on("tp=4", 0, 4)),
        following(Recipe::Ddp, on("dp=3", 1, 1)),
        on("5", 2, 1),
    ];
    // The second has dropout and a fused QKV weight, and the third a router's bias, which is not trained.
    let with_adam = ["llama3", "gpt2_bare", "families/glm4_moe"].map(|model| (model, Optimizer::AdamW));
    for (model, optimizer) in with_adam.into_iter().chain([("qwen3", Optimizer::Sgd)]) {
        let job = Job::new(model);
        let mut first = job.saving(2 * plans.len() as u64);
        (first.optimizer, first.learning_rate, first.weight_decay) = (Some(optimizer), Some(0.003), Some(0.5));
        (first.betas, first.epsilon, first.clip, first.seed) = (Some([0.8, 0.9]), Some(1e-4), Some(2.0), Some(7));
        let unbroken = figures(&job.run(&plans[0], &first));

        first.steps = 2;
        let mut steps = job.run(&plans[0], &first);
        for mut options in plans[1..].iter().cloned() {
            let mut settings = job.resuming(steps.len() as u64 + 2);
            (settings.save, options.batch) = (settings.resume.clone(), None);
            steps.extend(job.run(&options, &settings));
        }
        assert_close(&steps, &unbroken, 2e-4, model);
        assert!(steps.iter().map(|step| step.step).eq(1..=10));
        assert_eq!(fs::read_dir(job.path("saved")).unwrap().count(), 2);
    }
}

#[test]
fn f16_goes_on_with_its_loss_scale() {
    // With one target a step, the first scale overflows.
    let job = Job::on(&fixture("llama3"), (0..5).map(|row| json!({ "input_ids": [row, 40 + row] })));
    let mut options = on("dp=2", 2, 1);
    (options.dtype, options.batch) = (Some(DType::F16), Some(1));
    let unbroken = job.run(&options, &job.settings(12));
    assert!(unbroken[0].skipped && unbroken[0].loss.is_finite() && !unbroken[11].skipped, "{unbroken:?}");
    job.run(&options, &job.saving(8));
    options.dtype = None;
    assert_close(&job.run(&options, &job.resuming(12)), &figures(&unbroken[8..]), 0.0, "f16");
}

#[test]
fn flags_and_other_data_override_the_checkpoint() {
    let (job, options) = (Job::new("llama3"), on("2", 1, 1));
    job.run(&options, &job.saving(1));
    let (mut frozen, kept) = (job.resuming(3), job.run(&options, &job.resuming(3)));
    frozen.learning_rate = Some(0.0);
    let (steps, notes) = job.attempt(&options, &frozen).unwrap();
    assert!(steps[0].loss == kept[0].loss && steps[1].loss != kept[1].loss && notes.is_empty());

    let lines = [3, 4, 5, 20].map(|length| json!({ "input_ids": vec![1; length] }));
    let other = Job::on(&fixture("llama3"), lines.into_iter().chain([json!({ "input_ids": [1, 2] })]));
    frozen.data = other.settings(1).data;
    let (steps, notes) = job.attempt(&options, &frozen).unwrap();
    assert_eq!(steps[0].tokens, 2 + 3 + 4 + 19);
    assert_eq!(notes, ["the data is not the checkpoint's, so it is read from its start"]);
}

#[test]
fn a_run_that_diverges_keeps_its_last_good_checkpoint() {
    let (job, options) = (Job::new("llama3"), on("2", 3, 1));
    job.run(&options, &job.saving(1));
    let mut wild = job.resuming(9);
    (wild.save, wild.learning_rate) = (wild.resume.clone(), Some(1e30));
    let error = job.attempt(&options, &wild).unwrap_err();
    assert!(error.kind() == ErrorKind::Failed && error.to_string().contains("diverged at step"), "{error}");
    // This step's loss is finite, and its update is not.
    (wild.steps, wild.weight_decay) = (2, Some(1e30));
    assert!(job.refusal(&options, &wild).contains("no longer finite"));
    assert_eq!(job.manifest()["steps"], 1);
    assert_eq!(job.run(&options, &job.resuming(2)).len(), 1);
}

#[test]
fn a_checkpoint_of_another_model_or_optimizer_is_refused_by_name() {
    let (mut job, options) = (Job::new("llama3"), on("1", 0, 1));
    job.run(&options, &job.saving(2));
    let mut sgd = job.resuming(3);
    sgd.optimizer = Some(Optimizer::Sgd);
    assert!(job.refusal(&options, &sgd).contains("trained with adamw, and cannot go on with sgd"));
    assert!(job.refusal(&options, &job.resuming(1)).contains("has done 2 steps, which is more than --steps 1"));

    let config = job.manifest()["config"].clone();
    let changes = [
        ("rms_norm_eps", Some(json!(0.5)), "its `rms_norm_eps` is"),
        ("tie_word_embeddings", None, "it has no `lm_head.weight`"),
        ("head_dim", Some(json!(4)), "its `head_dim` is 8, not 4"),
        ("num_key_value_heads", None, "k_proj.weight` is [24, 48], not [48, 48]"),
    ];
    for (field, value, says) in changes {
        let mut config = config.as_object().unwrap().clone();
        config.remove(field);
        config.extend(value.map(|value| (field.to_owned(), value)));
        fs::write(job.path("other.json"), json!(config).to_string()).unwrap();
        job.model = open(job.path("other.json").to_str().unwrap());
        let error = job.refusal(&options, &job.resuming(3));
        assert!(error.contains("llama3, and does not suit") && error.contains(says), "{error}");
    }
}

#[test]
fn a_damaged_checkpoint_is_refused_by_name() {
    let (job, options) = (Job::new("qwen3"), on("dp=2", 3, 1));
    job.run(&options, &job.saving(1));
    type Damage = fn(&mut Vec<u8>);
    let newer: Damage = |bytes| *bytes = br#"{"format": "shardwright-checkpoint", "version": 2}"#.to_vec();
    let damages: [(&str, Damage, &str); 4] = [
        ("shards-1/rank-1.safetensors", |bytes| bytes.truncate(bytes.len() - 4), "is truncated"),
        ("shards-1/rank-0.safetensors", |bytes| *bytes.last_mut().unwrap() ^= 1, "is damaged: its checksum"),
        ("checkpoint.json", |bytes| bytes.truncate(900), "is damaged"),
        ("checkpoint.json", newer, "has version 2"),
    ];
    for (file, damage, says) in damages {
        let (path, mut bytes) = (job.path("saved").join(file), fs::read(job.path("saved").join(file)).unwrap());
        let whole = bytes.clone();
        damage(&mut bytes);
        fs::write(&path, bytes).unwrap();
        let error = job.refusal(&options, &job.resuming(2));
        assert!(error.contains(&format!("{} {says}", path.display())), "{error}");
        fs::write(&path, whole).unwrap();
    }
    fs::remove_file(job.path("saved/shards-1/rank-1.safetensors")).unwrap();
    assert!(job.refusal(&options, &job.resuming(2)).contains("rank-1.safetensors"));
}

#[test]
fn a_save_removes_what_killed_saves_left_and_nothing_of_the_users() {
    let (job, options) = (Job::new("qwen3"), on("1", 0, 1));
    let put = |name: &str| {
        fs::create_dir_all(job.path(name).parent().unwrap()).unwrap();
        fs::write(job.path(name), "kept").unwrap();
    };
    put("saved/shards-7/rank-0.safetensors");
    job.run(&options, &job.saving(1));
    assert!(!job.path("saved/shards-7").exists());
    ["saved/notes.txt", "saved/shards-2/mine.txt", "saved/shards-9/checkpoint.json"].into_iter().for_each(put);
    job.run(&options, &job.saving(1));
    let there = ["notes.txt", "shards-2/mine.txt", "shards-3", "shards-1", "shards-9"];
    assert_eq!(there.map(|name| job.path("saved").join(name).exists()), [true, true, true, false, false]);

    for file in ["theirs/notes.txt", "other/checkpoint.json", "third/shards-1/mine.txt"] {
        put(file);
        let mut settings = job.settings(1);
        settings.save = Some(job.path(file.split('/').next().unwrap()));
        assert!(job.refusal(&options, &settings).contains("give --save a new or empty folder"));
        assert_eq!(fs::read_to_string(job.path(file)).unwrap(), "kept");
    }
}

/// The fixture was saved at step 2, on `dp=2,tp=2` at ZeRO 3. The figures are those of the same run, never stopped.
#[test]
fn a_checkpoint_of_version_1_still_resumes() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../store/tests/fixtures/checkpoint-v1");
    let job = Job::on(folder.join("config.json").to_str().unwrap(), []);
    let (mut settings, mut options) = (TrainSettings::new(4), on("3", 1, 1));
    (settings.data, settings.resume, options.batch) = (Some(folder.join("data.jsonl")), Some(folder), None);
    assert_close(&job.run(&options, &settings), &[[2.27327, 1.767948], [2.187199, 1.599077]], 1e-4, "version 1");
}
