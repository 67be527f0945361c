//! What one style demands of one module, as pins.

use shardwright_ir::{Axis, Demand, Graph, Layout, Mesh, Module, Op, Pin, Placement, Split, ValueId};

use super::style::{Along, Kind, Style};
use crate::Error;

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
                let default =
                    if style.kind == Kind::Colwise { Along::FromEnd(1) } else { Along::Fixed(Placement::Replicate) };
                output = output.or(Some(default));
                if style.kind == Kind::Colwise && self.module.outputs.iter().any(|&y| self.unfused(y).is_some()) {
                    output = self.fused_output(output)?;
                }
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
            claims.parts.extend(placed.map(|(value, at)| vec![Pin::new(value, Demand::Reached(self.axis, at))]));
        }
        Ok(claims)
    }

    /// Splits the weight of a linear or an embedding. A module that is called twice has an op for each call.
    fn projection(&self, kind: Kind) -> Result<Vec<Pin>, Error> {
        let Self { graph, module, .. } = *self;
        let is_weight = |value: &ValueId| *graph.node(*value).op() == Op::Parameter;
        let unsuited = || {
            Error::bad(format!("{kind} needs a linear or an embedding, and `{}` is neither", module.path))
                .help("match the projections themselves, as in model.layers.*.mlp.up_proj")
        };
        let (mut pins, mut only) = (Vec::new(), None);
        for &op in module.ops.iter().filter(|&&op| graph.node(op).operands().iter().any(is_weight)) {
            let (x, weight, bias, transposed) = match (graph.node(op).op(), graph.node(op).operands()) {
                (Op::MatMul { transposed, .. }, &[x, weight, ref bias @ ..]) => (x, weight, bias.first(), *transposed),
                (Op::Embedding, &[table, ids]) => (ids, table, None, false),
                _ => return Err(unsuited()),
            };
            if !is_weight(&weight) || *only.get_or_insert(weight) != weight {
                return Err(unsuited());
            }
            let from_end =
                |value, back| graph.ty(value).dims().checked_sub(back).map_or(Placement::Replicate, Placement::Split);
            let colwise = kind == Kind::Colwise;
            if let Some(parts) = self.unfused(op).filter(|_| colwise) {
                pins.push(Pin::read_by(op, x, self.axis, Placement::Replicate));
                pins.push(Pin::new(parts, Demand::Held(self.axis, from_end(parts, 2))));
                let bias = bias.filter(|bias| is_weight(bias));
                for (&weight, back) in [(&weight, if transposed { 2 } else { 1 })].into_iter().chain(bias.zip(Some(1)))
                {
                    pins.extend(self.fused_weight(weight, back, parts)?);
                }
                continue;
            }
            pins.extend(self.weight(weight, from_end(weight, if colwise == transposed { 2 } else { 1 })));
            for &bias in bias.into_iter().filter(|bias| is_weight(bias)) {
                pins.extend(self.weight(bias, if colwise { from_end(bias, 1) } else { Placement::Replicate }));
            }
            let whole = colwise || *graph.node(op).op() == Op::Embedding;
            pins.push(Pin::read_by(op, x, self.axis, if whole { Placement::Replicate } else { from_end(x, 1) }));
        }
        only.map(|_| pins).ok_or_else(unsuited)
    }

    /// The result of a fused projection seen as `[.., parts, heads, width]`, if all that it is used for is to take the
    /// parts apart. A split of its leading factor would give one rank the queries and another the keys.
    fn unfused(&self, projected: ValueId) -> Option<ValueId> {
        let graph = self.graph;
        let [(view, _)] = graph.users(projected).collect::<Vec<_>>()[..] else { return None };
        let dims = graph.ty(projected).dims();
        let takes_part = |(user, _)| matches!(graph.node(user).op(), Op::Slice { dim, .. } if dim + 1 == dims);
        let is_view = *graph.node(view).op() == Op::Reshape
            && graph.ty(view).dims() == dims + 2
            && graph.ty(view).sizes().starts_with(graph.ty(projected).sizes().split_last()?.1);
        let is_linear = matches!(graph.node(projected).op(), Op::MatMul { .. });
        (is_linear && is_view && graph.users(view).count() > 1 && graph.users(view).all(takes_part)).then_some(view)
    }

    /// Splits the heads within each part of a fused weight, on the dim that is `back` from its end.
    ///
    /// Only a whole layout can say so, and it would bind the other axes too. Where there are any, the split of the
    /// result leaves the weight no better place.
    fn fused_weight(&self, weight: ValueId, back: usize, view: ValueId) -> Result<Option<Pin>, Error> {
        let ty = self.graph.ty(weight);
        let (Some(dim), &[.., parts, heads, width]) =
            (ty.dims().checked_sub(back), &self.graph.ty(view).shape(&[])[..])
        else {
            return Ok(None);
        };
        if !self.is_only_axis() || heads == 1 {
            return Ok(None);
        }
        let layout = Layout::new(ty, [Split::on_factor(dim, self.axis, parts, width)])?;
        Ok(Some(Pin::new(weight, Demand::Layout(layout))))
    }

    /// What is left to demand of a fused projection's output, whose split on the last dim is that of its heads.
    fn fused_output(&self, output: Option<Along>) -> Result<Option<Along>, Error> {
        let last = self.module.outputs.first().map(|&y| Placement::Split(self.graph.ty(y).dims() - 1));
        let output = output.filter(|&along| along != Along::FromEnd(1) && Some(along) != last.map(Along::Fixed));
        if output.is_some() && !self.is_only_axis() {
            let path = &self.module.path;
            return Err(Error::bad(format!("`{path}` is fused, so on {} colwise takes no other output", self.mesh))
                .help("drop the output, or mark the weight with its factors, as in (None, tp@3x12x64)"));
        }
        Ok(output)
    }

    fn is_only_axis(&self) -> bool {
        self.axis.size() == self.mesh.ranks()
    }

    /// A weight that is stored one way, and that this module reads as it is stored.
    fn weight(&self, weight: ValueId, placement: Placement) -> Vec<Pin> {
        // A whole bias may be read as a pending sum, so that it is added once.
        let is_bias = |(user, port): (ValueId, usize)| self.graph.signature(user).addend() == Some(port);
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
