//! What is written to a partition comes back.

use std::fs;
use std::sync::Mutex;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use shardwright::ir::{self, Builder, DType, Demand, Layout, Pin, Tensor, Unary, Weights};
use shardwright::{
    Device, Generation, Options, Partition, Planned, Recipe, Runner, SeededWeights, Tensors, generate, load_partition,
    load_tensors, partition, plan_graph, run,
};
use shardwright_fixtures::{fixture, on_cpus, open};
use tempfile::TempDir;

use crate::{
    assert_close, assert_refused, graphs, on, read_json, resnet, split, stored_partition, tensors, wave, whole,
};

/// A graph that negates one weight, which is stored in this layout.
fn one_weight(dtype: DType, shape: &[usize], layout: &str, mesh: &str) -> Planned {
    let mut b = Builder::new();
    let weight = b.parameter("w", dtype, shape.iter().copied()).unwrap();
    let negated = b.unary(Unary::Neg, weight).unwrap();
    b.output("y", negated).unwrap();
    let graph = b.finish().unwrap();
    let layout = Layout::parse(layout, graph.ty(weight), &mesh.parse().unwrap()).unwrap();
    plan_graph(graph, &[], &[Pin::new(weight, Demand::Layout(layout))], &on(mesh)).unwrap()
}

#[test]
fn empty_shards_hide_no_data() {
    let (folder, weights) = (TempDir::new().unwrap(), tensors([("w", Tensor::from_f32(&[2], &[7.0, 9.0]).unwrap())]));
    one_weight(DType::F32, &[2], "S0,S0", "dp=4,tp=2").partition(&weights, folder.path()).unwrap();
    let held = |rank| load_partition(folder.path(), rank, Device::Cpu).unwrap().shard("w").unwrap().1.to_f32();
    assert_eq!((0..8).map(held).collect::<Vec<_>>(), [&[7.0][..], &[], &[9.0], &[], &[], &[], &[], &[]]);
    let partition = Partition::open(folder.path()).unwrap();
    let one_rank = Runner::new(&one_weight(DType::F32, &[2], "R", "tp=1"), &partition.weights().unwrap());
    for runner in [one_rank, partition.runner()] {
        assert_eq!(runner.unwrap().run(&Tensors::new()).unwrap()["y"].to_f32(), [-7.0, -9.0]);
    }
}

#[test]
fn each_file_holds_its_shard_and_any_range_reads_back() {
    let mut random = ChaCha8Rng::seed_from_u64(6);
    let layouts =
        ["R,R", "S0,R", "R,S1", "S2,S2", "S1,S0", "S0,S2", "S1,S1", "(None, dp, tp@2x6x1)", "(tp, None, dp@2x3x2)"];
    for layout in layouts {
        let shape = [random.random_range(2..6), random.random_range(2..8), 12];
        let elements: Vec<i64> = (0..shape.iter().product::<usize>() as i64).map(|index| (1 << 40) + index).collect();
        let (folder, weights) =
            (TempDir::new().unwrap(), tensors([("w", Tensor::from_i64(&shape, &elements).unwrap())]));
        one_weight(DType::I64, &shape, layout, "dp=2,tp=3").partition(&weights, folder.path()).unwrap();
        for rank in 0..6 {
            let loaded = load_partition(folder.path(), rank, Device::Cpu).unwrap();
            let (shard, held) = loaded.shard("w").unwrap();
            let indices = |dim| shard.ranges(dim).iter().cloned().flatten();
            let places = indices(0).flat_map(|i| indices(1).flat_map(move |j| indices(2).map(move |k| (i, j, k))));
            let wanted: Vec<i64> = places.map(|(i, j, k)| elements[(i * shape[1] + j) * shape[2] + k]).collect();
            assert_eq!(held.to_i64(), wanted, "{layout} of {shape:?} on rank {rank}");
        }
        let stored = Partition::open(folder.path()).unwrap().weights().unwrap();
        for _ in 0..50 {
            let start = random.random_range(0..elements.len());
            let mut part = Tensor::zeros(DType::I64, &[random.random_range(0..=elements.len() - start)]).unwrap();
            stored.read("w", start, part.bytes_mut()).unwrap();
            assert_eq!(part.to_i64(), elements[start..][..part.elements()], "{layout} of {shape:?}");
        }
        assert!(stored.read("w", elements.len(), &mut [0; 8]).is_err());
    }
}

/// Notes the bytes of each read.
struct Watched(Tensors, Mutex<Vec<usize>>);

impl Weights for Watched {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), ir::Error> {
        self.0.describe(name)
    }

    fn read(&self, name: &str, start: usize, out: &mut [u8]) -> Result<(), ir::Error> {
        self.1.lock().unwrap().push(out.len());
        self.0.read(name, start, out)
    }
}

#[test]
fn a_column_split_is_read_once_in_a_few_bounded_blocks() {
    let (folder, shape) = (TempDir::new().unwrap(), [2500, 1001]);
    let weights = Watched(tensors([("w", wave(&shape))]), Mutex::default());
    one_weight(DType::Bf16, &shape, "S1", "tp=3").partition(&weights, folder.path()).unwrap();
    assert_eq!(*weights.1.lock().unwrap(), [4 << 20, 4 << 20, 4 * 2500 * 1001 - (8 << 20)]);
    let stored = Partition::open(folder.path()).unwrap().weights().unwrap();
    assert!(whole(&stored, "w") == weights.0["w"].cast(DType::Bf16).unwrap());
}

#[test]
fn a_rank_loads_from_its_own_file_alone() {
    let temporary = TempDir::new().unwrap();
    let (model, folder) = (resnet(temporary.path(), 0), temporary.path().join("parts"));
    let (mut options, inputs) = (split(&model, 3), tensors([("input", wave(&[2, 3, 16, 16]))]));
    options.batch = Some(2);
    let (written, alone) = (partition(&model, &options, &folder).unwrap(), run(&model, &on("1"), &inputs).unwrap());
    fs::remove_dir_all(model.name()).unwrap();
    let ran = Partition::open(&folder).unwrap().run(&Options::default(), &inputs).unwrap();
    assert_close(&ran.outputs, &alone.outputs);
    assert_eq!((ran.plan.layouts, ran.plan.step_seconds), (written.plan.layouts, written.plan.step_seconds));

    [0, 2].iter().for_each(|rank| fs::remove_file(folder.join(format!("rank-{rank}.safetensors"))).unwrap());
    let loaded = load_partition(&folder, 1, Device::Cpu).unwrap();
    assert!(loaded.weight_bytes() <= options.param_memory.unwrap());
    let plain = load_tensors(&folder.join("rank-1.safetensors")).unwrap();
    assert!(loaded.weight_names().into_iter().eq(alone.plan.layouts.keys()));
    assert!(plain.iter().all(|(name, tensor)| loaded.shard(name).unwrap().1 == *tensor));
    assert_refused(loaded.runner(), &["rank 1 cannot run without the others", "launch -n 3"]);
    assert_refused(load_partition(&folder, 2, Device::Cpu), &["rank-2.safetensors is missing"]);
    assert_refused(load_partition(&folder, 3, Device::Cpu), &["no rank 3"]);
}

#[test]
fn a_language_model_generates_and_runs_from_the_same_shards() {
    let (model, mut generation) = (open(&fixture("llama3")), Generation::new(["shards of a", "hi"]));
    let (ids, none) =
        (tensors([("input_ids", Tensor::from_i64(&[1, 5], &[9, 4, 77, 300, 5]).unwrap())]), Options::default());
    generation.ignore_eos = true;
    let alone = generate(&model, &on_cpus("1", [2, 16, 6]), &generation, |_, _| ()).unwrap();
    let logits = run(&model, &on("1"), &ids).unwrap().outputs;
    for (ranks, recipe) in [("1", None), ("2", Some(Recipe::Tp)), ("dp=2,tp=2", Some(Recipe::FsdpTp))] {
        let (folder, mut options) = (TempDir::new().unwrap(), on_cpus(ranks, [2, 16, 6]));
        options.recipe = recipe;
        assert_eq!(partition(&model, &options, folder.path()).unwrap().run_tokens, Some(16));
        let stored = Partition::open(folder.path()).unwrap();
        assert_eq!(stored.generate(&none, &generation, |_, _| ()).unwrap().sequences, alone.sequences);
        assert_close(&stored.run(&none, &ids).unwrap().outputs, &logits);
        // Every layer of both graphs turns by the same frequencies.
        assert_eq!(read_json(&folder.path().join("program.json"))["constants"].as_array().unwrap().len(), 1);
        if ranks == "1" {
            let mut runner = load_partition(folder.path(), 0, Device::Cpu).unwrap().runner().unwrap();
            assert_close(&runner.run(&ids).unwrap(), &logits);
        }
    }
}

#[test]
fn a_budget_too_small_for_all_logits_shortens_only_run() {
    let (folder, mut options) = (TempDir::new().unwrap(), on_cpus("1", [1, 256, 1]));
    let mut wide = read_json(format!("{}/config.json", fixture("llama3")).as_ref());
    wide["vocab_size"] = 5000.into();
    fs::write(folder.path().join("config.json"), wide.to_string()).unwrap();
    let open_wide = || open(folder.path().to_str().unwrap());
    let planned = shardwright::plan(&open_wide(), &options).unwrap();
    let (graph, seeded) = (planned.graph(), SeededWeights::new(planned.graph(), 0));
    let weights = graph.parameters().map(|w| graph.node(w).path()).map(|name| (name.to_owned(), whole(&seeded, name)));
    shardwright::save_tensors(&weights.collect(), &folder.path().join("model.safetensors")).unwrap();
    options.memory = Some(planned.report().unwrap().peak_bytes + (5 << 18));

    let parts = folder.path().join("parts");
    assert_eq!(partition(&open_wide(), &options, &parts).unwrap().run_tokens, Some(64));
    let ids = |count| tensors([("input_ids", Tensor::zeros(DType::I32, &[1, count]).unwrap())]);
    let stored = Partition::open(&parts).unwrap();
    assert_eq!(stored.run(&Options::default(), &ids(64)).unwrap().outputs["logits"].shape(), [1, 64, 5000]);
    assert_refused(stored.run(&Options::default(), &ids(65)), &["1 x 65 tokens", "up to 1 x 64"]);
}

#[test]
fn every_op_is_stored_and_version_1_still_runs() {
    let (planned, folder) = (graphs::planned(), TempDir::new().unwrap());
    let weights = SeededWeights::new(planned.graph(), 1);
    let wanted = Runner::new(&planned, &weights).unwrap().run(&graphs::inputs()).unwrap();
    planned.partition(&weights, folder.path()).unwrap();
    let stored = Partition::open(folder.path()).unwrap();
    assert_eq!(stored.planned().graph().to_string(), planned.graph().to_string());
    assert_eq!(stored.planned().plan(), planned.plan());
    assert!(stored.runner().unwrap().run(&graphs::inputs()).unwrap() == wanted);

    let old = Partition::open(&stored_partition()).unwrap();
    assert_close(&old.runner().unwrap().run(&graphs::inputs()).unwrap(), &wanted);
}
