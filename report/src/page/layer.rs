//! A layer's graph, coloured by layout.
//!
//! A box is an op, with its weights and conversions as strips above and below it. Boxes are placed as a commit graph
//! is: a value keeps its column until its last user, so no edge ever runs through a box.

use std::collections::HashMap;

use shardwright_ir::{Layout, Mesh, Move, Op, Route, ValueId};
use shardwright_passes::Flow;
use shardwright_planner::Planned;

use super::svg::{Colour, Svg, clip, escape, legend, note};
use crate::explain::names::{axis_names, group, kind_of, layer_path, value_name, within_layer};

/// The most differently planned layers that are drawn, and the most ops of each.
const MOST_LAYERS: usize = 4;
const MOST_OPS: usize = 96;
const BOX_WIDTH: f64 = 168.0;
const COLUMN: f64 = BOX_WIDTH + 12.0;
const GAP: f64 = 22.0;
/// The characters that fit across a box.
const CHARACTERS: usize = 22;

struct Strip {
    class: &'static str,
    colour: Colour,
    label: String,
    layout: String,
    tip: String,
}

impl Strip {
    fn height(&self) -> f64 {
        if self.class == "pale" { 26.0 } else { 18.0 }
    }
}

struct Block {
    strips: Vec<Strip>,
    parents: Vec<usize>,
    row: usize,
}

struct Drawer<'a> {
    planned: &'a Planned,
    /// Set in training.
    flow: Option<Flow<'a>>,
    /// The placements met so far, whose order gives their colours.
    seen: Vec<(Colour, String)>,
}

pub(super) fn section(planned: &Planned) -> String {
    let Planned { graph, plan, program, .. } = planned;
    let (mut layers, mut places) = (Vec::<(&str, Vec<ValueId>)>::new(), HashMap::new());
    for value in graph.values().filter(|&value| !graph.node(value).op().is_source()) {
        let Some(path) = layer_path(graph.node(value).path()) else { continue };
        let place = *places.entry(path).or_insert(layers.len());
        layers.extend((place == layers.len()).then(|| (path, Vec::new())));
        layers[place].1.push(value);
    }
    let alike = layers.into_iter().map(|(path, values)| {
        let read = values.iter().flat_map(|&value| graph.node(value).operands());
        let weights = read.filter(|&&operand| *graph.node(operand).op() == Op::Parameter);
        let nodes = values.iter().chain(weights).map(|value| (graph.node(*value).op(), plan.node(*value)));
        (path, nodes.collect::<Vec<_>>(), values)
    });
    let mut groups = group(graph, alike);
    groups.sort_by_key(|group| std::cmp::Reverse(group.items.len()));

    let mut drawer = Drawer { planned, flow: plan.training.and_then(|_| Flow::new(graph).ok()), seen: Vec::new() };
    let mut html = String::new();
    if groups.is_empty() {
        let ops: Vec<ValueId> = graph.values().filter(|&value| !graph.node(value).op().is_source()).collect();
        html = note("The graph has no numbered layers, so this is all of it.") + &drawer.draw(&ops);
    }
    for (index, group) in groups.iter().take(MOST_LAYERS).enumerate() {
        let (open, count) = (if index == 0 { " open" } else { "" }, group.items.len());
        let title = format!("<code>{}</code>, {count} layer{}", escape(&group.path), if count > 1 { "s" } else { "" });
        html += &format!("<details{open}><summary>{title}</summary>{}</details>", drawer.draw(&group.items[0]));
    }
    if groups.len() > MOST_LAYERS {
        let others: usize = groups[MOST_LAYERS..].iter().map(|group| group.items.len()).sum();
        html += &note(&format!("{others} more layers are planned in other ways; the plan file has them all."));
    }
    let axes: Vec<_> = program.mesh().axes().collect();
    let key = format!(
        "Placements along {}: R is replicated, S0 is split on dim 0, P is a pending sum, and * marks a split \
         in whole heads or other factors. Thin strips are weights and caches; red ones are collectives. Point at one \
         for its full layout.",
        axis_names(&axes, program.mesh()).join(", ")
    );
    let training = drawer.flow.map(|_| note("This is the forward pass. An op marked ↻ runs again for the backward."));
    legend(drawer.seen, "pale") + &html + &note(&key) + &training.unwrap_or_default()
}

impl Drawer<'_> {
    fn strip(&mut self, class: &'static str, label: String, value: ValueId, layout: &Layout) -> Strip {
        let (node, mesh) = (self.planned.graph.node(value), self.planned.program.mesh());
        let short = short(layout, mesh);
        let colour = self.seen.iter().find(|seen| seen.1 == short).map(|seen| seen.0).unwrap_or_else(|| {
            let hues = self.seen.iter().filter(|seen| seen.0 != Colour::Grey).count();
            let colour = if *layout == Layout::replicated() { Colour::Grey } else { Colour::nth(hues) };
            self.seen.push((colour, short.clone()));
            colour
        });
        let tip = format!("{}\n{} as {}", value_name(node.op(), node.path()), node.ty(), layout.text(node.ty(), mesh));
        Strip { class, colour, label, layout: short, tip }
    }

    /// A strip for each collective of a route.
    fn collectives(&self, value: ValueId, route: &Route) -> Vec<Strip> {
        let (node, mesh) = (self.planned.graph.node(value), self.planned.program.mesh());
        let hops = route.hops().filter(|hop| matches!(hop.1.kind, Move::Collective(_)));
        let strips = hops.map(|(from, step)| {
            let label = format!("{} {}", step.kind, axis_names(&step.axes, mesh).join("+"));
            let (name, [from, to]) =
                (value_name(node.op(), node.path()), [from, &step.to].map(|l| l.text(node.ty(), mesh)));
            let (tip, layout) = (format!("{label} of {name}\n{from} to {to}"), short(&step.to, mesh));
            Strip { class: "strong", colour: Colour::RED, label, layout, tip }
        });
        strips.collect()
    }

    fn blocks(&mut self, ops: &[ValueId]) -> Vec<Block> {
        let (graph, nodes) = (&self.planned.graph, &self.planned.plan.stages[0].nodes);
        let (mut blocks, mut block_of) = (Vec::<Block>::new(), HashMap::new());
        let is_private = |value| graph.users(value).count() == 1;
        for &value in ops {
            let (node, plan) = (graph.node(value), &nodes[value.index()]);
            let (mut strips, mut parents) = (Vec::new(), Vec::new());
            for (&operand, route) in node.operands().iter().zip(&plan.operands) {
                let (source, held) = (graph.node(operand), &nodes[operand.index()].result);
                if matches!(source.op(), Op::Parameter | Op::State) {
                    let name = source.path().rsplit('.').next().unwrap_or_default();
                    let own = &nodes[operand.index()];
                    let zero = own.gradient.as_ref().and_then(|gradient| gradient.zero.as_ref());
                    let label = zero.map_or(name.to_owned(), |zero| format!("{name}, ZeRO {}", zero.stage));
                    strips.push(self.strip("pale thin", label, operand, own.stored()));
                    // Below stage 3 a weight is gathered once a step, and not for its op.
                    let gather =
                        zero.filter(|zero| zero.stage == 3).map(|zero| self.collectives(operand, &zero.gather));
                    strips.extend(gather.unwrap_or_default());
                    strips.extend(self.collectives(operand, held));
                } else if !source.op().is_source() {
                    parents.push(*block_of.entry(operand).or_insert_with(|| {
                        let strips = vec![self.strip("pale thin", "input".to_owned(), operand, held.to())];
                        blocks.push(Block { strips, parents: Vec::new(), row: 0 });
                        blocks.len() - 1
                    }));
                }
                // Under its producer it is plain which operand is converted, so long as no other op reads it.
                let sole = block_of.get(&operand).filter(|_| is_private(operand));
                sole.map_or(&mut strips, |&parent| &mut blocks[parent].strips).extend(self.collectives(operand, route));
            }
            let after = self.collectives(value, &plan.result);
            // A reshape that moves nothing would only make the picture longer.
            if let (Op::Reshape, [], [], &[parent]) = (node.op(), &strips[..], &after[..], &parents[..])
                && is_private(node.operands()[0])
            {
                block_of.insert(value, parent);
                continue;
            }
            // An op with weights is known by its module, and any other by what it does.
            let has_weights = node.operands().iter().any(|&operand| *graph.node(operand).op() == Op::Parameter);
            let module = within_layer(node.path()).rsplit('.').next().filter(|name| has_weights && !name.is_empty());
            let label = module.map_or_else(|| kind_of(node.op()), str::to_owned);
            let reruns = self.flow.as_ref().is_some_and(|flow| flow.reruns(value, plan.recompute));
            let label = if reruns { format!("↻ {label}") } else { label };
            strips.push(self.strip("pale", label, value, &plan.result.from));
            strips.extend(after);
            let row = parents.iter().map(|&parent| blocks[parent].row + 1).max().unwrap_or(0);
            block_of.insert(value, blocks.len());
            blocks.push(Block { strips, parents, row });
        }
        blocks
    }

    fn draw(&mut self, ops: &[ValueId]) -> String {
        let blocks = self.blocks(&ops[..ops.len().min(MOST_OPS)]);
        let columns = columns(&blocks);
        let height = |block: &Block| block.strips.iter().map(Strip::height).sum::<f64>();
        let mut tops = vec![1.0];
        for row in 0..=blocks.iter().map(|block| block.row).max().unwrap_or(0) {
            let tallest = blocks.iter().filter(|block| block.row == row).map(height).fold(0.0, f64::max);
            tops.push(tops[row] + tallest + GAP);
        }
        let left = |block: usize| 1.0 + columns[block] as f64 * COLUMN;
        let mut svg = Svg::default();
        for (index, block) in blocks.iter().enumerate() {
            let (x, mut y) = (left(index), tops[block.row]);
            for &parent in &block.parents {
                let from = (left(parent) + BOX_WIDTH / 2.0, tops[blocks[parent].row] + height(&blocks[parent]));
                svg.edge(from, y - GAP, (x + BOX_WIDTH / 2.0, y));
            }
            for strip in &block.strips {
                let (middle, ink) = (y + strip.height() / 2.0, if strip.class == "strong" { "inverse" } else { "" });
                let size = if strip.class == "pale" { "" } else { "small" };
                let room = (CHARACTERS + if size.is_empty() { 0 } else { 3 }).saturating_sub(strip.layout.len() + 1);
                svg.rect(strip.class, strip.colour, [x, y, BOX_WIDTH, strip.height()], &strip.tip);
                svg.text(&format!("{size} {ink}"), (x + 7.0, middle), &clip(&strip.label, room.max(4)));
                svg.text(&format!("mono end {ink}"), (x + BOX_WIDTH - 6.0, middle), &strip.layout);
                y += strip.height();
            }
        }
        let width = (columns.iter().max().unwrap_or(&0) + 1) as f64 * COLUMN - 10.0;
        let rest = (ops.len() > MOST_OPS).then(|| note(&format!("The first {MOST_OPS} of {} ops.", ops.len())));
        svg.finish(width, tops[tops.len() - 1] - GAP + 1.0) + &rest.unwrap_or_default()
    }
}

/// A placement for each axis. Without its mark, a change between two kinds of split would seem to change nothing.
fn short(layout: &Layout, mesh: &Mesh) -> String {
    let on_factor =
        |axis| layout.splits().iter().any(|split| split.axis.overlaps(axis) && split.outer * split.unit > 1);
    let placement = |axis| format!("{}{}", layout.placement(axis), if on_factor(axis) { "*" } else { "" });
    mesh.axes().map(placement).collect::<Vec<_>>().join(" ")
}

/// For each block, the free column that is nearest to its leftmost parent's.
fn columns(blocks: &[Block]) -> Vec<usize> {
    let mut free_from: Vec<usize> = blocks.iter().map(|block| block.row + 1).collect();
    for block in blocks {
        block.parents.iter().for_each(|&parent| free_from[parent] = free_from[parent].max(block.row));
    }
    let mut order: Vec<usize> = (0..blocks.len()).collect();
    order.sort_by_key(|&block| blocks[block].row);
    let (mut columns, mut taken_until) = (vec![0; blocks.len()], vec![0; blocks.len()]);
    for block in order {
        let wanted = blocks[block].parents.iter().map(|&parent| columns[parent]).min().unwrap_or(0);
        let free = (0..blocks.len()).filter(|&column| taken_until[column] <= blocks[block].row);
        columns[block] = free.min_by_key(|column| column.abs_diff(wanted)).unwrap_or(0);
        taken_until[columns[block]] = free_from[block];
    }
    columns
}
