//! The dimensions of well-known models, so that they can be planned with no files and no account.

use serde_json::json;

use crate::error::Result;
use crate::gpt2;
use crate::json::Fields;

/// A model's name and config.
pub(crate) struct Preset {
    pub(crate) name: &'static str,
    /// The Hugging Face name of a release with these sizes, for a server to load.
    pub(crate) published: &'static str,
    family: &'static str,
    /// Layers, hidden size, MLP size, heads, KV heads, vocabulary and positions.
    sizes: [usize; 7],
    theta: f64,
    /// The factor of Llama 3's rotary scaling.
    stretch: Option<f64>,
    tied: bool,
    end_token: u32,
    /// Further keys, as JSON. They replace those above.
    more: &'static str,
}

const LLAMA_2: Preset = Preset {
    name: "",
    published: "",
    family: "llama",
    sizes: [0; 7],
    theta: 1e4,
    stretch: None,
    tied: false,
    end_token: 2,
    more: "{}",
};
const LLAMA_3: Preset = Preset { theta: 5e5, stretch: Some(8.0), end_token: 128_001, ..LLAMA_2 };
const LLAMA_3_SMALL: Preset = Preset { stretch: Some(32.0), tied: true, ..LLAMA_3 };
const MISTRAL: Preset = Preset { family: "mistral", theta: 1e6, ..LLAMA_2 };
const QWEN_2: Preset = Preset { family: "qwen2", theta: 1e6, end_token: 151_645, ..LLAMA_2 };
const QWEN_3: Preset = Preset { family: "qwen3", ..QWEN_2 };
const SMOLLM_2: Preset = Preset { theta: 1e5, tied: true, ..LLAMA_2 };
const GPT_2: Preset = Preset { family: "gpt2", tied: true, end_token: gpt2::END_TOKEN, ..LLAMA_2 };

const MIXTRAL: Preset = Preset { family: "mixtral", ..MISTRAL };
const QWEN_3_MOE: Preset = Preset { family: "qwen3_moe", ..QWEN_2 };
const GPT_OSS: Preset = Preset { family: "gpt_oss", theta: 1.5e5, end_token: 200_002, ..LLAMA_2 };
const GEMMA: Preset = Preset { tied: true, end_token: 1, ..LLAMA_2 };

pub(crate) static ALL: [Preset; 28] = [
    Preset {
        name: "llama-2-7b",
        published: "meta-llama/Llama-2-7b-chat-hf",
        sizes: [32, 4096, 11008, 32, 32, 32000, 4096],
        ..LLAMA_2
    },
    Preset {
        name: "llama-2-70b",
        published: "meta-llama/Llama-2-70b-chat-hf",
        sizes: [80, 8192, 28672, 64, 8, 32000, 4096],
        ..LLAMA_2
    },
    Preset {
        name: "llama-3.1-8b",
        published: "meta-llama/Llama-3.1-8B-Instruct",
        sizes: [32, 4096, 14336, 32, 8, 128256, 131072],
        ..LLAMA_3
    },
    Preset {
        name: "llama-3.1-70b",
        published: "meta-llama/Llama-3.1-70B-Instruct",
        sizes: [80, 8192, 28672, 64, 8, 128256, 131072],
        ..LLAMA_3
    },
    Preset {
        name: "llama-3.1-405b",
        published: "meta-llama/Llama-3.1-405B-Instruct",
        sizes: [126, 16384, 53248, 128, 8, 128256, 131072],
        ..LLAMA_3
    },
    Preset {
        name: "llama-3.2-1b",
        published: "meta-llama/Llama-3.2-1B-Instruct",
        sizes: [16, 2048, 8192, 32, 8, 128256, 131072],
        ..LLAMA_3_SMALL
    },
    Preset {
        name: "mistral-7b",
        published: "mistralai/Mistral-7B-Instruct-v0.3",
        sizes: [32, 4096, 14336, 32, 8, 32768, 32768],
        ..MISTRAL
    },
    Preset {
        name: "qwen2.5-7b",
        published: "Qwen/Qwen2.5-7B-Instruct",
        sizes: [28, 3584, 18944, 28, 4, 152064, 32768],
        ..QWEN_2
    },
    Preset { name: "qwen3-8b", published: "Qwen/Qwen3-8B", sizes: [36, 4096, 12288, 32, 8, 151936, 40960], ..QWEN_3 },
    Preset {
        name: "qwen3-32b",
        published: "Qwen/Qwen3-32B",
        sizes: [64, 5120, 25600, 64, 8, 151936, 40960],
        more: r#"{"head_dim": 128}"#,
        ..QWEN_3
    },
    Preset {
        name: "smollm2-135m",
        published: "HuggingFaceTB/SmolLM2-135M-Instruct",
        sizes: [30, 576, 1536, 9, 3, 49152, 8192],
        ..SMOLLM_2
    },
    Preset { name: "gpt2", published: "openai-community/gpt2", sizes: [12, 768, 3072, 12, 12, 50257, 1024], ..GPT_2 },
    Preset {
        name: "mixtral-8x7b",
        published: "mistralai/Mixtral-8x7B-Instruct-v0.1",
        sizes: [32, 4096, 14336, 32, 8, 32000, 32768],
        ..MIXTRAL
    },
    Preset {
        name: "mixtral-8x22b",
        published: "mistralai/Mixtral-8x22B-v0.1",
        sizes: [56, 6144, 16384, 48, 8, 32000, 65536],
        ..MIXTRAL
    },
    Preset {
        name: "qwen3-30b-a3b",
        published: "Qwen/Qwen3-30B-A3B",
        sizes: [48, 2048, 6144, 32, 4, 151936, 40960],
        more: r#"{"head_dim": 128, "norm_topk_prob": true}"#,
        ..QWEN_3_MOE
    },
    Preset {
        name: "qwen3-235b-a22b",
        published: "Qwen/Qwen3-235B-A22B",
        sizes: [94, 4096, 12288, 64, 4, 151936, 40960],
        more: r#"{"head_dim": 128, "norm_topk_prob": true, "moe_intermediate_size": 1536}"#,
        ..QWEN_3_MOE
    },
    Preset {
        name: "qwen3-235b-a22b-fp8",
        published: "Qwen/Qwen3-235B-A22B-FP8",
        sizes: [94, 4096, 12288, 64, 4, 151936, 40960],
        more: r#"{"head_dim": 128, "norm_topk_prob": true, "moe_intermediate_size": 1536,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}"#,
        ..QWEN_3_MOE
    },
    Preset {
        name: "olmoe-1b-7b",
        published: "allenai/OLMoE-1B-7B-0924-Instruct",
        sizes: [16, 2048, 1024, 16, 16, 50304, 4096],
        family: "olmoe",
        end_token: 50279,
        ..LLAMA_2
    },
    Preset {
        name: "deepseek-v2-lite",
        published: "deepseek-ai/DeepSeek-V2-Lite-Chat",
        sizes: [27, 2048, 10944, 16, 16, 102400, 163840],
        family: "deepseek_v2",
        end_token: 100_001,
        more: r#"{"q_lora_rank": null, "first_k_dense_replace": 1, "num_experts_per_tok": 6,
            "moe_intermediate_size": 1408, "rms_norm_eps": 1e-6,
            "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                "mscale": 0.707, "mscale_all_dim": 0.707}}"#,
        ..LLAMA_2
    },
    Preset {
        name: "deepseek-v3",
        published: "deepseek-ai/DeepSeek-V3",
        sizes: [61, 7168, 18432, 128, 128, 129280, 163840],
        family: "deepseek_v3",
        end_token: 1,
        more: r#"{"rms_norm_eps": 1e-6, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
            "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                "mscale": 1, "mscale_all_dim": 1}}"#,
        ..LLAMA_2
    },
    Preset {
        name: "kimi-k2",
        published: "moonshotai/Kimi-K2-Instruct",
        sizes: [61, 7168, 18432, 64, 64, 163840, 131072],
        family: "kimi_k2",
        theta: 5e4,
        end_token: 163_585,
        more: r#"{"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
            "routed_scaling_factor": 2.827, "rms_norm_eps": 1e-6,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
            "rope_scaling": {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096,
                "beta_fast": 1, "mscale": 1, "mscale_all_dim": 1}}"#,
        ..LLAMA_2
    },
    Preset {
        name: "glm-4.5-air",
        published: "zai-org/GLM-4.5-Air",
        sizes: [46, 4096, 10944, 96, 8, 151552, 131072],
        family: "glm4_moe",
        theta: 1e6,
        end_token: 151_329,
        more: r#"{"head_dim": 128, "attention_bias": true, "pad_token_id": 151329,
            "eos_token_id": [151329, 151336, 151338]}"#,
        ..LLAMA_2
    },
    Preset {
        name: "gpt-oss-20b",
        published: "openai/gpt-oss-20b",
        sizes: [24, 2880, 2880, 64, 8, 201088, 131072],
        more: r#"{"num_local_experts": 32, "sliding_window": 128, "pad_token_id": 199999,
            "quantization_config": {"quant_method": "mxfp4"}}"#,
        ..GPT_OSS
    },
    Preset {
        name: "gpt-oss-120b",
        published: "openai/gpt-oss-120b",
        sizes: [36, 2880, 2880, 64, 8, 201088, 131072],
        more: r#"{"sliding_window": 128, "pad_token_id": 199999,
            "quantization_config": {"quant_method": "mxfp4"}}"#,
        ..GPT_OSS
    },
    Preset {
        name: "gemma-2-9b",
        published: "google/gemma-2-9b-it",
        sizes: [42, 3584, 14336, 16, 8, 256000, 8192],
        family: "gemma2",
        more: r#"{"sliding_window": 4096, "rms_norm_eps": 1e-6}"#,
        ..GEMMA
    },
    Preset {
        name: "gemma-3-27b",
        published: "google/gemma-3-27b-it",
        sizes: [62, 5376, 21504, 32, 16, 262208, 131072],
        family: "gemma3_text",
        theta: 1e6,
        more: r#"{"head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024, "rms_norm_eps": 1e-6,
            "rope_scaling": {"rope_type": "linear", "factor": 8}, "eos_token_id": [1, 106]}"#,
        ..GEMMA
    },
    Preset {
        name: "phi-4",
        published: "microsoft/phi-4",
        sizes: [40, 5120, 17920, 40, 10, 100352, 16384],
        family: "phi3",
        theta: 2.5e5,
        end_token: 100_265,
        more: r#"{"pad_token_id": 100349}"#,
        ..LLAMA_2
    },
    Preset {
        name: "olmo-2-7b",
        published: "allenai/OLMo-2-1124-7B-Instruct",
        sizes: [32, 4096, 11008, 32, 32, 100352, 4096],
        family: "olmo2",
        theta: 5e5,
        end_token: 100_257,
        more: r#"{"pad_token_id": 100277, "rms_norm_eps": 1e-6}"#,
        ..LLAMA_2
    },
];

impl Preset {
    /// The preset as a `config.json`, so that it takes the same path as any other model.
    pub(crate) fn config(&self) -> Result<Fields> {
        let [layers, hidden, inner, heads, kv_heads, vocabulary, positions] = self.sizes;
        if self.family == GPT_2.family {
            let config = json!({
                "model_type": self.family,
                "n_layer": layers,
                "n_embd": hidden,
                "n_inner": inner,
                "n_head": heads,
                "vocab_size": vocabulary,
                "n_positions": positions,
                "tie_word_embeddings": self.tied,
                "eos_token_id": self.end_token,
            });
            return Fields::parse(config.to_string().as_bytes());
        }
        let scaling = self.stretch.map(|factor| {
            json!({
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1,
                "high_freq_factor": 4,
                "original_max_position_embeddings": 8192,
            })
        });
        let config = json!({
            "model_type": self.family,
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "intermediate_size": inner,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "vocab_size": vocabulary,
            "max_position_embeddings": positions,
            "rms_norm_eps": if self.family.starts_with("qwen") { 1e-6 } else { 1e-5 },
            "rope_theta": self.theta,
            "rope_scaling": scaling,
            "sliding_window": null,
            "tie_word_embeddings": self.tied,
            "eos_token_id": self.end_token,
            "dtype": "bfloat16",
        });
        let more = Fields::parse(self.more.as_bytes())?;
        Ok(more.iter().fold(Fields::parse(config.to_string().as_bytes())?, |config, (key, value)| {
            config.with(key, value.clone())
        }))
    }
}
