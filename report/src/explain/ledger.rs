//! Charges every instruction's time and every buffer's bytes to a kind and to a module.
//!
//! Invariant: each is charged exactly once, so that every breakdown adds up to the plan's own totals. Background work
//! is charged only what compute does not hide, and the rest of it is counted apart.

use shardwright_base::Error;
use shardwright_passes::{Action, Instruction, Part};
use shardwright_planner::Planned;

use super::holdings::{Bytes, Content, Holding, KINDS, Kind, contents, holdings};
use super::names::{group, kind_of, module_of};
use super::{KindMemory, KindTime, ModuleCost};

/// The parts of a training step.
pub(crate) const PARTS: [&str; 4] = ["forward", "recompute", "backward", "update"];

pub(crate) struct Ledger<'a> {
    pub(crate) planned: &'a Planned,
    /// For each phase with all its repeats, each instruction's share.
    non_overlapped: Vec<Vec<f64>>,
    /// For each instruction, the seconds of a step in which it runs without holding anything up.
    pub(crate) overlapped: Vec<f64>,
    pub(crate) contents: Vec<Content>,
    /// The bytes in use during each instruction, and then at the end of the run.
    pub(crate) live: Vec<Bytes>,
    /// The first place in `live` with the most bytes.
    pub(crate) fullest: usize,
    holdings: Vec<Holding>,
}

impl<'a> Ledger<'a> {
    pub(crate) fn new(planned: &'a Planned) -> Result<Self, Error> {
        let Planned { task, program, .. } = planned;
        let (mut non_overlapped, mut overlapped) = (Vec::new(), vec![0.0; program.instructions().len()]);
        for phase in &task.phases {
            let alone = program.seconds(&task.cluster, &phase.sizes)?;
            let shares = program.exposed_seconds(&task.cluster, phase)?;
            for (index, one) in program.instructions().iter().enumerate() {
                let whole = one.when.times(phase.repeats) as f64 * alone[index] / program.concurrent_stages() as f64;
                // Shares are differences of a clock, so what is wholly exposed may seem to leave a little over.
                overlapped[index] += if shares[index] < whole * (1.0 - 1e-6) { whole - shares[index] } else { 0.0 };
            }
            non_overlapped.push(shares);
        }

        let contents = contents(planned);
        let (holdings, moments) = (holdings(planned, &contents), contents.len() + 1);
        let (mut live, mut freed) = (vec![Bytes::default(); moments], vec![Bytes::default(); moments]);
        for Holding { kind, bytes, life, .. } in &holdings {
            live[*life.start()][*kind as usize] += bytes;
            freed[*life.end()][*kind as usize] += bytes;
        }
        for moment in 1..moments {
            live[moment] = std::array::from_fn(|k| live[moment][k] + live[moment - 1][k] - freed[moment - 1][k]);
        }
        let fullest = (0..moments).rev().max_by_key(|&moment| live[moment].iter().sum::<u64>()).unwrap_or(0);
        Ok(Self { planned, non_overlapped, overlapped, contents, live, fullest, holdings })
    }

    /// An instruction's share of the step.
    pub(crate) fn seconds(&self, instruction: usize) -> f64 {
        self.non_overlapped.iter().map(|phase| phase[instruction]).sum()
    }

    /// The names of the step's parts. Inference has only the one, so it lists none.
    pub(crate) fn parts(&self) -> &'static [&'static str] {
        if self.planned.plan.training.is_some() { &PARTS } else { &[] }
    }

    fn is_on_second_stream(&self, instruction: &Instruction) -> bool {
        instruction.background && !self.planned.program.is_for_cpu()
    }

    /// As in the plan's report, any wait for the second stream counts as time in collectives.
    fn communicates(&self, instruction: &Instruction) -> bool {
        instruction.communicates() || self.is_on_second_stream(instruction)
    }

    /// The kind of work that an instruction is.
    pub(crate) fn work(&self, instruction: &Instruction) -> String {
        match (&instruction.action, instruction.collective()) {
            (_, Some(collective)) => collective.to_string(),
            _ if instruction.is_between_stages() && self.planned.plan.training.is_some() => {
                "bubble and transfers".to_owned()
            }
            _ if instruction.is_between_stages() => "transfers".to_owned(),
            _ if self.is_on_second_stream(instruction) => "background kernels".to_owned(),
            (Action::Compute(op) | Action::AttendBlock { op, .. } | Action::Backward { op, .. }, _) => kind_of(op),
            (Action::Convert { .. }, _) => "local copy".to_owned(),
            (Action::Square { .. }, _) => "gradient norm".to_owned(),
            (Action::Update { optimizer, .. }, _) => optimizer.to_string(),
            (Action::Wait, _) => "wait".to_owned(),
            _ => "gradient sums".to_owned(),
        }
    }

    pub(crate) fn time_by_kind(&self) -> Vec<KindTime> {
        let mut kinds: Vec<KindTime> = Vec::new();
        let instructions = self.planned.program.instructions().iter().enumerate();
        for (index, instruction) in instructions.filter(|one| !matches!(one.1.action, Action::Wait)) {
            let kind = self.work(instruction);
            let place = kinds.iter().position(|known| known.kind == kind).unwrap_or(kinds.len());
            if place == kinds.len() {
                kinds.push(KindTime {
                    kind,
                    collective: self.communicates(instruction),
                    seconds: 0.0,
                    hidden_seconds: 0.0,
                    phase_seconds: vec![0.0; self.non_overlapped.len()],
                    part_seconds: vec![0.0; self.parts().len()],
                });
            }
            let (kind, seconds) = (&mut kinds[place], self.seconds(index));
            kind.seconds += seconds;
            kind.hidden_seconds += self.overlapped[index];
            kind.phase_seconds.iter_mut().zip(&self.non_overlapped).for_each(|(sum, phase)| *sum += phase[index]);
            kind.part_seconds.get_mut(part_of(instruction)).into_iter().for_each(|sum| *sum += seconds);
        }
        kinds.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        kinds
    }

    pub(crate) fn memory_by_kind(&self) -> Vec<KindMemory> {
        if let Some(held) = self.planned.footprint() {
            let kinds = [
                (Kind::Weights, held.weights),
                (Kind::Gradients, held.gradients),
                (Kind::Optimizer, held.optimizer),
                (Kind::Saved, held.saved),
                (Kind::InFlight, held.working),
                (Kind::Copies, held.copies),
            ];
            let used = kinds.into_iter().filter(|kind| kind.1 > 0);
            return used.map(|(kind, bytes)| KindMemory { kind: KINDS[kind as usize], bytes }).collect();
        }
        let memory = self.planned.program.memory();
        let used = memory.parameters + memory.cache + memory.gradients + memory.optimizer + memory.live;
        // In a pipeline, the slots hold more than the one micro-batch that the holdings follow.
        let others = used.saturating_sub(self.live[self.fullest].iter().sum());
        let others = if self.planned.plan.pipelining.is_some() { others } else { 0 };
        let rest = [("other micro-batches and messages", others), ("gaps", memory.peak - used)];
        let kinds = KINDS.into_iter().zip(self.live[self.fullest]).chain(rest);
        kinds.filter(|kind| kind.1 > 0).map(|(kind, bytes)| KindMemory { kind, bytes }).collect()
    }

    pub(crate) fn modules(&self) -> Vec<ModuleCost> {
        let Planned { graph, program, .. } = self.planned;
        let groups = group(graph, graph.values().map(|value| (module_of(graph, value), (), value)));
        let (mut modules, mut module) = (Vec::new(), vec![0; graph.values().len()]);
        for group in groups {
            group.items.iter().for_each(|value| module[value.index()] = modules.len());
            modules.push(ModuleCost { path: group.path, ..ModuleCost::default() });
        }
        let between_stages = modules.len();
        modules.push(ModuleCost { path: "(between stages)".to_owned(), ..ModuleCost::default() });
        for (index, instruction) in program.instructions().iter().enumerate() {
            let owner =
                if instruction.is_between_stages() { between_stages } else { module[instruction.value.index()] };
            let cost = &mut modules[owner];
            cost.hidden_seconds += self.overlapped[index];
            if self.communicates(instruction) {
                cost.collective_seconds += self.seconds(index);
            } else {
                cost.compute_seconds += self.seconds(index);
            }
        }
        for holding in self.holdings.iter().filter(|holding| holding.life.contains(&self.fullest)) {
            let cost = &mut modules[module[holding.value.index()]];
            *match holding.kind {
                Kind::Weights => &mut cost.parameter_bytes,
                Kind::Cache => &mut cost.cache_bytes,
                Kind::Gradients => &mut cost.gradient_bytes,
                Kind::Optimizer => &mut cost.optimizer_bytes,
                _ => &mut cost.transient_bytes,
            } += holding.bytes;
        }
        modules.retain(|cost| cost.seconds() > 0.0 || cost.hidden_seconds > 0.0 || cost.bytes() > 0);
        modules
    }
}

/// An instruction's place in [`PARTS`].
pub(crate) fn part_of(instruction: &Instruction) -> usize {
    match instruction.part {
        Part::Recompute => 1,
        Part::Backward => 2,
        Part::Update => 3,
        _ => 0,
    }
}
