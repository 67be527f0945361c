//! Recipes as pins.

mod common;

use std::collections::BTreeMap;

use common::{fixture, open};
use shardwright_ir::{DType, Demand, Mesh};
use shardwright_models::{Decoder, DecoderShape, Recipe};

fn decoder(name: &str) -> Decoder {
    open(fixture(name)).unwrap().decoder(&DecoderShape::new(4, 2, 4, DType::F32), None).unwrap()
}

/// A line for each pinned value, but for those of the second layer.
fn pins(name: &str, recipe: Recipe) -> String {
    let (decoder, mesh) = (decoder(name), "other=2,dp=2,tp=2".parse::<Mesh>().unwrap());
    let mut lines = BTreeMap::new();
    for pin in decoder.pins(recipe, &mesh).unwrap() {
        let node = decoder.graph().node(pin.value);
        *lines.entry(pin.value).or_insert_with(|| format!("{} {}:", node.op(), node.path())) += &match pin.demand {
            Demand::Held(axis, placement) => format!(" held {}={placement}", mesh.name(axis)),
            Demand::Read(axis, placement) => format!(" read {}={placement}", mesh.name(axis)),
            other => panic!("{other:?}"),
        };
    }
    lines.into_values().filter(|line| !line.contains("layers.1")).collect::<Vec<_>>().join("\n")
}

#[test]
fn each_recipe_pins_its_own_axes() {
    insta::assert_snapshot!("tp", pins("llama2", Recipe::Tp));
    insta::assert_snapshot!("ddp", pins("llama3", Recipe::Ddp));
    insta::assert_snapshot!("fsdp_tp", pins("qwen3", Recipe::FsdpTp));
    assert_eq!(pins("llama3", Recipe::Fsdp), pins("llama3", Recipe::Ddp).replace("held dp=R", "held dp=S0"));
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
