//! The replicas that are tried, and the loads at which each is priced.

use super::{Choices, Limits, Pool, Space};
use crate::cost::MOST_BUSY;
use crate::{Point, Pricer, Replica, Role, Server, Service, check};

/// Unless they are given, the degrees and a replica's GPUs are at most these.
const MOST_TP: usize = 16;
const MOST_PP: usize = 8;
const MOST_GPUS: usize = 72;
/// The ladder of loads has every number up to this, and then steps of one part in so many.
const LADDER: usize = 64;
/// Below one request at a time, it goes down to one part in so many of the time, in steps of one part in so many.
const LEAST_SHARE: usize = 1024;
const IDLE_LADDER: usize = 6;
/// A prefill pool is priced at so many shares of the time.
const BUSY_STEPS: usize = 18;

/// A replica that has room for a request, at each load of the ladder.
pub(super) struct Curve<'a> {
    pub(super) pricer: Pricer<'a>,
    pub(super) points: Vec<Point>,
}

impl<'a> Curve<'a> {
    fn new(pricer: Pricer<'a>) -> Self {
        let most = pricer.most_running();
        let dp = pricer.replica.dp;
        let points = match pricer.role {
            Role::Prefill => {
                let batches = ladder(most / dp, 1).map(|prompts| prompts * dp);
                let shares = (1..=BUSY_STEPS).map(|step| MOST_BUSY * step as f64 / BUSY_STEPS as f64);
                let loads = batches.flat_map(|prompts| shares.clone().map(move |busy| (prompts, busy)));
                loads.map(|(prompts, busy)| pricer.point(prompts, busy)).collect()
            }
            Role::Decode => ladder(most, LADDER).map(|concurrency| pricer.point(concurrency, MOST_BUSY)).collect(),
            Role::Both => {
                let shares = ladder(LEAST_SHARE - 1, IDLE_LADDER).map(|share| share as f64 / LEAST_SHARE as f64);
                let partly_idle = shares.map(|busy| pricer.point(1, busy));
                partly_idle.chain(ladder(most, LADDER).map(|concurrency| pricer.point(concurrency, 1.0))).collect()
            }
        };
        Self { pricer, points }
    }

    pub(super) fn replica(&self) -> Replica {
        self.pricer.replica
    }

    pub(super) fn role(&self) -> Role {
        self.pricer.role
    }

    /// The replicas that so many GPUs have room for. One that is smaller than a host lies within one.
    pub(super) fn replicas_on(&self, gpus: usize) -> usize {
        let size = self.replica().gpus();
        let host = self.pricer.service.cluster.host_devices().max(size);
        gpus / host * (host / size) + gpus % host / size
    }

    pub(super) fn allowed(&self, limits: Limits) -> impl Iterator<Item = Point> {
        self.points.iter().copied().filter(move |point| limits.allow(point.ttft, point.tpot))
    }

    pub(super) fn pool(&self, replicas: usize, point: Point, batch: usize) -> Pool {
        Pool { role: self.role(), replica: self.replica(), replicas, point, batch: batch.max(point.concurrency) }
    }
}

/// From 1 to `most`, in steps of one part in `parts`.
fn ladder(most: usize, parts: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1), move |&last| (last < most).then(|| (last + (last / parts).max(1)).min(most)))
}

impl<'a> Space<'a> {
    pub(super) fn add_curves(&mut self, server: &'a dyn Server, service: &'a Service, gpus: Option<usize>) {
        let roles: &[Role] = match self.choices.disaggregated {
            Some(true) => &[Role::Prefill, Role::Decode],
            // An answer of one token leaves nothing to decode, and with no network a cache cannot reach another node.
            None if service.output_len > 1 && (gpus.is_some() || service.cluster.has_network()) => {
                &[Role::Both, Role::Prefill, Role::Decode]
            }
            _ => &[Role::Both],
        };
        for replica in replicas(service, self.choices, gpus) {
            for &role in roles {
                if let Err(rule) = check(server, service, replica, role) {
                    self.objection.get_or_insert(rule);
                    continue;
                }
                let pricer = Pricer::new(server, service, replica, role);
                let need = pricer.memory.least_budget();
                if role != Role::Prefill && self.smallest.is_none_or(|(_, least)| need < least.least_budget()) {
                    self.smallest = Some((replica, pricer.memory));
                }
                if pricer.most_running() > 0 {
                    self.curves.push(Curve::new(pricer));
                }
            }
        }
        // A prefill pool is of no use alone.
        if self.curves.iter().all(|curve| curve.role() == Role::Prefill) {
            self.curves.clear();
        }
    }
}

/// The smallest come first.
fn replicas(service: &Service, choices: Choices, gpus: Option<usize>) -> Vec<Replica> {
    let node = service.cluster.devices_per_node();
    let has_experts = service.model.experts().is_some();
    let given = [choices.dp, choices.tp, choices.pp].into_iter().flatten().fold(1, usize::saturating_mul);
    let given = given.max(choices.ep.unwrap_or(1));
    let most = gpus.unwrap_or(usize::MAX).min(MOST_GPUS.max(given));
    // Equal groups of these sizes fill nodes with no gaps. One that has all the GPUs needs no packing.
    let packs_into = |place: usize, size: usize| place.is_multiple_of(size) || size.is_multiple_of(place);
    let host = service.cluster.host_devices();
    let packs = |size: usize| packs_into(host, size) && (packs_into(node, size) || size.is_power_of_two());
    let is_usual = |size: usize| packs(size) || size == given || Some(size) == gpus;
    let range = |given: Option<usize>, most: usize| given.map_or(1..=most, |given| given..=given);

    let mut all = Vec::new();
    for tp in range(choices.tp, MOST_TP) {
        // With no experts, `dp` is no different from more replicas.
        for dp in range(choices.dp, if has_experts { most } else { 1 }) {
            for pp in range(choices.pp, MOST_PP) {
                let stage = tp.saturating_mul(dp);
                let size = stage.saturating_mul(pp);
                if size > most || !is_usual(size) || !(is_usual(stage) || size == given) {
                    continue;
                }
                let mut eps = vec![choices.ep.unwrap_or(1)];
                eps.extend(Some(stage).filter(|_| choices.ep.is_none() && has_experts && stage > 1));
                all.extend(eps.into_iter().map(|ep| Replica { dp, tp, pp, ep }));
            }
        }
    }
    all.sort_by_key(|replica| (replica.gpus(), replica.pp, replica.dp));
    all
}
