//! Runs each case of the catalogue on one GPU and on one CPU rank, in each floating-point type.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use shardwright::ir::{self, Binary, Builder, DType, Graph, Optimizer, Reduction, Tensor, ValueId};
use shardwright::{Device, Held, Hyperparameters, Options, TrainOptions};
use shardwright_cuda::Gpu;
use shardwright_cuda::kernels::Module;

use crate::catalogue::{CASES, Case};
use crate::tally::{Tally, compare};

/// Each type, and the share of a result's largest element by which the devices may differ: a few roundings.
const TYPES: [(DType, f32); 3] = [(DType::F32, 3e-5), (DType::Bf16, 2e-2), (DType::F16, 3e-3)];

/// A graph in the making, with seeded data for its sources.
pub(crate) struct Draft {
    pub(crate) b: Builder,
    pub(crate) dtype: DType,
    data: BTreeMap<String, Tensor>,
    random: ChaCha8Rng,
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
fn results(case: &Case, dtype: DType, optimizer: Option<Optimizer>, device: Device) -> Result<Vec<(String, Tensor)>> {
    let mut draft = Draft { b: Builder::new(), dtype, data: BTreeMap::new(), random: ChaCha8Rng::seed_from_u64(0) };
    let values = (case.build)(&mut draft)?;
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
        return Ok(names.zip(planned.session(&data)?.run(&inputs)?.to_vec()).collect());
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

fn differences(case: &Case, optimizers: [Option<Optimizer>; 3]) -> Result<String> {
    let mut found = Vec::new();
    for ((dtype, tolerance), optimizer) in TYPES.into_iter().zip(optimizers) {
        // GPUs before Ampere have no bf16 in cuBLAS.
        if dtype == DType::Bf16 && Gpu::all()?[0].architecture() < 80 {
            continue;
        }
        let [gpu, cpu] = [Device::Cuda, Device::Cpu].map(|device| results(case, dtype, optimizer, device));
        let mut worst = 0.0f32;
        for ((name, gpu), (_, cpu)) in gpu?.iter().zip(&cpu?) {
            let is_exact = !cpu.dtype().is_float();
            ensure!(!is_exact || gpu.bytes() == cpu.bytes(), "in {dtype}, the integers of {name} differ");
            worst = worst
                .max(compare(&gpu.to_f32(), &cpu.to_f32(), tolerance).with_context(|| format!("in {dtype}, {name}"))?);
        }
        found.push(format!("{dtype} {worst:.0e}"));
    }
    Ok(found.join(", "))
}

pub(crate) fn check(tally: &mut Tally) {
    for case in CASES {
        tally.add(case.name, differences(case, [None; 3]));
        if case.trains {
            let optimizers = [Optimizer::AdamW, Optimizer::Sgd, Optimizer::AdamW].map(Some);
            tally.add(&format!("{}: gradients and a step", case.name), differences(case, optimizers));
        }
    }
    let coverage = || {
        let (used, all) = (Gpu::all()?[0].functions(), Module::all().flat_map(Module::kernels));
        // Only ranks that share a GPU combine terms themselves.
        let missing: Vec<_> = all.filter(|name| !used.contains(name) && *name != "combine").collect();
        ensure!(missing.is_empty(), "no case has {}", missing.join(", "));
        Ok(format!("{} kernels", used.len()))
    };
    tally.add("every kernel of one rank has run", coverage());
}
