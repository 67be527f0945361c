//! A searched plan against the greedy eager choice, from the same stored weights.

use shardwright::eager::World;
use shardwright::ir::{Demand, Phase, Pin};
use shardwright::{Cluster, Model, Options, Program, Progress, Recipe, plan, plan_graph};

#[test]
fn a_planned_graph_never_costs_more_than_the_greedy_choice() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../models/tests/fixtures/qwen3");
    let models = [path, "llama-3.2-1b"].map(|name| Model::open(name, Progress::default()).unwrap());
    let (phases, mut strictly_better) = ([Phase::new("prefill", Vec::new(), 1)], 0);
    let cases = [("tp=3", Recipe::Tp), ("tp=16", Recipe::Tp), ("dp=4", Recipe::Fsdp), ("dp=2,tp=2", Recipe::FsdpTp)];
    for (model, (mesh, recipe)) in models.iter().flat_map(|model| cases.map(|case| (model, case))) {
        let mut options = Options::default();
        let cluster = Cluster::preset("h100:16").unwrap();
        (options.cluster, options.mesh) = (Some(cluster.clone()), Some(mesh.parse().unwrap()));
        let mut by_recipe = options.clone();
        (by_recipe.recipe, by_recipe.batch) = (Some(recipe), Some(4));
        let start = plan(model, &by_recipe).unwrap();
        let (graph, stage) = (start.graph(), &start.plan().stages[0]);
        let stored = |value: shardwright::ir::ValueId| stage.nodes[value.index()].result.from.clone();

        let world = World::priced_for(stage.mesh.clone(), cluster.clone()).unwrap();
        let greedy = Program::new(graph, &world.greedy_plan(graph, &phases, stored).unwrap(), &cluster).unwrap();
        let greedy = greedy.step_seconds(&cluster, &phases).unwrap();
        let pins: Vec<Pin> = graph.parameters().map(|value| Pin::new(value, Demand::Layout(stored(value)))).collect();
        let planned = plan_graph(graph.clone(), &phases, &pins, &options).unwrap().report().unwrap().step_seconds;
        assert!(planned <= greedy * (1.0 + 1e-9), "{} on {mesh}: {planned} against {greedy}", model.name());
        strictly_better += usize::from(planned < 0.99 * greedy);
    }
    assert!(strictly_better >= 4, "the search gained in only {strictly_better} cases");
}
