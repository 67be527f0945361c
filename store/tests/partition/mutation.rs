//! Seeded changes to the manifest, the program and the plan file, made behind the checksums. A reader may accept or
//! refuse each, but must not panic, hang or ask for much memory.
#![expect(unsafe_code, reason = "an allocator is the only way to see allocations")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use shardwright::ir::Tensor;
use shardwright::{Error, Generation, Options, Partition, PlanFile, Recipe, TrainOptions, partition, plan};
use shardwright_fixtures::{fixture, on_cpus, open};
use tempfile::TempDir;

use crate::{copy, forge, graphs, read_json, resnet, seal, split, stored_partition, tensors};

/// Far more than any test of this binary needs at once.
const MOST_BYTES: usize = 256 << 20;
const NUMBERS: [u64; 12] = [0, 1, 2, 3, 7, 255, 1 << 16, 1 << 28, 1 << 32, 1 << 40, 1 << 63, u64::MAX];

static LARGEST: AtomicUsize = AtomicUsize::new(0);

struct Watching;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > MOST_BYTES {
            LARGEST.store(layout.size(), Relaxed);
        }
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watching = Watching;

/// Every place in a value, as a JSON pointer, by its path with the indices left out: so rare fields get their turn.
fn places(value: &Value, (pointer, kind): (String, String), all: &mut std::collections::BTreeMap<String, Vec<String>>) {
    let items = value.as_array().into_iter().flatten().enumerate();
    items.for_each(|(index, item)| places(item, (format!("{pointer}/{index}"), format!("{kind}/")), all));
    for (key, field) in value.as_object().into_iter().flatten() {
        places(field, (format!("{pointer}/{key}"), format!("{kind}/{key}")), all);
    }
    all.entry(kind).or_default().push(pointer);
}

/// The text with one of its numbers changed: there alone, or wherever it stands, so that the file still agrees with itself.
fn renumber(text: &str, everywhere: bool, random: &mut ChaCha8Rng) -> String {
    let mut runs: Vec<&[u8]> = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).collect();
    let numbers: Vec<usize> = (0..runs.len()).filter(|&run| runs[run][0].is_ascii_digit()).collect();
    let Some(&chosen) = numbers.choose(random) else { return text.to_owned() };
    let (old, new) = (runs[chosen], NUMBERS.choose(random).unwrap().to_string());
    for (index, run) in runs.iter_mut().enumerate() {
        if index == chosen || everywhere && *run == old {
            *run = new.as_bytes();
        }
    }
    String::from_utf8(runs.concat()).unwrap()
}

fn change(value: &mut Value, other: Value, random: &mut ChaCha8Rng) {
    match (&mut *value, random.random_range(0..8)) {
        (_, 0 | 1) => *value = other,
        (Value::Number(_) | Value::Null, 2) => {
            *value = [json!(-1), json!(1e300), json!(0.5)].choose(random).unwrap().clone()
        }
        (Value::Number(_) | Value::Null, _) => *value = json!(NUMBERS.choose(random)),
        (Value::Bool(flag), _) => *flag = !*flag,
        (Value::String(text), 2..5) => *text = renumber(text, false, random),
        (Value::String(text), _) => {
            let mut letters: Vec<char> = text.chars().collect();
            let start = random.random_range(0..=letters.len());
            let end = letters.len().min(start + random.random_range(0..4));
            letters.splice(
                start..end,
                ["", "é", ",", "(", "]", "@", "tp", "->", "x", "/"].choose(random).unwrap().chars(),
            );
            *text = letters.into_iter().collect();
        }
        (Value::Array(items), kind) if !items.is_empty() => {
            let [a, b] = [(); 2].map(|()| random.random_range(0..items.len()));
            match kind {
                2 => items.clear(),
                3 | 4 => drop(items.remove(a)),
                5 => items.swap(a, b),
                _ => items.insert(a, items[b].clone()),
            }
        }
        (Value::Object(fields), _) if !fields.is_empty() => {
            let key = fields.keys().nth(random.random_range(0..fields.len())).cloned().unwrap();
            fields.remove(&key);
        }
        _ => *value = Value::Null,
    }
}

/// Gives `read` so many mutants of a file. Both verdicts must occur, or the mutants would tell nothing.
fn mutate(original: &Value, count: u64, mut read: impl FnMut(&str) -> Result<(), Error>) {
    let count = count * std::env::var("SHARDWRIGHT_MUTATIONS").map_or(1, |times| times.parse().unwrap());
    let (mut kinds, text) = (Default::default(), original.to_string());
    places(original, Default::default(), &mut kinds);
    let kinds: Vec<Vec<String>> = kinds.into_values().collect();
    read(&text).unwrap();
    let (mut refused, mut faults) = (0, Vec::new());
    for seed in 0..count {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let (mutant, what) = if seed % 5 == 0 {
            (renumber(&text, true, random), "a number everywhere".to_owned())
        } else {
            let (kind, mut mutant) = (kinds.choose(random).unwrap(), original.clone());
            let [place, donor] = [(); 2].map(|()| kind.choose(random).unwrap());
            change(mutant.pointer_mut(place).unwrap(), original.pointer(donor).unwrap().clone(), random);
            (mutant.to_string(), format!("{place} = {:.80}", mutant.pointer(place).unwrap().to_string()))
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| read(&mutant).map_err(|error| error.to_string())));
        let (outcome, largest) = (outcome.unwrap_or(Err("it panicked".to_owned())), LARGEST.swap(0, Relaxed));
        refused += u64::from(outcome.is_err());
        if largest > 0 || outcome.as_ref().is_err_and(|error| error.contains("panicked")) {
            faults.push(format!("seed {seed}, {what}: {outcome:?} after asking for {largest} bytes"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!((count / 4..count).contains(&refused), "{refused} of {count} were refused");
}

fn mutate_program(folder: &Path, count: u64, run: impl Fn(Partition) -> Result<(), Error>) {
    mutate(&read_json(&folder.join("program.json")), count, |text| {
        forge(folder, "program.json", text.as_bytes());
        run(Partition::open(folder)?)
    });
}

#[test]
fn of_the_manifest() {
    let folder = TempDir::new().unwrap();
    copy(&stored_partition(), folder.path());
    mutate(&read_json(&folder.path().join("manifest.json")), 300, |text| {
        seal(folder.path(), serde_json::from_str(text).unwrap_or_default());
        crate::check(folder.path())
    });
}

#[test]
fn of_a_program_with_every_op() {
    let folder = TempDir::new().unwrap();
    copy(&stored_partition(), folder.path());
    mutate_program(folder.path(), 600, |stored| stored.run(&Options::default(), &graphs::inputs()).map(drop));
}

#[test]
fn of_a_language_models_program() {
    let (folder, mut options) = (TempDir::new().unwrap(), on_cpus("2", [1, 9, 2]));
    options.recipe = Some(Recipe::Tp);
    partition(&open(&fixture("llama3")), &options, folder.path()).unwrap();
    let (ids, none) = (tensors([("input_ids", Tensor::from_i32(&[1, 2], &[5, 6]).unwrap())]), Options::default());
    let mut two = Options::default();
    two.max_new_tokens = Some(2);
    mutate_program(folder.path(), 250, |stored| {
        stored.run(&none, &ids)?;
        stored.generate(&two, &Generation::new(["hi"]), |_, _| ()).map(drop)
    });
}

#[test]
fn of_plan_files() {
    let temporary = TempDir::new().unwrap();
    let (llama, plain) = (open(&fixture("llama3")), resnet(temporary.path(), 0));
    let (mut hinted, mut trains) = (on_cpus("dp=2,tp=2", [2, 9, 2]), on_cpus("dp=2", [4, 9, 0]));
    hinted.hints.parallelize_module("model.layers.*.mlp.up_proj", "colwise@tp");
    (trains.train, trains.max_new_tokens, trains.recipe) = (Some(TrainOptions::default()), None, Some(Recipe::Fsdp));
    for (model, options) in [(&llama, hinted), (&llama, trains), (&plain, split(&plain, 2))] {
        let file = serde_json::from_str(&plan(model, &options).unwrap().to_file().to_json()).unwrap();
        mutate(&file, 300, |text| {
            let mut options = Options::default();
            options.plan = Some(PlanFile::from_json(text)?);
            plan(model, &options)?.explain().map(|explanation| drop(explanation.to_string()))
        });
    }
}
