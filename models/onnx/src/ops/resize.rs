//! Resizing, a dim at a time: a gather for the nearest element, or two and a blend of them.

use shardwright_base::{Result, ensure};
use shardwright_ir::Binary::{Add, Mul};
use shardwright_ir::ValueId;

use super::Takes::{Float, Ints, OneOf, Text};
use super::{Call, Rule, dims, lengths, op};

const COORDINATES: &str = "coordinate_transformation_mode";
const SPACINGS: &[&str] = &["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"];

pub(super) const RULES: &[Rule] = &[op("Resize", 11, 4, resize)
    .takes(&[
        ("mode", Text(&["nearest", "linear"])),
        (COORDINATES, Text(SPACINGS)),
        ("nearest_mode", Text(&["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])),
        ("axes", Ints),
        ("antialias", OneOf(&[0])),
        ("exclude_outside", OneOf(&[0])),
        ("keep_aspect_ratio_policy", Text(&["stretch"])),
        // These two, and the input `roi`, bear only on modes that are refused.
        ("cubic_coeff_a", Float),
        ("extrapolation_value", Float),
    ])
    .knowing(&[2, 3])
    .in_f32()];

fn resize(c: &Call<'_>) -> Result<ValueId> {
    let (mut x, shape) = (c.x()?, c.shape(c.x()?));
    let dims = c.ints("axes").map_or(Ok((0..shape.len()).collect()), |axes| dims(axes, shape.len()))?;
    let scales = c.fixed(2)?.map(|scales| scales.tensor().to_f32()).unwrap_or_default();
    let sizes = lengths(&c.fixed_ints(3)?.unwrap_or_default())?;
    let one_list = scales.len().min(sizes.len()) == 0 && scales.len().max(sizes.len()) == dims.len();
    ensure!(one_list, "it needs either a scale or a size for each of {} dims", dims.len());
    ensure!(scales.iter().all(|&scale| scale > 0.0) && !shape.contains(&0), "its scales and dims must be above zero");
    let length =
        |at: usize| scales.get(at).map_or_else(|| sizes[at], |scale| (shape[dims[at]] as f32 * scale) as usize);
    // As in onnxruntime and PyTorch, scales that change no dim change nothing.
    if (0..dims.len()).all(|at| length(at) == shape[dims[at]]) {
        return Ok(x);
    }
    for (at, &dim) in dims.iter().enumerate() {
        let (from, to) = (shape[dim] as f64, length(at));
        let scale = scales.get(at).map_or(to as f64 / from, |&scale| f64::from(scale));
        // A scale is only as exact as f32, so 8 / 1.6 must come to 5.
        let over = |x: f64| if scales.is_empty() { x / scale } else { f64::from((x / scale) as f32) };
        if scale != 1.0 {
            x = resized(c, x, dim, to, |index| source(c.text(COORDINATES), index, [from, to as f64, scale], over))?;
        }
    }
    Ok(x)
}

/// Where in the input an index of the output lies. `over` divides by the scale.
fn source(mode: &str, index: f64, [from, to, scale]: [f64; 3], over: impl Fn(f64) -> f64) -> f64 {
    let centred = over(index + 0.5) - 0.5;
    match mode {
        "asymmetric" => over(index),
        "align_corners" | "pytorch_half_pixel" if to <= 1.0 => 0.0,
        "align_corners" => index * (from - 1.0) / (to - 1.0),
        "half_pixel_symmetric" => centred + from / 2.0 * (1.0 - to / (scale * from)),
        _ => centred,
    }
}

fn resized(c: &Call<'_>, x: ValueId, dim: usize, to: usize, source: impl Fn(f64) -> f64) -> Result<ValueId> {
    let shape = c.shape(x);
    // A place that is a whole or a half but for rounding must fall as the exact one would.
    let place = |index: f64| ((source(index) * 1e9).round() / 1e9).clamp(0.0, shape[dim] as f64 - 1.0);
    let taken = |round: fn(f64) -> f64| c.gather(x, c.list(to, |index| round(place(index as f64)) as i64)?, dim);
    if c.text("mode") == "nearest" {
        return taken(match c.text("nearest_mode") {
            "floor" => f64::floor,
            "ceil" => f64::ceil,
            "round_prefer_ceil" => f64::round,
            _ => |place| (place - 0.5).ceil(),
        });
    }
    ensure!(c.dtype(x).is_float(), "only the mode `nearest` takes integers");
    let term = |round, share: fn(f64) -> f64| {
        let shares = c.float_list(to, |index| share(place(index as f64).fract()) as f32)?;
        c.binary(Mul, taken(round)?, c.along(shares, dim, shape.len())?)
    };
    c.binary(Add, term(f64::floor, |past| 1.0 - past)?, term(f64::ceil, |past| past)?)
}
