use shardwright::ir::{Demand, Pin, Placement};
use shardwright::{Alternative, ErrorKind, Obstacle, Options, Planned, Recipe, Why, plan_graph};

use crate::{assert_close, on, plan_preset, plan_stack, stack};

const LAYERS: usize = 3;
/// The bytes of one whole weight of the stack.
const WEIGHT: u64 = 32768 * 4096 * 2;

fn why(planned: &Planned, pattern: &str) -> Why {
    planned.why(&pattern.parse().unwrap()).unwrap()
}

fn find<'a>(why: &'a Why, placements: &[&str]) -> &'a Alternative {
    why.decisions[0].alternatives.iter().find(|one| one.placements == placements).unwrap()
}

/// What a user would pin to have `module`'s weight so in every layer.
fn pins(module: &str, placements: &[impl AsRef<str>], options: &Options) -> Vec<Pin> {
    let (graph, mut pins) = (stack("layers", LAYERS), Vec::new());
    for weight in (0..LAYERS).map(|layer| graph.find(&format!("layers.{layer}.{module}.weight")).unwrap()) {
        for (axis, text) in options.mesh.as_ref().unwrap().axes().zip(placements) {
            let demands = match text.as_ref().parse() {
                Ok(placement) => [Demand::Held(axis, placement), Demand::Read(axis, placement)],
                Err(_) if placements[axis.index() + 1..].iter().any(|later| later.as_ref() == "gathered") => {
                    [Demand::Held(axis, Placement::Split(0)), Demand::Read(axis, Placement::Replicate)]
                }
                Err(_) => [Demand::Chunked(axis, 0), Demand::Read(axis, Placement::Replicate)],
            };
            pins.extend(demands.map(|demand| Pin::new(weight, demand)));
        }
    }
    pins
}

#[test]
fn each_cost_is_that_of_a_fresh_search_under_the_plans_pins_and_budget() {
    let mut options = on("dp=2,tp=2");
    options.memory = Some(3 * WEIGHT + WEIGHT / 4);
    let own = pins("down", &["S0", "S1"], &options);
    let found = why(&plan_stack(LAYERS, &own, &options), "layers.*.up");
    let alternatives = &found.decisions[0].alternatives;
    assert!(alternatives.len() == 16 && alternatives[0].chosen && alternatives.last().unwrap().ruled_out.is_some());

    for alternative in alternatives {
        let all = [own.clone(), pins("up", &alternative.placements, &options)].concat();
        let within = |memory| {
            let mut options = options.clone();
            options.memory = Some(memory);
            plan_graph(stack("layers", LAYERS), &[], &all, &options).and_then(|planned| planned.report())
        };
        let report = match alternative.ruled_out {
            None => within(options.memory.unwrap()).unwrap(),
            Some(Obstacle::Memory { needs, budget }) => {
                assert_eq!(within(budget).unwrap_err().kind(), ErrorKind::NoFit);
                assert_eq!(Some(budget), options.memory);
                within(needs).unwrap();
                within(u64::MAX).unwrap()
            }
            other => panic!("{other:?}"),
        };
        assert_close(alternative.step_seconds.unwrap(), report.step_seconds);
        assert_eq!(alternative.peak_bytes, Some(report.peak_bytes));
    }
}

#[test]
fn alternatives_read_well() {
    let mut options = on("tp=4");
    options.param_memory = Some(2 * WEIGHT);
    let found = why(&plan_stack(LAYERS, &[], &options), "layers.*.[au]*");
    let obstacle = Obstacle::ParamMemory { needs: 3 * WEIGHT + 3 * WEIGHT / 4, budget: 2 * WEIGHT };
    assert_eq!(find(&found, &["R"]).ruled_out, Some(obstacle));
    insta::assert_snapshot!(found);
}

#[test]
fn a_saved_recipe_rules_out_what_contradicts_it() {
    let mut options = on("tp=2");
    options.recipe = Some(Recipe::Tp);
    let loaded = plan_preset("llama-3.2-1b", &options).to_file().load(None, Default::default()).unwrap();
    let found = why(&loaded, "model.layers.3.mlp.down_proj.weight");
    assert!(find(&found, &["S1"]).chosen);
    for placement in ["R", "S0", "gathered"] {
        assert_eq!(find(&found, &[placement]).ruled_out, Some(Obstacle::Pin));
    }
    // The head has no weight of its own name.
    assert_eq!(why(&loaded, "lm_head").decisions[0].name, "model.embed_tokens.weight");
}

#[test]
fn a_plan_whose_layers_differ_has_a_row_of_its_own() {
    let options = on("tp=2");
    let mixed = [pins("up", &["S0"], &options).remove(0), pins("up", &["R"], &options).remove(2)];
    let planned = plan_stack(LAYERS, &mixed, &options);
    let found = why(&planned, "...up");
    let own = find(&found, &["R/S0"]);
    assert!(own.chosen && own.step_seconds == Some(planned.report().unwrap().step_seconds));
    assert_eq!(own.layouts.values().sum::<usize>(), LAYERS);
}

#[test]
fn a_wide_mesh_changes_one_axis_at_a_time() {
    let found = why(&plan_stack(1, &[], &on("a=2,b=2,c=2")), "layers.0.up");
    let alternatives = &found.decisions[0].alternatives;
    assert!(alternatives[0].chosen && alternatives.len() > 6);
    for other in &alternatives[1..] {
        assert_eq!(other.placements.iter().zip(&alternatives[0].placements).filter(|pair| pair.0 != pair.1).count(), 1);
    }
}

#[test]
fn a_pattern_that_matches_nothing_is_an_error_with_an_example() {
    let error = plan_stack(LAYERS, &[], &on("tp=2")).why(&"layers.up".parse().unwrap()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadInput);
    insta::assert_snapshot!(error);
}
