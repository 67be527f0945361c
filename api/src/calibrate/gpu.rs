//! The rates of this machine's GPUs, and of the links between them.
//!
//! Starting a run and waiting for it take longer than a small kernel. So a link's time is what more links add.

use shardwright_comm::Cluster;
use shardwright_ir::{self as ir, Builder, DType, Mask, Unary, ValueId};

use super::Probe;
use crate::{Error, machine};

/// A probe grows until a link takes so long, or it has this side.
const LONG_ENOUGH: f64 = 2e-3;
const SIDES: [usize; 4] = [64, 256, 2048, 8192];
const HEAD: usize = 128;

type Link<'a> = &'a dyn Fn(&mut Builder, ValueId, usize) -> Result<ValueId, ir::Error>;

pub(super) fn measure(ranks: Option<usize>) -> Result<Cluster, Error> {
    let gpus = machine::gpus(ranks)?;
    let cluster = machine::gpu_cluster(&gpus, "", "")?;
    let seconds = |(dtype, shape): (DType, &[usize]), links: usize, reduced: bool, link: Link<'_>| {
        let chain = |links: usize| {
            let probe = Probe { cluster: cluster.clone(), dtype, shape: shape.to_vec(), links, reduced };
            Ok::<_, Error>(links as f64 * probe.seconds(link)?)
        };
        for links in [links, 2 * links, 4 * links] {
            let (short, long) = (chain(1)?, chain(1 + links)?);
            if long > short {
                return Ok((long - short) / links as f64);
            }
        }
        Err(Error::failed("the GPUs' timings are too uneven to measure").help("try again when they are idle"))
    };
    // The work and the seconds of the largest probe. Small ones are repeated more.
    let grown = |probe: &dyn Fn(usize, usize) -> Result<(usize, f64), Error>| {
        let mut last = (0, 0.0);
        for side in SIDES {
            if last.1 * gpus.ranks as f64 >= LONG_ENOUGH || (64 * side * side) as u64 > gpus.memory_per_rank {
                break;
            }
            last = probe(side, if side < SIDES[2] { 4 } else { 48 })?;
        }
        Ok::<_, Error>((last.0 as f64, last.1))
    };
    let rate =
        |probe: &dyn Fn(usize, usize) -> Result<(usize, f64), Error>| grown(probe).map(|(work, time)| work / time);

    let negate: Link<'_> = &|b, x, _| b.unary(Unary::Neg, x);
    let launch = seconds((DType::F32, &[16]), 200, false, negate)?;
    let memory =
        rate(&|side, links| Ok((8 * side * side, seconds((DType::F32, &[side, side]), links, false, negate)?)))?;
    let matmul = |dtype: DType| {
        // All links share one weight, so that a long chain fits.
        let weight = std::cell::Cell::new(None);
        let link: Link<'_> = &|b, x, index| {
            let side = b.ty(x).sizes()[1].bound();
            let own =
                weight.get().filter(|_| index > 0).map_or_else(|| b.parameter("weight", dtype, [side, side]), Ok)?;
            weight.set(Some(own));
            b.linear(x, own, None)
        };
        rate(&|side, links| Ok((2 * side * side * side, seconds((dtype, &[side, side]), links.min(12), false, link)?)))
    };
    // Every GPU that CUDA 12 drives has f16, and it is as fast as bf16.
    let (narrow, wide) = (matmul(DType::F16)?, matmul(DType::F32)?);
    let attention = rate(&|side, links| {
        let (heads, link): (_, Link<'_>) = (side.div_ceil(512), &|b, x, _| b.attention([x; 3], None, Mask::None, 0.1));
        Ok((4 * side * side * heads * HEAD, seconds((DType::F16, &[1, side, heads, HEAD]), links.min(4), false, link)?))
    })?;
    let device = format!(
        "launch = '{launch:.3e} s'\nmemory_bandwidth = '{memory:.3e} B/s'\nmemory_efficiency = 1.0\n\
         matmul_flops = '{narrow:.3e} FLOP/s'\nf32_flops = '{wide:.3e} FLOP/s'\ncompute_efficiency = 1.0\n\
                  native_attention = {:.2e}",
        (attention / narrow).min(1.0)
    );
    if gpus.ranks == 1 {
        return machine::gpu_cluster(&gpus, &device, "");
    }

    // A link of these chains is the op, a copy that defers its result, and the all-reduce.
    let latency = (seconds((DType::F32, &[16]), 50, true, negate)? - 2.0 * launch).max(launch);
    let (bytes, time) =
        grown(&|side, links| Ok((4 * side * side, seconds((DType::F32, &[side, side]), links, true, negate)?)))?;
    let share = 2.0 * (gpus.ranks - 1) as f64 / gpus.ranks as f64;
    let bandwidth = share * bytes / (time - 4.0 * bytes / memory - latency).max(time / 10.0);
    let link = format!(
        "latency = '{latency:.3e} s'\nhop_latency = '0 s'\nbandwidth = '{bandwidth:.3e} B/s'\nefficiency = 1.0\n\
         pair_efficiency = 1.0\nin_switch_efficiency = 0.0"
    );
    machine::gpu_cluster(&gpus, &device, &link)
}
