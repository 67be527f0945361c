//! The constants that are fitted to training runs, and a run's prediction under some values of them.

use anyhow::{Result, bail};
use shardwright_comm::TrainingRates;
use shardwright_frameworks::{Job, Outcome, Priced, Pricer, Rates, Setup, search};

use super::runs::Run;
use crate::constants::HEADER;

/// The GPUs that have constants of their own.
pub(super) const GPUS: [&str; 3] = ["a100", "h100", "b200"];

/// A section and a key, where the search starts, and the range in which the constant keeps its physical meaning.
pub(super) type Constant = (&'static str, &'static str, f64, (f64, f64));

/// A GPU's rates are those of Megatron's kernels. torchtitan has Megatron's constants unless it has its own here. `capped` is
/// the share of an H100's rate that torchtitan's 500 W part has, and `eager` that of fused ops' rate which unfused ones have.
pub(super) const CONSTANTS: [Constant; 17] = [
    ("a100", "training_matmul", 0.8, (0.5, 1.0)),
    ("h100", "training_matmul", 0.8, (0.5, 1.0)),
    ("b200", "training_matmul", 0.8, (0.5, 1.0)),
    ("all", "training_attention", 0.8, (0.5, 1.0)),
    ("all", "training_memory", 0.8, (0.5, 1.0)),
    ("megatron", "expert_matmul_us", 5.0, (0.0, 40.0)),
    ("megatron", "fp8_speedup", 1.7, (1.0, 2.0)),
    ("megatron", "tensor_exposed", 0.4, (0.1, 1.0)),
    ("megatron", "other_exposed", 0.3, (0.1, 1.0)),
    ("megatron", "layer_launch_ms", 2.0, (0.0, 10.0)),
    ("megatron", "expert_launch_ms", 0.2, (0.0, 1.0)),
    ("torchtitan", "attention", 0.7, (0.3, 1.0)),
    ("torchtitan", "elementwise", 0.8, (0.3, 1.0)),
    ("torchtitan", "fp8_speedup", 1.7, (1.0, 2.0)),
    ("torchtitan", "tensor_exposed", 0.5, (0.1, 1.0)),
    ("rows", "capped", 0.9, (0.6, 1.0)),
    ("rows", "eager", 0.5, (0.2, 1.0)),
];

/// A value for each of [`CONSTANTS`], beside each GPU's `attention_efficiency`.
#[derive(Clone)]
pub(super) struct Values {
    pub(super) fitted: Vec<f64>,
    pub(super) attention: [f64; GPUS.len()],
}

impl Values {
    fn find(&self, section: &str, key: &str) -> Option<f64> {
        let position = CONSTANTS.iter().position(|constant| (constant.0, constant.1) == (section, key))?;
        Some(self.fitted[position])
    }

    fn get(&self, section: &str, key: &str) -> f64 {
        self.find(section, key).expect("the table has the constant")
    }

    fn of_gpu(&self, gpu: &str) -> TrainingRates {
        TrainingRates {
            attention_efficiency: self.attention
                [GPUS.iter().position(|&name| name == gpu).expect("a run has one of them")],
            training_matmul: self.get(gpu, "training_matmul"),
            training_attention: self.get("all", "training_attention"),
            training_memory: self.get("all", "training_memory"),
        }
    }

    fn of_framework(&self, framework: &str) -> Rates {
        let mut rates = Rates::IDEAL;
        for (key, constant) in rates.by_key() {
            *constant = self.find(framework, key).or(self.find("megatron", key)).unwrap_or(*constant);
        }
        rates
    }

    /// The run's job on a cluster with these constants, and its framework's own.
    fn apply(&self, run: &Run) -> (Job, Rates) {
        let record = &run.record;
        let mut gpu = self.of_gpu(run.gpu);
        if record.is_power_capped() {
            gpu.training_matmul *= self.get("rows", "capped");
            gpu.training_attention *= self.get("rows", "capped");
        }
        let mut rates = self.of_framework(if record.is_torchtitan() { "torchtitan" } else { "megatron" });
        if record.is_eager() {
            rates.elementwise *= self.get("rows", "eager");
        }
        (Job { cluster: run.job.cluster.with_training_rates(gpu), ..run.job.clone() }, rates)
    }

    pub(super) fn seconds(&self, run: &Run, setup: &Setup) -> f64 {
        let (job, rates) = self.apply(run);
        Pricer::at_rates(run.record.engine(), &job, rates).estimate(setup).seconds()
    }

    /// The plan for what the row states, within the whole device. If that needs 16-bit state it has it, and if it still does not
    /// fit, it is the fastest beyond the device.
    pub(super) fn plan(&self, run: &Run) -> Result<Priced> {
        let (mut job, rates) = self.apply(run);
        let engine = run.record.engine();
        let device = job.cluster.memory();
        for (has_narrow_state, budget) in [(false, device), (true, device), (false, u64::MAX)] {
            job.has_narrow_state = has_narrow_state;
            if let Outcome::Found(priced, _) = search(&Pricer::at_rates(engine, &job, rates), &run.choices, budget) {
                return Ok(*priced);
            }
        }
        bail!("{} cannot run {}", engine.name(), run.record)
    }

    pub(super) fn rounded(mut self) -> Self {
        self.fitted.iter_mut().for_each(|value| *value = round(*value));
        self
    }

    /// The file that the presets embed.
    pub(super) fn cluster_file(&self) -> String {
        let mut text = HEADER.to_owned();
        for gpu in GPUS {
            let TrainingRates { attention_efficiency, training_matmul, training_attention, training_memory } =
                self.of_gpu(gpu);
            text += &format!(
                "\n[training.{gpu}]\nattention_efficiency = {attention_efficiency:?}\ntraining_matmul = {training_matmul:?}\n\
                 training_attention = {training_attention:?}\ntraining_memory = {training_memory:?}\n"
            );
        }
        let eager =
            self.get("all", "training_memory") * self.get("torchtitan", "elementwise") * self.get("rows", "eager");
        text + &format!("\n[eager]\ntraining_memory = {:?}\n", round(eager))
    }

    /// The file that the frameworks embed.
    pub(super) fn frameworks_file(&self) -> String {
        let mut text = HEADER.to_owned();
        for framework in ["megatron", "torchtitan"] {
            text += &format!("\n[{framework}]\n");
            text.extend(self.of_framework(framework).by_key().map(|(key, value)| format!("{key} = {value:?}\n")));
        }
        text
    }
}

fn round(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}
