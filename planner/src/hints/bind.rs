//! Hints read and matched against one graph. None of this depends on the mesh.

use std::collections::BTreeSet;

use shardwright_base::Error;
use shardwright_ir::{Graph, Module, Pattern, ValueId};

use super::spec::Spec;
use super::{Hint, Hints, Style, suggest};

const MAX_HINTS: usize = 4096;
/// The most tensors that the hints may reach between them, which bounds the work on each mesh.
const MAX_REACH: usize = 1 << 20;
/// Finding the nearest path is slow, so only so many hints that match nothing get a suggestion.
const MAX_SUGGESTIONS: usize = 32;
/// The name under which transformers keeps the base model in each family that is supported.
const BASE: &str = "model";

/// What one hint demands, and of what.
pub(super) enum Target {
    /// With places in [`BoundHints::modules`].
    Style(Style, Vec<usize>),
    /// With places in [`BoundHints::names`].
    Mark(Spec, Vec<usize>),
}

/// The hints for one graph. A bad hint keeps its error, to be reported with those that only a mesh reveals.
pub(crate) struct BoundHints<'g> {
    pub(super) graph: &'g Graph,
    pub(super) modules: Vec<Module>,
    /// All that a mark can name, with its values: the modules in their order, and then the tensors.
    pub(super) names: Vec<(String, Vec<ValueId>)>,
    pub(super) hints: Vec<(Hint, Result<Target, Error>)>,
}

impl<'g> BoundHints<'g> {
    pub(crate) fn new(hints: &Hints, graph: &'g Graph) -> Result<Self, Error> {
        let too_many =
            |cause| Err(Error::bad(cause).help("cover all layers with one pattern, as in model.layers.*.mlp"));
        if hints.list().len() > MAX_HINTS {
            return too_many(format!("there are {} hints, and the limit is {MAX_HINTS}", hints.list().len()));
        }
        let mut bound = Self { graph, modules: Vec::new(), names: Vec::new(), hints: Vec::new() };
        if !hints.is_empty() {
            bound.modules = graph.modules();
            bound.names = names(graph, &bound.modules);
        }
        let (mut reach, mut suggestions) = (0, 0..MAX_SUGGESTIONS);
        for mut hint in hints.list().iter().cloned() {
            let selected = bound.select(&mut hint).and_then(|places| match places[..] {
                [] => Err(suggest::no_match(&bound, &hint, suggestions.next().is_some())),
                _ => Ok(places),
            });
            let weights = |&place: &usize| bound.modules.get(place).map_or(0, |module| module.parameters.len());
            reach += selected.iter().flatten().map(|place| 1 + weights(place)).sum::<usize>();
            if reach > MAX_REACH {
                return too_many(format!("the hints reach more than the limit of {MAX_REACH} tensors between them"));
            }
            let target = if hint.is_mark {
                Spec::parse(&hint.text).and_then(|spec| Ok(Target::Mark(spec, selected?)))
            } else {
                hint.text.parse().and_then(|style| Ok(Target::Style(style, selected?)))
            };
            bound.hints.push((hint, target));
        }
        Ok(bound)
    }

    /// The hints, each with the pattern that it took effect by.
    pub(crate) fn as_applied(&self) -> Hints {
        Hints(self.hints.iter().map(|(hint, _)| hint.clone()).collect())
    }

    /// The paths that a hint of this kind can match.
    pub(super) fn paths(&self, is_mark: bool) -> impl Iterator<Item = &str> {
        let count = if is_mark { self.names.len() } else { self.modules.len() };
        self.names[..count].iter().map(|(name, _)| name.as_str())
    }

    /// The places that a hint matches. A `tp_plan`'s pattern that matches only inside the base model is moved there.
    fn select(&self, hint: &mut Hint) -> Result<Vec<usize>, Error> {
        let places = |pattern: &str| -> Result<Vec<usize>, Error> {
            let pattern: Pattern = pattern.parse()?;
            Ok(self.paths(hint.is_mark).enumerate().filter(|path| pattern.matches(path.1)).map(|path| path.0).collect())
        };
        let direct = places(&hint.pattern)?;
        if !direct.is_empty() || !hint.may_omit_base {
            return Ok(direct);
        }
        let inner = format!("{BASE}.{}", hint.pattern);
        let moved = places(&inner)?;
        if !moved.is_empty() {
            hint.pattern = inner;
        }
        Ok(moved)
    }
}

fn names(graph: &Graph, modules: &[Module]) -> Vec<(String, Vec<ValueId>)> {
    let sources = graph.values().filter(|&value| graph.node(value).op().is_source());
    let mut tensors: Vec<(String, ValueId)> = sources.map(|value| (graph.node(value).path().into(), value)).collect();
    tensors.extend(graph.outputs().iter().map(|output| (output.name.clone(), output.value)));
    // A tied weight is stored under one name, and answers to that of each module that uses it.
    let taken: BTreeSet<String> = tensors.iter().map(|tensor| tensor.0.clone()).collect();
    for module in modules {
        if let (&[op], &[weight]) = (&module.ops[..], &module.parameters[..])
            && graph.node(op).path() == module.path
            && graph.node(weight).path().ends_with(".weight")
        {
            let alias = format!("{}.weight", module.path);
            tensors.extend((!taken.contains(&alias)).then_some((alias, weight)));
        }
    }
    let modules = modules.iter().map(|module| (module.path.clone(), module.outputs.clone()));
    modules.chain(tensors.into_iter().map(|(name, value)| (name, vec![value]))).collect()
}
