//! A recipe and hints on one mesh, merged into pins.
//!
//! Claims arrive in order, the recipe's first. Each removes the earlier claims that it contradicts, so the pins that
//! are left never disagree about one value. They may still be more than some op can do; `blame` finds those.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use shardwright_base::Error;
use shardwright_ir::{Axis, Demand, Layout, Mesh, Op, Pin, Placement, Plan, ValueId};
use shardwright_rules::Rules;

use super::bind::Target;
use super::claims::{Claims, Site, lacks};
use super::{BoundHints, all_at_once, spec};
use crate::HintReport;
use crate::fold::folded_paths;

/// The most paths that one note lists.
const MOST_PATHS: usize = 4;

/// A hint and a name that it matches, by their places.
type Source = (usize, usize);

struct Claim {
    /// Absent for the recipe's.
    source: Option<Source>,
    /// Empty once it is overridden.
    pins: Vec<Pin>,
    /// The claims that fall with it.
    dependants: Range<usize>,
}

/// The pins of a recipe and hints on one mesh.
pub(crate) struct Resolved<'a> {
    bound: &'a BoundHints<'a>,
    mesh: Mesh,
    rules: Rules,
    claims: Vec<Claim>,
    /// The claims that pin each value.
    by_value: BTreeMap<ValueId, Vec<usize>>,
    /// For each hint and each thing to say of it, the names where that holds.
    notes: BTreeMap<(usize, String), BTreeSet<usize>>,
}

impl<'a> BoundHints<'a> {
    /// Applies the hints over a recipe's pins, or fails with every hint that is bad.
    pub(crate) fn resolve(&'a self, mesh: &Mesh, recipe: Vec<Pin>) -> Result<Resolved<'a>, Error> {
        self.resolve_checked(mesh, recipe, |_| Ok(()))
    }

    /// As [`resolve`](Self::resolve), with a further check of each hint.
    pub(super) fn resolve_checked(
        &'a self,
        mesh: &Mesh,
        recipe: Vec<Pin>,
        check: impl Fn(&Target) -> Result<(), Error>,
    ) -> Result<Resolved<'a>, Error> {
        let (claims, by_value, notes) = Default::default();
        let mut resolved = Resolved { bound: self, mesh: mesh.clone(), rules: Rules::new(), claims, by_value, notes };
        // How the recipe stores a weight and how it reads it go together, or the weight would be converted in each run.
        for pins in recipe.chunk_by(|a, b| a.value == b.value && axis(&a.demand) == axis(&b.demand)) {
            resolved.push(Claim { source: None, pins: pins.to_vec(), dependants: 0..0 });
        }
        let mut faults = Vec::new();
        for (index, (hint, target)) in self.hints.iter().enumerate() {
            let target = target.as_ref().map_err(Clone::clone);
            match target.and_then(|target| check(target).and_then(|()| self.claims(target, mesh))) {
                Ok(claims) => claims.into_iter().for_each(|(name, claims)| resolved.add((index, name), claims)),
                Err(fault) => faults.push(fault.within(hint.label())),
            }
        }
        all_at_once(faults).map(|()| resolved)
    }

    /// A hint's claims at each name that it matches.
    fn claims(&self, target: &Target, mesh: &Mesh) -> Result<Vec<(usize, Claims)>, Error> {
        let graph = self.graph;
        match target {
            Target::Mark(spec, places) => {
                spec.check(mesh)?;
                let mark = |&place: &usize| {
                    let (name, values) = &self.names[place];
                    let pin =
                        |&value| Ok(vec![Pin::new(value, Demand::Layout(spec.layout(name, graph.ty(value), mesh)?))]);
                    let parts = values.iter().map(pin).collect::<Result<Vec<_>, Error>>()?;
                    if parts.is_empty() {
                        Err(lacks(name, "output"))
                    } else {
                        Ok((place, Claims { parts, ..Claims::default() }))
                    }
                };
                places.iter().map(mark).collect()
            }
            Target::Style(style, places) => {
                let axis = match &style.axis {
                    Some(name) => spec::axis(name, mesh)?,
                    None => mesh.axis("tp").or_else(|error| mesh.axes().next_back().ok_or(error))?,
                };
                if !axis.is_whole() {
                    return Err(
                        Error::bad("a style needs a whole axis").help("give the mesh another axis, or use a mark")
                    );
                }
                let apply = |&place: &usize| {
                    Ok((place, Site { graph, mesh, module: &self.modules[place], axis }.claims(style)?))
                };
                let all = places.iter().map(apply).collect::<Result<Vec<(usize, Claims)>, Error>>()?;
                if all.iter().all(|(_, claims)| claims.core.is_empty() && claims.parts.is_empty()) {
                    let cause = format!("`{}` has no weights, so the style would do nothing", self.names[places[0]].0);
                    return Err(Error::bad(cause).help("use prepare_output or a mark for its activations"));
                }
                Ok(all)
            }
        }
    }
}

impl Resolved<'_> {
    pub(crate) fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// The pins that are left of the recipe, and of the hints whose place `keep` accepts.
    pub(crate) fn pins(&self, keep: impl Fn(usize) -> bool) -> Vec<Pin> {
        let kept = self.claims.iter().filter(|claim| claim.source.is_none_or(|(hint, _)| keep(hint)));
        kept.flat_map(|claim| claim.pins.iter().cloned()).collect()
    }

    /// Fails unless a plan for this graph and mesh meets the hints.
    pub(crate) fn check(&self, plan: &Plan) -> Result<(), Error> {
        let (graph, nodes, mut rules) = (self.bound.graph, &plan.stages[0].nodes, Rules::new());
        for (hint, pins) in self.claims.iter().filter_map(|claim| Some((claim.source?.0, &claim.pins))) {
            for pin in pins {
                let routes = pin.readers(graph).map(|(user, port)| &nodes[user.index()].operands[port]);
                let layouts: Vec<&Layout> = match pin.demand {
                    Demand::Read(..) => routes.map(|route| route.to()).collect(),
                    _ if *graph.node(pin.value).op() == Op::Parameter => vec![nodes[pin.value.index()].stored()],
                    // An op may take its own slice of an input, whatever the input's own entry says.
                    _ => routes.map(|route| &route.from).chain([nodes[pin.value.index()].result.to()]).collect(),
                };
                let ty = graph.ty(pin.value);
                if let Some(wrong) = layouts.iter().find(|layout| !rules.meets(layout, &pin.demand, ty, &self.mesh)) {
                    let (label, value) = (self.bound.hints[hint].0.label(), graph.describe(pin.value));
                    let cause = format!("the plan breaks {label}: it has {value} as {}", wrong.text(ty, &self.mesh));
                    return Err(
                        Error::bad(cause).help("plan again; editing a plan's hints does not change its layouts")
                    );
                }
            }
        }
        Ok(())
    }

    /// What became of each hint.
    pub(crate) fn outcomes(&self) -> Vec<HintReport> {
        let name = |&place: &usize| self.bound.names[place].0.as_str();
        let mut reports = Vec::new();
        for (hint, target) in &self.bound.hints {
            let places = target.iter().flat_map(|(Target::Style(_, places) | Target::Mark(_, places))| places);
            let (hint, matches) =
                (format!("{}={}", hint.pattern, hint.text), places.map(name).map(Into::into).collect());
            reports.push(HintReport { hint, matches, notes: Vec::new() });
        }
        for ((hint, note), places) in &self.notes {
            let mut paths = folded_paths(places.iter().map(name), self.bound.paths(false));
            paths.iter_mut().filter(|path| path.is_empty()).for_each(|root| "the root".clone_into(root));
            let more = (paths.len() > MOST_PATHS).then(|| format!(" and {} more", paths.len() - MOST_PATHS));
            paths.truncate(MOST_PATHS);
            reports[*hint].notes.push(format!("{note} at {}{}", paths.join(", "), more.unwrap_or_default()));
        }
        reports
    }

    fn add(&mut self, source: Source, Claims { core, parts, caveat }: Claims) {
        caveat.into_iter().for_each(|caveat| self.note(source, caveat.to_owned()));
        let first = self.claims.len();
        for pins in parts {
            self.displace(source, &pins);
            self.push(Claim { source: Some(source), pins, dependants: 0..0 });
        }
        self.displace(source, &core);
        self.push(Claim { source: Some(source), pins: core, dependants: first..self.claims.len() });
    }

    /// Removes the claims that these pins contradict or repeat.
    fn displace(&mut self, source: Source, pins: &[Pin]) {
        for pin in pins {
            let mut places = self.by_value.remove(&pin.value).unwrap_or_default();
            for &place in &places {
                let Self { bound, mesh, rules, claims, .. } = self;
                let ty = bound.graph.ty(pin.value);
                let mut earlier = claims[place].pins.iter().filter(|earlier| earlier.value == pin.value);
                let meets = &mut |layout: &Layout, demand: &Demand| rules.meets(layout, demand, ty, mesh);
                if earlier.any(|earlier| contradict(earlier, pin, meets)) {
                    self.free_partners(place);
                    self.remove(place, source);
                } else if claims[place].pins == pins && claims[place].source.is_some() {
                    // Nothing is lost, so there is nothing to say, except of what depended on it.
                    claims[place].pins.clear();
                    self.remove(place, source);
                }
            }
            places.retain(|&place| !self.claims[place].pins.is_empty());
            self.by_value.insert(pin.value, places);
        }
    }

    /// A recipe lays out a bias to suit its weight. So where it loses one of an op's parameters, it gives up the others.
    fn free_partners(&mut self, place: usize) {
        let Claim { source: None, pins, .. } = &self.claims[place] else { return };
        let (graph, lost, along) = (self.bound.graph, pins[0].value, axis(&pins[0].demand));
        let is_parameter = |value: &ValueId| *graph.node(*value).op() == Op::Parameter;
        if !is_parameter(&lost) {
            return;
        }
        let operands = graph.users(lost).flat_map(|(user, _)| graph.node(user).operands().iter().copied());
        for partner in operands.filter(|value| *value != lost && is_parameter(value)) {
            for &other in self.by_value.get(&partner).into_iter().flatten() {
                let claim = &mut self.claims[other];
                claim.pins.retain(|pin| claim.source.is_some() || axis(&pin.demand) != along);
            }
        }
    }

    fn remove(&mut self, place: usize, winner: Source) {
        for place in self.claims[place].dependants.clone().chain([place]) {
            match (std::mem::take(&mut self.claims[place].pins).is_empty(), self.claims[place].source) {
                (true, _) => {}
                (false, Some(loser)) => self.note(loser, format!("is overridden by hint {}", winner.0 + 1)),
                (false, None) => self.note(winner, "overrides the recipe".to_owned()),
            }
        }
    }

    fn push(&mut self, claim: Claim) {
        for value in claim.pins.iter().map(|pin| pin.value).collect::<BTreeSet<_>>() {
            self.by_value.entry(value).or_default().push(self.claims.len());
        }
        self.claims.push(claim);
    }

    fn note(&mut self, (hint, name): Source, note: String) {
        self.notes.entry((hint, note)).or_default().insert(name);
    }
}

fn axis(demand: &Demand) -> Option<Axis> {
    match *demand {
        Demand::Chunked(axis, _) => Some(axis),
        _ => placed(demand).map(|(axis, _)| axis),
    }
}

fn placed(demand: &Demand) -> Option<(Axis, Placement)> {
    match *demand {
        Demand::Held(axis, at) | Demand::Reached(axis, at) | Demand::Read(axis, at) => Some((axis, at)),
        _ => None,
    }
}

/// Whether two pins on one value cannot both hold.
fn contradict(a: &Pin, b: &Pin, meets: &mut impl FnMut(&Layout, &Demand) -> bool) -> bool {
    let differ = axis(&a.demand).is_some_and(|own| own.size() > 1 && Some(own) == axis(&b.demand))
        && placed(&a.demand) != placed(&b.demand);
    match (&a.demand, &b.demand) {
        (Demand::Read(..), Demand::Read(..)) => differ && a.user.zip(b.user).is_none_or(|(a, b)| a == b),
        (Demand::Read(..), _) | (_, Demand::Read(..)) => false,
        (Demand::Layout(layout), other) | (other, Demand::Layout(layout)) => !meets(layout, other),
        _ => differ,
    }
}
