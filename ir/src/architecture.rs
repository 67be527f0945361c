//! A decoder by its sizes. The frameworks that bring their own model code are priced from these, and not from a graph.
#![allow(missing_docs, reason = "the usual sizes need no explanation")]

/// The sizes of a language model.
#[derive(Clone, Debug, Default)]
pub struct Architecture {
    /// Its family, as transformers' `model_type`.
    pub model_type: &'static str,
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: Vec<LayerKind>,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    /// With it, `kv_heads` and `head_width` mean nothing.
    pub latent: Option<LatentSizes>,
    /// The width of a dense MLP.
    pub inner: usize,
    /// Whether an MLP has a gate beside its up projection.
    pub is_gated: bool,
    pub mixture: Option<MixtureSizes>,
    /// Whether each head of the queries and of the keys has a norm.
    pub has_head_norms: bool,
    /// Whether the head's weight is the embedding.
    pub is_tied: bool,
    pub details: ModelDetails,
}

/// How one layer differs from the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerKind {
    /// The most keys that a query sees.
    pub window: Option<usize>,
    /// Whether experts take the place of its MLP.
    pub is_routed: bool,
}

/// The sizes of latent attention.
#[derive(Clone, Copy, Debug)]
pub struct LatentSizes {
    /// The width of the queries' own latent, if they have one.
    pub query_rank: Option<usize>,
    pub rank: usize,
    /// A query and a key have a plain part, and then a rotary one.
    pub plain_width: usize,
    pub rotary_width: usize,
    pub value_width: usize,
}

/// The sizes of a routed layer.
#[derive(Clone, Copy, Debug)]
pub struct MixtureSizes {
    pub experts: usize,
    /// The experts of one token.
    pub top: usize,
    pub inner: usize,
    /// The width of the MLP that all tokens go through, or 0.
    pub shared_inner: usize,
    /// A token's experts come from `top_groups` of so many groups.
    pub groups: usize,
    pub top_groups: usize,
}

/// What an export must state of a model, though it does not change the cost.
#[derive(Clone, Debug, Default)]
pub struct ModelDetails {
    pub max_positions: usize,
    pub norm_epsilon: f32,
    /// None if the positions are learned.
    pub rotary_base: Option<f64>,
    pub has_qkv_bias: bool,
    /// Whether the other projections have biases too.
    pub has_biases: bool,
    pub attention_dropout: f32,
    pub residual_dropout: f32,
    /// Whether a router's scores are sigmoids, with a bias that counts only for the choice.
    pub routes_by_sigmoid: bool,
    /// Whether a token's gates are scaled to add up to 1.
    pub normalises_gates: bool,
    pub gate_scale: f32,
    /// The model's other features that change its results, in words.
    pub other_features: Vec<&'static str>,
}

impl Architecture {
    /// The width of a query, of a key, and of a value, each over all its heads.
    pub fn attention_widths(&self) -> [usize; 3] {
        match self.latent {
            Some(latent) => {
                let keys = self.heads * (latent.plain_width + latent.rotary_width);
                [keys, keys, self.heads * latent.value_width]
            }
            None => [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_width),
        }
    }

    /// The width of attention's result.
    pub fn attended_width(&self) -> usize {
        self.heads * self.latent.map_or(self.head_width, |latent| latent.value_width)
    }

    /// The heads that have keys and values of their own in training.
    pub fn key_heads(&self) -> usize {
        if self.latent.is_some() { self.heads } else { self.kv_heads }
    }

    /// Its experts, if any layer is routed.
    pub fn experts(&self) -> Option<MixtureSizes> {
        self.mixture.filter(|_| self.layers.iter().any(|layer| layer.is_routed))
    }
}
