//! The cost models: cases worked by hand on clusters of round numbers, and properties of the presets.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use shardwright_comm::{Cluster, Kernel};
use shardwright_ir::Collective::{self, AllGather, AllReduce, AllToAll, Permute, ReduceScatter};
use shardwright_ir::DType;

/// Four devices a node. The link carries 100 GB/s (50 for a pair) and the network 10 GB/s a device.
/// A collective starts in 5 us, and a hop takes 1 us on the link and 10 us on the network.
const ROUND: &str = include_str!("fixtures/cluster-v1.toml");
const ROUND_CPU: &str = include_str!("fixtures/cpu-v1.toml");
const GB: u64 = 1_000_000_000;

const PRESETS: [&str; 6] = ["a100-40g", "a100-80g", "h100", "h200", "b200", "pcie"];

static CLUSTERS: LazyLock<Vec<Cluster>> = LazyLock::new(|| {
    let cpus = [Cluster::cpu(2, GB), Cluster::from_toml(ROUND_CPU)];
    PRESETS.map(Cluster::preset).into_iter().chain(cpus).map(Result::unwrap).collect()
});

fn micros(cluster: &Cluster, kind: Collective, bytes: u64, ranks: impl IntoIterator<Item = usize>) -> f64 {
    1e6 * cluster.collective_seconds(kind, bytes, cluster.span(ranks))
}

fn matmul(dtype: DType, dims: [u64; 4]) -> Kernel {
    let ([batch, m, n, k], size) = (dims.map(|dim| dim as f64), dtype.bytes() as f64);
    let mut kernel = Kernel::new(dtype, 2.0 * batch * m * n * k, size * batch * (m * k + k * n + m * n));
    (kernel.matmul, kernel.streamed_bytes) = (Some(dims), size * batch * k * n);
    kernel
}

#[track_caller]
fn assert_near(actual: f64, expected: f64) {
    assert!((actual / expected - 1.0).abs() < 1e-9, "{actual} is not {expected}");
}

#[test]
fn a_span_knows_only_how_the_ranks_are_spread() {
    let cluster = Cluster::preset("h100:64").unwrap();
    assert_eq!(cluster.span([0, 1, 8, 9]), cluster.span([63, 20, 56, 17, 63]));
    assert_ne!(cluster.span(0..6), cluster.span(6..12));
    assert_ne!(cluster.span(5..11), cluster.span(6..12));
    for &kind in Collective::ALL {
        assert_eq!((micros(&cluster, kind, GB, [5]), micros(&cluster, kind, GB, [])), (0.0, 0.0));
    }
}

#[test]
fn collectives_on_one_node() {
    let cluster = Cluster::from_toml(ROUND).unwrap();
    assert_near(micros(&cluster, AllGather, GB, 0..4), 5.0 + 3.0 + 7500.0);
    assert_near(micros(&cluster, ReduceScatter, GB, 4..8), 5.0 + 3.0 + 7500.0);
    assert_near(micros(&cluster, AllReduce, GB, 0..4), 5.0 + 6.0 + 15_000.0);
    assert_near(micros(&cluster, AllReduce, GB, 0..2), 5.0 + 2.0 + 20_000.0);
    assert_near(micros(&cluster, AllToAll, GB, 0..4), 5.0 + 1.0 + 2.0 / 3.0 + 7500.0);
    assert_near(micros(&cluster, Permute, GB, 0..4), 5.0 + 1.0 + 10_000.0);
}

#[test]
fn a_group_gets_its_own_share_of_the_network() {
    let cluster = Cluster::from_toml(ROUND).unwrap();
    assert_near(micros(&cluster, AllGather, GB, 0..8), 5.0 + 6.0 + 10.0 + 87_500.0 / 4.0);
    assert_near(micros(&cluster, AllGather, GB, [0, 1, 4, 5]), 5.0 + 2.0 + 10.0 + 75_000.0 / 2.0);
    assert_near(micros(&cluster, AllGather, GB, [0, 4]), 5.0 + 10.0 + 50_000.0);
    // The node with one rank has one NIC, and the whole ring passes through it.
    assert_near(micros(&cluster, AllGather, GB, 0..5), 5.0 + 3.0 + 10.0 + 80_000.0);
    assert_near(micros(&cluster, AllToAll, GB, 0..8), 5.0 + 10.0 + 2.0 + 50_000.0);
    assert_near(micros(&cluster, Permute, GB, 0..8), 5.0 + 10.0 + 100_000.0);
}

#[test]
fn trees_win_on_latency_and_rings_on_bandwidth() {
    let cluster = Cluster::from_toml(ROUND).unwrap();
    let one_a_node = || (0..256).step_by(4);
    assert_near(micros(&cluster, AllReduce, 0, 0..256), 5.0 + 2.0 * (3.0 + 6.0 * 10.0));
    assert_near(micros(&cluster, AllReduce, GB, 0..256), 5.0 + 2.0 * (192.0 + 630.0 + 25_000.0 * 255.0 / 256.0));
    assert_near(micros(&cluster, AllGather, 0, one_a_node()), 5.0 + 6.0 * 10.0 + 64.0 * 2.8);
    assert_near(micros(&cluster, AllGather, GB, one_a_node()), 5.0 + 630.0 + 100_000.0 * 63.0 / 64.0);
    // Two nodes swap the buffer once, where a ring would send it 1.75 times.
    assert_near(micros(&cluster, AllReduce, GB, 0..8), 5.0 + 2.0 * (3.0 + 10.0) + 25_000.0 / 0.92);
}

#[test]
fn the_switch_takes_only_large_all_reduces() {
    let cluster =
        Cluster::from_toml(&ROUND.replace("in_switch_efficiency = 0.0", "in_switch_efficiency = 0.5")).unwrap();
    assert_near(micros(&cluster, AllReduce, GB, 0..4), 5.0 + 20.0 + 12_500.0);
    assert_near(micros(&cluster, AllReduce, 0, 0..4), 5.0 + 6.0);
    assert_near(micros(&cluster, AllGather, GB, 0..4), 5.0 + 3.0 + 7500.0);
}

#[test]
fn a_ramp_adds_the_geometric_mean_of_latency_and_work() {
    let cluster = Cluster::from_toml(&ROUND.replace("ramp = 0.0", "ramp = 0.5")).unwrap();
    assert_near(micros(&cluster, Permute, 2_400_000, 0..4), 6.0 + 24.0 + 0.5 * 12.0);
    assert_near(micros(&cluster, Permute, 600_000, [0, 4]), 15.0 + 60.0 + 0.5 * 30.0);
    assert_near(1e6 * cluster.kernel_seconds(&Kernel::new(DType::F32, 8e7, 0.0)), 2.0 + 8.0 + 0.5 * 4.0);
}

#[test]
fn gpu_kernels_run_on_the_units_that_suit_them() {
    let cluster = Cluster::from_toml(ROUND).unwrap();
    let micros = |dtype, flops, bytes, matmul, matrix_units| {
        let mut kernel = Kernel::new(dtype, flops, bytes);
        (kernel.matmul, kernel.matrix_units) = (matmul, matrix_units);
        1e6 * cluster.kernel_seconds(&kernel) - 2.0
    };
    assert_near(micros(DType::Bf16, 0.0, 8e8, None, false), 1000.0);
    assert_near(micros(DType::Bf16, 1e10, 0.0, None, false), 1000.0);
    assert_near(micros(DType::Bf16, 1e10, 8e8, None, false), 1000.0 * 2f64.sqrt().sqrt());
    assert_near(micros(DType::Bf16, 1e10, 0.0, None, true), 400.0);
    assert_near(
        micros(DType::Bf16, 1e10, 0.0, Some([1, 1600, 3125, 1000]), false),
        2.0 * 1600.0 * 3136.0 * 1008.0 / 1e8,
    );
    assert_near(micros(DType::F32, 1e10, 0.0, Some([1, 1600, 3125, 1000]), false), 1000.0);
}

#[test]
fn cpu_ranks_share_memory_but_not_caches() {
    let two = Cluster::from_toml(ROUND_CPU).unwrap();
    let mut kernel = Kernel::new(DType::F32, 0.0, 3e6);
    kernel.streamed_bytes = 2e6;
    assert_near(1e6 * two.with_devices(1).unwrap().kernel_seconds(&kernel), 0.2 + 200.0 + 20.0);
    assert_near(1e6 * two.kernel_seconds(&kernel), 0.2 + 250.0 + 20.0);
    assert_near(1e6 * two.kernel_seconds(&Kernel::new(DType::F32, 1e6, 0.0)), 0.2 + 200.0);
    assert_near(micros(&two, AllReduce, 4000, 0..2), 0.7 + 1.0);
}

#[test]
fn decode_waits_for_memory_and_prefill_for_arithmetic() {
    let datasheets =
        [(1555e9, 312e12), (2039e9, 312e12), (3350e9, 989e12), (4800e9, 989e12), (7700e9, 2250e12), (1792e9, 468e12)];
    for (cluster, (bandwidth, flops)) in CLUSTERS.iter().zip(datasheets) {
        let [decode, prefill] = [1, 8192].map(|m| matmul(DType::Bf16, [1, m, 28_672, 8192]));
        let reached = decode.bytes / cluster.kernel_seconds(&decode) / bandwidth;
        assert!((0.7..0.95).contains(&reached), "{cluster} decodes at {reached} of its bandwidth");
        let reached = prefill.flops / cluster.kernel_seconds(&prefill) / flops;
        assert!((0.7..0.95).contains(&reached), "{cluster} prefills at {reached} of its FLOP/s");
    }
}

#[test]
fn thousands_of_gpus_stay_near_the_network_rate() {
    let cluster = Cluster::preset("h100:16384").unwrap();
    for devices in [4096, 16_384] {
        // A tree's latency grows with the logarithm; a ring's would be tens of milliseconds.
        assert!((100.0..500.0).contains(&micros(&cluster, AllReduce, 8, 0..devices)));
        for (stride, nic_gbytes) in [(1, 400.0), (8, 50.0)] {
            let bus_gbytes = 2.0 * 16e6 / micros(&cluster, AllReduce, 16 * GB, (0..devices).step_by(stride));
            assert!((0.7..1.0).contains(&(bus_gbytes / nic_gbytes)), "{devices} by {stride}: {bus_gbytes} GB/s");
        }
    }
}

/// Spread over every order of magnitude below `2^bits`.
fn size(bits: u32) -> impl Strategy<Value = u64> {
    (any::<u64>(), 64 - bits..64).prop_map(|(number, shift)| number >> shift)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn more_bytes_never_make_a_collective_faster(
        cluster in select(&CLUSTERS[..]),
        kind in select(Collective::ALL),
        (first, stride, ranks) in (0..8usize, 1..17usize, size(13)),
        (bytes, more) in (size(63), size(63)),
    ) {
        let span = cluster.span((first..).step_by(stride).take(2 + ranks as usize));
        let [before, after] = [bytes, bytes + more].map(|bytes| cluster.collective_seconds(kind, bytes, span));
        prop_assert!(0.0 < before && before <= after && after.is_finite(), "{} then {}", before, after);
    }

    #[test]
    fn an_all_reduce_never_costs_more_than_its_two_halves(
        cluster in select(&CLUSTERS[..]),
        (stride, ranks) in (1..17usize, size(13)),
        bytes in size(36),
    ) {
        let span = cluster.span((0..).step_by(stride).take(2 + ranks as usize));
        let time = |kind| cluster.collective_seconds(kind, bytes, span);
        prop_assert!(time(AllReduce) <= time(ReduceScatter) + time(AllGather));
    }

    #[test]
    fn more_work_never_makes_a_kernel_faster(
        cluster in select(&CLUSTERS[..]),
        dtype in select(&[DType::F32, DType::Bf16][..]),
        dims in [size(12), size(40), size(40), size(40)],
        (axis, more) in (0..4usize, size(20)),
    ) {
        let kernel = matmul(dtype, dims);
        let before = cluster.kernel_seconds(&kernel);
        let mut larger = dims;
        larger[axis] += more;
        let mut changed = [matmul(dtype, larger), kernel, kernel, kernel];
        changed[1].bytes += more as f64;
        changed[2].streamed_bytes += more as f64;
        changed[3].flops += more as f64;
        for after in changed.map(|kernel| cluster.kernel_seconds(&kernel)) {
            prop_assert!(0.0 < before && before <= after && after.is_finite(), "{} then {}", before, after);
        }
    }
}
