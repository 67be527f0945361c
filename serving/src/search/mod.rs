//! The search over every deployment of a service.
//!
//! Each replica that can start is priced once, at a fixed ladder of loads. Every question is then a choice among those points, and
//! tighter limits only take points away. So they can never need fewer GPUs, and neither can a higher rate.

mod answer;
mod curves;
mod frontier;

use std::ops::RangeInclusive;

pub use self::answer::{Answer, Pool};
use self::curves::Curve;
use crate::{Memory, Point, Replica, Role, Server, Service};

/// What the user has fixed. The search chooses the rest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Choices {
    pub dp: Option<usize>,
    pub tp: Option<usize>,
    pub pp: Option<usize>,
    pub ep: Option<usize>,
    /// Whether prefill and decode have pools of their own.
    pub disaggregated: Option<bool>,
}

/// The most seconds to the first token, and for each later one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub ttft: Option<f64>,
    pub tpot: Option<f64>,
}

/// What is asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Demand {
    /// The fewest GPUs for so many requests a second.
    Rate(f64),
    /// The most requests a second from so many GPUs.
    Gpus(usize),
    /// The same for so many clients, each of which sends a request when its last is answered.
    Clients { clients: usize, gpus: usize },
}

/// All replicas of a service, each at all loads.
pub struct Space<'a> {
    curves: Vec<Curve<'a>>,
    choices: Choices,
    /// Of those that could start but for their memory, the one that needs the least.
    pub smallest: Option<(Replica, Memory)>,
    /// If none could start, the rule that stopped the first.
    pub objection: Option<&'static str>,
}

/// A replica at the highest load that meets the limits.
#[derive(Clone, Copy)]
struct Offer<'s> {
    curve: &'s Curve<'s>,
    peak: Point,
}

impl Limits {
    pub fn allow(&self, ttft: f64, tpot: f64) -> bool {
        self.ttft.is_none_or(|most| ttft <= most) && self.tpot.is_none_or(|most| tpot <= most)
    }
}

impl Demand {
    /// The most GPUs that one replica could have.
    pub fn gpus(&self) -> Option<usize> {
        match *self {
            Self::Rate(_) => None,
            Self::Gpus(gpus) | Self::Clients { gpus, .. } => Some(gpus),
        }
    }
}

impl Offer<'_> {
    /// What its replicas finish in a second on at most so many GPUs.
    fn rate_on(&self, gpus: usize) -> f64 {
        self.curve.replicas_on(gpus) as f64 * self.peak.rate
    }

    /// As few replicas as take this rate, at the lightest load that does.
    fn pool_for(&self, rate: f64, limits: Limits) -> Pool {
        let mut replicas = (rate / self.peak.rate).floor().max(1.0);
        if replicas * self.peak.rate < rate {
            replicas += 1.0;
        }
        let enough = self.curve.allowed(limits).filter(|point| replicas * point.rate >= rate);
        let lightest = enough.min_by(|a, b| a.tpot.total_cmp(&b.tpot).then(a.ttft.total_cmp(&b.ttft)));
        self.curve.pool(replicas as usize, lightest.unwrap_or(self.peak), self.peak.concurrency)
    }
}

impl<'a> Space<'a> {
    /// `gpus` bounds a replica.
    pub fn new(server: &'a dyn Server, service: &'a Service, choices: Choices, gpus: Option<usize>) -> Self {
        let mut space = Self { curves: Vec::new(), choices, smallest: None, objection: None };
        space.add_curves(server, service, gpus);
        space
    }

    /// Whether any replica has room for one request.
    pub fn has_room(&self) -> bool {
        !self.curves.is_empty()
    }

    /// The best deployment that meets the limits. Of equals, one pool goes before two.
    pub fn best(&self, demand: Demand, limits: Limits) -> Option<Answer> {
        let [one_pool, two_pools] = match demand {
            Demand::Rate(rate) => {
                let cheapest = |role| self.cheapest(role, rate, limits);
                let pools = cheapest(Role::Prefill).zip(cheapest(Role::Decode));
                [
                    cheapest(Role::Both).map(Answer::of_one),
                    pools.map(|(prefill, decode)| Answer::of_two(prefill, decode)),
                ]
            }
            Demand::Gpus(gpus) => [self.one_pool_on(gpus, limits), self.two_pools_on(gpus, limits)],
            Demand::Clients { clients, gpus } => [self.for_clients(clients, gpus, limits), None],
        };
        let allowed = |is_disaggregated| self.choices.disaggregated.is_none_or(|given| given == is_disaggregated);
        let answers = [one_pool.filter(|_| allowed(false)), two_pools.filter(|_| allowed(true))];
        answers.into_iter().flatten().min_by(|a, b| match demand {
            Demand::Rate(_) => a.gpus().cmp(&b.gpus()),
            _ => b.rate.total_cmp(&a.rate),
        })
    }

    fn offers(&self, role: Role, limits: Limits) -> impl Iterator<Item = Offer<'_>> {
        self.curves.iter().filter(move |curve| curve.role() == role).filter_map(move |curve| {
            let peak = curve.allowed(limits).max_by(|a, b| a.rate.total_cmp(&b.rate))?;
            Some(Offer { curve, peak })
        })
    }

    /// The pool with the fewest GPUs, and of those the quickest.
    fn cheapest(&self, role: Role, rate: f64, limits: Limits) -> Option<Pool> {
        let pools = self.offers(role, limits).map(|offer| offer.pool_for(rate, limits));
        let latency = |pool: &Pool| if role == Role::Prefill { pool.point.ttft } else { pool.point.tpot };
        pools.min_by(|a, b| a.gpus().cmp(&b.gpus()).then(latency(a).total_cmp(&latency(b))))
    }

    fn one_pool_on(&self, gpus: usize, limits: Limits) -> Option<Answer> {
        let rate = most_rate(&self.offers(Role::Both, limits).collect::<Vec<_>>(), gpus);
        self.cheapest(Role::Both, rate, limits).filter(|_| rate > 0.0).map(Answer::of_one)
    }

    /// More GPUs for one pool leave fewer for the other, so the best split is where their rates cross.
    fn two_pools_on(&self, gpus: usize, limits: Limits) -> Option<Answer> {
        let [prefill, decode] = [Role::Prefill, Role::Decode].map(|role| self.offers(role, limits).collect::<Vec<_>>());
        let rates = |for_prefill: usize| [most_rate(&prefill, for_prefill), most_rate(&decode, gpus - for_prefill)];
        let crossing = first_of(0..=gpus, |for_prefill| matches!(rates(for_prefill), [ours, theirs] if ours >= theirs));
        let rate = [crossing.saturating_sub(1), crossing].map(rates).map(|[ours, theirs]| ours.min(theirs));
        let rate = rate[0].max(rate[1]);
        let pool = |role| self.cheapest(role, rate, limits).filter(|_| rate > 0.0);
        Some(Answer::of_two(pool(Role::Prefill)?, pool(Role::Decode)?))
    }

    fn for_clients(&self, clients: usize, gpus: usize, limits: Limits) -> Option<Answer> {
        let answers = self.curves.iter().filter(|curve| curve.role() == Role::Both).map(|curve| {
            let replicas = curve.replicas_on(gpus).min(clients);
            let each = clients.div_ceil(replicas);
            let batch = curve.allowed(limits).map(|point| point.concurrency).max().unwrap_or(each);
            Answer::of_one(curve.pool(replicas, curve.pricer.closed_loop(each), batch)).with_clients(clients)
        });
        answers.filter(|answer| limits.allow(answer.ttft, answer.tpot)).min_by(|a, b| b.rate.total_cmp(&a.rate))
    }
}

fn most_rate(offers: &[Offer<'_>], gpus: usize) -> f64 {
    offers.iter().map(|offer| offer.rate_on(gpus)).fold(0.0, f64::max)
}

/// The first number at which a condition holds, given that it holds from there on, and at the last.
fn first_of(range: RangeInclusive<usize>, holds: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = range.into_inner();
    while low < high {
        let middle = low.midpoint(high);
        if holds(middle) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low
}
