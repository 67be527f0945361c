//! Recipes as pins.

use std::collections::BTreeMap;

use crate::common::{fixture, open};
use shardwright_ir::{DType, Demand, Mesh};
use shardwright_models::{Decoder, DecoderShape, Recipe};

fn decoder(name: &str) -> Decoder {
    open(fixture(name)).unwrap().decoder(&DecoderShape::new(4, 2, 4, DType::F32), None).unwrap()
}

/// A line for each pinned value, but for those of the second layer.
fn pins(name: &str, recipe: Recipe, mesh: &str) -> String {
    let (decoder, mesh) = (decoder(name), mesh.parse::<Mesh>().unwrap());
    let mut lines = BTreeMap::new();
    for pin in decoder.pins(recipe, &mesh).unwrap() {
        let node = decoder.graph().node(pin.value);
        *lines.entry(pin.value).or_insert_with(|| format!("{} {}:", node.op(), node.path())) += &match pin.demand {
            Demand::Held(axis, placement) => format!(" held {}={placement}", mesh.name(axis)),
            Demand::Read(axis, placement) => format!(" read {}={placement}", mesh.name(axis)),
            Demand::Chunked(axis, dim) => format!(" chunked {}=S{dim}", mesh.name(axis)),
            other => panic!("{other:?}"),
        };
    }
    lines
        .into_values()
        .filter(|line| !line.contains("layers.1") && !line.contains("h.1"))
        .collect::<Vec<_>>()
        .join("\n")
}

#[test]
fn each_recipe_pins_its_own_axes() {
    insta::assert_snapshot!("tp", pins("llama2", Recipe::Tp, "other=1,tp=2"));
    insta::assert_snapshot!("ddp", pins("llama3", Recipe::Ddp, "dp=2"));
    insta::assert_snapshot!("fsdp_tp", pins("qwen3", Recipe::FsdpTp, "dp=2,tp=2"));
    insta::assert_snapshot!("fused_fsdp_tp", pins("gpt2", Recipe::FsdpTp, "dp=2,tp=2"));
    let ddp = pins("llama3", Recipe::Ddp, "dp=2");
    assert_eq!(pins("llama3", Recipe::Fsdp, "dp=2"), ddp.replace("held dp=R", "chunked dp=S0"));
}

#[test]
fn weights_are_replicated_along_the_axes_that_a_recipe_does_not_name() {
    for (recipe, other) in [(Recipe::Tp, "dp"), (Recipe::Fsdp, "tp"), (Recipe::FsdpTp, "x")] {
        let pins = pins("llama2", recipe, "x=2,dp=2,tp=2");
        assert!(pins.contains("o_proj.bias"));
        for line in pins.lines() {
            assert_eq!(line.contains(&format!("held {other}=R")), line.starts_with("parameter"), "{line}");
        }
    }
}

#[test]
fn a_missing_axis_is_named() {
    let error = decoder("llama3").pins(Recipe::FsdpTp, &"tp=4".parse().unwrap()).unwrap_err();
    let cause = "the recipe fsdp+tp needs a mesh axis named `dp`, but the mesh is tp=4";
    assert_eq!(error.to_string(), format!("{cause}\n  help: use a mesh such as dp=2,tp=2"));
}

#[test]
fn names_parse() {
    assert_eq!(["ddp", "FSDP", " tp", "fsdp+tp"].map(|name| name.parse::<Recipe>().unwrap()), Recipe::ALL);
    assert!("zero".parse::<Recipe>().unwrap_err().to_string().contains("ddp, fsdp, tp or fsdp+tp"));
}
