//! Forward passes, and partitions on disk.

mod damage;
mod forward;
mod graphs;
mod mutation;
mod onnx;
mod round_trip;
mod windows;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use shardwright::ir::{Tensor, Weights};
use shardwright::{Cluster, Error, Model, Options, Partition, SeededWeights, Tensors, plan, save_tensors};

/// Options for CPU ranks that do not depend on this machine: a count, whose mesh is searched, or a mesh.
fn on(ranks: &str) -> Options {
    let mut options = shardwright_fixtures::on_cpus(ranks, [0; 3]);
    (options.batch, options.seq, options.max_new_tokens) = (None, None, None);
    options
}

fn tensors<const N: usize>(named: [(&str, Tensor); N]) -> Tensors {
    named.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect()
}

/// Numbers between -1 and 1, no two neighbours alike.
fn wave(shape: &[usize]) -> Tensor {
    let elements: Vec<f32> = (0..shape.iter().product()).map(|index: usize| (index as f32 * 0.7).sin()).collect();
    Tensor::from_f32(shape, &elements).unwrap()
}

fn whole(weights: &dyn Weights, name: &str) -> Tensor {
    let (dtype, shape) = weights.describe(name).unwrap();
    let mut tensor = Tensor::zeros(dtype, &shape).unwrap();
    weights.read(name, 0, tensor.bytes_mut()).unwrap();
    tensor
}

/// Writes a tiny timm ResNet with seeded weights, for 3 x 16 x 16 images and 10 classes.
fn resnet(parent: &Path, seed: u64) -> Model {
    let folder = parent.join(format!("resnet-{seed}"));
    fs::create_dir_all(&folder).unwrap();
    let config = json!({
        "architecture": "resnet10t",
        "num_classes": 10,
        "pretrained_cfg": { "input_size": [3, 16, 16] },
        "model_args": { "stem_width": 8, "channels": [8, 12, 16, 20] },
    });
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let open = || shardwright_fixtures::open(folder.to_str().unwrap());
    let planned = plan(&open(), &on("1")).unwrap();
    let (graph, seeded) = (planned.graph(), SeededWeights::new(planned.graph(), seed));
    let names = graph.parameters().map(|weight| graph.node(weight).path());
    let weights = names.map(|name| (name.to_owned(), whole(&seeded, name))).collect();
    save_tensors(&weights, &folder.join("model.safetensors")).unwrap();
    open()
}

/// Options under which the weights do not fit one rank.
fn split(model: &Model, ranks: usize) -> Options {
    let mut options = Options::default();
    options.cluster = Some(Cluster::cpu(ranks, 4 << 30).unwrap());
    let bytes = plan(model, &on("1")).unwrap().report().unwrap().parameter_bytes;
    options.param_memory = Some(bytes * 13 / 10 / ranks as u64);
    options
}

#[track_caller]
fn assert_close(ours: &Tensors, theirs: &Tensors) {
    assert!(ours.keys().eq(theirs.keys()));
    for ((name, ours), theirs) in ours.iter().zip(theirs.values()) {
        assert_eq!((ours.dtype(), ours.shape()), (theirs.dtype(), theirs.shape()), "{name}");
        let close = |(a, b): (f32, f32)| a == b || (a - b).abs() <= 1e-4 * b.abs().max(1.0);
        assert!(ours.to_f32().into_iter().zip(theirs.to_f32()).all(close), "{name}: {ours:?} {theirs:?}");
    }
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, Error>, says: &[&str]) {
    let Err(error) = outcome else { panic!("accepted what should have failed with {says:?}") };
    assert!(says.iter().all(|part| error.to_string().contains(part)), "wanted {says:?} in: {error}");
}

/// Opens a partition and checks all its files.
fn check(folder: &Path) -> Result<(), Error> {
    Partition::open(folder)?.weights().map(drop)
}

/// Every file under a folder, by its path from there.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            files.extend(contents(&entry.path()).into_iter().map(|(inner, bytes)| (name.join(inner), bytes)));
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    contents(from).into_iter().for_each(|(name, bytes)| fs::write(to.join(name), bytes).unwrap());
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// Writes a manifest with a good checksum, by the rule in `docs/partitions.md`.
fn seal(folder: &Path, mut manifest: Value) {
    if manifest.is_object() {
        manifest["sha256"] = json!("");
        manifest["sha256"] = json!(sha256(manifest.to_string().as_bytes()));
    }
    fs::write(folder.join("manifest.json"), manifest.to_string()).unwrap();
}

/// Replaces a file of a partition, and makes the manifest agree.
fn forge(folder: &Path, name: &str, bytes: &[u8]) {
    fs::write(folder.join(name), bytes).unwrap();
    let mut manifest = read_json(&folder.join("manifest.json"));
    manifest["files"][name] = json!({ "bytes": bytes.len(), "sha256": sha256(bytes) });
    seal(folder, manifest);
}

fn stored_partition() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/partition-v1")
}
