//! The sizes of real models, at which an index may overflow: long sequences, and a tensor of over 2^31 elements.

use anyhow::Result;
use shardwright::Device;
use shardwright::ir::{Binary, Mask, Optimizer, Reduction, Unary};

use crate::Scale;
use crate::catalogue::Built;
use crate::checks::Checks;
use crate::kernels::{Draft, difference};
use crate::machine::narrow_type;

/// The last rows of the huge tensor, which are all that the CPU computes.
const TAIL: usize = 4;

fn attention(d: &mut Draft, tokens: usize, width: usize, mask: Mask) -> Built {
    // Large queries make each attend to few keys, so that the result does not average out.
    let q = d.of(d.dtype, &[1, tokens, 2, width], -8.0..8.0);
    let [k, v] = [0; 2].map(|_| d.floats(&[1, tokens, 1, width]));
    Ok(vec![d.b.attention([q, k, v], None, mask, (width as f32).sqrt().recip())?])
}

fn decoding(d: &mut Draft, keys: usize) -> Built {
    let q = d.of(d.dtype, &[2, 1, 8, 128], -8.0..8.0);
    let [k, v] = [0; 2].map(|_| d.floats(&[2, keys, 2, 128]));
    let positions = d.indices(&[2, 1], keys as i32 - 9..keys as i32);
    Ok(vec![d.b.attention([q, k, v], Some(positions), Mask::Causal, 0.09)?])
}

/// Each row has 2^15 elements, and goes through one op of each kind on its own.
fn huge(d: &mut Draft, rows: usize) -> Built {
    let (mut starts, row) = (d.floats(&[rows, 1, 1, 1]), d.floats(&[1, 64, 4, 128]));
    let (gain, weight) = (d.positive(&[128]), d.of(d.dtype, &[128, 128], -0.1..0.1));
    if d.device == Device::Cpu {
        starts = d.b.slice(starts, 0, rows - TAIL..rows)?;
    }
    let rows = if d.device == Device::Cpu { TAIL } else { rows };
    let mut x = d.b.binary(Binary::Add, starts, row)?;
    x = d.b.unary(Unary::Silu, x)?;
    x = d.b.rms_norm(x, gain, 0.01)?;
    x = d.b.linear(x, weight, None)?;
    x = d.b.attention([x, x, x], None, Mask::Causal, 0.09)?;
    x = d.b.transpose(x, &[0, 3, 2, 1])?;
    x = d.b.softmax(x, 3)?;
    let largest = d.b.reduce(Reduction::Max, x, &[3], false)?;
    [x, largest].into_iter().map(|value| d.b.slice(value, 0, rows - TAIL..rows)).collect()
}

pub(crate) fn check(scale: Scale, checks: &mut Checks) -> Result<()> {
    let dtype = narrow_type()?;
    let [trained, long, cached, rows] = match scale {
        Scale::Full => [4096, 16_384, 131_072, 65_600],
        Scale::Small => [4096, 16_384, 131_072, 16_400],
        Scale::Tiny => [70, 200, 1000, 6],
    };
    let mut run = |name: String, optimizer: Option<Optimizer>, build: &dyn Fn(&mut Draft) -> Built| {
        checks.run(&name, || Ok(format!("{dtype} {:.0e}", difference(build, dtype, optimizer)?)));
    };
    for width in [64, 128, 256] {
        let name = format!("attention's gradients at {trained} tokens, {width} wide");
        run(name, Some(Optimizer::Sgd), &|d| attention(d, trained, width, Mask::Causal));
    }
    run(format!("attention at {long} tokens"), None, &|d| attention(d, long, 128, Mask::Causal));
    run(format!("a window at {long} tokens"), None, &|d| attention(d, long, 64, Mask::Window(long / 4)));
    run(format!("decoding after {cached} tokens"), None, &|d| decoding(d, cached));
    run(format!("a tensor of {} elements", rows << 15), None, &|d| huge(d, rows));
    Ok(())
}
