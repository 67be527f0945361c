//! Between a plan's nodes and the file's folded blocks of text.

use std::collections::HashMap;
use std::sync::Arc;

use shardwright_base::Error;
use shardwright_ir::{
    GradientPlan, Graph, Layout, Mesh, NodePlan, Plan, Recompute, Route, Stage, Step, TensorType, ValueId, Zero,
    layer_of,
};

use super::v1;

pub(super) fn write(stage: &Stage, graph: &Graph) -> v1::Stage {
    let mesh = &stage.mesh;
    let node = |value: ValueId| {
        let (node, plan) = (graph.node(value), &stage.nodes[value.index()]);
        let operands = plan.operands.iter().zip(node.operands());
        let gradient = |GradientPlan { operands, result, zero, regathers, .. }: &GradientPlan| {
            let operands = operands.iter().zip(graph.types(value));
            v1::Gradient {
                regathers: *regathers,
                operands: operands.map(|(route, ty)| route.as_ref().map(|route| route_text(route, ty, mesh))).collect(),
                result: route_text(result, node.ty(), mesh),
                zero: zero
                    .as_ref()
                    .map(|zero| v1::Zero { stage: zero.stage, gather: route_text(&zero.gather, node.ty(), mesh) }),
            }
        };
        v1::Node {
            recompute: (plan.recompute != Recompute::None).then(|| plan.recompute.to_string()),
            gradient: plan.gradient.as_ref().map(gradient),
            path: layer_of(node.path()).map_or(node.path(), |layer| layer.2).to_owned(),
            op: node.op().to_string(),
            shape: shape(node.ty()),
            operands: operands.map(|(route, &operand)| route_text(route, graph.ty(operand), mesh)).collect(),
            result: route_text(&plan.result, node.ty(), mesh),
        }
    };
    let layer = |value: ValueId| layer_of(graph.node(value).path()).map(|(prefix, number, _)| (prefix, number));
    let mut blocks: Vec<v1::Block> = Vec::new();
    for values in graph.values().collect::<Vec<_>>().chunk_by(|&a, &b| layer(a) == layer(b)) {
        let nodes: Vec<v1::Node> = values.iter().copied().map(node).collect();
        match (blocks.last_mut(), layer(values[0])) {
            (Some(v1::Block { layers: Some(layers), nodes: before }), Some((prefix, number)))
                if layers.prefix == prefix && layers.last.checked_add(1) == Some(number) && *before == nodes =>
            {
                layers.last = number;
            }
            (_, layer) => {
                let layers = layer.map(|(prefix, first)| v1::Layers { prefix: prefix.to_owned(), first, last: first });
                blocks.push(v1::Block { layers, nodes });
            }
        }
    }
    let outputs = stage.outputs.iter().zip(graph.outputs());
    let outputs = outputs.map(|(route, output)| route_text(route, graph.ty(output.value), mesh)).collect();
    v1::Stage { first_device: stage.first_device, mesh: mesh.to_string(), blocks, outputs }
}

pub(super) fn read(stages: &[v1::Stage], graph: &Graph) -> Result<Plan, Error> {
    let [stage] = stages else {
        return Err(Error::bad(format!(
            "it has {} entries in `stages`, and its pipeline stages must share one",
            stages.len()
        )));
    };
    let mesh: Mesh = stage.mesh.parse()?;
    let (mut values, mut nodes) = (graph.values(), Vec::new());
    for block in stage.blocks.iter().filter(|block| !block.nodes.is_empty()) {
        // Layers share their parsed routes, unless their types differ in some way that the text does not show.
        let mut parsed = HashMap::new();
        let numbers = block.layers.as_ref().map_or(0..=0, |layers| layers.first..=layers.last);
        for (number, (index, stored)) in numbers.flat_map(|n| block.nodes.iter().enumerate().map(move |node| (n, node)))
        {
            let layer = block.layers.as_ref().map(|layers| format!("{}{number}", layers.prefix)).unwrap_or_default();
            let wanted = format!("{} {} at `{layer}{}`", stored.op, stored.shape, stored.path);
            let value = values.next().ok_or_else(|| Error::bad(format!("the model ends before its {wanted}")))?;
            let node = graph.node(value);
            let found = format!("{} {} at `{}`", node.op(), shape(node.ty()), node.path());
            if wanted != found || stored.operands.len() != node.operands().len() {
                return Err(Error::bad(format!("it has {wanted} where the model has {found}")));
            }
            let types = graph.types(value);
            let plan = match parsed.get(&(index, types.clone())) {
                Some(plan) => Arc::clone(plan),
                None => Arc::new(node_plan(stored, &types, &mesh)?),
            };
            parsed.insert((index, types), plan.clone());
            nodes.push(plan);
        }
    }
    if let Some(value) = values.next() {
        return Err(Error::bad(format!("it ends before the model's {}", graph.describe(value))));
    }
    if stage.outputs.len() != graph.outputs().len() {
        return Err(Error::bad(format!("it has {} outputs, not {}", stage.outputs.len(), graph.outputs().len())));
    }
    let outputs = stage.outputs.iter().zip(graph.outputs());
    let outputs = outputs.map(|(text, output)| route(text, graph.ty(output.value), &mesh)).collect::<Result<_, _>>()?;
    let mut plan = Plan::new(mesh, nodes, outputs);
    plan.stages[0].first_device = stage.first_device;
    Ok(plan)
}

/// `types` are the operands' and then the result's.
fn node_plan(stored: &v1::Node, types: &[&TensorType], mesh: &Mesh) -> Result<NodePlan, Error> {
    let ty = types[types.len() - 1];
    let operands = stored.operands.iter().zip(types).map(|(text, ty)| route(text, ty, mesh));
    let mut plan = NodePlan::new(operands.collect::<Result<_, _>>()?, route(&stored.result, ty, mesh)?);
    plan.recompute = stored.recompute.as_deref().map(str::parse).transpose()?.unwrap_or_default();
    if let Some(v1::Gradient { operands, result, zero, regathers }) = &stored.gradient {
        let operands =
            operands.iter().zip(types).map(|(text, ty)| text.as_ref().map(|text| route(text, ty, mesh)).transpose());
        let gradient =
            plan.gradient.insert(GradientPlan::new(operands.collect::<Result<_, _>>()?, route(result, ty, mesh)?));
        gradient.regathers = *regathers;
        if let Some(v1::Zero { stage, gather }) = zero {
            gradient.zero = Some(Zero::new(*stage, route(gather, ty, mesh)?));
        }
    }
    Ok(plan)
}

fn shape(ty: &TensorType) -> String {
    format!("[{}]", ty.sizes().iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
}

fn route_text(route: &Route, ty: &TensorType, mesh: &Mesh) -> String {
    let step = |step: &Step| {
        let axes: Vec<String> = step.axes.iter().map(|&axis| mesh.name(axis)).collect();
        format!(" -> {}[{}] -> {}", step.kind, axes.join(", "), step.to.text(ty, mesh))
    };
    route.from.text(ty, mesh) + &route.steps.iter().map(step).collect::<String>()
}

fn route(text: &str, ty: &TensorType, mesh: &Mesh) -> Result<Route, Error> {
    let unreadable = || Error::bad(format!("cannot read the route `{text}`"));
    let mut parts = text.split("->").map(str::trim);
    let from = Layout::parse(parts.next().ok_or_else(unreadable)?, ty, mesh)?;
    let mut steps = Vec::new();
    while let Some(step) = parts.next() {
        let (kind, axes) = step.strip_suffix(']').and_then(|step| step.split_once('[')).ok_or_else(unreadable)?;
        let axes = axes.split(',').map(|name| mesh.axis(name.trim())).collect::<Result<_, _>>()?;
        steps.push(Step::new(
            kind.trim().parse()?,
            axes,
            Layout::parse(parts.next().ok_or_else(unreadable)?, ty, mesh)?,
        ));
    }
    Ok(Route::new(from, steps))
}
