//! The graphs of the tiny models and the presets.

use std::path::Path;

use crate::common::{FIXTURES, fixture, open};
use shardwright_ir::{DType, Graph, Op};
use shardwright_models::{DecoderShape, Model};

/// Each preset, its real config, and the parameter count published for it.
const PRESETS: [(&str, usize); 26] = [
    ("Llama-2-7B", 6_738_415_616),
    ("Llama-2-70B", 68_976_648_192),
    ("Llama-3.1-8B", 8_030_261_248),
    ("Llama-3.1-70B", 70_553_706_496),
    ("Llama-3.1-405B", 405_853_388_800),
    ("Llama-3.2-1B", 1_235_814_400),
    ("Mistral-7B", 7_248_023_552),
    ("Qwen2.5-7B", 7_615_616_512),
    ("Qwen3-8B", 8_190_735_360),
    ("SmolLM2-135M", 134_515_008),
    ("GPT2", 124_439_808),
    ("Mixtral-8x7B", 46_702_792_704),
    ("Mixtral-8x22B", 140_620_634_112),
    ("Qwen3-30B-A3B", 30_532_122_624),
    ("Qwen3-235B-A22B", 235_093_634_560),
    ("OLMoE-1B-7B", 6_919_161_856),
    ("DeepSeek-V2-Lite", 15_706_484_224),
    ("DeepSeek-V3", 671_026_419_200),
    // transformers leaves the routers' biases out of its count.
    ("Kimi-K2", 1_026_408_209_408 + 60 * 384),
    ("GLM-4.5-Air", 106_852_245_504 + 45 * 128),
    ("gpt-oss-20b", 20_914_757_184),
    ("gpt-oss-120b", 116_829_156_672),
    ("Gemma-2-9B", 9_241_705_984),
    ("Gemma-3-27B", 27_009_346_304),
    ("Phi-4", 14_659_507_200),
    ("OLMo-2-7B", 7_298_617_344),
];

fn graph(model: &Model, dtype: DType) -> Graph {
    let checkpoint = model.has_files().then(|| model.checkpoint().unwrap());
    model.decoder(&DecoderShape::new(2, 21, 29, dtype), checkpoint.as_ref()).unwrap().into_graph()
}

fn parameters(graph: &Graph) -> usize {
    graph.parameters().map(|weight| graph.ty(weight).elements()).sum()
}

fn ops(graph: &Graph) -> Vec<Op> {
    graph.values().map(|value| graph.node(value).op().clone()).collect()
}

#[test]
fn each_family_has_its_structure() {
    for name in FIXTURES {
        let graph = graph(&open(fixture(name)).unwrap(), DType::F32);
        // The text form leaves out attributes, and later layers differ from the first only in those.
        let text = graph.to_string();
        let later = |line: &&str| {
            ["layers.", ".h."].iter().any(|list| line.contains(list) && !line.contains(&format!("{list}0")))
        };
        let mut lines: Vec<String> = text.lines().filter(|line| !later(line)).map(str::to_owned).collect();
        let ops = ops(&graph);
        lines.extend(ops.iter().filter(|op| matches!(op, Op::Attention { .. })).map(|op| format!("{op:?}")));
        lines.extend(ops.iter().find(|op| matches!(op, Op::Rotary { .. })).map(|op| format!("{op:?}")));
        lines.extend(ops.iter().find(|op| matches!(op, Op::Norm { .. })).map(|op| format!("{op:?}")));
        insta::assert_snapshot!(name, lines.join("\n"));
    }
}

#[test]
fn a_weight_is_held_in_the_compute_type_unless_it_is_stored_narrower() {
    use DType::{Bf16, F16, F32};
    for (name, compute, held) in
        [("qwen2", F32, F32), ("qwen2", F16, F16), ("llama2", Bf16, Bf16), ("qwen3", F32, Bf16)]
    {
        for spec in [fixture(name), fixture(name).join("config.json")] {
            let graph = graph(&open(spec).unwrap(), compute);
            assert!(graph.parameters().all(|weight| graph.ty(weight).dtype() == held), "{name} in {compute}");
            let computed = graph.values().filter(|&value| !matches!(graph.node(value).op(), Op::Input | Op::Parameter));
            assert!(computed.into_iter().all(|value| graph.ty(value).dtype() == compute), "{name} in {compute}");
        }
    }
}

#[test]
fn presets_have_the_published_parameter_counts() {
    for (name, count) in PRESETS {
        let model = open(name).unwrap();
        assert_eq!((model.name(), model.has_files()), (&*name.to_lowercase(), false));
        assert_eq!(parameters(&graph(&model, DType::Bf16)), count, "{name}");
    }
}

#[test]
#[ignore = "reads the real configs in the folder named by SHARDWRIGHT_SHARED"]
fn real_configs_give_the_presets_graphs() {
    let shared = std::env::var_os("SHARDWRIGHT_SHARED").expect("SHARDWRIGHT_SHARED must name the shared folder");
    let (mut presets, mut others, mut refused) = (0, 0, Vec::new());
    for folder in ["configs", "configs/newer"].map(|name| Path::new(&shared).join(name)) {
        for row in std::fs::read_to_string(folder.join("SOURCES.csv")).unwrap().lines().skip(1) {
            let fields: Vec<&str> = row.split(',').collect();
            let name = fields[0].trim_end_matches(".json");
            if name.ends_with("hf_quant_config") {
                continue;
            }
            let model = match open(folder.join(fields[0])) {
                Ok(model) => model,
                Err(error) => {
                    assert!(error.to_string().contains("it needs"), "{error}");
                    refused.push(name.to_owned());
                    continue;
                }
            };
            let real = graph(&model, DType::Bf16);
            let is_bias = |&weight: &_| real.node(weight).path().ends_with("e_score_correction_bias");
            let biases: usize = real.parameters().filter(is_bias).map(|weight| real.ty(weight).elements()).sum();
            let count = fields.iter().find_map(|field| field.parse().ok()).unwrap();
            // The list counts the routers' biases for DeepSeek-V3 alone.
            assert!([parameters(&real), parameters(&real) - biases].contains(&count), "{name}");
            if PRESETS.iter().all(|preset| preset.0 != name) {
                others += 1;
                continue;
            }
            let preset = open(name).unwrap();
            let ours = graph(&preset, DType::Bf16);
            let texts = [&real, &ours].map(Graph::to_string);
            assert_eq!(texts[0].lines().zip(texts[1].lines()).find(|(real, ours)| real != ours), None, "{name}");
            assert_eq!(ops(&real).into_iter().zip(ops(&ours)).find(|(real, ours)| real != ours), None, "{name}");
            assert_eq!(model.end_tokens(), preset.end_tokens(), "{name}");
            presets += 1;
        }
    }
    refused.sort();
    assert_eq!(refused, ["GLM-5", "Llama-4-Scout", "Llama-4-Scout-FP8-dynamic", "Qwen3.5-35B-A3B"]);
    assert_eq!((presets, others), (24, 9));
}

#[test]
fn shapes_that_cannot_work_are_refused() {
    let model = open("smollm2-135m").unwrap();
    let build = |batch, tokens, context, dtype| model.decoder(&DecoderShape::new(batch, tokens, context, dtype), None);
    assert!(build(1, 8192, 8192, DType::F32).is_ok());
    let errors = [
        build(0, 1, 1, DType::F32),
        build(usize::MAX, 1, 1, DType::F32),
        build(1, 0, 1, DType::F32),
        build(1, 9, 8, DType::F32),
        build(1, 8190, 8193, DType::F32),
        build(1, 1, 1, DType::I32),
    ];
    insta::assert_snapshot!(errors.map(|built| built.unwrap_err().to_string()).join("\n"));
}
