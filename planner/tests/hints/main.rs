//! Styles and marks, from Rust and from files.

mod errors;
mod files;
mod marks;
mod overlaps;
mod selection;
mod smollm2;
mod styles;

use shardwright::ir::ValueId;
use shardwright::{Cluster, Error, Model, Options, Planned, Progress};

/// One of the tiny models that have weights.
fn tiny(family: &str) -> Model {
    Model::open(&format!("../models/tests/fixtures/{family}"), Progress::default()).unwrap()
}

/// Options for fixed CPU ranks, so that no plan depends on the machine. Each hint is `PATTERN=STYLE` or
/// `PATTERN=(SPEC)`, and `mesh` is a mesh or a number of ranks.
fn options(mesh: &str, hints: &[&str]) -> Options {
    let mut options = Options::default();
    options.mesh = mesh.parse().ok();
    let ranks = options.mesh.as_ref().map_or_else(|| mesh.parse().unwrap(), |mesh| mesh.ranks());
    options.cluster = Some(Cluster::cpu(ranks, 1 << 30).unwrap());
    (options.batch, options.seq, options.max_new_tokens) = (Some(2), Some(6), Some(2));
    for hint in hints {
        match hint.split_once('=').unwrap() {
            (pattern, spec) if spec.starts_with('(') => options.hints.mark_sharding(pattern, spec),
            (pattern, style) => options.hints.parallelize_module(pattern, style),
        };
    }
    options
}

fn plan(mesh: &str, hints: &[&str]) -> Result<Planned, Error> {
    shardwright::plan(&tiny("llama3"), &options(mesh, hints))
}

/// The last node with this path: a tensor, or a module's own last op.
fn last_at(planned: &Planned, path: &str) -> ValueId {
    planned.graph().values().rfind(|&value| planned.graph().node(value).path() == path).expect(path)
}

/// The layout that the value of that node is held in.
fn held(planned: &Planned, path: &str) -> String {
    let (value, stage) = (last_at(planned, path), &planned.plan().stages[0]);
    stage.nodes[value.index()].result.to().text(planned.graph().ty(value), &stage.mesh)
}

/// The layout in which that node reads its first operand.
fn read(planned: &Planned, path: &str) -> String {
    let (value, stage) = (last_at(planned, path), &planned.plan().stages[0]);
    stage.nodes[value.index()].operands[0].to().text(planned.graph().types(value)[0], &stage.mesh)
}

/// Each note, after the number of its hint.
fn notes(planned: &Planned) -> Vec<String> {
    let hints = (1..).zip(planned.report().unwrap().hints);
    hints.flat_map(|(number, hint)| hint.notes.into_iter().map(move |note| format!("{number} {note}"))).collect()
}
