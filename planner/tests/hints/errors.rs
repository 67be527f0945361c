//! Bad hints are errors that name the hint, the cause and a way out.

use proptest::prelude::*;
use shardwright::{Cluster, ErrorKind, Model, Progress};

use crate::{options, plan, tiny};

fn refusal(mesh: &str, hints: &[&str]) -> String {
    let error = plan(mesh, hints).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadInput);
    error.to_string()
}

#[test]
fn all_bad_hints_are_reported_at_once() {
    let hints = [
        "lm_head=colwise",
        "lm_head=(dp, None, tp)",
        "lm_head=(dp,)",
        "lm_head=(pp, None)",
        "lm_head=(2, None)",
        "lm_head=(tp, 1)",
        "lm_head=((dp, dp), None)",
        "lm_head=(dp tp)",
        "lm_head=(dp,,tp)",
        "lm_head=(dp, tp",
        "lm_head.wieght=(dp, tp)",
        "model.rotary_emb=(dp,)",
        "lm_head=colwize",
        "lm_head=colwise@pp",
        "lm_head=colwise@",
        "lm_head=colwise(outptu=R)",
        "lm_head=colwise(output=R, output=S0)",
        "lm_head=colwise(output=S2)",
        "lm_head=colwise(output=whole)",
        "lm_head=PrepareModuleInput(input_layouts=Shard(1))",
        "lm_head=prepare_input((R, S1))",
        "...mlp=rowwise",
        "...act_fn=replicate",
        "model.layers.{3-1}=replicate",
    ];
    insta::assert_snapshot!("bad_hints", refusal("dp=2,tp=2", &hints));
}

#[test]
fn hints_that_no_op_can_follow_are_named() {
    let hints = ["lm_head=colwise", "...key_cache=(None, tp, None, None)", "model.layers.1=prepare_input(S-1)"];
    let cases = [refusal("tp=2", &hints), refusal("4", &["lm_head=(0, 1)", "lm_head=colwise@x", "head=colwise"])];
    insta::assert_snapshot!("unmet_hints", cases.join("\n\n"));
}

#[test]
fn hints_that_cannot_fit_are_named() {
    let model = Model::open("llama-3.1-70b", Progress::default()).unwrap();
    let refusal = |memory: u64, hints: &[&str]| {
        let mut options = options("tp=8", hints);
        (options.cluster, options.memory) = (Some(Cluster::preset("h100:8").unwrap()), Some(memory << 30));
        let error = shardwright::plan(&model, &options).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoFit);
        error.to_string()
    };
    let blamed = |memory, hints: &[&str]| -> Vec<String> {
        refusal(memory, hints).lines().filter_map(|line| line.strip_prefix("  the hint ")).map(Into::into).collect()
    };
    let alone = blamed(80, &["lm_head=colwise", "...mlp=replicate", "...o_proj=rowwise"]);
    assert_eq!(alone, ["`...mlp=replicate` does not fit"]);
    let pair = blamed(60, &["...up_proj=replicate", "lm_head=colwise", "...down_proj.weight=(None, None)"]);
    assert_eq!(pair, ["`...down_proj.weight=(None, None)` does not fit together with the hint `...up_proj=replicate`"]);
    // Nothing fits without the hint either, so it is not to blame.
    assert_eq!(blamed(8, &["lm_head=colwise"]), [""; 0]);
}

#[test]
fn the_number_of_hints_is_limited() {
    assert!(plan("tp=2", &["...up_proj=colwise"; 4096]).is_ok());
    assert!(refusal("tp=2", &["...up_proj=colwise"; 4097]).starts_with("there are 4097 hints, and the limit is 4096"));
}

proptest! {
    #[test]
    fn any_text_gives_a_plan_or_an_error_that_names_its_hint(
        text in r"(colwise|prepare_input|P|None|dp|tp|S|R|output=|[-0-9(),@/%x'\[\] é]){0,10}",
        is_mark: bool,
    ) {
        let mut options = options("dp=2,tp=4", &[]);
        if is_mark {
            options.hints.mark_sharding("lm_head", &text);
        } else {
            options.hints.parallelize_module("lm_head", &text);
        }
        if let Err(error) = shardwright::plan(&tiny("llama3"), &options) {
            prop_assert!(error.to_string().contains("the hint `lm_head="), "{error}");
        }
    }
}
