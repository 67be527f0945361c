//! Binds a model's dynamic dims, from real inputs and from flags.

use std::collections::BTreeMap;

use shardwright_base::Error;
use shardwright_ir::{DType, Graph, Op, ValueId};
use shardwright_models::{Checkpoint, Decoder, Dim, ForwardShape, InputSpec, Model};

use crate::Sizes;
use crate::inputs::{Tensors, check_names, converted, listed, nearest};

/// The tokens of a sequence unless they are given, or the model allows fewer.
pub(crate) const DEFAULT_SEQ: usize = 2048;

/// The dims that the user has given a length.
pub struct Dims<'a> {
    model: &'a Model,
    specs: Vec<InputSpec>,
    /// Each length, with what gave it.
    bound: BTreeMap<String, (usize, String)>,
    values: Tensors,
}

impl<'a> Dims<'a> {
    /// Fails unless the sizes and the inputs suit the model, and agree with each other.
    pub fn bind(model: &'a Model, sizes: &Sizes, inputs: Option<&Tensors>) -> Result<Self, Error> {
        let mut dims = Self { model, specs: model.inputs(), bound: BTreeMap::new(), values: Tensors::new() };
        let specs = dims.specs.clone();
        if let Some(inputs) = inputs {
            check_names(inputs, &specs.iter().map(|spec| (spec.name.as_str(), spec.to_string())).collect::<Vec<_>>())?;
            specs.iter().try_for_each(|spec| dims.read(spec, inputs))?;
        }
        let flags = [
            ("--batch", sizes.batch, InputSpec::batch_dims(&specs), "starts with a dynamic batch dim"),
            ("--seq", sizes.seq, InputSpec::token_dims(&specs), "has a dynamic dim of tokens"),
        ];
        for (flag, length, names, lack) in flags {
            let Some(length) = length else { continue };
            // To state the batch that a file has fixed is no mistake.
            let restates = |spec: &InputSpec| flag == "--batch" && spec.dims.first() == Some(&Dim::Fixed(length));
            if names.is_empty() && !specs.iter().any(restates) {
                let cause = format!("{flag} binds nothing: no input of {} {lack}", model.name());
                return Err(dims.refusal(&cause).help(format!("drop {flag}, or name the dim with --dim NAME=N")));
            }
            names.iter().try_for_each(|name| dims.set(name, length, flag.to_owned()))?;
        }
        let known: Vec<&str> = specs.iter().flat_map(|spec| &spec.dims).filter_map(Dim::name).collect();
        for (name, &length) in &sizes.dims {
            if !known.contains(&name.as_str()) {
                let help = nearest(name, known.iter().copied()).map(|meant| format!("did you mean `{meant}`?"));
                let error = dims.refusal(&format!("{} has no dynamic dim `{name}`", model.name()));
                return Err(error.help(help.unwrap_or_else(|| "use a name above, or drop this --dim".to_owned())));
            }
            dims.set(name, length, "--dim".to_owned())?;
        }
        Ok(dims)
    }

    /// The length of a dim, if it was given one.
    pub fn get(&self, name: &str) -> Option<usize> {
        self.bound.get(name).map(|bound| bound.0)
    }

    /// Gives the other dims their defaults, and builds the graph.
    pub(crate) fn build(
        &self,
        dtype: DType,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<(ForwardShape, Decoder), Error> {
        if let Some(spec) = self.specs.iter().find(|spec| spec.is_static && !self.values.contains_key(&spec.name)) {
            let cause = format!("the elements of the input `{}` decide shapes, so they must be known", spec.name);
            return Err(self.refusal(&cause).help("give real inputs with --input FILE"));
        }
        let mut shape = ForwardShape::new(BTreeMap::new(), dtype);
        shape.values.clone_from(&self.values);
        let (batch, tokens) = (InputSpec::batch_dims(&self.specs), InputSpec::token_dims(&self.specs));
        let (mut open, mut unbound) = (Vec::new(), Vec::new());
        for dim in self.specs.iter().flat_map(|spec| &spec.dims) {
            let Dim::Named { name, default, .. } = dim else { continue };
            match self.get(name).or(*default).or(batch.contains(&name.as_str()).then_some(1)) {
                Some(length) => drop(shape.dims.insert(name.clone(), length)),
                None if tokens.contains(&name.as_str()) => open.push(name),
                None if !unbound.contains(&name.as_str()) => unbound.push(name.as_str()),
                None => {}
            }
        }
        if !unbound.is_empty() {
            let flags: Vec<String> =
                unbound.iter().map(|name| format!("--dim {}", quoted(format!("{name}=N")))).collect();
            let error = self.refusal(&format!("nothing gives a length to `{}`", unbound.join("`, `")));
            return Err(error.help(format!("give real inputs with --input FILE, or use {}", flags.join(" "))));
        }
        // A network does not state its limit on tokens, but cannot be built once its positions outrun a table.
        let (mut length, mut first_failure) = (DEFAULT_SEQ, None);
        loop {
            shape.dims.extend(open.iter().map(|&name| (name.clone(), length)));
            match self.model.forward(&shape, checkpoint) {
                Ok(decoder) if !open.is_empty() && may_outrun(decoder.graph(), length) => length /= 2,
                Ok(decoder) => return Ok((shape, decoder)),
                Err(error) if open.is_empty() || length == 1 => return Err(first_failure.unwrap_or(error).into()),
                Err(error) => (length, first_failure) = (length / 2, first_failure.or(Some(error))),
            }
        }
    }

    fn read(&mut self, spec: &InputSpec, inputs: &Tensors) -> Result<(), Error> {
        let (name, tensor) = (&spec.name, &inputs[&spec.name]);
        let fits = |(dim, &length): (&Dim, &usize)| dim.name().is_some() || *dim == Dim::Fixed(length);
        if tensor.shape().len() != spec.dims.len() || !spec.dims.iter().zip(tensor.shape()).all(fits) {
            let cause = format!("the input `{name}` has the shape {:?}, but the model takes {spec}", tensor.shape());
            return Err(Error::bad(cause).help("save it in that shape"));
        }
        for (dim, &length) in spec.dims.iter().zip(tensor.shape()) {
            dim.name().map_or(Ok(()), |dim| self.set(dim, length, format!("the input `{name}`")))?;
        }
        // Refused here, a wrong type costs no search and no download.
        let tensor = converted(name, tensor, spec.dtype)?;
        self.values.extend(spec.is_static.then(|| (name.clone(), tensor.into_owned())));
        Ok(())
    }

    fn set(&mut self, name: &str, length: usize, source: String) -> Result<(), Error> {
        match self.bound.get(name) {
            Some((other, by)) if *other != length => {
                let cause = format!("the dim `{name}` is {other} by {by}, but {length} by {source}");
                let help =
                    if source.starts_with("--") { format!("drop {source}") } else { "make them agree".to_owned() };
                Err(self.refusal(&cause).help(help))
            }
            Some(_) => Ok(()),
            None => {
                self.bound.insert(name.to_owned(), (length, source));
                Ok(())
            }
        }
    }

    /// An error that lists the inputs with their dims.
    fn refusal(&self, cause: &str) -> Error {
        let specs: Vec<String> = self.specs.iter().map(ToString::to_string).collect();
        Error::bad(format!("{cause}\n  the inputs are {}", listed(&specs)))
    }
}

/// A word as a shell takes it.
fn quoted(word: String) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "_=.-".contains(c)) { word } else { format!("'{word}'") }
}

/// Whether positions that a run counts up, as RoBERTa's are, could pass the end of a table at this length.
fn may_outrun(graph: &Graph, length: usize) -> bool {
    /// A smaller table is not one of positions. Counting starts after those that padding takes.
    const LEAST_ROWS: usize = 16;
    const FIRST_POSITION: usize = 2;
    let mut is_counted = vec![false; graph.values().len()];
    graph.values().any(|value| {
        let (node, counted) = (graph.node(value), |operand: &ValueId| is_counted[operand.index()]);
        let table = || graph.ty(node.operands()[0]).shape(&[]);
        let rows = match *node.op() {
            Op::Gather { dim, .. } if counted(&node.operands()[1]) => table()[dim],
            Op::GatherNd { .. } if counted(&node.operands()[1]) => table().into_iter().max().unwrap_or(0),
            ref op => {
                let counts = matches!(op, Op::CumSum { .. }) || node.operands().iter().any(counted);
                is_counted[value.index()] = counts && matches!(node.ty().dtype(), DType::I32 | DType::I64);
                return false;
            }
        };
        (LEAST_ROWS..length + FIRST_POSITION).contains(&rows)
    })
}
