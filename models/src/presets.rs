//! The dimensions of well-known models, so that they can be planned with no files and no account.

use serde_json::json;

use crate::error::Result;
use crate::gpt2;
use crate::json::Fields;

/// A model's name and config.
pub(crate) struct Preset {
    pub(crate) name: &'static str,
    family: &'static str,
    /// Layers, hidden size, MLP size, heads, KV heads, vocabulary and positions.
    sizes: [usize; 7],
    theta: f64,
    /// The factor of Llama 3's rotary scaling.
    stretch: Option<f64>,
    tied: bool,
    end_token: u32,
}

const LLAMA_2: Preset =
    Preset { name: "", family: "llama", sizes: [0; 7], theta: 1e4, stretch: None, tied: false, end_token: 2 };
const LLAMA_3: Preset = Preset { theta: 5e5, stretch: Some(8.0), end_token: 128_001, ..LLAMA_2 };
const LLAMA_3_SMALL: Preset = Preset { stretch: Some(32.0), tied: true, ..LLAMA_3 };
const MISTRAL: Preset = Preset { family: "mistral", theta: 1e6, ..LLAMA_2 };
const QWEN_2: Preset = Preset { family: "qwen2", theta: 1e6, end_token: 151_645, ..LLAMA_2 };
const QWEN_3: Preset = Preset { family: "qwen3", ..QWEN_2 };
const SMOLLM_2: Preset = Preset { theta: 1e5, tied: true, ..LLAMA_2 };
const GPT_2: Preset = Preset { family: "gpt2", tied: true, end_token: gpt2::END_TOKEN, ..LLAMA_2 };

pub(crate) static ALL: [Preset; 11] = [
    Preset { name: "llama-2-7b", sizes: [32, 4096, 11008, 32, 32, 32000, 4096], ..LLAMA_2 },
    Preset { name: "llama-2-70b", sizes: [80, 8192, 28672, 64, 8, 32000, 4096], ..LLAMA_2 },
    Preset { name: "llama-3.1-8b", sizes: [32, 4096, 14336, 32, 8, 128256, 131072], ..LLAMA_3 },
    Preset { name: "llama-3.1-70b", sizes: [80, 8192, 28672, 64, 8, 128256, 131072], ..LLAMA_3 },
    Preset { name: "llama-3.1-405b", sizes: [126, 16384, 53248, 128, 8, 128256, 131072], ..LLAMA_3 },
    Preset { name: "llama-3.2-1b", sizes: [16, 2048, 8192, 32, 8, 128256, 131072], ..LLAMA_3_SMALL },
    Preset { name: "mistral-7b", sizes: [32, 4096, 14336, 32, 8, 32768, 32768], ..MISTRAL },
    Preset { name: "qwen2.5-7b", sizes: [28, 3584, 18944, 28, 4, 152064, 32768], ..QWEN_2 },
    Preset { name: "qwen3-8b", sizes: [36, 4096, 12288, 32, 8, 151936, 40960], ..QWEN_3 },
    Preset { name: "smollm2-135m", sizes: [30, 576, 1536, 9, 3, 49152, 8192], ..SMOLLM_2 },
    Preset { name: "gpt2", sizes: [12, 768, 3072, 12, 12, 50257, 1024], ..GPT_2 },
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
        Fields::parse(config.to_string().as_bytes())
    }
}
