//! A layer's projections, which give its weights and its FLOPs.

use shardwright_ir::{Architecture, LayerKind};

use crate::Job;
use crate::engine::Piece;

/// How tensor parallelism splits a projection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Split {
    Columns,
    Rows,
    /// Every rank has all of it, and applies it to its own tokens.
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub inputs: usize,
    pub outputs: usize,
    pub(crate) split: Split,
    pub(crate) piece: Piece,
}

impl Projection {
    /// One rank's inputs and outputs.
    pub fn shard(&self, ranks: usize) -> [usize; 2] {
        match self.split {
            Split::Columns => [self.inputs, self.outputs.div_ceil(ranks)],
            Split::Rows => [self.inputs.div_ceil(ranks), self.outputs],
            Split::None => [self.inputs, self.outputs],
        }
    }

    pub fn elements(&self, ranks: usize) -> f64 {
        let [inputs, outputs] = self.shard(ranks);
        inputs as f64 * outputs as f64
    }
}

pub fn of_attention(model: &Architecture) -> Vec<Projection> {
    let [queries, keys, values] = model.attention_widths();
    let from = |inputs, outputs, split, piece| Projection { inputs, outputs, split, piece };
    let mut projections = vec![from(model.attended_width(), model.hidden, Split::Rows, Piece::Rest)];
    let Some(latent) = model.latent else {
        projections.push(from(model.hidden, queries + keys + values, Split::Columns, Piece::Rest));
        return projections;
    };
    let expanded = model.heads * (latent.plain_width + latent.value_width);
    projections.extend(latent.query_rank.map(|rank| from(model.hidden, rank, Split::None, Piece::Rest)));
    projections.extend([
        from(latent.query_rank.unwrap_or(model.hidden), queries, Split::Columns, Piece::LatentExpansion),
        from(model.hidden, latent.rank + latent.rotary_width, Split::None, Piece::Rest),
        from(latent.rank, expanded, Split::Columns, Piece::LatentExpansion),
    ]);
    projections
}

/// The gate and up projections as one, and the down projection.
pub fn of_mlp(model: &Architecture, inner: usize) -> [Projection; 2] {
    let outputs = if model.is_gated { 2 * inner } else { inner };
    [
        Projection { inputs: model.hidden, outputs, split: Split::Columns, piece: Piece::UpProjection },
        Projection { inputs: inner, outputs: model.hidden, split: Split::Rows, piece: Piece::Rest },
    ]
}

/// The keys that a query sees on average, under the causal mask and any window.
pub fn mean_keys(seq: usize, window: Option<usize>) -> f64 {
    let most = window.map_or(seq, |window| window.min(seq)) as f64;
    most - most * (most - 1.0) / (2.0 * seq as f64)
}

/// Those of one layer's forward pass.
pub(crate) fn multiply_adds_per_token(job: &Job, layer: LayerKind) -> f64 {
    let model = &job.model;
    let of_all = |projections: &[Projection]| projections.iter().map(|one| one.elements(1)).sum::<f64>();
    let mlp = match model.mixture.filter(|_| layer.is_routed) {
        Some(mixture) => {
            let active = mixture.top * mixture.inner + mixture.shared_inner;
            of_all(&of_mlp(model, active)) + (mixture.experts * model.hidden) as f64
        }
        None => of_all(&of_mlp(model, model.inner)),
    };
    let scores = mean_keys(job.seq, layer.window) * (model.attention_widths()[0] + model.attended_width()) as f64;
    of_all(&of_attention(model)) + scores + mlp
}
