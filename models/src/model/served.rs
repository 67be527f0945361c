//! What an inference server needs to know of a model, beside its sizes.

use std::collections::BTreeMap;

use shardwright_base::Error;
use shardwright_ir::{DType, Op, Quantization, Stored, StoredParts};

use super::Model;
use crate::DecoderShape;
use crate::spec::Spec;

/// Where a checkpoint is, as a server takes it.
#[derive(Clone, Debug)]
pub struct Location {
    /// A Hugging Face name or a folder.
    pub name: String,
    /// The revision of a name, if one was given.
    pub revision: Option<String>,
}

/// The elements of one kind of weight, by their format.
#[derive(Default)]
struct Tally(BTreeMap<Option<Quantization>, f64>);

impl Tally {
    fn stored(&self, dtype: DType) -> Stored {
        let bytes_of = |format: &Option<Quantization>| {
            format.map_or(dtype.bytes() as f64, |format| format.bytes_per_element(dtype))
        };
        let elements: f64 = self.0.values().sum();
        let bytes: f64 = self.0.iter().map(|(format, count)| count * bytes_of(format)).sum();
        let commonest = self.0.iter().max_by(|a, b| a.1.total_cmp(b.1)).and_then(|(format, _)| *format);
        Stored { bytes: if elements > 0.0 { bytes / elements } else { bytes_of(&None) }, quantization: commonest }
    }
}

#[doc(hidden)]
impl Model {
    /// How its parts are stored when it computes in a 16-bit type.
    pub fn stored_parts(&self, dtype: DType) -> Result<StoredParts, Error> {
        let graph = self.decoder(&DecoderShape::new(1, 1, 1, dtype), None)?.into_graph();
        let [mut attention, mut mlp, mut experts, mut head] = std::array::from_fn(|_| Tally::default());
        let mut parameters = 0;
        for weight in graph.parameters() {
            let ty = graph.ty(weight);
            parameters += ty.elements() as u64;
            let path = graph.node(weight).path().to_string();
            let tally = match &path {
                _ if ty.sizes().len() < 2 || path.contains("bias") => continue,
                path if path.contains(".experts.") => &mut experts,
                path if path.contains("attn.") => &mut attention,
                path if path.contains(".mlp.") && (path.contains("_proj") || path.contains("c_fc")) => &mut mlp,
                path if path.starts_with("lm_head") => &mut head,
                _ => continue,
            };
            *tally.0.entry(ty.quantization()).or_default() += ty.elements() as f64;
        }
        let is_fp8_cache = |value| *graph.node(value).op() == Op::State && graph.ty(value).quantization().is_some();
        Ok(StoredParts {
            attention: attention.stored(dtype),
            mlp: mlp.stored(dtype),
            experts: experts.stored(dtype),
            head: head.stored(dtype),
            has_fp8_cache: graph.values().any(is_fp8_cache),
            parameters,
        })
    }

    /// Where its weights are. A preset stands for its published release, and a config for its folder if it is that folder's own.
    pub fn location(&self) -> Option<Location> {
        if self.description.is_some() {
            return None;
        }
        let (name, revision) = match Spec::parse(&self.name).ok()? {
            Spec::Preset(preset) => (preset.published.to_owned(), None),
            Spec::Hub { name, revision, .. } => {
                (name.to_owned(), Some(revision.to_owned()).filter(|_| self.name.contains('@')))
            }
            Spec::Folder(folder) => (folder.to_str()?.to_owned(), None),
            Spec::Config(path) if path.ends_with("config.json") => {
                (path.parent()?.to_str().map(|folder| if folder.is_empty() { "." } else { folder })?.to_owned(), None)
            }
            Spec::Config(_) | Spec::Onnx(_) => return None,
        };
        Some(Location { name, revision })
    }
}
