//! The numeric keys of a cluster file. One list for each part serves both reading and writing, so they cannot drift.

use shardwright_base::units::Quantity::{self, Bandwidth, Efficiency, Flops, OptionalEfficiency, Ramp, Seconds};
use shardwright_ir::Error;

use super::section::Section;
use super::{Cpu, Gpu, Link, Network};

/// A part of a cluster that is described by one section of its file.
pub(super) trait Part: Clone {
    /// Its plain numbers: each one's key, what it measures, and where it is kept.
    fn numbers(&mut self) -> Vec<(&'static str, Quantity, &mut f64)>;

    /// Takes the numbers that the section gives. Any key but those and `other_keys` is an error.
    fn read(&mut self, section: &Section<'_>, other_keys: &[&str]) -> Result<(), Error> {
        let numbers = self.numbers();
        section.allow(&other_keys.iter().copied().chain(numbers.iter().map(|number| number.0)).collect::<Vec<_>>())?;
        for (key, quantity, place) in numbers {
            *place = section.quantity(key, quantity)?.unwrap_or(*place);
        }
        Ok(())
    }

    /// Its numbers, as lines of TOML.
    fn lines(&self) -> String {
        self.clone().numbers().into_iter().map(|(key, quantity, value)| line(key, quantity, *value)).collect()
    }
}

pub(super) fn line(key: &str, quantity: Quantity, value: f64) -> String {
    format!("{key} = {}\n", quantity.to_toml(value))
}

impl Part for Gpu {
    fn numbers(&mut self) -> Vec<(&'static str, Quantity, &mut f64)> {
        vec![
            ("memory_bandwidth", Bandwidth, &mut self.memory_bandwidth),
            ("matmul_flops", Flops, &mut self.matmul_flops),
            ("f32_flops", Flops, &mut self.f32_flops),
            ("compute_efficiency", Efficiency, &mut self.compute_efficiency),
            ("memory_efficiency", Efficiency, &mut self.memory_efficiency),
            ("attention_efficiency", Efficiency, &mut self.attention_efficiency),
            ("launch", Seconds, &mut self.launch),
            ("ramp", Ramp, &mut self.ramp),
            ("training_matmul", Efficiency, &mut self.training_matmul),
            ("training_attention", Efficiency, &mut self.training_attention),
            ("training_memory", Efficiency, &mut self.training_memory),
        ]
    }
}

impl Part for Cpu {
    fn numbers(&mut self) -> Vec<(&'static str, Quantity, &mut f64)> {
        vec![
            ("memory_bandwidth", Bandwidth, &mut self.memory_bandwidth),
            ("cache_bandwidth", Bandwidth, &mut self.cache_bandwidth),
            ("matmul_flops", Flops, &mut self.matmul_flops),
            ("other_flops", Flops, &mut self.other_flops),
            ("attention_efficiency", Efficiency, &mut self.attention_efficiency),
            ("launch", Seconds, &mut self.launch),
        ]
    }
}

impl Part for Link {
    fn numbers(&mut self) -> Vec<(&'static str, Quantity, &mut f64)> {
        vec![
            ("bandwidth", Bandwidth, &mut self.bandwidth),
            ("latency", Seconds, &mut self.latency),
            ("hop_latency", Seconds, &mut self.hop_latency),
            ("efficiency", Efficiency, &mut self.efficiency),
            ("pair_efficiency", Efficiency, &mut self.pair_efficiency),
            ("ramp", Ramp, &mut self.ramp),
            ("in_switch_efficiency", OptionalEfficiency, &mut self.in_switch_efficiency),
            ("in_switch_latency", Seconds, &mut self.in_switch_latency),
        ]
    }
}

impl Part for Network {
    fn numbers(&mut self) -> Vec<(&'static str, Quantity, &mut f64)> {
        vec![
            ("bandwidth_per_device", Bandwidth, &mut self.bandwidth),
            ("hop_latency", Seconds, &mut self.hop_latency),
            ("efficiency", Efficiency, &mut self.efficiency),
            ("ramp", Ramp, &mut self.ramp),
        ]
    }
}
