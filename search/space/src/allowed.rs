//! The options that are left to a search: by the pins at first, and then by each branch that it takes.

use std::sync::Arc;

use hashbrown::HashMap;
use index_vec::IndexVec;
use shardwright_ir::{Demand, Error, Mesh, Recompute};
use shardwright_rules::Rules;
use smallvec::SmallVec;

use crate::fold::{BlockId, Demands, Port};
use crate::zero::{ZeroRule, hold_to_stage};
use crate::{BlockPlan, Domain, OptionId, Space, VariableId, VariableOption};

/// The demands on a variable, each with its port.
type PortDemands<'d> = SmallVec<[(usize, &'d Demand); 2]>;

/// Some of a space's plans.
#[derive(Clone, Debug)]
pub struct Allowed {
    /// For each variable, in ascending order. None is empty.
    pub options: IndexVec<VariableId, Arc<[OptionId]>>,
    /// For each block, the modes of recompute.
    pub modes: IndexVec<BlockId, SmallVec<[Recompute; 3]>>,
    /// Whether each layer of a stack must hand its value on as it took it.
    pub keeps_boundaries: bool,
}

impl Allowed {
    /// Whether nothing is left to decide.
    pub fn is_one_plan(&self) -> bool {
        self.options.iter().all(|options| options.len() == 1) && self.modes.iter().all(|modes| modes.len() == 1)
    }
}

impl Space<'_> {
    /// Fails if the pins leave some variable no option. The mesh is the space's, under the caller's names.
    pub fn allowed(&self, mesh: &Mesh, demands: &Demands, zero: Option<ZeroRule>) -> Result<Allowed, Error> {
        let mut rules = (!demands.is_empty()).then(Rules::new);
        let mut known = HashMap::new();
        let mut options = IndexVec::new();
        for (id, variable) in self.variables.iter_enumerated() {
            let demands = self.demands_on(id, demands);
            let class = self.restriction.as_ref().map(|limit| limit.class(self.folded.origin(variable.value)));
            let key = (variable.domain, demands, class, self.is_holder(id));
            if !known.contains_key(&key) {
                let left = self.meeting(id, &key.1, mesh, rules.as_mut(), zero)?;
                known.insert(key.clone(), left);
            }
            options.push(Arc::clone(&known[&key]));
        }
        let modes = self.blocks.iter().map(|block| block.modes.clone()).collect();
        Ok(Allowed { options, modes, keeps_boundaries: false })
    }

    fn is_holder(&self, variable: VariableId) -> bool {
        self.holders[self.variables[variable].value.index()] == Some(variable)
    }

    fn demands_on<'d>(&self, id: VariableId, demands: &'d Demands) -> PortDemands<'d> {
        let value = self.variables[id].value;
        let binds = |(port, demand): (Port, &'d Demand)| match port {
            Port::Operand(port) => (self.producers[value.index()] == Some(id)).then_some((port, demand)),
            Port::Held => self.is_holder(id).then_some((self.domain(id).result_port(), demand)),
        };
        demands.on(self.folded.origin(value)).filter_map(binds).collect()
    }

    fn meeting(
        &self,
        id: VariableId,
        demands: &PortDemands<'_>,
        mesh: &Mesh,
        mut rules: Option<&mut Rules>,
        zero: Option<ZeroRule>,
    ) -> Result<Arc<[OptionId]>, Error> {
        let domain = self.domain(id);
        let value = self.variables[id].value;
        let unmet = |cause: String| Error::new(cause).with_help("drop one of them, or use another mesh");
        let mut left: Vec<OptionId> = domain.options.indices().collect();
        left.retain(|&option| self.restriction_holds(id, &domain.options[option]));
        for &(port, demand) in demands {
            let pool = &self.pools[domain.pools[port]];
            let mut verdicts = HashMap::new();
            left.retain(|&option| {
                let option = &domain.options[option];
                let layout = option.weight.as_ref().map_or(option.layouts[port], |weight| weight.stored);
                let meets =
                    || rules.as_mut().is_none_or(|rules| rules.meets(&pool.layouts[layout], demand, &pool.ty, mesh));
                *verdicts.entry(layout).or_insert_with(meets)
            });
        }
        let stored = self.folded.graph.ty(value).quantization().filter(|stored| stored.block != [1, 1]);
        if let Some(stored) = stored.filter(|_| left.is_empty()) {
            let cause = format!("{} is stored as {stored}, and {mesh} would cut those", self.folded.describe(value));
            return Err(Error::new(cause)
                .with_help("use degrees that leave each rank whole ones, or drop them and any recipe or hint"));
        }
        if left.is_empty() {
            return Err(unmet(format!("no layout of {} on {mesh} meets its pins", self.folded.describe(value))));
        }
        let is_marked = demands.iter().any(|(_, demand)| matches!(demand, Demand::Layout(_)));
        if is_marked {
            left.retain(|&option| self.mark_binds_gradient(domain, &domain.options[option], zero.is_some()));
        }
        if let Some(zero) = zero {
            hold_to_stage(zero, domain, &mut left, self.restriction.is_some(), is_marked);
        }
        if left.is_empty() {
            let stage = zero.map(|zero| format!(" at ZeRO stage {}", zero.pin.stage)).unwrap_or_default();
            return Err(unmet(format!(
                "no way to train {} on {mesh}{stage} meets its pins",
                self.folded.describe(value)
            )));
        }
        Ok(left.into())
    }

    /// The restriction's say on a value that a stack hands on. The domain of any other has only what it allows.
    fn restriction_holds(&self, id: VariableId, option: &VariableOption) -> bool {
        let value = self.variables[id].value;
        self.allows(|limit| {
            let mut boundaries = self.folded.blocks.iter().filter_map(|block| block.boundary);
            if !self.is_holder(id) || !boundaries.any(|boundary| [boundary.entry, boundary.exit].contains(&value)) {
                return true;
            }
            let origin = self.folded.origin(value);
            let layouts = &self.pools[self.domain(id).pools[0]].layouts;
            limit.holds(origin, &layouts[option.layouts[0]], self.mesh())
                && option.gradients[0].is_none_or(|gradient| limit.sums(origin, &layouts[gradient], self.mesh()))
        })
    }

    /// An exact layout binds the gradient too, unless a ZeRO stage that was asked for splits it further.
    fn mark_binds_gradient(&self, domain: &Domain, option: &VariableOption, has_stage: bool) -> bool {
        match (&option.weight, option.gradients[0]) {
            (Some(weight), _) => weight.stage != 2 || has_stage,
            (None, gradient) => {
                gradient.is_none_or(|layout| self.pools[domain.pools[0]].layouts[layout].reduction().is_none())
            }
        }
    }

    /// What is left when every weight that ZeRO can split has this stage.
    pub fn at_one_stage(&self, allowed: &Allowed, stage: u8) -> Allowed {
        let mut narrowed = allowed.clone();
        for (id, left) in narrowed.options.iter_mut_enumerated() {
            let options = &self.domain(id).options;
            let stage_of = |option: OptionId| options[option].weight.as_ref().map(|weight| weight.stage);
            let can_take_it = |option: OptionId| {
                let is_read_alike = |other: OptionId| options[other].layouts == options[option].layouts;
                left.iter().any(|&other| is_read_alike(other) && stage_of(other) == Some(stage))
            };
            if left.iter().any(|&option| stage_of(option).is_some()) {
                let is_at_stage = |&option: &OptionId| stage_of(option) == Some(stage) || !can_take_it(option);
                *left = left.iter().copied().filter(is_at_stage).collect();
            }
        }
        narrowed
    }

    /// Whether a plan of a block takes only what is allowed.
    pub fn is_allowed(&self, allowed: &Allowed, block: BlockId, plan: &BlockPlan) -> bool {
        let mut own = self.blocks[block].members.iter().zip(&plan.options).filter(|(member, _)| member.is_own);
        allowed.modes[block].contains(&plan.mode)
            && own.all(|(member, option)| allowed.options[member.variable].binary_search(option).is_ok())
    }
}
