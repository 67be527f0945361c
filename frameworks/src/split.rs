//! How the layers are dealt out to the chunks of a pipeline.

use crate::Job;

/// Layers that divide evenly are split so, unless that makes the slowest stage this many times slower. It is what the frameworks
/// do by default, and a smaller gain is within the error of the prediction.
const PRICE_OF_AN_EVEN_SPLIT: f64 = 1.05;

/// The layers of each chunk. The last stage also has the head, and so gets fewer.
pub(crate) fn chunks(job: &Job, stages: usize, virtual_stages: usize) -> Vec<usize> {
    let layers = job.model.layers.len();
    let count = stages * virtual_stages;
    let head = head_in_layers(job);
    let load = |stage: usize, layers: usize| layers as f64 + if stage + 1 == stages { head } else { 0.0 };

    // Only the chunks with the embedding and with the head may have no layer.
    let least =
        |stage: usize| virtual_stages.saturating_sub(usize::from(stage == 0) + usize::from(stage + 1 == stages));
    let mut of_stage: Vec<usize> = (0..stages).map(least).collect();
    let Some(spare) = layers.checked_sub(of_stage.iter().sum()) else {
        return (0..count).map(|chunk| usize::from(chunk < layers)).collect();
    };
    for _ in 0..spare {
        // Of equals, a later stage has fewer micro-batches in flight.
        let lightest = (0..stages).rev().min_by(|&a, &b| load(a, of_stage[a]).total_cmp(&load(b, of_stage[b])));
        of_stage[lightest.unwrap_or(0)] += 1;
    }
    let slowest = (0..stages).map(|stage| load(stage, of_stage[stage])).fold(0.0, f64::max);
    if layers.is_multiple_of(count) && load(stages - 1, layers / stages) <= PRICE_OF_AN_EVEN_SPLIT * slowest {
        return vec![layers / count; count];
    }
    let of_chunk = |chunk: usize| {
        let stage = chunk % stages;
        let round = chunk / stages;
        // The shorter chunks of the first stage come first, and those of any other come last.
        let turn = if stage == 0 { virtual_stages - 1 - round } else { round };
        of_stage[stage] / virtual_stages + usize::from(turn < of_stage[stage] % virtual_stages)
    };
    (0..count).map(of_chunk).collect()
}

/// The FLOPs of the head over those of the last layer.
fn head_in_layers(job: &Job) -> f64 {
    let model = &job.model;
    let last = model.layers.last().copied().unwrap_or_default();
    (model.vocabulary * model.hidden) as f64 / crate::projections::multiply_adds_per_token(job, last)
}
