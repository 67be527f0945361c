//! What a training plan chose for each layer: what it computes again, and each weight's ZeRO stage.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_ir::layer_of;

use super::svg::{Colour, Svg, clip, legend, note};
use crate::TrainingReport;
use crate::explain::names::within_layer;

const MOST_ROWS: usize = 16;
const LEFT: f64 = 196.0;
const RIGHT: f64 = 600.0;
const ROW: f64 = 16.0;
/// Each choice, with stages and then modes in the order in which they save more memory.
const CHOICES: [(&str, Colour); 7] = [
    ("ZeRO 0", Colour::Hue(100)),
    ("ZeRO 1", Colour::Hue(140)),
    ("ZeRO 2", Colour::TEAL),
    ("ZeRO 3", Colour::BLUE),
    ("no recompute", Colour::Grey),
    ("selective recompute", Colour::AMBER),
    ("full recompute", Colour::VIOLET),
];

/// A layer's prefix and number, or none for a weight outside the layers.
type Layer<'a> = Option<(&'a str, usize)>;

pub(super) fn section(training: &TrainingReport) -> String {
    let mode = |mode: &str| 4 + ["none", "selective"].iter().position(|&known| known == mode).unwrap_or(2);
    let modes = training.recompute.iter().map(|(path, own)| (path, "recompute", mode(own)));
    let stages = training.zero.iter().map(|(path, &stage)| {
        let name = Some(within_layer(path)).filter(|name| !name.is_empty()).unwrap_or("weight");
        (path, name, usize::from(stage.min(3)))
    });
    // Recompute comes first, then the layers' weights, and then the others.
    let mut rows: BTreeMap<(bool, bool, &str), BTreeMap<Layer<'_>, usize>> = BTreeMap::new();
    for (path, name, choice) in modes.chain(stages) {
        let layer = layer_of(path).map(|(prefix, number, _)| (prefix, number));
        rows.entry((choice < 4, layer.is_none(), name)).or_default().insert(layer, choice);
    }
    let layers = Vec::from_iter(rows.values().flat_map(BTreeMap::keys).flatten().copied().collect::<BTreeSet<_>>());
    let x = |place: usize| LEFT + (RIGHT - LEFT) * place as f64 / layers.len().max(1) as f64;

    let mut svg = Svg::default();
    svg.text("faint end", (LEFT - 8.0, 7.0), if layers.is_empty() { "" } else { "layer" });
    for (place, layer) in layers.iter().enumerate().step_by(layers.len().div_ceil(8).max(1)) {
        svg.text("faint middle", (x(place).midpoint(x(place + 1)), 7.0), &layer.1.to_string());
    }
    for (line, (&(_, _, name), cells)) in rows.iter().take(MOST_ROWS).enumerate() {
        let y = 17.0 + line as f64 * ROW;
        svg.text("small end", (LEFT - 8.0, y + 7.0), &clip(name.strip_suffix(".weight").unwrap_or(name), 30));
        let mut draw = |choice: usize, from: f64, to: f64, place: String| {
            let tip = format!("{name}{place}: {}", CHOICES[choice].0);
            svg.rect("strong", CHOICES[choice].1, [from, y, to - from, ROW - 2.0], &tip);
        };
        cells.get(&None).into_iter().for_each(|&choice| draw(choice, LEFT, RIGHT, String::new()));
        let (choices, mut start) = (Vec::from_iter(layers.iter().map(|&layer| cells.get(&Some(layer)))), 0);
        for run in choices.chunk_by(|a, b| a == b) {
            let (first, last) = (layers[start].1, layers[start + run.len() - 1].1);
            let place = if run.len() > 1 { format!(" in layers {first}-{last}") } else { format!(" in layer {first}") };
            if let Some(&choice) = run[0] {
                draw(choice, x(start), x(start + run.len()), place);
            }
            start += run.len();
        }
    }
    let used: BTreeSet<usize> = rows.values().flat_map(BTreeMap::values).copied().collect();
    let rest = (rows.len() > MOST_ROWS).then(|| note(&format!("and {} more weights", rows.len() - MOST_ROWS)));
    svg.finish(RIGHT, 17.0 + rows.len().min(MOST_ROWS) as f64 * ROW)
        + &rest.unwrap_or_default()
        + &legend(used.into_iter().map(|choice| (CHOICES[choice].1, CHOICES[choice].0.to_owned())), "strong")
}
