//! Every redistribution, by value and by the bytes that it moves.

use std::cell::RefCell;
use std::collections::BTreeSet;

use shardwright_comm::Hop;
use shardwright_ir::{Collective, DType, Layout, Mesh, Move, Reduction, Size};
use shardwright_passes::Program;

use crate::dice::{Dice, for_cases};
use crate::plans::{Expected, Planner};
use crate::random_graph::RandomGraph;

/// Makes a value in one random layout, converts it to another and then gathers it. Returns what each rank received.
fn convert(
    dice: &Dice,
    mut random_graph: RandomGraph<'_>,
    sizes: &[Size],
    mesh: &Mesh,
    plain: bool,
) -> (Program, Vec<u64>, Vec<usize>) {
    let reduction = dice.reduction();
    random_graph.terms = Some(mesh.ranks());
    random_graph.dtype = dice.pick(&[DType::F32, DType::F32, DType::Bf16, DType::F16]);
    let value = random_graph.reduced(reduction, mesh.ranks(), sizes);
    let sample = random_graph.sample(&[value], mesh.ranks());
    let (planner, ty) = (Planner::whimsical(&sample.graph, mesh, dice), sample.graph.ty(value));
    let mut placed = planner.replicated();
    placed[value.index()] = planner.terms(value, &dice.layout(ty, mesh, Some(reduction), plain));
    let after = dice.pick(&[None, Some(reduction), Some(Reduction::Sum), Some(Reduction::Min)]);
    placed[value.index()].held = dice.layout(ty, mesh, after, plain);
    let (program, received) = Expected::new(&sample).exactly().check(&planner.plan(&placed));
    (program, received, sample.sizes)
}

fn collectives(program: &Program) -> impl Iterator<Item = (Collective, Hop<'_>)> {
    program.instructions().iter().filter_map(|instruction| instruction.collective().zip(program.hop(instruction)))
}

fn group_size(hop: &Hop<'_>) -> u64 {
    hop.axes.iter().map(|axis| axis.size() as u64).product()
}

/// The bytes that one rank holds in `from` and another in `to`, at these run-time sizes.
fn shared_bytes(hop: &Hop<'_>, mesh: &Mesh, sizes: &[usize], ends: [(&Layout, usize); 2]) -> u64 {
    let [a, b] = ends.map(|(layout, rank)| layout.shard(hop.ty, mesh, rank));
    let (both, shape) = (a.intersect(&b), hop.ty.shape(sizes));
    let length = |dim: usize| both.ranges(dim).iter().cloned().flatten().filter(|&at| at < shape[dim]).count();
    ((0..shape.len()).map(length).product::<usize>() * hop.ty.dtype().bytes()) as u64
}

#[test]
fn any_layout_converts_to_any_other_and_moves_only_what_it_must() {
    let seen = RefCell::new(BTreeSet::new());
    for_cases(1000, |dice| {
        let meshes =
            ["a=2", "a=3", "a=4", "a=6", "a=2,b=2", "a=2,b=2", "a=2,b=3", "a=4,b=2", "a=2,b=1,c=2", "a=2,b=2,c=2"];
        let mesh = if dice.one_in(25) { dice.mesh(&["a=2,b=2,c=2,d=2", "a=3,b=3"]) } else { dice.mesh(&meshes) };
        let mut random_graph = RandomGraph::new(dice);
        let sizes = random_graph.sizes(usize::from(!dice.one_in(10))..=3);
        let (program, received, sizes) = convert(dice, random_graph, &sizes, &mesh, false);
        let mut needed = 0;
        for (kind, hop) in collectives(&program) {
            let shared = |from, to| shared_bytes(&hop, &mesh, &sizes, [from, to]);
            let buffer = |rank| shared((hop.from, rank), (hop.from, rank)).max(shared((hop.to, rank), (hop.to, rank)));
            // Below its bound, a zigzag split leaves smaller shards than the plain one that it is priced as.
            let largest = (0..mesh.ranks()).map(buffer).max().unwrap();
            let zigzags = hop.from.has_zigzag() || hop.to.has_zigzag();
            assert!(hop.bytes(&sizes) == largest || (zigzags && hop.bytes(&sizes) > largest), "{program}");
            let taken = |rank| match kind {
                Collective::AllReduce => 2 * (group_size(&hop) - 1) * buffer(rank),
                Collective::Permute if mesh.coordinate(rank, hop.axes[0]) == mesh.coordinate(rank, hop.axes[1]) => 0,
                Collective::Permute => shared((hop.to, rank), (hop.to, rank)),
                _ => {
                    let peers = mesh.group(rank, hop.axes).into_iter().filter(|&peer| peer != rank);
                    peers.map(|peer| shared((hop.from, peer), (hop.to, rank))).sum()
                }
            };
            let sharers = if kind == Collective::AllReduce { group_size(&hop) } else { 1 };
            needed += (0..mesh.ranks()).map(taken).sum::<u64>() / sharers;
        }
        assert_eq!(received.iter().sum::<u64>(), needed, "on {mesh}\n{program}");
        let kinds = program.instructions().iter().filter_map(|instruction| program.hop(instruction));
        seen.borrow_mut().extend(kinds.map(|hop| hop.kind.to_string()));
    });
    let all = Collective::ALL.iter().map(|&kind| Move::Collective(kind)).chain([Move::Slice, Move::Defer]);
    assert_eq!(seen.into_inner(), all.map(|kind| kind.to_string()).collect());
}

#[test]
fn with_even_shards_each_rank_receives_the_bytes_that_were_priced() {
    for_cases(300, |dice| {
        let (mesh, size) = dice.pick(&[("a=2,b=2", 8), ("a=2,b=2", 8), ("a=4", 8), ("a=2,b=3", 6), ("a=2,b=2,c=2", 8)]);
        let mesh: Mesh = mesh.parse().unwrap();
        let (program, received, _) = convert(dice, RandomGraph::new(dice), &[size.into(); 2], &mesh, true);
        let priced = |rank| {
            let share = |(kind, hop): (Collective, Hop<'_>)| match (kind, hop.bytes(&[]), group_size(&hop)) {
                (Collective::AllReduce, bytes, n) => 2 * bytes * (n - 1) / n,
                (Collective::Permute, bytes, _) => {
                    bytes * u64::from(mesh.coordinate(rank, hop.axes[0]) != mesh.coordinate(rank, hop.axes[1]))
                }
                (_, bytes, n) => bytes * (n - 1) / n,
            };
            collectives(&program).map(share).sum::<u64>()
        };
        assert_eq!(received, (0..mesh.ranks()).map(priced).collect::<Vec<_>>(), "on {mesh}\n{program}");
    });
}
