//! Layouts against a naive model of splitting, against DTensor's shards, and through their text.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, from_value};
use shardwright_ir::{Axis, DType, Layout, Mesh, Reduction, Split, TensorType};

fn mesh(sizes: &[usize]) -> Mesh {
    Mesh::new(["a", "b", "c", "d"].into_iter().zip(sizes.iter().copied())).unwrap()
}

fn ty(shape: &[usize]) -> TensorType {
    TensorType::new(DType::F32, shape.iter().copied()).unwrap()
}

fn divisors(n: usize) -> Vec<usize> {
    (1..=n.max(1)).filter(|&divisor| n.is_multiple_of(divisor)).collect()
}

/// The mesh's axes and all their sub-axes.
fn axes(mesh: &Mesh) -> Vec<Axis> {
    let halves = |axis: Axis| (2..axis.size()).filter_map(move |major| axis.halves(major)).flat_map(<[_; 2]>::from);
    mesh.axes().chain(mesh.axes().flat_map(halves)).collect()
}

fn held(layout: &Layout, ty: &TensorType, mesh: &Mesh, rank: usize, dim: usize) -> Vec<usize> {
    layout.shard(ty, mesh, rank).ranges(dim).iter().cloned().flatten().collect()
}

/// The indices of a dim that a rank holds, by cutting lists as the splits were written.
fn naively_held(splits: &[Split], dim: usize, size: usize, mesh: &Mesh, rank: usize) -> Vec<usize> {
    let mut factors: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for split in splits.iter().filter(|split| split.dim == dim && split.axis.size() > 1) {
        let kept = factors.entry(split.outer).or_insert_with(|| (0..size / split.outer).collect());
        let chunk = (kept.len() / split.unit).div_ceil(split.axis.size()) * split.unit;
        *kept = kept.chunks(chunk.max(1)).nth(mesh.coordinate(rank, split.axis)).unwrap_or(&[]).to_vec();
    }
    (0..size).filter(|index| factors.iter().all(|(outer, kept)| kept.contains(&(index % (size / outer))))).collect()
}

/// A type, a mesh, and splits in any order that make a layout there.
fn cases() -> impl Strategy<Value = (TensorType, Mesh, Vec<Split>)> {
    let sizes = prop::sample::select(vec![0, 1, 2, 3, 5, 6, 7, 8, 9, 12, 18, 24]);
    (vec(sizes, 1..=3), vec(1..=6usize, 1..=3), vec(any::<[u8; 5]>(), 0..=6)).prop_map(|(shape, sizes, picks)| {
        let (ty, mesh, mut splits) = (ty(&shape), mesh(&sizes), Vec::new());
        let axes = axes(&mesh);
        for [dim, axis, outer, unit, plain] in picks.into_iter().map(|pick| pick.map(usize::from)) {
            let (dim, axis) = (dim % shape.len(), axes[axis % axes.len()]);
            let factor =
                |of: usize, pick: usize| if plain % 3 == 0 { 1 } else { divisors(of)[pick % divisors(of).len()] };
            let outer = factor(shape[dim], outer);
            splits.push(Split::on_factor(dim, axis, outer, factor(shape[dim] / outer, unit)));
            if Layout::new(&ty, splits.clone()).is_err() {
                splits.pop();
            }
        }
        (ty, mesh, splits)
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn shards_are_what_the_splits_say((ty, mesh, splits) in cases()) {
        let layout = Layout::new(&ty, splits.clone())?;
        let mut largest = vec![0; ty.dims()];
        for rank in 0..mesh.ranks() {
            for (dim, size) in ty.shape(&[]).into_iter().enumerate() {
                let held = held(&layout, &ty, &mesh, rank, dim);
                prop_assert_eq!(&held, &naively_held(&splits, dim, size, &mesh, rank));
                largest[dim] = largest[dim].max(held.len());
            }
        }
        prop_assert_eq!(&layout.local_shape(&ty, &[])[..], &largest[..]);
        prop_assert!(layout.suits(&ty, &mesh));
    }

    #[test]
    fn unsharding_finds_every_element_once_in_each_replica((ty, mesh, splits) in cases()) {
        let layout = Layout::new(&ty, splits.clone())?;
        let mut copies = vec![0; ty.elements()];
        for rank in 0..mesh.ranks() {
            let elements = ty.shape(&[]).into_iter().enumerate().fold(vec![0], |outer, (dim, size)| {
                let held = held(&layout, &ty, &mesh, rank, dim);
                outer.iter().flat_map(|outer| held.iter().map(move |index| outer * size + index)).collect()
            });
            prop_assert!(elements.is_sorted());
            prop_assert_eq!(elements.len(), layout.shard(&ty, &mesh, rank).elements());
            elements.into_iter().for_each(|element| copies[element] += 1);
        }
        let replicas = mesh.ranks() / splits.iter().map(|split| split.axis.size()).product::<usize>();
        prop_assert_eq!(copies, vec![replicas; ty.elements()]);
    }

    #[test]
    fn text_reads_back((ty, mesh, splits) in cases(), pending in 0..8usize, reduction in 0..3usize) {
        let layout = Layout::new(&ty, splits)?;
        let free = mesh.axes().filter(|&axis| !layout.is_split_on(axis) && pending >> axis.index() & 1 == 1);
        let layout = layout.with_pending([Reduction::Sum, Reduction::Max, Reduction::Min][reduction], free)?;
        prop_assert_eq!(&Layout::parse(&layout.text(&ty, &mesh), &ty, &mesh)?, &layout);
        prop_assert_eq!(mesh.to_string().parse::<Mesh>()?, mesh);
    }

    #[test]
    fn whatever_parses_is_a_layout(
        (ty, mesh, splits) in cases(),
        edits in vec((any::<u8>(), "[(),@x/%0-9abSPRé\\[\\] ]{0,2}|None|sum|@0x0|18446744073709551615"), 1..3),
    ) {
        let layout = Layout::new(&ty, splits)?;
        let placements: Vec<String> = layout.placements(&mesh).iter().map(ToString::to_string).collect();
        for text in [layout.text(&ty, &mesh), placements.join(", "), mesh.to_string()] {
            let mut parts: Vec<String> = text.chars().map(String::from).collect();
            for (at, replacement) in &edits {
                let at = usize::from(*at) % parts.len();
                parts[at].clone_from(replacement);
            }
            if let Ok(layout) = Layout::parse(&parts.concat(), &ty, &mesh) {
                prop_assert!(layout.suits(&ty, &mesh));
                prop_assert_eq!(Layout::parse(&layout.text(&ty, &mesh), &ty, &mesh)?, layout);
            }
            if let Ok(mesh) = parts.concat().parse::<Mesh>() {
                prop_assert_eq!(mesh.to_string().parse::<Mesh>()?, mesh);
            }
        }
    }
}

#[test]
fn layouts_with_the_same_shards_are_equal() {
    for (size, sizes) in
        [8, 12, 18, 24].into_iter().flat_map(|size| [&[4][..], &[6], &[2, 2], &[2, 3]].map(|m| (size, m)))
    {
        let (ty, mesh) = (ty(&[size]), mesh(sizes));
        let views =
            divisors(size).into_iter().flat_map(|outer| divisors(size / outer).into_iter().map(move |u| (outer, u)));
        let splits: Vec<Split> = views
            .flat_map(|(outer, unit)| axes(&mesh).into_iter().map(move |axis| Split::on_factor(0, axis, outer, unit)))
            .collect();
        let pairs = splits.iter().flat_map(|&a| splits.iter().map(move |&b| vec![a, b]).chain([vec![a]]));
        let mut seen = BTreeMap::new();
        for layout in pairs.filter_map(|splits| Layout::new(&ty, splits).ok()) {
            let shards: Vec<_> = (0..mesh.ranks()).map(|rank| held(&layout, &ty, &mesh, rank, 0)).collect();
            if shards.iter().all(|shard| !shard.is_empty()) {
                let first: &Layout = seen.entry(shards).or_insert_with(|| layout.clone());
                assert_eq!(first.text(&ty, &mesh), layout.text(&ty, &mesh), "{ty} on {mesh}");
            }
        }
    }
}

#[test]
fn shards_equal_dtensors() {
    let reference: Value = serde_json::from_str(include_str!("fixtures/dtensor-shards.json")).unwrap();
    let cases = reference["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 160);
    for case in cases {
        let numbers = |value: &Value| from_value::<Vec<usize>>(value.clone()).unwrap();
        let (ty, mesh) = (ty(&numbers(&case["shape"])), mesh(&numbers(&case["mesh"])));
        let layout = Layout::parse(&case["placements"].to_string(), &ty, &mesh).unwrap();
        for rank in 0..mesh.ranks() {
            let shard = layout.shard(&ty, &mesh, rank);
            assert_eq!(shard.shape()[..], numbers(&case["local_shapes"][rank]), "{case}");
            assert!(shard.elements() == 0 || shard.offset()[..] == numbers(&case["offsets"][rank]), "{case}");
        }
    }
}

#[test]
fn each_form_parses_or_says_why_not() {
    let (ty, mesh) = (ty(&[8, 576]), "dp=2,tp=4".parse::<Mesh>().unwrap());
    let texts = [
        "S0, S0",
        "[Shard(dim=1), Partial(max)]",
        "(Replicate(), Shard(0))",
        "PartitionSpec(('tp', 'dp'), None)",
        "P(None, tp@9x64)",
        "((tp/2, tp%2), dp@3x3x64)",
        "(dp, None) sum(tp)",
        "(dp, dp)",
        "(dp)",
        "(pp, None)",
        "(tp/3, None)",
        "(None, tp@9x65)",
        "(dp, None) sum(dp)",
        "S2, R",
        "P, P(max)",
        "((dp, None)",
    ];
    let line = |text| match Layout::parse(text, &ty, &mesh) {
        Ok(layout) => format!("{text} => {}", layout.text(&ty, &mesh)),
        Err(error) => error.to_string(),
    };
    insta::assert_snapshot!(texts.map(line).join("\n"));
}
