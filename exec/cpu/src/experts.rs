//! A mixture of experts, forward and backward.
//!
//! Each expert in turn gathers a block of the tokens that chose it, runs its MLP on them, and adds the results back. So an
//! expert that no token chose is never read. The backward computes the gate and up projections again, and so the forward
//! saves nothing whose size depends on the routing.

use shardwright_ir::{CPU_ROWS, Error, ExpertSizes, Experts, Gating, Reduction};

use super::backward::{Backward, MAX_OUTPUTS};
use super::gemm::{Product, Rows};
use super::lanes::{Element, Lanes, with_element};
use super::{Call, Scratch, View, math};

/// One rank's part of the op.
struct Mixture<'a, E> {
    op: Experts,
    sizes: ExpertSizes,
    x: &'a [f32],
    gates: &'a [f32],
    gate_up: Projection<'a, E>,
    down: Projection<'a, E>,
    /// It is empty if there is none.
    bias: &'a [f32],
}

/// One weight of all the experts.
struct Projection<'a, E> {
    elements: &'a [E],
    inputs: usize,
    outputs: usize,
    /// Whether an expert's matrix has a row for each output.
    is_by_outputs: bool,
}

/// Some tokens that have chosen one expert, with a row of each buffer for each.
struct Block<'a> {
    expert: usize,
    tokens: &'a [usize],
    x: &'a mut [f32],
    y: &'a mut [f32],
    projections: &'a mut [f32],
    activations: &'a mut [f32],
    slopes: &'a mut [f32],
}

pub(super) fn run<L: Lanes>(
    lanes: L,
    call: &Call<'_>,
    op: Experts,
    out: &mut [f32],
    room: &mut [f32],
    scratch: &mut Scratch,
) {
    out.fill(0.0);
    let operands = [0, 1, 2, 3].map(call.operand);
    with_element!(operands[2].dtype, E => {
        let mixture = Mixture::<E>::new(op, operands, call.optional(4));
        mixture.each_block(room, |mut block| {
            mixture.activate(lanes, &mut block, scratch);
            mixture.weigh(lanes, block.expert, block.tokens, block.activations);
            mixture.down.apply(lanes, block.expert, block.activations, block.y, scratch);
            add_rows(lanes, block.y, block.tokens, out);
        });
    });
}

/// The gradients start at zero, and those that are not wanted are empty.
pub(super) fn backward<L: Lanes>(
    lanes: L,
    call: &Backward<'_>,
    op: Experts,
    [dx, dgates, dgate_up, ddown, dbias, _]: [&mut [f32]; MAX_OUTPUTS],
    room: &mut [f32],
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let operands = [call.tensor(0)?, call.tensor(1)?, call.tensor(2)?, call.tensor(3)?];
    with_element!(operands[2].dtype, E => {
        let mixture = Mixture::<E>::new(op, operands, (call.saved)(4));
        let ExpertSizes { experts, inner, .. } = mixture.sizes;
        mixture.each_block(room, |mut block| {
            let Block { expert, tokens, .. } = block;
            mixture.activate(lanes, &mut block, scratch);
            gather_rows(call.incoming.elements(), tokens, block.y);
            mixture.down.apply_back(lanes, expert, block.y, block.slopes, scratch);
            let rows = block.activations.chunks_exact(inner).zip(block.slopes.chunks_exact(inner));
            for (token, (activations, slopes)) in tokens.iter().zip(rows) {
                if let Some(dgate) = dgates.get_mut(token * experts + expert) {
                    *dgate = activations.iter().zip(slopes).map(|(activation, slope)| activation * slope).sum();
                }
            }
            mixture.weigh(lanes, expert, tokens, block.activations);
            mixture.weigh(lanes, expert, tokens, block.slopes);
            mixture.down.add_gradient(lanes, expert, [block.activations, block.y], ddown, scratch);

            mixture.differentiate(lanes, block.slopes, block.projections);
            mixture.gate_up.add_gradient(lanes, expert, [block.x, block.projections], dgate_up, scratch);
            for row in block.projections.chunks_exact(2 * inner) {
                add_rows(lanes, row, &[expert], dbias);
            }
            if !dx.is_empty() {
                mixture.gate_up.apply_back(lanes, expert, block.projections, block.y, scratch);
                add_rows(lanes, block.y, tokens, dx);
            }
        });
    });
    Ok(())
}

impl<'a, E: Element> Mixture<'a, E> {
    fn new(op: Experts, [x, gates, gate_up, down]: [View<'a>; 4], bias: Option<View<'a>>) -> Self {
        let sizes = op.sizes(x.shape, down.shape);
        let is_by_outputs = !op.is_interleaved;
        let projection = |weights: View<'a>, inputs, outputs| Projection {
            elements: weights.elements(),
            inputs,
            outputs,
            is_by_outputs,
        };
        Self {
            op,
            sizes,
            x: x.elements(),
            gates: gates.elements(),
            gate_up: projection(gate_up, sizes.hidden, 2 * sizes.inner),
            down: projection(down, sizes.inner, sizes.hidden),
            bias: bias.map_or(&[], |bias| bias.elements()),
        }
    }

    fn gate(&self, token: usize, expert: usize) -> f32 {
        self.gates[token * self.sizes.experts + expert]
    }

    fn each_block(&self, room: &mut [f32], mut work: impl FnMut(Block<'_>)) {
        let ExpertSizes { tokens, hidden, experts, inner } = self.sizes;
        if inner == 0 {
            return;
        }
        for expert in 0..experts {
            let mut chosen = (0..tokens).filter(|&token| self.gate(token, expert) != 0.0).peekable();
            while chosen.peek().is_some() {
                let mut tokens = [0; CPU_ROWS];
                let rows = tokens.iter_mut().zip(&mut chosen).map(|(place, token)| *place = token).count();
                let (x, rest) = room.split_at_mut(rows * hidden);
                let (y, rest) = rest.split_at_mut(rows * hidden);
                let (projections, rest) = rest.split_at_mut(rows * 2 * inner);
                let (activations, rest) = rest.split_at_mut(rows * inner);
                let slopes = &mut rest[..rows * inner];
                work(Block { expert, tokens: &tokens[..rows], x, y, projections, activations, slopes });
            }
        }
    }

    /// Fills a block's tokens, their projections, and the activations of those.
    fn activate<L: Lanes>(&self, lanes: L, block: &mut Block<'_>, scratch: &mut Scratch) {
        let inner = self.sizes.inner;
        gather_rows(self.x, block.tokens, block.x);
        self.gate_up.apply(lanes, block.expert, block.x, block.projections, scratch);
        let bias = self.bias.get(block.expert * 2 * inner..).unwrap_or_default();
        let rows = block.projections.chunks_exact_mut(2 * inner).zip(block.activations.chunks_exact_mut(inner));
        lanes.enabled(
            #[inline(always)]
            || {
                for (projections, activations) in rows {
                    projections.iter_mut().zip(bias).for_each(|(projection, bias)| *projection += bias);
                    self.each_pair(
                        projections,
                        activations,
                        #[inline(always)]
                        |gate, up, activation| {
                            *activation = Gated::new(self.op.gating, *gate, *up).activation();
                        },
                    );
                }
            },
        );
    }

    /// Replaces the projections by their gradients, given those of the activations.
    fn differentiate<L: Lanes>(&self, lanes: L, slopes: &mut [f32], projections: &mut [f32]) {
        let inner = self.sizes.inner;
        let rows = projections.chunks_exact_mut(2 * inner).zip(slopes.chunks_exact_mut(inner));
        lanes.enabled(
            #[inline(always)]
            || {
                for (projections, slopes) in rows {
                    self.each_pair(
                        projections,
                        slopes,
                        #[inline(always)]
                        |gate, up, slope| {
                            [*gate, *up] = Gated::new(self.op.gating, *gate, *up).slopes().map(|own| own * *slope);
                        },
                    );
                }
            },
        );
    }

    /// Visits one token's gate and up projections in pairs, each with its element of a row as wide as the expert.
    #[inline(always)]
    fn each_pair(&self, projections: &mut [f32], row: &mut [f32], visit: impl Fn(&mut f32, &mut f32, &mut f32)) {
        if self.op.is_interleaved {
            for ([gate, up], element) in projections.as_chunks_mut().0.iter_mut().zip(row) {
                visit(gate, up, element);
            }
        } else {
            let (gates, ups) = projections.split_at_mut(row.len());
            for ((gate, up), element) in gates.iter_mut().zip(ups).zip(row) {
                visit(gate, up, element);
            }
        }
    }

    /// Multiplies each token's row by its gate for an expert.
    fn weigh<L: Lanes>(&self, lanes: L, expert: usize, tokens: &[usize], rows: &mut [f32]) {
        lanes.enabled(
            #[inline(always)]
            || {
                for (row, &token) in rows.chunks_exact_mut(self.sizes.inner).zip(tokens) {
                    let gate = self.gate(token, expert);
                    row.iter_mut().for_each(|element| *element *= gate);
                }
            },
        );
    }
}

/// A pair of projections, after any clamp.
struct Gated {
    gate: f32,
    up: f32,
    alpha: f32,
    sigmoid: f32,
    /// Whether the gate, and whether the up projection, was within its limit.
    are_free: [bool; 2],
}

impl Gated {
    #[inline(always)]
    fn new(gating: Gating, gate: f32, up: f32) -> Self {
        let [alpha, limit, added] = gating.constants();
        let are_free = [gate <= limit, up.abs() <= limit];
        let gate = math::apply(Reduction::Min, gate, limit);
        let up = math::max(math::apply(Reduction::Min, up, limit), -limit) + added;
        Self { gate, up, alpha, sigmoid: math::sigmoid(alpha * gate), are_free }
    }

    #[inline(always)]
    fn activation(&self) -> f32 {
        self.gate * self.sigmoid * self.up
    }

    /// The activation's slopes by the gate and by the up projection.
    #[inline(always)]
    fn slopes(&self) -> [f32; 2] {
        let by_gate = self.up * self.sigmoid * (1.0 + self.alpha * self.gate * (1.0 - self.sigmoid));
        [if self.are_free[0] { by_gate } else { 0.0 }, if self.are_free[1] { self.gate * self.sigmoid } else { 0.0 }]
    }
}

impl<E: Element> Projection<'_, E> {
    /// From rows of inputs to rows of outputs.
    fn apply<L: Lanes>(&self, lanes: L, expert: usize, x: &[f32], out: &mut [f32], scratch: &mut Scratch) {
        self.product(expert, x, [self.inputs, self.outputs], self.is_by_outputs).compute(
            lanes,
            out,
            &mut scratch.panel,
        );
    }

    /// From the outputs' gradients to the inputs'.
    fn apply_back<L: Lanes>(&self, lanes: L, expert: usize, dy: &[f32], out: &mut [f32], scratch: &mut Scratch) {
        self.product(expert, dy, [self.outputs, self.inputs], !self.is_by_outputs).compute(
            lanes,
            out,
            &mut scratch.panel,
        );
    }

    fn product<'p>(&'p self, expert: usize, a: &'p [f32], [k, n]: [usize; 2], transposed: bool) -> Product<'p, E> {
        let b = Rows { elements: &self.elements[expert * k * n..], stride: if transposed { k } else { n } };
        let m = a.len() / k;
        Product {
            m,
            n,
            k,
            a: Rows { elements: a, stride: k },
            b,
            transposed,
            alpha: 1.0,
            accumulate: false,
            c_stride: n,
        }
    }

    /// Adds to an expert's gradient, unless that is not wanted.
    fn add_gradient<L: Lanes>(
        &self,
        lanes: L,
        expert: usize,
        [x, dy]: [&[f32]; 2],
        out: &mut [f32],
        scratch: &mut Scratch,
    ) {
        if out.is_empty() {
            return;
        }
        let k = x.len() / self.inputs;
        let x = Rows { elements: x, stride: self.inputs };
        let dy = Rows { elements: dy, stride: self.outputs };
        let [a, b] = if self.is_by_outputs { [dy, x] } else { [x, dy] };
        let [m, n] = [a.stride, b.stride];
        let product = Product { m, n, k, a, b, transposed: false, alpha: 1.0, accumulate: true, c_stride: n };
        product.by_blocks(lanes, true, &mut out[expert * m * n..], &mut scratch.panel, &mut scratch.spare);
    }
}

fn gather_rows(from: &[f32], rows: &[usize], out: &mut [f32]) {
    let width = out.len() / rows.len();
    for (out, row) in out.chunks_exact_mut(width).zip(rows) {
        out.copy_from_slice(&from[row * width..][..width]);
    }
}

/// An empty `out` is a gradient that is not wanted.
fn add_rows<L: Lanes>(lanes: L, terms: &[f32], rows: &[usize], out: &mut [f32]) {
    if out.is_empty() {
        return;
    }
    let width = terms.len() / rows.len();
    lanes.enabled(
        #[inline(always)]
        || {
            for (terms, row) in terms.chunks_exact(width).zip(rows) {
                out[row * width..].iter_mut().zip(terms).for_each(|(out, term)| *out += term);
            }
        },
    );
}
