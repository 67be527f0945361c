//! Routing, and a mixture of experts with its gradients. The experts go in passes, of as many as the workspace has room for.

use shardwright_ir::{Error, ExpertSizes, Experts, Routing};

use super::abi::structs;
use super::common::Data;
use super::dispatch::Backward;
use super::matmul::TILE;
use super::modules::entry;
use super::{Address, Operand, Script};

structs! {
    Route { tokens: usize, groups: i32, members: i32, top: i32, top_groups: i32, group_terms: i32, scores: Data, out: Data }

    /// The routing of one pass, which has so many `experts` of the rank's from the first on.
    Slots {
        tokens: usize, per_token: usize, first_expert: usize, experts: usize, all_experts: usize, gates: Data,
        slot_experts: Address, lists: Address, counts: Address,
    }

    /// A row for each slot, or one for each token that all its slots share.
    SlotRows { data: Data, width: usize, are_by_token: bool }

    /// A matrix that `is_deep` has a row for each column of the result.
    GroupedProduct { slots: Slots, x: SlotRows, weights: Data, is_deep: bool, columns: usize, out: Data }

    GroupedGradient { slots: Slots, left: SlotRows, right: SlotRows, out: Data }

    /// Only the backward has `slopes`, which are the gradients of the activations.
    Activate {
        slots: Slots, inner: usize, is_interleaved: bool, alpha: f32, limit: f32, added: f32, bias: Data, projections: Data,
        activations: Data, slopes: Data, gate_gradients: Data,
    }

    AddSlots { slots: Slots, width: usize, rows: Data, out: Data }
}

/// Some of a rank's experts, with their part of the workspace.
struct Pass {
    op: Experts,
    slots: Slots,
    x: SlotRows,
    projections: SlotRows,
    activations: SlotRows,
    slopes: SlotRows,
    /// Each slot's term of the result, or of the tokens' gradient.
    terms: SlotRows,
}

/// `operands` are the tokens, the gates and the two weights. There is no pass if the rank holds no part of any expert.
fn passes(op: Experts, [x, gates, _, down]: [&Operand; 4], workspace: &Operand) -> Result<Vec<Pass>, Error> {
    let sizes = op.sizes(&x.shape, &down.shape);
    let ExpertSizes { tokens, hidden, experts, inner } = sizes;
    if tokens * experts * inner == 0 {
        return Ok(Vec::new());
    }
    let fits = |&count: &usize| {
        op.workspace(sizes, count, x.dtype).bytes <= workspace.elements()
            && i32::try_from(tokens * op.top.min(count)).is_ok()
    };
    let too_many = || Error::new(format!("a GPU routes up to {} tokens at once, not {tokens}", i32::MAX));
    let at_once = (1..=experts).rev().find(fits).ok_or_else(too_many)?;
    let room = op.workspace(sizes, at_once, x.dtype);
    let [slot_experts, lists, counts] = room.lists.map(|offset| workspace.address + offset as Address);
    let rows = |part: usize, width: usize| SlotRows {
        data: Data::new(workspace.address + room.rows[part] as Address, x.dtype),
        width,
        are_by_token: false,
    };
    let pass = |first_expert: usize| Pass {
        op,
        slots: Slots {
            tokens,
            per_token: room.slots_per_token,
            first_expert,
            experts: at_once.min(experts - first_expert),
            all_experts: experts,
            gates: gates.data(),
            slot_experts,
            lists,
            counts,
        },
        x: SlotRows::of_tokens(x),
        projections: rows(0, 2 * inner),
        activations: rows(1, inner),
        slopes: rows(2, inner),
        terms: rows(3, hidden),
    };
    Ok((0..experts).step_by(at_once).map(pass).collect())
}

impl SlotRows {
    /// The right side of a bias's gradient.
    const ONES: Self = Self { data: Data::NONE, width: 1, are_by_token: false };

    fn of_tokens(x: &Operand) -> Self {
        Self { data: x.data(), width: x.width(), are_by_token: true }
    }
}

impl Pass {
    fn activation(&self, bias: Option<&Operand>) -> Activate {
        let [alpha, limit, added] = self.op.gating.constants();
        Activate {
            slots: self.slots,
            inner: self.activations.width,
            is_interleaved: self.op.is_interleaved,
            alpha,
            limit,
            added,
            bias: Data::optional(bias),
            projections: self.projections.data,
            activations: self.activations.data,
            slopes: Data::NONE,
            gate_gradients: Data::NONE,
        }
    }

    /// The two sides of a weight's gradient, from the rows that it takes and the gradients of those that it gives.
    fn sides(&self, inputs: SlotRows, outputs: SlotRows) -> [SlotRows; 2] {
        if self.op.is_interleaved { [inputs, outputs] } else { [outputs, inputs] }
    }
}

impl Script {
    pub(super) fn route(&mut self, routing: Routing, scores: &Operand, out: &Operand) {
        let Routing { top, groups, top_groups, group_terms } = routing;
        let tokens = scores.elements() / scores.width();
        let [groups, members, top, top_groups, group_terms] =
            [groups, scores.width() / groups, top, top_groups, group_terms].map(|count| count as i32);
        let route =
            Route { tokens, groups, members, top, top_groups, group_terms, scores: scores.data(), out: out.data() };
        self.each(entry::route, tokens, route);
    }

    pub(super) fn experts(
        &mut self,
        op: Experts,
        inputs: &[Operand],
        out: &Operand,
        workspace: &Operand,
    ) -> Result<(), Error> {
        let operands @ [_, _, gate_up, down] = [0, 1, 2, 3].map(|index| &inputs[index]);
        let passes = passes(op, operands, workspace)?;
        if passes.is_empty() {
            self.clear(out);
        }
        for pass in passes {
            self.project(&pass, gate_up);
            self.launch(entry::activate, pass.slots.tokens * pass.slots.per_token, pass.activation(inputs.get(4)));
            self.grouped_product(pass.slots, pass.activations, down, !op.is_interleaved, pass.terms);
            self.add_slots(&pass, out);
        }
        Ok(())
    }

    pub(super) fn experts_backward(&mut self, op: Experts, call: &Backward<'_>) -> Result<(), Error> {
        let operands @ [_, _, gate_up, down] = [call.tensor(0)?, call.tensor(1)?, call.tensor(2)?, call.tensor(3)?];
        let (gradients, workspace) = call.outs.split_at(call.wanted.len());
        let passes = passes(op, operands, &workspace[0])?;
        if passes.is_empty() {
            gradients.iter().for_each(|out| self.clear(out));
        }
        // The gates that are zero have no slot.
        call.gradient(1).into_iter().for_each(|out| self.clear(out));
        let incoming = SlotRows::of_tokens(call.incoming);
        for pass in passes {
            let slots = pass.slots;
            self.project(&pass, gate_up);
            self.grouped_product(slots, incoming, down, op.is_interleaved, pass.slopes);
            let mut activation = pass.activation(call.tensor(4).ok());
            activation.slopes = pass.slopes.data;
            activation.gate_gradients = Data::optional(call.gradient(1));
            self.launch(entry::activate, slots.tokens * slots.per_token, activation);
            self.grouped_gradient(slots, pass.sides(pass.x, pass.projections), call.gradient(2));
            self.grouped_gradient(slots, pass.sides(pass.activations, incoming), call.gradient(3));
            self.grouped_gradient(slots, [pass.projections, SlotRows::ONES], call.gradient(4));
            if let Some(out) = call.gradient(0) {
                self.grouped_product(slots, pass.projections, gate_up, op.is_interleaved, pass.terms);
                self.add_slots(&pass, out);
            }
        }
        Ok(())
    }

    /// Lists each expert's slots, and computes their gate and up projections.
    fn project(&mut self, pass: &Pass, gate_up: &Operand) {
        self.each(entry::assign_slots, pass.slots.tokens, pass.slots);
        self.launch(entry::list_slots, pass.slots.experts, pass.slots);
        self.grouped_product(pass.slots, pass.x, gate_up, !pass.op.is_interleaved, pass.projections);
    }

    fn grouped_product(&mut self, slots: Slots, x: SlotRows, weights: &Operand, is_deep: bool, out: SlotRows) {
        let blocks = slots.experts * slots.tokens.div_ceil(TILE) * out.width.div_ceil(TILE);
        let product = GroupedProduct { slots, x, weights: weights.data(), is_deep, columns: out.width, out: out.data };
        self.launch(entry::grouped_product, blocks, product);
    }

    fn grouped_gradient(&mut self, slots: Slots, [left, right]: [SlotRows; 2], out: Option<&Operand>) {
        let Some(out) = out else { return };
        let blocks = slots.experts * left.width.div_ceil(TILE) * right.width.div_ceil(TILE);
        self.launch(entry::grouped_gradient, blocks, GroupedGradient { slots, left, right, out: out.data() });
    }

    fn add_slots(&mut self, pass: &Pass, out: &Operand) {
        let sum = AddSlots { slots: pass.slots, width: pass.terms.width, rows: pass.terms.data, out: out.data() };
        self.each(entry::add_slots, out.elements(), sum);
    }
}
