//! The groups of ranks that a program needs NCCL's communicators for.

use std::collections::BTreeMap;

use shardwright_cuda::nccl::{self, Id};
use shardwright_ir::{Axis, Error};
use shardwright_passes::stages::Channel;
use shardwright_passes::{Action, Instruction, Program};

/// Each rank is in at most one group of a kind.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind<'a> {
    /// The ranks along some axes of one stage's mesh, on the stream of a lane.
    Along(&'a [Axis], usize),
    /// The ranks at one position of some pipeline stages.
    Across(&'a [usize]),
    /// A sender and its receiver.
    Channel(Channel),
}

pub(super) struct Groups<'a> {
    pub(super) program: &'a Program,
    /// In the order in which every rank joins them.
    pub(super) kinds: Vec<Kind<'a>>,
    /// The position among those of each instruction's. A collective of one rank has none.
    pub(super) of: BTreeMap<usize, usize>,
}

impl<'a> Groups<'a> {
    /// Only processes send their messages through NCCL.
    pub(super) fn new(program: &'a Program, is_job: bool) -> Self {
        let kind_of = |instruction: &'a Instruction| match &instruction.action {
            Action::Send(channel) | Action::Receive(channel) => is_job.then_some(Kind::Channel(*channel)),
            Action::SumOverStages(stages) => Some(Kind::Across(stages)),
            _ => {
                let axes = instruction.collective().and(program.hop(instruction))?.axes;
                axes.iter().any(|axis| axis.size() > 1).then(|| Kind::Along(axes, instruction.lane() as usize))
            }
        };
        let mut groups = Self { program, kinds: Vec::new(), of: BTreeMap::new() };
        for (index, instruction) in program.instructions().iter().enumerate() {
            let Some(kind) = kind_of(instruction) else { continue };
            let place = groups.kinds.iter().position(|other| *other == kind).unwrap_or(groups.kinds.len());
            groups.kinds.extend((place == groups.kinds.len()).then_some(kind));
            groups.of.insert(index, place);
        }
        groups
    }

    /// A rank's group of one kind, which is empty if it is in none.
    pub(super) fn members(&self, kind: usize, rank: usize) -> Vec<usize> {
        let mesh = self.program.mesh();
        let position = self.program.position_of(rank);
        let on = |stage: &usize| stage * mesh.ranks() + position;
        let members: Vec<usize> = match self.kinds[kind] {
            Kind::Along(axes, _) => mesh.group(position, axes).into_iter().map(|peer| rank - position + peer).collect(),
            Kind::Across(stages) => stages.iter().map(on).collect(),
            Kind::Channel(channel) => [channel.from, channel.to].iter().map(on).collect(),
        };
        if members.contains(&rank) { members } else { Vec::new() }
    }

    /// For one rank or for all, an id for each kind. Only the first of a group's ranks has a real one.
    pub(super) fn ids(&self, only: Option<usize>) -> Result<Vec<Vec<Id>>, Error> {
        if !self.kinds.is_empty() {
            nccl::load()?;
            // Neighbouring stages both send before they receive, so their calls have no common order.
            if self.program.stages().is_none() {
                nccl::order_launches()?;
            }
        }
        let id = |rank, kind| if self.members(kind, rank).first() == Some(&rank) { nccl::new_id() } else { Ok([0; _]) };
        let ranks = only.map_or(0..self.program.ranks(), |rank| rank..rank + 1);
        ranks.map(|rank| (0..self.kinds.len()).map(|kind| id(rank, kind)).collect()).collect()
    }
}
