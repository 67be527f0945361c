//! From a plan for each block to a plan of the whole graph.

use std::sync::Arc;

use hashbrown::HashMap;
use shardwright_ir::{Error, GradientPlan, Graph, Layout, Mesh, Move, NodePlan, Plan, Route, Step, ValueId};

use crate::fold::{BlockId, Layers};
use crate::{BlockPlan, Space, VariableId, VariableOption};

/// A plan for each block of the whole graph, in order.
pub type Chain = Vec<Arc<BlockPlan>>;

/// How an op gets an input in the layout that it needs: by taking that slice, and deferring it if need be.
pub(crate) fn input_route(layout: &Layout) -> Route {
    let defer = layout.reduction().map(|_| Step::new(Move::Defer, layout.pending().to_vec(), layout.clone()));
    Route::new(layout.resolved(), defer.into_iter().collect())
}

fn whole() -> Route {
    Route::new(Layout::replicated(), Vec::new())
}

/// The options of the variables that one block decides or reads.
struct Chosen<'c, 'a> {
    space: &'c Space<'a>,
    options: HashMap<VariableId, &'c VariableOption>,
}

impl<'a> Space<'a> {
    /// The plan of the whole graph, of which `layers` are the blocks. No option may be undecided.
    pub fn plan(&self, graph: &Graph, layers: &Layers, mesh: &Mesh, chain: &Chain) -> Result<Plan, Error> {
        let unsplit = Arc::new(NodePlan::new(Vec::new(), whole()));
        let mut nodes = vec![unsplit; graph.values().len()];
        let mut outputs = vec![whole(); graph.outputs().len()];
        let mut known: HashMap<(BlockId, &BlockPlan), Vec<Arc<NodePlan>>> = HashMap::new();
        for ((layer, &block), plan) in layers.blocks.iter().zip(&self.folded.chain).zip(chain) {
            if !known.contains_key(&(block, &**plan)) {
                let chosen = self.chosen(block, plan);
                let members = self.folded.blocks[block].members.iter();
                let plans = members.map(|&value| chosen.node(value, plan).map(Arc::new)).collect::<Result<_, _>>()?;
                known.insert((block, plan), plans);
            }
            for (member, node) in layer.members.iter().zip(&known[&(block, &**plan)]) {
                nodes[member.index()] = Arc::clone(node);
            }
            for (&output, &own) in layer.outputs.iter().zip(&self.folded.blocks[block].outputs) {
                let Some(variable) = self.outputs[own] else { continue };
                let decider = self.variables[variable].block;
                let plan = if decider == block { plan } else { &chain[chain.len() - 1] };
                outputs[output] = self.chosen(decider, plan).route(self.graph().outputs()[own].value, variable, 0)?;
            }
        }
        let mut plan = Plan::new(mesh.clone(), nodes, outputs);
        plan.training = self.training;
        Ok(plan)
    }

    fn chosen<'c>(&'c self, block: BlockId, plan: &BlockPlan) -> Chosen<'c, 'a> {
        let members = self.blocks[block].members.iter().zip(&plan.options);
        Chosen {
            space: self,
            options: members.map(|(member, &option)| (member.variable, self.option(member, option))).collect(),
        }
    }
}

impl Chosen<'_, '_> {
    fn node(&self, value: ValueId, plan: &BlockPlan) -> Result<NodePlan, Error> {
        let space = self.space;
        let Some((producer, holder)) = space.producers[value.index()].zip(space.holders[value.index()]) else {
            return Ok(NodePlan::new(Vec::new(), whole()));
        };
        let operands = space.graph().node(value).operands();
        let routes = operands.iter().enumerate().map(|(port, &operand)| self.route(operand, producer, port));
        let pool = &space.pools[space.domain(producer).pools[operands.len()]];
        let held = self.options[&holder].layouts[space.domain(holder).result_port()];
        let option = self.options[&producer];
        let mut node =
            NodePlan::new(routes.collect::<Result<_, _>>()?, pool.route(option.layouts[operands.len()], held)?);
        if !space.graph().node(value).op().is_source() {
            node.recompute = plan.mode;
        }
        if let Some(weight) = &option.weight {
            node.gradient = Some(weight.routes.plan(weight.stage));
        } else if let Some((summed, read)) = self.summed(value).zip(option.gradients[operands.len()]) {
            let mut routes = Vec::new();
            for (port, &operand) in operands.iter().enumerate() {
                let ends = option.gradients[port].zip(self.summed(operand));
                let pool = &space.pools[space.domain(producer).pools[port]];
                routes.push(ends.map(|(given, summed)| pool.route(given, summed)).transpose()?);
            }
            let mut gradient = GradientPlan::new(routes, pool.route(summed, read)?);
            gradient.regathers = option.regathers;
            node.gradient = Some(gradient);
        }
        Ok(node)
    }

    /// The layout in which a value's gradients are added up.
    fn summed(&self, value: ValueId) -> Option<crate::pool::LayoutId> {
        *self.options[&self.space.holders[value.index()]?].gradients.last()?
    }

    /// The route from the layout that a value is held in to a port that reads it.
    fn route(&self, value: ValueId, reader: VariableId, port: usize) -> Result<Route, Error> {
        let pool = &self.space.pools[self.space.domain(reader).pools[port]];
        let read = self.options[&reader].layouts[port];
        match self.space.holders[value.index()] {
            Some(holder) => pool.route(self.options[&holder].layouts[self.space.domain(holder).result_port()], read),
            None => Ok(input_route(&pool.layouts[read])),
        }
    }
}
