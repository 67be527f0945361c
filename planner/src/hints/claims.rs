//! What one style demands of one module, as pins.

use shardwright_base::Error;
use shardwright_ir::{Axis, Demand, Graph, Mesh, Module, Op, Pin, Placement, ValueId};

use super::style::{Along, Kind, Style};

/// What a hint demands at one of the paths that it matches. Each list of pins stands or falls as one.
#[derive(Default)]
pub(super) struct Claims {
    /// What makes the style what it is. If a later hint overrides this, the rest has no point and goes too.
    pub(super) core: Vec<Pin>,
    /// What a later hint may override alone: an input's layout, an output's, or one weight's.
    pub(super) parts: Vec<Vec<Pin>>,
    /// Why only a part of the style applies.
    pub(super) caveat: Option<&'static str>,
}

/// One module, along one axis.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub(super) graph: &'a Graph,
    pub(super) mesh: &'a Mesh,
    pub(super) module: &'a Module,
    pub(super) axis: Axis,
}

impl Site<'_> {
    pub(super) fn claims(&self, style: &Style) -> Result<Claims, Error> {
        let mut claims = Claims::default();
        let mut output = style.output;
        match style.kind {
            Kind::Colwise | Kind::Rowwise => {
                claims.core = self.projection(style.kind)?;
                let convolves = self.module.ops.iter().any(|&op| matches!(self.graph.node(op).op(), Op::Conv { .. }));
                output = output.or(Some(match style.kind {
                    Kind::Colwise if convolves => Along::Fixed(Placement::Split(1)),
                    Kind::Colwise => Along::FromEnd(1),
                    _ => Along::Fixed(Placement::Replicate),
                }));
            }
            // The output is computed split, and is not pinned to stay so: one gather then serves all its users.
            Kind::Sequence(dim) => {
                claims.core = self.whole_weights().flatten().collect();
                for (input, placement) in
                    self.placed("input", &self.module.inputs, Along::Fixed(Placement::Split(dim)))?
                {
                    if dim + 1 == self.graph.ty(input).dims() && self.is_normalised(input) {
                        claims.caveat = Some("only replicates the weights, since the input has no sequence dim,");
                    } else {
                        claims.core.extend(self.reads(input, placement));
                    }
                }
            }
            // With no axis named it covers them all, or the search would split the weights along another instead.
            Kind::Replicate => {
                for axis in self.mesh.axes().filter(|&axis| style.axis.is_none() || axis == self.axis) {
                    claims.parts.extend(Site { axis, ..*self }.whole_weights());
                }
            }
            Kind::PrepareInput | Kind::PrepareOutput => {}
        }
        if let Some(along) = style.input {
            for (input, placement) in self.placed("input", &self.module.inputs, along)? {
                claims.parts.push(match style.kind {
                    Kind::PrepareInput => self.reads(input, placement).collect(),
                    _ => vec![Pin::new(input, Demand::Reached(self.axis, placement))],
                });
            }
        }
        if let Some(along) = output {
            let placed = self.placed("output", &self.module.outputs, along)?.into_iter();
            let reached = |(value, at)| Pin::new(value, Demand::Reached(self.axis, self.by_heads(value, value, 1, at)));
            claims.parts.extend(placed.map(|placed| vec![reached(placed)]));
        }
        Ok(claims)
    }

    /// Splits the weight of a linear, a convolution or an embedding. A module that is called twice has an op for each call.
    fn projection(&self, kind: Kind) -> Result<Vec<Pin>, Error> {
        let Self { graph, module, .. } = *self;
        let is_weight = |value: &ValueId| *graph.node(*value).op() == Op::Parameter;
        let unsuited = || {
            Error::bad(format!(
                "{kind} needs a linear, a convolution or an embedding, and `{}` is none of them",
                module.path
            ))
            .help(if module.ops.iter().any(|&op| matches!(graph.node(op).op(), Op::Experts(_))) {
                "split experts with --ep or --tp, or --mark their weights"
            } else {
                "match the projections themselves, as in model.layers.*.mlp.up_proj"
            })
        };
        let (mut pins, mut only) = (Vec::new(), None);
        for &op in module.ops.iter().filter(|&&op| graph.node(op).operands().iter().any(is_weight)) {
            let (x, weight, bias, transposed) = match (graph.node(op).op(), graph.node(op).operands()) {
                (Op::MatMul { transposed, .. }, &[x, weight, ref bias @ ..]) => (x, weight, bias.first(), *transposed),
                (Op::Embedding | Op::Gather { dim: 0, .. }, &[table, ids]) => (ids, table, None, false),
                (Op::Conv { .. }, &[x, weight, ref bias @ ..]) => (x, weight, bias.first(), true),
                _ => return Err(unsuited()),
            };
            if !is_weight(&weight) || *only.get_or_insert(weight) != weight {
                return Err(unsuited());
            }
            let from_end =
                |value, back| graph.ty(value).dims().checked_sub(back).map_or(Placement::Replicate, Placement::Split);
            let colwise = kind == Kind::Colwise;
            let outputs = |value, back| self.by_heads(op, value, back, from_end(value, back));
            // A convolution is a linear on its channels, which come before its spatial dims.
            let spatial = if matches!(graph.node(op).op(), Op::Conv { .. }) { graph.ty(x).dims() - 2 } else { 0 };
            let back = spatial + if colwise == transposed { 2 } else { 1 };
            pins.extend(self.weight(weight, if colwise { outputs(weight, back) } else { from_end(weight, back) }));
            for &bias in bias.into_iter().filter(|bias| is_weight(bias)) {
                pins.extend(self.weight(bias, if colwise { outputs(bias, 1) } else { Placement::Replicate }));
            }
            let whole = colwise || matches!(graph.node(op).op(), Op::Embedding | Op::Gather { .. });
            pins.push(Pin::read_by(
                op,
                x,
                self.axis,
                if whole { Placement::Replicate } else { from_end(x, spatial + 1) },
            ));
        }
        only.map(|_| pins).ok_or_else(unsuited)
    }

    /// Moves a split of a fused projection's outputs, which are `back` dims from the end of `value`, to the heads inside
    /// each part. On the leading factor it would give one rank the queries and another the keys.
    fn by_heads(&self, projected: ValueId, value: ValueId, back: usize, placement: Placement) -> Placement {
        match (placement, self.fused_parts(projected)) {
            (Placement::Split(dim), Some((parts, unit))) if dim + back == self.graph.ty(value).dims() => {
                Placement::Strided { dim, parts, unit }
            }
            _ => placement,
        }
    }

    /// The number of parts and the width of a head, if a value is only viewed as `[.., parts, heads, width]`, or
    /// with the last two as one dim, and then sliced into its parts.
    fn fused_parts(&self, projected: ValueId) -> Option<(usize, usize)> {
        let graph = self.graph;
        let [(view, _)] = graph.users(projected).collect::<Vec<_>>()[..] else { return None };
        let (_, leading) = graph.ty(projected).sizes().split_last()?;
        let parts = graph.ty(view).sizes().strip_prefix(leading)?.first()?.bound();
        let within = (leading.len() + 1..graph.ty(view).dims()).flat_map(|dim| graph.ty(view).factors(dim));
        let [heads, ref rest @ ..] = within.collect::<Vec<_>>()[..] else { return None };
        let width = rest.iter().product::<usize>();
        let takes_part = |(user, _)| matches!(graph.node(user).op(), Op::Slice { dim, .. } if *dim == leading.len());
        let is_fused = *graph.node(view).op() == Op::Reshape
            && [parts, heads, width].iter().all(|&size| size > 1)
            && graph.users(view).count() > 1
            && graph.users(view).all(takes_part);
        is_fused.then_some((parts, width))
    }

    /// A weight that is stored one way, and that this module reads as it is stored.
    fn weight(&self, weight: ValueId, placement: Placement) -> Vec<Pin> {
        // A whole bias may be read as a pending sum, so that it is added once.
        let is_bias = |(user, port): (ValueId, usize)| self.graph.shared_signature(user).addend() == Some(port);
        let reads = self.reads(weight, placement).filter(|pin| !pin.readers(self.graph).any(is_bias));
        [Pin::new(weight, Demand::Held(self.axis, placement))].into_iter().chain(reads).collect()
    }

    fn whole_weights(&self) -> impl Iterator<Item = Vec<Pin>> {
        self.module.parameters.iter().map(|&weight| self.weight(weight, Placement::Replicate))
    }

    fn readers(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        self.graph.users(value).map(|(user, _)| user).filter(|user| self.module.ops.binary_search(user).is_ok())
    }

    fn reads(&self, value: ValueId, placement: Placement) -> impl Iterator<Item = Pin> {
        self.readers(value).map(move |user| Pin::read_by(user, value, self.axis, placement))
    }

    /// Whether a norm reads it. A decoder's last norm sees one token of each sequence, as `[batch, hidden]`.
    fn is_normalised(&self, input: ValueId) -> bool {
        self.readers(input).any(|user| matches!(self.graph.node(user).op(), Op::Norm { .. }))
    }

    /// The module's inputs or outputs, each with the placement as it applies to its dims.
    fn placed(&self, role: &str, values: &[ValueId], along: Along) -> Result<Vec<(ValueId, Placement)>, Error> {
        if values.is_empty() {
            return Err(lacks(&self.module.path, role));
        }
        let name = format!("the {role} of `{}`", self.module.path);
        values.iter().map(|&value| Ok((value, along.on(&name, self.graph.ty(value))?))).collect()
    }
}

/// The error for a module that has no input or no output.
pub(super) fn lacks(path: &str, role: &str) -> Error {
    Error::bad(format!("`{path}` has no {role} in this graph")).help("narrow the pattern to leave it out")
}
