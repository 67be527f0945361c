//! Presets, CPU clusters and cluster files.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use shardwright_comm::{Cluster, CpuMeasurements};

const GPU_V1: &str = include_str!("fixtures/cluster-v1.toml");
const GPU_V2: &str = include_str!("fixtures/cluster-v2.toml");
const CPU_V1: &str = include_str!("fixtures/cpu-v1.toml");

fn read(text: &str) -> Cluster {
    Cluster::from_toml(text).unwrap_or_else(|error| panic!("{text}\n{error}"))
}

fn preset(spec: &str) -> Cluster {
    Cluster::preset(spec).unwrap()
}

fn measurements() -> CpuMeasurements {
    let mut measured = CpuMeasurements::default();
    (measured.ranks, measured.memory_per_rank) = (2, 4 << 30);
    (measured.matmul_flops, measured.other_flops) = (100.001e9, 5e9);
    (measured.memory_bandwidth, measured.total_memory_bandwidth, measured.cache_bandwidth) = (10e9, 16e9, 50e9);
    (measured.launch_seconds, measured.collective_seconds, measured.link_bandwidth) = (0.2e-6, 0.7e-6, 4e9);
    measured
}

#[test]
fn presets_take_any_count_and_round_trip() {
    for (spec, shown, gib) in [
        ("a100-40g:3", "3 x A100-40G", 40),
        ("A100-80GB:6", "6 x A100-80G", 80),
        ("h100", "8 x H100", 80),
        (" H200 : 12 ", "12 x H200", 141),
        ("b200:1048576", "1048576 x B200", 180),
        ("pcie:1", "1 x RTX PRO 6000", 96),
    ] {
        let cluster = preset(spec);
        assert_eq!((cluster.to_string().as_str(), cluster.memory(), cluster.devices_per_node()), (shown, gib << 30, 8));
        assert_eq!(read(&cluster.to_toml()), cluster);
    }
}

#[test]
fn version_1_files_are_read_and_written_unchanged() {
    for fixture in [GPU_V1, CPU_V1] {
        assert_eq!(read(fixture).to_toml().lines().collect::<Vec<_>>(), fixture.lines().skip(1).collect::<Vec<_>>());
    }
    assert_eq!(read(CPU_V1), Cluster::measured_cpu(&measurements()).unwrap());
}

#[test]
fn invisible_differences_make_none() {
    let saved_with = |ending: &str| GPU_V1.lines().collect::<Vec<_>>().join(ending);
    for text in [format!("\u{feff}{}", saved_with("\r\n")), saved_with("\r"), GPU_V1.replace(' ', "\u{a0}")] {
        assert_eq!(read(&text), read(GPU_V1));
    }
}

#[test]
fn every_spelling_of_a_value_means_the_same() {
    for (given, spellings) in [
        (
            "\"12.5 GB/s\"",
            &["'100 Gb/s'", "'100Gbps'", "'100 gbit/s'", "'0.1 Tb / s'", "'12500 MBps'", "'1.25e10 B/s'"][..],
        ),
        ("\"200 TFLOP/s\"", &["'200 TFLOPS'", "'0.2 pflops'", "'2e14 FLOP/s'"]),
        ("\"5 us\"", &["'5µs'", "'5 \u{3bc}s'", "'5000 ns'", "'0.005 ms'", "'5e-6 s'", "'5 usec'"]),
        ("\"48 GiB\"", &["'48g'", "'49152 MiB'", "'51539607552 B'"]),
        ("0.8", &["'80%'", "'0.8'"]),
        ("devices = 12", &["devices = '12'", "devices = 12.0", "nodes = 3", "nodes = 3\ndevices = 12"]),
        ("bandwidth_per_device = \"12.5 GB/s\"", &["bandwidth_per_node = '400 Gb/s'"]),
        ("version = 1\n", &[""]),
    ] {
        assert!(GPU_V1.contains(given), "{given}");
        for spelling in spellings {
            assert_eq!(read(&GPU_V1.replace(given, spelling)), read(GPU_V1), "{spelling}");
        }
    }
}

#[test]
fn a_file_changes_only_what_it_names() {
    assert_eq!(read("preset = 'h100:64'"), preset("h100:64"));
    assert_eq!(read("preset = 'h100'\nnetwork.bandwidth_per_node = '3.2 Tb/s'"), preset("h100"));
    let h200 = "preset = 'h100'\nnodes = 2\n[device]\nname = 'H200'\nmemory = '141 GiB'\nmemory_bandwidth = '4.8 TB/s'";
    assert_eq!(read(h200), preset("h200:16"));

    // A smaller node keeps a NIC for each GPU, and another kind of network keeps the rate.
    let small = read("preset = 'h100'\ndevices_per_node = 4\nnetwork.kind = 'EFA'");
    assert_eq!((small.devices(), small.devices_per_node()), (4, 4));
    assert!(small.to_toml().contains("bandwidth_per_device = \"50 GB/s\""));
    // Another kind of link takes the switch away with the old one.
    let pcie = read("preset = 'h100'\nlink.kind = 'pcie4'").to_toml();
    assert!(pcie.contains("\nbandwidth = \"32 GB/s\"") && pcie.contains("in_switch_efficiency = 0.0\n"), "{pcie}");
}

#[test]
fn the_files_in_the_manual_are_valid() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/clusters.md")).unwrap();
    let files = manual.split("```toml").skip(1).map(|block| read(block.split("```").next().unwrap()).to_string());
    assert_eq!(files.collect::<Vec<_>>(), ["32 x H100", "8 x RTX 4090", "2 CPU ranks"]);
}

#[test]
fn cpu_ranks_stay_on_one_machine() {
    let one = Cluster::cpu(1, 1000).unwrap();
    let many = one.with_devices(24).unwrap();
    assert_eq!((one.to_string(), many.to_string()), ("1 CPU rank".into(), "24 CPU ranks".into()));
    assert!(many.is_cpu() && !preset("h100").is_cpu());
    assert_eq!((many.devices_per_node(), read(&many.to_toml())), (24, many));
}

#[test]
fn only_one_rank_may_leave_its_link_unmeasured() {
    let mut measured = measurements();
    (measured.collective_seconds, measured.link_bandwidth) = (0.0, 0.0);
    assert!(Cluster::measured_cpu(&measured).unwrap_err().to_string().starts_with("the measured `link_bandwidth`"));
    measured.ranks = 1;
    assert_eq!(Cluster::measured_cpu(&measured).unwrap().devices(), 1);
    measured.matmul_flops = f64::NAN;
    assert!(Cluster::measured_cpu(&measured).unwrap_err().to_string().starts_with("the measured `matmul_flops`"));
}

#[test]
fn errors_name_the_cause_and_a_way_out() {
    let specs = [
        "h10",
        "a100:8",
        "h100x8",
        "tpu",
        "",
        "h100:",
        "h100:0",
        "h100:-8",
        "h100:1048577",
        "h100:99999999999999999999",
    ];
    let on_h100 = [
        "version = 3\nracks = 4",
        "version = 0",
        "device_per_node = 4",
        "memory = '80 GiB'",
        "device = 'h200'",
        "devices = 2.5",
        "devices = [8]",
        "devices = 12\nnodes = 2",
        "nodes = 1048576",
        "device.memroy = '80 GiB'",
        "device.memory = 80",
        "device.memory = 80 GiB",
        "device.memory = '0 GiB'",
        "device.memory = '1e30 GiB'",
        "device.matmul_flops = 989",
        "device.launch = '-1 us'",
        "device.compute_efficiency = 80",
        "device.ramp = nan",
        "device.kind = 'h100'",
        "device.kind = 'cpu'",
        "link.kind = 'nvlink'",
        "link.latency = 5",
        "link.bandwidth = '0 GB/s'",
        "link.bandwidth = '1,800 GB/s'",
        "link.bandwidth = '450 GB'",
        "[network]\nnodes = 4",
        "network.bandwidth = '400 Gb/s'",
        "network.bandwidth_per_node = 400",
        "network.bandwidth_per_node = '400 gb/s'",
        "network.bandwidth_per_node = '400 GB/S'",
        "network = { bandwidth_per_node = '400 Gb/s', bandwidth_per_device = '50 Gb/s' }",
    ];
    let gpu = "device = { memory = '24 GiB', memory_bandwidth = '1 TB/s', matmul_flops = '165 TFLOPS' }";
    let whole = [
        String::new(),
        "device.memory = '24 GiB'".into(),
        "device = { kind = 'cpu', memory = '1 GiB' }".into(),
        gpu.into(),
        format!("{gpu}\ndevices_per_node = 2\nlink.bandwidth = '32 GB/s'"),
        format!("{gpu}\ndevices_per_node = 1\nnodes = 2"),
        format!("{gpu}\ndevices_per_node = 1\nnetwork.kind = 'roce'"),
    ];
    let results = (specs.map(|spec| (spec.to_string(), Cluster::preset(spec))).into_iter())
        .chain(on_h100.map(|text| (text.to_string(), Cluster::from_toml(&format!("preset = 'h100'\n{text}")))))
        .chain(whole.map(|text| (text.replace(gpu, "(a GPU)"), Cluster::from_toml(&text))));
    let report = results.map(|(input, result)| format!("> {}\n{}\n", input.replace('\n', "; "), result.unwrap_err()));
    insta::assert_snapshot!(report.collect::<Vec<_>>().join("\n"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn any_cluster_round_trips(
        memory in 1..=u64::MAX,
        (rate, power) in (1.0..1000.0, 5..15),
        latency in 0.0..1000.0,
        efficiency in 0.001..1.0,
        per_node in 1..100,
        name in "[a-z][ -~µ]{0,12}",
    ) {
        let cluster = read(&format!(
            "preset = 'b200:77'\ndevices_per_node = {per_node}\n\
             device = {{ name = {}, memory = '{memory} B', f32_flops = '{rate}e{power} FLOPS' }}\n\
             link = {{ latency = '{latency} ns', efficiency = {efficiency} }}\n\
             network.bandwidth_per_node = '{rate}e{power} B/s'",
            toml::Value::from(name),
        ));
        prop_assert_eq!(cluster.memory(), memory);
        prop_assert_eq!(read(&cluster.to_toml()), cluster);
    }

    #[test]
    fn a_mangled_value_is_read_or_refused_with_help(
        line in 0..GPU_V1.lines().count(),
        value in "[-+]?[0-9._,]{0,22}(e-?[0-9]{1,6})? ?[kKGTµui½]{0,2}(B|b/s|B/s|s|FLOPS|%)?",
    ) {
        let mangle = |(index, text): (usize, &str)| match text.split_once('=') {
            Some((key, _)) if index == line => format!("{key}= '{value}'\n"),
            _ => format!("{text}\n"),
        };
        match Cluster::from_toml(&GPU_V1.lines().enumerate().map(mangle).collect::<String>()) {
            Ok(cluster) => prop_assert_eq!(read(&cluster.to_toml()), cluster),
            Err(error) => prop_assert!(error.to_string().contains("help: "), "{}", error),
        }
    }
}

#[test]
fn a_file_of_version_2_says_whether_its_gpu_has_fp8() {
    let cluster = read(GPU_V2);
    assert!(cluster.has_fp8() && !preset("a100-80g").has_fp8() && preset("h100").has_fp8());
    assert!(cluster.to_toml().starts_with("version = 2") && read(&cluster.to_toml()) == cluster);
    assert!(read(&preset("h100").to_toml()).has_fp8());
}

#[test]
fn our_own_attention_has_its_own_rate_unless_a_file_gives_one_for_all() {
    let mut kernel = shardwright_comm::Kernel::new(shardwright_ir::DType::Bf16, 1e15, 0.0);
    kernel.matrix_units = true;
    let slowdown = |keys: &str, kernel: &shardwright_comm::Kernel| {
        let cluster = read(&format!("preset = 'h100'\n[device]\n{keys}"));
        assert_eq!(read(&cluster.to_toml()), cluster);
        cluster.kernel_seconds(kernel) / cluster.with_tuned_attention().kernel_seconds(kernel)
    };
    assert!(slowdown("", &kernel) > 2.0);
    assert_eq!(slowdown("attention_efficiency = 0.5", &kernel), 1.0);

    let both = "attention_efficiency = 0.5\nnative_attention = 0.25";
    assert!((slowdown(both, &kernel) - 2.0).abs() < 1e-3);
    kernel.training = true;
    assert!((slowdown(both, &kernel) - 2.0 * 10.0 / 7.0).abs() < 1e-3);
}
