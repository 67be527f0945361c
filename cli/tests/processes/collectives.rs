//! One body of conversions runs on threads and then as a job, and must give the same bits.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use shardwright::ir::{Builder, Collective, DType, Layout, Mesh, NodePlan, Plan, Reduction, Route, Split, Tensor};
use shardwright::{Cluster, Job, Program, Session};

use crate::{Folder, route};

const TERMS: usize = 4;

/// Reduces the terms on each rank into a value laid out as `from`, and converts that. `P` is a pending reduction.
fn convert(mesh: &Mesh, shape: [usize; 2], (reduction, dtype): (Reduction, DType), [from, to]: [&str; 2]) -> Program {
    let mut b = Builder::new();
    let terms = b.input("terms", dtype, [TERMS, shape[0], shape[1]]).unwrap();
    let value = b.reduce(reduction, terms, &[0], false).unwrap();
    b.batched_output("value", value).unwrap();
    let graph = b.finish().unwrap();

    let ty = graph.ty(value);
    let [from, to] = [from, to].map(|text| Layout::parse(text, ty, mesh).unwrap());
    let pending = from.pending().iter().copied();
    let shifted = from.splits().iter().map(|split| Split::new(split.dim + 1, split.axis));
    let fed = Layout::new(graph.ty(terms), pending.clone().map(|axis| Split::new(0, axis)).chain(shifted)).unwrap();
    let (fed, from) = (Route::new(fed, vec![]), from.resolved().with_pending(reduction, pending).unwrap());
    let nodes = [NodePlan::new(vec![], fed.clone()), NodePlan::new(vec![fed], route(ty, mesh, &from, &to))];
    // An output may stay split by rows, and is then put together outside the program.
    let end = if to.splits().iter().all(|split| split.dim == 0) { to.clone() } else { Layout::replicated() };
    let plan = Plan::new(mesh.clone(), nodes.map(Arc::new).into(), vec![route(ty, mesh, &to, &end)]);
    Program::new(&graph, &plan, &Cluster::cpu(mesh.ranks(), 1 << 30).unwrap()).unwrap()
}

/// Each case's name, a hash of its output, and the bytes that each rank of this process received.
fn outcomes() -> Vec<(String, u64, Vec<u64>)> {
    let flat = ["R", "S0", "S1"].as_slice();
    let square = ["R,R", "S0,R", "R,S1", "S0,S1", "S1,S0", "S0,S0"].as_slice();
    let meshes = [("a=4", ["P"].as_slice(), flat), ("a=2,b=2@0,2,3,1", &["P,P", "P,S0", "S1,P", "R,P"], square)];
    let kinds = [
        (Reduction::Sum, DType::F32),
        (Reduction::Sum, DType::Bf16),
        (Reduction::Max, DType::F32),
        (Reduction::Sum, DType::F16),
        (Reduction::Min, DType::Bf16),
    ];
    let (mut outcomes, mut seen) = (Vec::new(), BTreeSet::new());
    for (mesh, pending, layouts) in meshes {
        let mesh: Mesh = mesh.parse().unwrap();
        let pairs = pending.iter().chain(layouts).flat_map(|&from| layouts.iter().map(move |&to| [from, to]));
        // Uneven shards, empty ones, and ones so long that their terms come in rounds.
        let small = pairs.flat_map(|pair| [([7, 5], pair), ([1, 3], pair)]);
        let long = [layouts[0], layouts[1]].map(|to| ([701, 997], [pending[0], to]));
        let cases = small.zip(kinds.into_iter().cycle()).chain(long.map(|case| (case, kinds[0])));
        for ((shape, pair), kind) in cases {
            let program = convert(&mesh, shape, kind, pair);
            seen.extend(Collective::ALL.iter().filter(|&&kind| program.count(kind) > 0).map(ToString::to_string));
            // Of mixed signs and sizes, so that a sum in another order rounds differently.
            let element = |at: usize| (at as f32 * 0.77).sin() * [1.0, 300.0, 0.01][at * at % 7 % 3];
            let elements: Vec<f32> = (0..TERMS * shape[0] * shape[1]).map(element).collect();
            let terms = Tensor::from_f32(&[TERMS, shape[0], shape[1]], &elements).unwrap().cast(kind.1).unwrap();
            let (mut session, mut hash) = (Session::new(&program, &BTreeMap::new()).unwrap(), DefaultHasher::new());
            session.run(&[("terms", &terms)]).unwrap()[0].bytes().hash(&mut hash);
            outcomes.push((format!("{mesh} {shape:?} {kind:?} {pair:?}"), hash.finish(), session.bytes_received()));
        }
    }
    assert_eq!(seen.len(), Collective::ALL.len());
    outcomes
}

#[test]
fn processes_give_the_bits_of_threads() {
    let ours = outcomes();
    let Some(job) = Job::current().unwrap() else {
        let folder = Folder::new();
        fs::write(folder.path("threads.json"), serde_json::to_vec(&ours).unwrap()).unwrap();
        for variables in ["", "OMPI_MCA_btl=self,tcp"] {
            folder.as_job(variables, 4, "collectives::processes_give_the_bits_of_threads").check(0, "");
        }
        return;
    };
    let threads: Vec<(String, u64, Vec<u64>)> = serde_json::from_slice(&fs::read("threads.json").unwrap()).unwrap();
    assert_eq!(ours.len(), threads.len());
    for (ours, (case, hash, received)) in ours.into_iter().zip(threads) {
        assert_eq!(ours, (case, hash, vec![received[job.rank()]]));
    }
}

#[test]
#[ignore = "needs 5 GiB of memory"]
fn a_part_may_be_longer_than_an_int_can_count() {
    const LENGTH: usize = (2 << 30) + 12_345;
    let Some(job) = Job::current().unwrap() else {
        return Folder::new().as_job("", 2, "collectives::a_part_may_be_longer_than_an_int_can_count").check(0, "");
    };
    let marks = || (0..LENGTH).step_by(9_999_991).chain([LENGTH - 1]).map(|at| (at, (at % 251 + 1) as u8));
    let mut own = vec![0; if job.rank() == 1 { LENGTH } else { 0 }];
    marks().filter(|_| job.rank() == 1).for_each(|(at, mark)| own[at] = mark);
    let all = job.all_gather("bytes", &own).unwrap();
    assert_eq!([all[0].len(), all[1].len()], [0, LENGTH]);
    assert!(marks().all(|(at, mark)| all[1][at] == mark));
}
