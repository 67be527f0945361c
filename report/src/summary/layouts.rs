//! The layout of each weight, as the report's JSON spells it.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use shardwright_planner::Planned;

/// Two spellings for each weight, by its path.
pub(super) struct WeightLayouts {
    pub(super) placements: BTreeMap<String, Vec<String>>,
    pub(super) layouts: BTreeMap<String, String>,
}

impl WeightLayouts {
    pub(super) fn of(Planned { graph, plan, program, .. }: &Planned) -> Self {
        let mesh = program.mesh();
        let mut weights: Vec<_> = graph.parameters().collect();
        // A map is built much faster from sorted keys.
        weights.sort_by_key(|&weight| graph.node(weight).path());
        let mut known = HashMap::new();
        let mut placements = Vec::with_capacity(weights.len());
        let mut layouts = Vec::with_capacity(weights.len());
        for weight in weights {
            let node = graph.node(weight);
            let layout = plan.node(weight).stored();
            let (by_axis, in_full) = known.entry((node.ty(), layout)).or_insert_with(|| {
                let by_axis: Vec<String> = layout.placements(mesh).iter().map(ToString::to_string).collect();
                (by_axis, layout.text(node.ty(), mesh))
            });
            placements.push((node.path().to_owned(), by_axis.clone()));
            layouts.push((node.path().to_owned(), in_full.clone()));
        }
        Self { placements: placements.into_iter().collect(), layouts: layouts.into_iter().collect() }
    }
}
