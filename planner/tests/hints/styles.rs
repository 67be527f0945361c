//! What each style fixes, and that the result is still right.

use shardwright::ir::{Builder, DType, Placement};
use shardwright::{Options, Style, plan_graph, verify};

use crate::{held, notes, options, plan, read, tiny};

const UP: &str = "model.layers.0.mlp.up_proj";
const MEGATRON: [&str; 6] = [
    "model.embed_tokens=rowwise",
    "...[qkv]_proj=colwise",
    "...o_proj=rowwise",
    "...mlp.[gu]*=colwise",
    "...down_proj=rowwise",
    "lm_head=colwise",
];

#[test]
fn projections_have_pytorchs_defaults_unless_told_otherwise() {
    let (whole, tokens, last) = ("(None, None, None)", "(None, tp, None)", "(None, None, tp)");
    let cases = [
        (UP, "colwise", "(tp, None)", whole, last),
        (UP, "rowwise", "(None, tp)", last, whole),
        (UP, "colwise(output=R)", "(tp, None)", whole, whole),
        (UP, "rowwise(output=S1)", "(None, tp)", last, tokens),
        (UP, "rowwise(output=P)", "(None, tp)", last, "(None, None, None) sum(tp)"),
        ("model.embed_tokens", "colwise", "(None, tp)", "(None, tp)", last),
        ("model.embed_tokens", "rowwise", "(tp, None)", "(tp, None)", whole),
    ];
    for (path, style, weight, first_operand, output) in cases {
        let planned = plan("tp=2", &[&format!("{path}={style}")]).unwrap();
        let found = [held(&planned, &format!("{path}.weight")), read(&planned, path), held(&planned, path)];
        assert_eq!(found, [weight, first_operand, output], "{path}={style}");
    }
    let planned = plan("tp=2", &[&format!("{UP}=colwise(input=S1)")]).unwrap();
    assert_eq!([held(&planned, "model.layers.0.post_attention_layernorm"), read(&planned, UP)], [tokens, whole]);
}

#[test]
fn a_matmuls_weight_is_split_on_the_other_dim_than_a_linears() {
    for (style, layout) in [(Style::colwise(), "(None, tp)"), (Style::rowwise(), "(tp, None)")] {
        let mut b = Builder::new();
        let x = b.input("x", DType::F32, [4, 6]).unwrap();
        let y = b.module("fc", |b| b.parameter("weight", DType::F32, [6, 8]).and_then(|weight| b.matmul(x, weight)));
        b.output("y", y.unwrap()).unwrap();
        let mut options = Options::default();
        options.ranks = Some(2);
        options.hints.parallelize_module("fc", style);
        assert_eq!(held(&plan_graph(b.finish().unwrap(), &[], &[], &options).unwrap(), "fc.weight"), layout);
    }
}

#[test]
fn prepare_input_binds_the_modules_own_readers_alone() {
    let hints = ["model.layers.1.input_layernorm=prepare_input(S1)", "model.layers.1=prepare_output(S-1)"];
    let planned = plan("tp=2", &[hints[0], hints[1], "model.layers.0=(tp, None, None)"]).unwrap();
    assert_eq!(held(&planned, "model.layers.0"), "(tp, None, None)");
    assert_eq!(read(&planned, "model.layers.1.input_layernorm"), "(None, tp, None)");
    assert_eq!(held(&planned, "model.layers.1"), "(None, None, tp)");

    // The tied table's other user is free to read it another way.
    let planned = plan("tp=2", &["lm_head=colwise", "model.embed_tokens=prepare_input(S0)"]).unwrap();
    assert_eq!(
        [held(&planned, "model.embed_tokens.weight"), read(&planned, "model.embed_tokens")],
        ["(tp, None)", "(None, None)"]
    );
}

#[test]
fn sequence_parallelism_splits_the_norms_tokens() {
    let more = ["...*norm=sequence_parallel", "...o_proj=rowwise(output=S1)", "...down_proj=rowwise(output=S1)"];
    let planned = plan("tp=2", &[&MEGATRON[..], &more].concat()).unwrap();
    assert_eq!(read(&planned, "model.layers.1.input_layernorm"), "(None, tp, None)");
    assert_eq!(planned.report().unwrap().collectives["reduce_scatter"], 4);
    let caveat = "7 only replicates the weights, since the input has no sequence dim, at model.norm";
    assert!(notes(&planned).contains(&caveat.to_owned()), "{:?}", notes(&planned));
}

#[test]
fn a_style_takes_tp_or_the_last_axis_unless_it_names_one() {
    for (mesh, style, axis) in [("tp=2,x=2", "", 0), ("a=2,b=2", "", 1), ("a=2,b=2", "@a", 0), ("a=2,tp=2", "@0", 0)] {
        let report = plan(mesh, &[&format!("{UP}=rowwise{style}")]).unwrap().report().unwrap();
        assert_eq!(report.placements[&format!("{UP}.weight")][axis], "S1", "{mesh} {style}");
    }
}

#[test]
fn replicate_covers_every_axis_unless_it_names_one() {
    for (style, placements) in [("replicate", ["R", "R"]), ("replicate@tp", ["S0", "R"])] {
        let mut options = options("dp=2,tp=2", &[&format!("...mlp={style}")]);
        options.recipe = Some(shardwright::Recipe::FsdpTp);
        let report = shardwright::plan(&tiny("llama3"), &options).unwrap().report().unwrap();
        assert_eq!(report.placements[&format!("{UP}.weight")], placements);
    }
}

#[test]
fn styled_models_match_one_rank() {
    let sequence = ["...*layernorm=sequence_parallel", "...o_proj=rowwise(output=S1)", "...mlp=prepare_input(R)"];
    let backwards = ["...*_proj=rowwise", "...o_proj=colwise", "model.embed_tokens=colwise"];
    // Between them, the families have biases, norms within heads, and tied and untied heads.
    for family in ["llama2", "llama3", "qwen2", "qwen3"] {
        for mesh in ["tp=2", "tp=3", "tp=4", "dp=2,tp=2"] {
            for hints in [&MEGATRON[..], &[&MEGATRON[..], &sequence].concat(), &backwards] {
                let verified = verify(&tiny(family), &options(mesh, hints), None);
                assert!(
                    verified.as_ref().is_ok_and(|verified| verified.matches),
                    "{family} {mesh} {hints:?}: {verified:?}"
                );
            }
        }
    }
}

#[test]
fn styles_read_as_pytorch_and_transformers_spell_them() {
    let (r, s1) = (Placement::Replicate, Placement::Split(1));
    let cases = [
        ("ColwiseParallel()", Style::colwise()),
        ("colwise_gather_output", Style::colwise().output(r)),
        ("rowwise_split_input", Style::rowwise().input(r)),
        ("replicated_with_grad_allreduce", Style::replicate()),
        (
            "RowwiseParallel(output_layouts=Shard(dim=1), use_local_output=False)@tp",
            Style::rowwise().output(s1).on("tp"),
        ),
        ("rowwise@dp(input=S1)", Style::rowwise().input(s1).on("dp")),
        ("SequenceParallel(sequence_dim=0)", Style::sequence_parallel(0)),
        ("sequence-parallel", Style::sequence_parallel(1)),
        (
            "PrepareModuleInput(input_layouts=(Shard(1), None), desired_input_layouts=(Replicate(), None))",
            Style::prepare_input(r),
        ),
        ("PrepareModuleOutput(desired_output_layouts=Shard(1), output_layouts=Partial())", Style::prepare_output(s1)),
    ];
    for (text, style) in cases {
        assert_eq!(text.parse().as_ref(), Ok(&style), "{text}");
        assert_eq!(style.to_string().parse(), Ok(style));
    }
}
