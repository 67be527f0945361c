//! A routed MLP: the router, the experts that it chooses, and any that every token goes through.

use shardwright_base::ensure;
use shardwright_ir::{Binary, DType, Experts, Gating, MAX_GROUPS, Reduction, Routing, Unary, ValueId};

use super::balance::Tally;
use super::config::needed;
use super::{Mlp, Transformer};
use crate::config::{MAX_EXPERTS, MAX_WIDTH, aliased};
use crate::error::Result;
use crate::json::Fields;
use crate::net::Net;
use crate::recipe::Role;

/// The dim of the experts, in a token's scores.
const EXPERTS: usize = 2;
/// It keeps the gates finite where every sigmoid has underflowed, as in transformers.
const TINY: f32 = 1e-20;

#[derive(Clone, Debug)]
pub(super) struct Mixture {
    pub(super) experts: usize,
    pub(super) inner: usize,
    pub(super) routing: Routing,
    /// The router's module.
    pub(super) router: &'static str,
    /// Whether the router's own product is in f32. Its scores always are.
    pub(super) routes_in_f32: bool,
    /// Whether a score is a sigmoid, with a bias that counts only for the choice. Otherwise it is a softmax.
    pub(super) is_sigmoid: bool,
    /// Whether a token's gates are scaled to add up to 1, before `scale` applies.
    pub(super) normalises: bool,
    pub(super) scale: f32,
    pub(super) gating: Gating,
    /// Whether the router and the experts have biases, and the experts' weights are interleaved.
    pub(super) has_biases: bool,
    /// The width of the MLP that all tokens go through, or 0.
    pub(super) shared_inner: usize,
    /// The factor of the balance loss, if that is on.
    pub(super) balance_weight: Option<f32>,
    /// As published: the module that holds the experts, and an expert's gate, up and down projections.
    pub(super) published_names: [&'static str; 4],
}

impl Transformer {
    /// Routes every layer, with a softmax over all experts. Their number may go by either of two names.
    pub(super) fn route(
        &mut self,
        config: &Fields,
        count: [&str; 2],
        default: usize,
        inner: &str,
    ) -> Result<&mut Mixture> {
        let experts = aliased(config, count, default, MAX_EXPERTS)?;
        let top = needed(config, "num_experts_per_tok", MAX_EXPERTS)?;
        ensure!(top <= experts, "`num_experts_per_tok` is {top}, but there are only {experts} experts");
        ensure!(self.mlp.activation == Unary::Silu, "`hidden_act` must be silu in a mixture of experts");
        self.layers.iter_mut().for_each(|layer| layer.is_routed = true);
        Ok(self.mixture.insert(Mixture {
            experts,
            inner: needed(config, inner, MAX_WIDTH)?,
            routing: Routing::top(top),
            router: "gate",
            routes_in_f32: false,
            is_sigmoid: false,
            normalises: config.flag("norm_topk_prob")?.unwrap_or(false),
            scale: 1.0,
            gating: Gating::Silu,
            has_biases: false,
            shared_inner: 0,
            balance_weight: None,
            published_names: ["mlp", "gate_proj", "up_proj", "down_proj"],
        }))
    }
}

impl Mixture {
    /// Turns the balance loss on where transformers adds it.
    pub(super) fn read_balance(&mut self, config: &Fields) -> Result<()> {
        let weight = config.number("router_aux_loss_coef")?.unwrap_or(0.0) as f32;
        self.balance_weight = (config.flag("output_router_logits")? == Some(true) && weight != 0.0).then_some(weight);
        Ok(())
    }

    /// Limits a token to its best groups of experts, each scored by the sum of so many of its best.
    pub(super) fn read_groups(&mut self, config: &Fields, group_terms: usize) -> Result<()> {
        let groups = needed(config, "n_group", MAX_GROUPS)?;
        let top_groups = needed(config, "topk_group", groups)?;
        let Routing { top, .. } = self.routing;
        let members = self.experts / groups;
        let experts = self.experts;
        let help = "correct `n_group` or `topk_group`";
        ensure!(experts.is_multiple_of(groups), "{experts} experts cannot be dealt into {groups} equal groups"; "{help}");
        ensure!(
            members >= group_terms,
            "a group is scored by its best {group_terms} experts, but {experts} in {groups} groups leave it {members}"; "{help}"
        );
        ensure!(
            top <= top_groups * members,
            "{experts} experts in {groups} groups do not give a token {top} from its {top_groups} best"; "{help}"
        );
        self.routing = Routing { top, groups, top_groups, group_terms };
        Ok(())
    }

    /// `dense` is the model's other MLP, whose kind the shared one has.
    pub(super) fn apply(
        &self,
        net: &mut Net<'_>,
        x: ValueId,
        dense: Mlp,
        tally: &mut Option<Tally>,
    ) -> Result<ValueId> {
        let gates = net.module(self.router, |net| self.gates(net, x, tally))?;
        let routed = net.module("experts", |net| self.experts(net, x, gates))?;
        if self.shared_inner == 0 {
            return Ok(routed);
        }
        let shared = net.module("shared_experts", |net| Mlp { inner: self.shared_inner, ..dense }.apply(net, x))?;
        Ok(net.b.binary(Binary::Add, routed, shared)?)
    }

    /// A gate for each expert, which is zero unless the token chooses it.
    fn gates(&self, net: &mut Net<'_>, x: ValueId, tally: &mut Option<Tally>) -> Result<ValueId> {
        let weight = net.parameter("weight", &[self.experts, net.width(x)], Role::Whole)?;
        let bias = self.has_biases.then(|| net.parameter("bias", &[self.experts], Role::Whole)).transpose()?;
        let x = if self.routes_in_f32 { net.in_type(x, DType::F32)? } else { x };
        let logits = net.b.linear(x, weight, bias)?;
        let logits = net.batched(logits);
        let logits = net.in_type(logits, DType::F32)?;
        let scores =
            if self.is_sigmoid { net.b.unary(Unary::Sigmoid, logits) } else { net.b.softmax(logits, EXPERTS) }?;
        let mut ranks = scores;
        if self.is_sigmoid {
            // Its steps are smaller than the gaps between 16-bit numbers of its size.
            let bias = net.parameter_in("e_score_correction_bias", DType::F32, &[self.experts], Role::Whole)?;
            ranks = net.b.binary(Binary::Add, scores, bias)?;
        }
        let choices = net.b.route(ranks, self.routing)?;
        if let Some(tally) = tally {
            tally.count(net, choices, scores)?;
        }
        let mut gates = net.b.binary(Binary::Mul, scores, choices)?;
        if self.normalises {
            let sum = net.b.reduce(Reduction::Sum, gates, &[EXPERTS], true)?;
            let sum = if self.is_sigmoid { net.b.unary(Unary::Offset(TINY.into()), sum)? } else { sum };
            gates = net.b.binary(Binary::Div, gates, sum)?;
        }
        if self.scale != 1.0 {
            gates = net.b.unary(Unary::Scale(self.scale.into()), gates)?;
        }
        Ok(gates)
    }

    fn experts(&self, net: &mut Net<'_>, x: ValueId, gates: ValueId) -> Result<ValueId> {
        let Self { experts, inner, has_biases: is_interleaved, .. } = *self;
        let hidden = net.width(x);
        let [gate_up, down] = if is_interleaved {
            [([experts, hidden, 2 * inner], Role::Split(2)), ([experts, inner, hidden], Role::Split(1))]
        } else {
            [
                ([experts, 2 * inner, hidden], Role::Fused { dim: 1, parts: 2, unit: 1 }),
                ([experts, hidden, inner], Role::Split(2)),
            ]
        };
        let gate_up = net.matrix("gate_up_proj", &gate_up.0, gate_up.1, is_interleaved)?;
        let down = net.matrix("down_proj", &down.0, down.1, is_interleaved)?;
        let bias = self.has_biases.then(|| net.parameter("gate_up_proj_bias", &[experts, 2 * inner], Role::Split(1)));
        let how = Experts {
            top: self.routing.top,
            gating: self.gating,
            is_interleaved,
            imbalance: net.expert_imbalance().into(),
        };
        let y = net.b.experts([x, gates, gate_up, down], bias.transpose()?, how)?;
        let y = net.batched(y);
        if !self.has_biases {
            return Ok(y);
        }
        // The biases of the chosen experts, each times its gate.
        let bias = net.parameter("down_proj_bias", &[experts, hidden], Role::RowBias)?;
        let gates = net.in_type(gates, net.b.ty(x).dtype())?;
        let biases = net.b.matmul(gates, bias)?;
        Ok(net.b.binary(Binary::Add, y, biases)?)
    }
}
