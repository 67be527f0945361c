//! Runs each case of the catalogue on one GPU and on one CPU rank, in each floating-point type.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use shardwright::ir::{self, Binary, Builder, DType, Graph, Optimizer, Reduction, Tensor, ValueId};
use shardwright::{Device, Held, Hyperparameters, Options, TrainOptions};
use shardwright_cuda::kernels::{FAULT_BYTES, Module, Tiling, WORKSPACE_BYTES};
use shardwright_cuda::{Gpu, Stream};

use crate::catalogue::{Built, CASES, Case};
use crate::checks::{Checks, compare};
use crate::decoding;
use crate::machine::has_tensor_cores;

/// The share of a result's largest element by which the devices may differ: a few roundings.
fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::Bf16 => 2e-2,
        DType::F16 => 3e-3,
        _ => 3e-5,
    }
}

/// A graph in the making, with seeded data for its sources.
pub(crate) struct Draft {
    pub(crate) b: Builder,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    data: BTreeMap<String, Tensor>,
    pub(crate) random: ChaCha8Rng,
}

impl Draft {
    fn source(&mut self, tensor: Tensor, is_weight: bool) -> ValueId {
        let (name, dtype, shape) = (format!("s{}", self.data.len()), tensor.dtype(), tensor.shape().to_vec());
        let value = if is_weight { self.b.parameter(&name, dtype, shape) } else { self.b.input(&name, dtype, shape) };
        self.data.insert(name, tensor);
        value.expect("the catalogue's shapes are valid")
    }

    pub(crate) fn tensor(&mut self, dtype: DType, shape: &[usize], range: Range<f32>) -> Tensor {
        let mut element = |_: usize| {
            Some(self.random.random_range(range.clone())).map(|x| if dtype.is_float() { x } else { x.floor() })
        };
        let elements: Vec<f32> = (0..shape.iter().product()).filter_map(&mut element).collect();
        Tensor::from_f32(shape, &elements)
            .and_then(|tensor| tensor.cast(dtype))
            .expect("the catalogue's shapes are valid")
    }

    /// A weight, or an input if its type has no gradient.
    pub(crate) fn of(&mut self, dtype: DType, shape: &[usize], range: Range<f32>) -> ValueId {
        let tensor = self.tensor(dtype, shape, range);
        self.source(tensor, dtype.is_float())
    }

    pub(crate) fn floats(&mut self, shape: &[usize]) -> ValueId {
        self.of(self.dtype, shape, -1.0..1.0)
    }

    pub(crate) fn positive(&mut self, shape: &[usize]) -> ValueId {
        self.of(self.dtype, shape, 0.5..2.0)
    }

    pub(crate) fn indices(&mut self, shape: &[usize], range: Range<i32>) -> ValueId {
        self.of(DType::I32, shape, range.start as f32..range.end as f32)
    }

    /// With `trains`, the one output is a loss that weighs each element of the values by a number of its own.
    fn finish(mut self, values: &[ValueId], trains: bool) -> Result<(Graph, BTreeMap<String, Tensor>), ir::Error> {
        let mut loss = None;
        for &value in values {
            if !trains {
                self.b.output(&value.to_string(), value)?;
                continue;
            }
            let shape = self.b.ty(value).shape(&[]);
            let factors = self.tensor(DType::F32, &shape, -1.0..1.0);
            let factors = self.source(factors, false);
            let terms = self.b.binary(Binary::Mul, value, factors)?;
            let sum = self.b.reduce(Reduction::Sum, terms, &Vec::from_iter(0..shape.len()), false)?;
            loss = Some(loss.map_or(Ok(sum), |loss| self.b.binary(Binary::Add, loss, sum))?);
        }
        loss.map_or(Ok(()), |loss| self.b.output("loss", loss))?;
        Ok((self.b.finish()?, self.data))
    }
}

/// Each output; or after a step of two micro-batches, each gradient, weight and moment.
fn results(
    build: &dyn Fn(&mut Draft) -> Built,
    dtype: DType,
    optimizer: Option<Optimizer>,
    device: Device,
) -> Result<Vec<(String, Tensor)>> {
    let mut draft =
        Draft { b: Builder::new(), dtype, device, data: BTreeMap::new(), random: ChaCha8Rng::seed_from_u64(0) };
    let values = build(&mut draft)?;
    let ((graph, data), mut options) = (draft.finish(&values, optimizer.is_some())?, Options::default());
    (options.ranks, options.device) = (Some(1), Some(device));
    options.train = optimizer.map(|optimizer| {
        let mut train = TrainOptions::default();
        (train.optimizer, train.accumulate) = (optimizer, Some(2));
        train
    });
    let planned = shardwright::plan_graph(graph, &[], &[], &options)?;
    let program = planned.program();
    let inputs: Vec<(&str, &Tensor)> = program.inputs().iter().map(|(name, _)| (name.as_str(), &data[name])).collect();
    let (Some(optimizer), Some(step)) = (optimizer, program.training()) else {
        let names = program.outputs().iter().map(|output| output.0.clone());
        let mut session = planned.session(&data)?;
        let outputs = session.run(&inputs)?.to_vec();
        if device == Device::Cuda {
            // A second run is recorded as a graph, and launched as one.
            let replays = Gpu::all()?[0].replays();
            let is_same =
                session.run(&inputs)?.iter().zip(&outputs).all(|(again, first)| again.bytes() == first.bytes());
            ensure!(Gpu::all()?[0].replays() > replays, "in {dtype}, the second run was no graph");
            ensure!(is_same, "in {dtype}, a graph's replay differs from the plain launches");
        }
        return Ok(names.zip(outputs).collect());
    };
    let (mut trainer, mut settings) = (planned.trainer(&data)?, Hyperparameters::new(optimizer));
    // A large epsilon keeps Adam's step from being the mere sign of a gradient that rounding has tipped.
    (settings.learning_rate, settings.epsilon, settings.weight_decay, settings.clip) = (1.0, 1.0, 0.125, Some(4.0));
    // The count undoes f16's first loss scale, which would overflow.
    let count = if step.scales_loss { 65536.0 } else { 1.0 };
    ensure!(!trainer.step(&[&inputs, &inputs], count, &settings)?.skipped, "the gradients are not finite");
    let held = [Held::Gradient, Held::Weight].into_iter().chain((0..optimizer.moments()).map(Held::Moment));
    let all = held.flat_map(|held| step.weights.iter().map(move |weight| (held, &weight.name)));
    all.map(|(held, name)| Ok((format!("{held:?} of {name}"), trainer.gather(name, held)?))).collect()
}

/// The largest difference between the devices' results. It fails past the type's tolerance.
pub(crate) fn difference(
    build: &dyn Fn(&mut Draft) -> Built,
    dtype: DType,
    optimizer: Option<Optimizer>,
) -> Result<f32> {
    let [gpu, cpu] = [Device::Cuda, Device::Cpu].map(|device| results(build, dtype, optimizer, device));
    let mut worst = 0.0f32;
    for ((name, gpu), (_, cpu)) in gpu?.iter().zip(&cpu?) {
        let is_exact = !cpu.dtype().is_float();
        ensure!(!is_exact || gpu.bytes() == cpu.bytes(), "in {dtype}, the integers of {name} differ");
        let found = compare(&gpu.to_f32(), &cpu.to_f32(), tolerance(dtype));
        worst = worst.max(found.with_context(|| format!("in {dtype}, {name}"))?);
    }
    Ok(worst)
}

fn differences(case: &Case, optimizers: [Option<Optimizer>; 3]) -> Result<String> {
    let mut found = Vec::new();
    for (dtype, optimizer) in [DType::F32, DType::Bf16, DType::F16].into_iter().zip(optimizers) {
        if dtype != DType::Bf16 || has_tensor_cores()? {
            found.push(format!("{dtype} {:.0e}", difference(&case.build, dtype, optimizer)?));
        }
    }
    Ok(found.join(", "))
}

/// A failed trial leaves the other checks right, and every run slow.
fn trials() -> Result<String> {
    if !has_tensor_cores()? {
        return Ok("this GPU is too old for them".to_owned());
    }
    let gpu = &Gpu::all()?[0];
    let (stream, memory) = (Stream::new(gpu)?, gpu.allocate(WORKSPACE_BYTES + FAULT_BYTES)?);
    let addresses = [memory.address(), memory.address() + WORKSPACE_BYTES as u64];
    let tilings = Vec::from_iter(Tiling::all().filter(|tiling| tiling.runs_on(gpu.architecture())));
    for &tiling in &tilings {
        ensure!(shardwright_cuda::trusts(&stream, addresses, tiling, true)?, "the kernels for {tiling} are not used");
    }
    Ok(Vec::from_iter(tilings.iter().map(Tiling::to_string)).join(", "))
}

fn coverage() -> Result<String> {
    let gpu = &Gpu::all()?[0];
    let used = gpu.functions();
    let modules = Module::all().filter(|module| module.runs_on(gpu.architecture()));
    let all = modules.flat_map(|module| module.kernels().map(move |name| (module, name)));
    // Only ranks that share a GPU combine terms themselves.
    let missing = Vec::from_iter(
        all.filter(|kernel| !used.contains(kernel)).map(|kernel| kernel.1).filter(|&name| name != "combine"),
    );
    ensure!(missing.is_empty(), "no case has {}", missing.join(", "));
    Ok(format!("{} kernels", used.len()))
}

pub(crate) fn check(checks: &mut Checks) {
    checks.run("attention on tensor cores passes its trial", trials);
    for case in CASES {
        checks.run(case.name, || differences(case, [None; 3]));
        if case.trains {
            let optimizers = [Optimizer::AdamW, Optimizer::Sgd, Optimizer::AdamW].map(Some);
            checks.run(&format!("{}: gradients and a step", case.name), || differences(case, optimizers));
        }
    }
    checks.run("decoding as a graph, and greedily", decoding::check);
    if checks.is_whole() {
        checks.run("every kernel of one rank has run", coverage);
    }
}
