//! Seeded damage to files: whatever it gives, it is no panic, no hang and no huge allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::exported::path;
use crate::node_cases::claimed;
use crate::wire::Sketch;
use crate::{on_ranks, open};

/// Four times the longest list of indices that an import may make.
const HUGE: usize = 128 << 20;

thread_local!(static LARGEST: Cell<usize> = const { Cell::new(0) });

struct Watching;

#[expect(unsafe_code, reason = "an allocator is the only place to see an allocation")]
// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watching = Watching;

/// Opens, plans and, if it is small, runs a file. Returns whether it got as far as a plan.
fn survives(file: &Path, what: &str) -> bool {
    LARGEST.set(0);
    let work = || {
        let (model, mut options) = (open(file).ok()?, on_ranks(2));
        options.seq = shardwright::InputSpec::token_dims(&model.inputs()).first().map(|_| 3);
        if shardwright::plan(&model, &options).ok()?.report().ok()?.peak_bytes < 1 << 20 {
            let error = shardwright::verify(&model, &options, None).err().map(|error| error.to_string());
            assert!(!error.iter().any(|error| error.contains("panicked")), "{error:?}");
        }
        Some(())
    };
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| panic!("it panicked on {what}"));
    assert!(LARGEST.get() < HUGE, "it allocated {} bytes on {what}", LARGEST.get());
    outcome.is_some()
}

fn cases(default: u64) -> u64 {
    std::env::var("PROPTEST_CASES").map_or(default, |cases| cases.parse().unwrap())
}

#[test]
fn damaged_bytes() {
    let (folder, mut planned) = (tempfile::tempdir().unwrap(), 0);
    let files = ["llama", "gpt2", "bert"].map(|name| std::fs::read(path(&format!("{name}.onnx"))).unwrap());
    for seed in 0..cases(240) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut bytes = files[seed as usize % 3].clone();
        // Small bytes are mostly tags, lengths, dims and axes.
        let places: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at] < 32).collect();
        for _ in 0..random.random_range(1..3) {
            bytes[*places.choose(&mut random).unwrap()] =
                *[0, 1, 2, 3, 7, 64, 127, 128, 255].choose(&mut random).unwrap();
        }
        bytes.truncate(if seed % 16 == 0 { random.random_range(0..bytes.len()) } else { usize::MAX });
        std::fs::write(folder.path().join("model.onnx"), bytes).unwrap();
        planned += u64::from(survives(&folder.path().join("model.onnx"), &format!("seed {seed}")));
    }
    assert!((5..cases(240)).contains(&planned), "{planned} damaged files were planned");
}

/// Well-formed files whose nodes are nonsense reach each op's own code, which damaged bytes seldom do.
#[test]
fn senseless_nodes() {
    const NUMBERS: [i64; 14] = [0, 0, 1, 1, 1, 2, 2, 3, -1, -2, 1 << 21, 1 << 43, i64::MAX, i64::MIN];
    const OPERANDS: [&str; 14] = ["x", "x", "x", "w", "v", "none", "ids", "flags", "a", "a", "b", "c", "2", "nan"];
    let needs = |op: &str| match op {
        "MaxPool" | "AveragePool" => &["kernel_shape", "strides", "pads", "dilations", "ceil_mode", "auto_pad"][..],
        "Conv" => &["group", "strides", "pads", "dilations", "auto_pad"],
        "Concat" | "Flatten" | "Gather" | "GatherElements" | "Split" | "ArgMax" | "ArgMin" => &["axis"],
        _ if op.contains("Softmax") || op.starts_with("Layer") || op.starts_with("RMS") => &["axis"],
        "DepthToSpace" | "SpaceToDepth" => &["blocksize"],
        "GroupNormalization" => &["num_groups"],
        "GatherND" => &["batch_dims"],
        "Shape" => &["start", "end"],
        "Transpose" => &["perm"],
        "Pad" | "Resize" => &["mode"],
        "Cast" => &["to"],
        _ => &[],
    };
    let (folder, ops, mut planned) = (tempfile::tempdir().unwrap(), Vec::from_iter(claimed()), 0);
    for seed in 0..cases(6000) {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let list = |random: &mut ChaCha8Rng, lengths: &[usize]| -> Vec<i64> {
            (0..*lengths.choose(random).unwrap()).map(|_| *NUMBERS.choose(random).unwrap()).collect()
        };
        let lists = [0; 3].map(|_| list(random, &[0, 1, 1, 1, 2, 4, 8]));
        let op = ops[seed as usize % ops.len()];
        let mut node = format!("y = {op}");
        for index in 0..*[1, 1, 2, 2, 2, 3, 3, 4, 5].choose(random).unwrap() {
            node += &format!(" {}", if index == 0 && random.random() { "x" } else { OPERANDS.choose(random).unwrap() });
        }
        for (index, &name) in needs(op).iter().enumerate() {
            let value = match name {
                _ if random.random_bool(if index == 0 { 0.2 } else { 0.7 }) => continue,
                "mode" => (*["reflect", "wrap", "linear", "nearest"].choose(random).unwrap()).to_owned(),
                "auto_pad" => "SAME_LOWER".to_owned(),
                "pads" | "perm" => format!("{:?}", list(random, &[4])),
                "kernel_shape" | "strides" | "dilations" => format!("{:?}", list(random, &[2])),
                _ => list(random, &[1])[0].to_string(),
            };
            node += &format!(" {name}:{}", value.replace(' ', ""));
        }
        let sketch = Sketch::new(*[11, 21, 25].choose(random).unwrap())
            .input(
                "x",
                *[1, 1, 1, 10, 7].choose(random).unwrap(),
                ["1 4 2 2", "2 2", "3", "", "2 0 2 2"].choose(random).unwrap(),
            )
            .input("ids", 7, "2 1")
            .input("flags", 9, "2")
            .floats("w", &[2, 4, 1, 1], &[0.5; 8])
            .floats("v", &[4], &[1.0, 2.0, 1e30, 0.5])
            .floats("none", &[0, 2], &[]);
        let sketch = sketch.ints("a", &lists[0]).ints("b", &lists[1]).ints("c", &lists[2]).nodes(&node);
        planned += u64::from(survives(&sketch.save(folder.path()), &format!("seed {seed}: {node} with {lists:?}")));
    }
    assert!(planned > cases(6000) / 20, "only {planned} senseless nodes were planned");
}
