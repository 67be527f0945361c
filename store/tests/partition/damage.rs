//! A partition that is not whole is refused by name, and writing one loses nothing.

use std::fs;
use std::path::Path;

use shardwright::ir::{self, DType, Weights};
use shardwright::{Model, Partition, SeededWeights, partition};
use shardwright_fixtures::{fixture, on_cpus, open};
use tempfile::TempDir;

use crate::{assert_refused, check, contents, copy, forge, graphs, read_json, resnet, seal, split, stored_partition};

fn write(model: &Model, ranks: usize, folder: &Path) {
    partition(model, &split(model, ranks), folder).unwrap();
}

#[test]
fn any_file_that_is_cut_changed_grown_or_missing_is_named() {
    let folder = TempDir::new().unwrap();
    partition(&open(&fixture("llama3")), &on_cpus("tp=2", [1, 8, 2]), folder.path()).unwrap();
    let files = contents(folder.path());
    assert_eq!(files.len(), 8, "{:?}", files.keys());
    for (name, bytes) in &files {
        let (path, name, length) = (folder.path().join(name), name.to_str().unwrap(), bytes.len());
        let flipped = |at: usize| [&bytes[..at], &[bytes[at] ^ 1], &bytes[at + 1..]].concat();
        let places = if name == "manifest.json" { (0..length).collect() } else { vec![0, 9, length / 2, length - 1] };
        let cut = [0, length / 2, length - 1].map(|end| bytes[..end].to_vec());
        for changed in places.into_iter().map(flipped).chain(cut).chain([[bytes, &b" "[..]].concat()]) {
            fs::write(&path, changed).unwrap();
            assert!(Partition::is_at(folder.path()));
            assert_refused(check(folder.path()), &[name, "help:"]);
        }
        fs::remove_file(&path).unwrap();
        assert!(Partition::is_at(folder.path()));
        assert_refused(check(folder.path()), &[&format!("{name} is missing")]);
        fs::write(&path, bytes).unwrap();
    }
    check(folder.path()).unwrap();
}

#[test]
fn files_of_another_rank_or_partition_are_named() {
    let temporary = TempDir::new().unwrap();
    let [ours, theirs] = [0, 1].map(|seed| {
        let folder = temporary.path().join(format!("parts-{seed}"));
        let planned = graphs::planned();
        planned.partition(&SeededWeights::new(planned.graph(), seed), &folder).map(|_| folder).unwrap()
    });
    let [first, second] = ["rank-0.safetensors", "rank-1.safetensors"];
    fs::copy(ours.join(second), theirs.join(second)).unwrap();
    assert_refused(check(&theirs), &[second, "another partition"]);
    let swapped = [first, second].map(|name| fs::read(ours.join(name)).unwrap());
    [second, first].iter().zip(&swapped).for_each(|(name, bytes)| fs::write(ours.join(name), bytes).unwrap());
    assert_refused(check(&ours), &[first]);

    // Even a manifest that vouches for a file does not make it the right one.
    let model = resnet(temporary.path(), 0);
    forge(&theirs, second, &fs::read(Path::new(model.name()).join("model.safetensors")).unwrap());
    assert_refused(check(&theirs), &[second, "it has no `layer.table`"]);
}

#[test]
fn a_newer_version_is_refused_and_never_overwritten() {
    let (planned, folder) = (graphs::planned(), TempDir::new().unwrap());
    copy(&stored_partition(), folder.path());
    let mut program = read_json(&folder.path().join("program.json"));
    program["version"] = 5.into();
    forge(folder.path(), "program.json", program.to_string().as_bytes());
    assert_refused(check(folder.path()), &["program.json has version 5", "upgrade"]);

    let path = folder.path().join("manifest.json");
    fs::write(&path, r#"{"format": "shardwright-partition", "version": 2, "files": 7}"#).unwrap();
    assert_refused(check(folder.path()), &["manifest.json has version 2", "upgrade"]);
    let before = contents(folder.path());
    assert_refused(planned.partition(&SeededWeights::new(planned.graph(), 0), folder.path()), &["version 2"]);
    assert!(contents(folder.path()) == before);
}

#[test]
fn a_manifest_cannot_name_a_file_outside_its_folder() {
    let folder = TempDir::new().unwrap();
    copy(&stored_partition(), folder.path());
    let manifest = read_json(&folder.path().join("manifest.json"));
    for name in ["../notes.txt", "/tmp/notes.txt", "a/b.json", "..", "", "manifest.json", "model.safetensors"] {
        let mut forged = manifest.clone();
        forged["files"][name] = manifest["files"]["program.json"].clone();
        seal(folder.path(), forged);
        assert_refused(check(folder.path()), &["manifest.json", "not the name of a partition's file"]);
    }
}

#[test]
fn a_folder_that_is_not_ours_loses_nothing() {
    let temporary = TempDir::new().unwrap();
    let model = resnet(temporary.path(), 0);
    let theirs =
        ["notes.txt", "manifest.json", "program.json", "rank-0.safetensors", ".shardwright-writing/thesis.tex"];
    for name in theirs {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, "{}")).unwrap();
        let before = contents(folder.path());
        assert_refused(
            partition(&model, &split(&model, 2), folder.path()),
            &[name.split('/').next().unwrap(), "empty folder"],
        );
        assert_refused(partition(&model, &split(&model, 2), &path), &["not a folder"]);
        assert!(contents(folder.path()) == before, "{name}");
    }
}

#[test]
fn a_new_partition_replaces_the_old_and_keeps_the_users_files() {
    let temporary = TempDir::new().unwrap();
    let (model, [folder, fresh]) =
        (resnet(temporary.path(), 0), ["parts", "fresh"].map(|name| temporary.path().join(name)));
    partition(&open(&fixture("llama3")), &on_cpus("tp=3", [1, 8, 2]), &folder).unwrap();
    write(&model, 2, &fresh);
    for parent in [&folder, &fresh] {
        fs::create_dir(parent.join("results")).unwrap();
        ["notes.txt", "rank-3.safetensors", "results/out.json"]
            .iter()
            .for_each(|name| fs::write(parent.join(name), "mine").unwrap());
    }
    write(&model, 2, &folder);
    assert!(contents(&folder) == contents(&fresh));
    assert_refused(
        partition(&model, &split(&model, 4), &folder),
        &["`rank-3.safetensors` that is not its partition's"],
    );
    // The same partition again mends one that is damaged.
    fs::write(folder.join("rank-0.safetensors"), "").unwrap();
    write(&model, 2, &folder);
    assert!(contents(&folder) == contents(&fresh));
}

/// Weights whose last one cannot be read. Meanwhile the folder must be locked, and hold what it did.
struct Failing<'a>(SeededWeights, &'a Path);

impl Weights for Failing<'_> {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), ir::Error> {
        self.0.describe(name)
    }

    fn read(&self, name: &str, start: usize, out: &mut [u8]) -> Result<(), ir::Error> {
        if name != "layer.table" {
            return self.0.read(name, start, out);
        }
        check(self.1).unwrap();
        assert_refused(graphs::planned().partition(&self.0, self.1), &["another run is writing"]);
        Err(ir::Error::new("the disk has gone"))
    }
}

#[test]
fn a_write_that_fails_leaves_the_earlier_partition_and_nothing_else() {
    let (planned, folder) = (graphs::planned(), TempDir::new().unwrap());
    copy(&stored_partition(), folder.path());
    let failing = Failing(SeededWeights::new(planned.graph(), 0), folder.path());
    assert_refused(planned.partition(&failing, folder.path()), &["the disk has gone"]);
    assert!(contents(folder.path()) == contents(&stored_partition()));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 4);
}
