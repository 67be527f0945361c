//! Which routes the route finder picks. The workflows' crate runs them, to see that they are right.

use serde_json::{Value, from_value};
use shardwright_comm::{Cluster, Hop, Pricer, Router};
use shardwright_ir::{Collective, DType, Layout, Mesh, Move, Phase, Reduction, Route, Split, TensorType};

/// DTensor's price of a step in microseconds. It assumes even shards, and knows only collectives along one axis.
fn dtensor_cost(hop: &Hop<'_>, element_bytes: f64, topology: &Value) -> f64 {
    let Move::Collective(kind) = hop.kind else { return 0.0 };
    let (&[axis], false) = (hop.axes, kind == Collective::Permute) else { return f64::INFINITY };
    let n = axis.size() as f64;
    let shards: usize = hop.from.splits().iter().map(|split| split.axis.size()).product();
    let local = hop.ty.elements() as f64 * element_bytes / shards as f64 / f64::from(1 << 30);
    let gib = if kind == Collective::AllGather { n * local } else { local };
    let hops = if kind == Collective::AllReduce { 2.0 * (n - 1.0) } else { n - 1.0 };
    let [hop_us, rate] = ["hop_us", "gib_per_s"].map(|key| topology[key][axis.index()].as_f64().unwrap());
    6.6 + hops * hop_us + 1e6 * gib * hops / n / rate + f64::from(kind == Collective::AllToAll)
}

fn price(route: &Route, ty: &TensorType, cost: impl Fn(&Hop<'_>) -> f64) -> f64 {
    route.hops().map(|(from, step)| cost(&Hop::new(ty, from, step))).sum()
}

#[test]
fn routes_cost_no_more_than_dtensors_shortest_paths() {
    let reference: Value = serde_json::from_str(include_str!("fixtures/dtensor-routes.json")).unwrap();
    let mut compared = 0;
    for case in reference["cases"].as_array().unwrap() {
        let [from, to] = ["src", "dst"].map(|key| from_value::<Vec<String>>(case[key].clone()).unwrap());
        let defers = from.iter().zip(&to).any(|(from, to)| from == "R" && to == "P");
        let Some(theirs) = case["min_cost_us"].as_f64().filter(|_| !defers) else { continue };
        let [shape, sizes] = ["shape", "mesh"].map(|key| from_value::<Vec<usize>>(case[key].clone()).unwrap());
        let ty = TensorType::new(DType::F32, shape).unwrap();
        let mesh = Mesh::new(["a", "b", "c"].into_iter().zip(sizes)).unwrap();
        let bits: f64 = case["dtype"].as_str().unwrap().trim_start_matches(['b', 'f']).parse().unwrap();
        let topology = reference["topology"].as_array().unwrap().iter().find(|t| t["mesh"] == case["mesh"]).unwrap();
        let cost = |hop: &Hop<'_>| dtensor_cost(hop, bits / 8.0, topology);
        let layouts = [from, to].map(|placements| Layout::parse(&placements.join(","), &ty, &mesh).unwrap());
        let ours = price(&Router::new(&ty, &mesh, layouts.into(), cost).unwrap().route(0, 1).unwrap(), &ty, cost);
        assert!(ours <= theirs + 1e-5, "{ours} for {case}");
        compared += 1;
    }
    assert_eq!(compared, 156);
}

/// Every layout of a matrix on two axes, in both orders of nesting and under two reductions.
fn all_layouts(ty: &TensorType, mesh: &Mesh) -> Vec<Layout> {
    let mut layouts = Vec::new();
    for [a, b] in [["a", "b"], ["b", "a"]].map(|names| names.map(|name| mesh.axis(name).unwrap())) {
        for (roles, reduction) in (0..16).flat_map(|roles| [(roles, Reduction::Sum), (roles, Reduction::Max)]) {
            let roles = [(roles / 4, a), (roles % 4, b)];
            let splits = roles.iter().filter(|role| role.0 < 2).map(|&(dim, axis)| Split::new(dim, axis));
            let pending = roles.iter().filter(|role| role.0 == 2).map(|role| role.1);
            layouts.push(Layout::new(ty, splits).unwrap().with_pending(reduction, pending).unwrap());
        }
    }
    layouts.sort();
    layouts.dedup();
    layouts
}

#[test]
fn no_detour_is_cheaper_and_the_cost_is_that_of_the_steps() {
    let (mesh, phases) = ("a=2,b=2".parse::<Mesh>().unwrap(), [Phase::new("run", vec![], 1)]);
    for cluster in [Cluster::preset("h100:4").unwrap(), Cluster::cpu(4, 1 << 30).unwrap()] {
        let pricer = Pricer::new(&cluster, &mesh, &phases).unwrap();
        for shape in [[8, 8], [5, 3], [8192, 8192]] {
            let ty = TensorType::new(DType::F32, shape).unwrap();
            let layouts = all_layouts(&ty, &mesh);
            let router = Router::new(&ty, &mesh, layouts.clone(), |hop| pricer.hop(hop)).unwrap();
            let all = || 0..layouts.len();
            for (a, c) in all().flat_map(|a| all().map(move |c| (a, c))) {
                let (route, direct) = (router.route(a, c).unwrap(), router.cost(a, c));
                assert_eq!((&route.from, route.to()), (&layouts[a], &layouts[c]));
                assert!((price(&route, &ty, |hop| pricer.hop(hop)) - direct).abs() <= 1e-12 * direct);
                let summary = |hop: Hop<'_>| (hop.kind, hop.axes.to_vec(), hop.from.resolved(), hop.to.resolved());
                let mut hops: Vec<_> = router.hops_backwards(&ty, a, c).map(|(hop, _)| summary(hop)).collect();
                hops.reverse();
                assert!(route.hops().map(|(from, step)| summary(Hop::new(&ty, from, step))).eq(hops));
                for b in all() {
                    let names = || [a, b, c].map(|index| layouts[index].text(&ty, &mesh));
                    assert!(direct <= (router.cost(a, b) + router.cost(b, c)) * (1.0 + 1e-12), "{ty} {:?}", names());
                }
            }
        }
    }
}

#[test]
fn routes_as_text() {
    let (cluster, phases) = (Cluster::preset("h100:16").unwrap(), [Phase::new("run", vec![], 1)]);
    let (mesh, ty) = ("dp=4,tp=4".parse::<Mesh>().unwrap(), TensorType::new(DType::Bf16, [8192, 8192]).unwrap());
    let pricer = Pricer::new(&cluster, &mesh, &phases).unwrap();
    let line = |pair: [&str; 2]| {
        let layouts = pair.map(|text| Layout::parse(text, &ty, &mesh).unwrap());
        let route = Router::new(&ty, &mesh, layouts.into(), |hop| pricer.hop(hop)).unwrap().route(0, 1).unwrap();
        route.steps.iter().fold(route.from.text(&ty, &mesh), |line, step| {
            let axes: Vec<String> = step.axes.iter().map(|&axis| mesh.name(axis)).collect();
            format!("{line} -> {}[{}] -> {}", step.kind, axes.join(", "), step.to.text(&ty, &mesh))
        })
    };
    let pairs = [
        ["R, P", "R, R"],
        ["R, P", "R, S0"],
        ["R, S0", "R, S1"],
        ["S0, S1", "S1, S0"],
        ["((tp, dp), None)", "(tp, None)"],
        ["(tp, None)", "(tp/2, None)"],
        ["R, R", "S0, P"],
    ];
    insta::assert_snapshot!(pairs.map(line).join("\n"));
}
