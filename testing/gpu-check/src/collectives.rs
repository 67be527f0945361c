//! Takes a tensor from each layout to each other, on even, uneven and empty shards, and compares what every rank holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use shardwright::ir::{
    Binary, Builder, Collective, DType, Layout, Mesh, NodePlan, Plan, Reduction, Route, Split, Tensor, TensorType,
};
use shardwright::{Cluster, Program, Session};
use shardwright_comm::Router;
use shardwright_cuda::nccl::{self, Communicator};
use shardwright_cuda::{Gpu, Stream};

use crate::checks::{Checks, compare};

/// With each type and reduction. Every term is a small whole number, so that sums are exact in any order.
const TENSORS: [([usize; 2], DType, Reduction); 4] = [
    ([24, 48], DType::F32, Reduction::Sum),
    ([5, 7], DType::F16, Reduction::Sum),
    ([1, 2], DType::Bf16, Reduction::Sum),
    ([7, 4], DType::F32, Reduction::Max),
];

/// Long enough for NCCL's protocols for large buffers, and for copies in several rounds. Small meshes take it.
const LARGE: ([usize; 2], DType, Reduction) = ([1031, 701], DType::F32, Reduction::Sum);

/// Each axis replicates, splits either dim, or leaves the reduction pending.
fn layouts(ty: &TensorType, mesh: &Mesh, reduction: Reduction) -> Result<Vec<Layout>> {
    let layout = |number: usize| {
        let choices = mesh.axes().map(|axis| (axis, number >> (2 * axis.index()) & 3));
        let splits = choices.clone().filter(|choice| choice.1 < 2).map(|(axis, dim)| Split::new(dim, axis));
        Ok(Layout::new(ty, splits)?
            .with_pending(reduction, choices.filter(|choice| choice.1 == 3).map(|choice| choice.0))?)
    };
    (0..1 << (2 * mesh.axes().len())).map(layout).collect()
}

/// Each value is a reduction of a term for each rank. It goes to its second layout, and from there whole to every
/// rank, which adds it to a row of its own.
fn conversions(mesh: &Mesh) -> Result<String> {
    let (mut b, mut nodes, mut outputs, mut data) = (Builder::new(), Vec::new(), Vec::new(), BTreeMap::new());
    let (ranks, stay) = (mesh.ranks(), |layout: &Layout| Route::new(layout.clone(), Vec::new()));
    for (index, (shape, dtype, reduction)) in TENSORS.into_iter().chain((ranks <= 3).then_some(LARGE)).enumerate() {
        let mut input = |name: String, shape: &[usize]| -> Result<_> {
            let elements: Vec<f32> = (0..shape.iter().product()).map(|at: usize| (at * at % 13) as f32 - 6.0).collect();
            let value = b.input(&name, dtype, shape.iter().copied())?;
            data.insert(name, Tensor::from_f32(shape, &elements)?.cast(dtype)?);
            nodes.push(NodePlan::new(Vec::new(), stay(&Layout::replicated())));
            Ok(value)
        };
        let terms = input(format!("terms{index}"), &[ranks, shape[0], shape[1]])?;
        let (rows, ty) = (input(format!("rows{index}"), &[ranks, 1, 1])?, TensorType::new(dtype, shape)?);
        let all = layouts(&ty, mesh, reduction)?;
        let router = Router::new(&ty, mesh, [&all[..], &[Layout::replicated()]].concat(), |_| 1.0)?;
        let pairs = (0..all.len()).flat_map(|from| (0..all.len()).map(move |to| (from, to)));
        for (from, to) in pairs.filter(|&(from, to)| from != to && all[to].reduction().is_none()) {
            let value = b.reduce(reduction, terms, &[0], false)?;
            let shifted = all[from].splits().iter().map(|split| Split::new(split.dim + 1, split.axis));
            let read =
                Layout::new(b.ty(terms), all[from].pending().iter().map(|&axis| Split::new(0, axis)).chain(shifted))?;
            let [there, back] =
                [(from, to), (to, all.len())].map(|(from, to)| router.route(from, to).context("there is no route"));
            let shown = b.binary(Binary::Add, rows, value)?;
            let [own, result] =
                [rows, shown].map(|value| Layout::new(b.ty(value), mesh.axes().map(|axis| Split::new(0, axis))));
            let result = stay(&result?);
            b.batched_output(&format!("{ty}, {} to {}", all[from].text(&ty, mesh), all[to].text(&ty, mesh)), shown)?;
            nodes.extend([
                NodePlan::new(vec![stay(&read)], there?),
                NodePlan::new(vec![stay(&own?), back?], result.clone()),
            ]);
            outputs.push(result);
        }
    }
    let (graph, plan) = (b.finish()?, Plan::new(mesh.clone(), nodes.into_iter().map(Arc::new).collect(), outputs));
    let inputs: Vec<(&str, &Tensor)> = data.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    let program = |cluster: Cluster| Program::new(&graph, &plan, &cluster);
    let (on_gpus, on_cpus) =
        (program(Cluster::preset(&format!("h100:{ranks}"))?)?, program(Cluster::cpu(ranks, 1 << 30)?)?);
    let [gpu, cpu] =
        [&on_gpus, &on_cpus].map(|program| anyhow::Ok(Session::new(program, &BTreeMap::new())?.run(&inputs)?.to_vec()));
    for ((gpu, cpu), (name, _)) in gpu?.iter().zip(&cpu?).zip(on_gpus.outputs()) {
        compare(&gpu.to_f32(), &cpu.to_f32(), 0.0).context(name.clone())?;
    }
    // A permute swaps two axes.
    let kinds = Collective::ALL.iter().filter(|&&kind| kind != Collective::Permute || mesh.axes().len() > 1);
    let count = |&kind: &Collective| {
        ensure!(on_gpus.count(kind) > 0, "no route has the {kind}");
        Ok(format!("{} {kind}", on_gpus.count(kind)))
    };
    Ok(kinds.map(count).collect::<Result<Vec<_>>>()?.join(", "))
}

/// A rank that is alone never calls NCCL. This has one GPU show that our calls suit the library.
fn alone(as_graph: bool) -> Result<String> {
    const BYTES: usize = 4096;
    nccl::load()?;
    let gpu = &Gpu::all()?[0];
    let (stream, memory) = (Stream::new(gpu)?, gpu.allocate(6 * BYTES)?);
    let at = |place: usize| memory.address() + (place * BYTES) as u64;
    let sent = Tensor::from_f32(&[BYTES / 4], &Vec::from_iter((0..BYTES / 4).map(|index| index as f32)))?;
    stream.upload(sent.bytes(), at(0))?;
    let communicator = Communicator::join(gpu, &nccl::new_id()?, 0, 1)?;
    let sum = (Reduction::Sum, DType::F32);
    communicator.group(&stream, |calls| calls.all_reduce(sum, at(0), at(1), BYTES))?;
    communicator.group(&stream, |calls| calls.all_gather(at(1), at(2), BYTES))?;
    communicator.group(&stream, |calls| calls.reduce_scatter(sum, at(2), at(3), BYTES))?;
    let send = |from: usize, to: usize| {
        communicator
            .group(&stream, |calls| calls.send(at(from), 0, BYTES).and_then(|()| calls.receive(0, at(to), BYTES)))
    };
    send(3, 4)?;
    let graph = as_graph.then(|| stream.capture(|| send(4, 5))).transpose()?;
    graph.as_ref().map_or_else(|| send(4, 5), |(graph, ())| stream.replay(graph))?;
    let mut received = vec![0; BYTES];
    stream.download(at(5), &mut received)?;
    drop(graph);
    communicator.close();
    ensure!(received == sent.bytes(), "the bytes have changed on their way");
    Ok("an all-reduce, an all-gather, a reduce-scatter and a send".to_owned())
}

pub(crate) fn check(gpus: usize, checks: &mut Checks) {
    checks.run("NCCL with one rank", || alone(false));
    checks.run("NCCL with one rank, in a graph", || alone(true));

    // The last two have a GPU for each rank, and more ranks than that. Terms of bf16 add exactly for up to 40 ranks.
    let mut meshes = vec!["a=2".to_owned(), "a=3".to_owned(), "a=2,b=2".to_owned()];
    meshes.extend(
        [gpus, gpus + 1].into_iter().filter(|ranks| (4..=40).contains(ranks)).map(|ranks| format!("a={ranks}")),
    );
    for text in meshes {
        let mesh: Mesh = text.parse().expect("these are meshes");
        let through = if mesh.ranks() <= gpus { "NCCL" } else { "copies" };
        checks.run(&format!("collectives on {mesh}, through {through}"), || conversions(&mesh));
    }
}
