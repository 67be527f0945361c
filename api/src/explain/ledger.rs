//! Charges every instruction's time and every buffer's bytes to a kind and to a module.
//!
//! Invariant: each is charged exactly once, so that every breakdown adds up to the plan's own totals.

use std::ops::RangeInclusive;

use shardwright_ir::{Op, ValueId};
use shardwright_passes::{Action, Instruction, Source, is_lasting, padded};

use super::names::{group, kind_of, module_of};
use super::{KindMemory, KindTime, ModuleCost};
use crate::{Error, Planned};

/// The kinds of buffer in the arena.
pub(super) const TRANSIENTS: [&str; 3] = ["activations", "weight copies", "staging"];
const ACTIVATIONS: usize = 0;
const WEIGHT_COPIES: usize = 1;
const STAGING: usize = 2;

struct Transient {
    value: ValueId,
    kind: usize,
    bytes: u64,
    life: RangeInclusive<usize>,
}

pub(super) struct Ledger<'a> {
    pub(super) planned: &'a Planned,
    /// For each phase, the seconds of each instruction in one run.
    pub(super) seconds: Vec<Vec<f64>>,
    /// The bytes of each of [`TRANSIENTS`] during each instruction, and then at the end of the run.
    pub(super) live: Vec<[u64; 3]>,
    /// The first place in `live` with the most bytes.
    pub(super) fullest: usize,
    transients: Vec<Transient>,
}

impl<'a> Ledger<'a> {
    pub(super) fn new(planned: &'a Planned) -> Result<Self, Error> {
        let Planned { subject, program, .. } = planned;
        let seconds = subject.phases.iter().map(|phase| program.seconds(&subject.cluster, &phase.sizes));
        let (seconds, transients) = (seconds.collect::<Result<_, _>>()?, transients(planned));

        let moments = program.instructions().len() + 1;
        let (mut live, mut freed) = (vec![[0; 3]; moments], vec![[0; 3]; moments]);
        for Transient { kind, bytes, life, .. } in &transients {
            live[*life.start()][*kind] += bytes;
            freed[*life.end()][*kind] += bytes;
        }
        for moment in 1..moments {
            live[moment] = [0, 1, 2].map(|k| live[moment][k] + live[moment - 1][k] - freed[moment - 1][k]);
        }
        let fullest = (0..moments).rev().max_by_key(|&moment| live[moment].iter().sum::<u64>()).unwrap_or(0);
        Ok(Self { planned, seconds, live, fullest, transients })
    }

    /// An instruction's seconds in each phase, with all its repeats.
    fn in_phases(&self, instruction: usize) -> impl Iterator<Item = f64> {
        let phases = self.planned.subject.phases.iter().zip(&self.seconds);
        phases.map(move |(phase, seconds)| phase.repeats as f64 * seconds[instruction])
    }

    pub(super) fn time_by_kind(&self) -> Vec<KindTime> {
        let mut kinds: Vec<KindTime> = Vec::new();
        for (index, instruction) in self.planned.program.instructions().iter().enumerate() {
            let kind = work(instruction);
            let place = kinds.iter().position(|known| known.kind == kind).unwrap_or(kinds.len());
            if place == kinds.len() {
                let (collective, phase_seconds) = (instruction.collective().is_some(), vec![0.0; self.seconds.len()]);
                kinds.push(KindTime { kind, collective, seconds: 0.0, phase_seconds });
            }
            for (phase, seconds) in self.in_phases(index).enumerate() {
                kinds[place].phase_seconds[phase] += seconds;
                kinds[place].seconds += seconds;
            }
        }
        kinds.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        kinds
    }

    pub(super) fn memory_by_kind(&self) -> Vec<KindMemory> {
        let memory = self.planned.program.memory();
        let lasting = [("weights", memory.parameters), ("KV cache", memory.cache)];
        let gaps = ("gaps", memory.peak - memory.parameters - memory.cache - memory.live);
        let kinds = lasting.into_iter().chain(TRANSIENTS.into_iter().zip(self.live[self.fullest])).chain([gaps]);
        kinds.filter(|kind| kind.1 > 0).map(|(kind, bytes)| KindMemory { kind, bytes }).collect()
    }

    pub(super) fn modules(&self) -> Vec<ModuleCost> {
        let Planned { graph, plan, program, .. } = self.planned;
        let groups = group(graph, graph.values().map(|value| (module_of(graph, value), (), value)));
        let (mut modules, mut module) = (Vec::new(), vec![0; graph.values().len()]);
        for group in groups {
            let mut cost = ModuleCost { path: group.path, ..ModuleCost::default() };
            for value in group.items {
                module[value.index()] = modules.len();
                let bytes = plan.stages[0].nodes[value.index()].stored().local_bytes(graph.ty(value), &[]);
                match graph.node(value).op() {
                    Op::Parameter => cost.parameter_bytes += bytes,
                    Op::State => cost.cache_bytes += bytes,
                    _ => {}
                }
            }
            modules.push(cost);
        }
        for (index, instruction) in program.instructions().iter().enumerate() {
            let (cost, seconds) = (&mut modules[module[instruction.value.index()]], self.in_phases(index).sum::<f64>());
            match instruction.collective() {
                Some(_) => cost.collective_seconds += seconds,
                None => cost.compute_seconds += seconds,
            }
        }
        for transient in self.transients.iter().filter(|transient| transient.life.contains(&self.fullest)) {
            modules[module[transient.value.index()]].transient_bytes += transient.bytes;
        }
        modules.retain(|cost| cost.seconds() > 0.0 || cost.bytes() > 0);
        modules
    }
}

/// The kind of work that an instruction is.
pub(super) fn work(instruction: &Instruction) -> String {
    match (&instruction.action, instruction.collective()) {
        (Action::Compute(op), _) => kind_of(op),
        (_, Some(collective)) => collective.to_string(),
        _ => "local copy".to_owned(),
    }
}

fn transients(Planned { graph, program, .. }: &Planned) -> Vec<Transient> {
    let mut origins = vec![None; program.buffers().len()];
    for Instruction { value, action, outputs, .. } in program.instructions() {
        let kind = if is_lasting(graph, *value) { WEIGHT_COPIES } else { ACTIVATIONS };
        outputs.iter().for_each(|&output| origins[output] = Some((*value, kind)));
        if let Action::Convert { pack, unpack, .. } = action {
            pack.iter().chain(unpack).for_each(|&buffer| origins[buffer] = Some((*value, STAGING)));
        }
    }
    let transient = |(index, life): (usize, _)| {
        let buffer = &program.buffers()[index];
        let (value, kind) = match &buffer.source {
            Some(Source::Input(name)) => (graph.find(name)?, ACTIVATIONS),
            _ => origins[index]?,
        };
        Some(Transient { value, kind, bytes: padded(buffer.layout.local_bytes(&buffer.ty, &[])), life })
    };
    program.lives().filter_map(transient).collect()
}
