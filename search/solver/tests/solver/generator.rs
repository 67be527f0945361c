//! Seeded problems in the shape of a transformer on a mesh.
//!
//! An option is a strategy for each mesh axis, and an edge charges for moving a tensor between layouts. The numbers
//! are a caricature of a cost model, in seconds, but they have its ties, its forbidden pairs and its trade-offs.

use std::collections::HashMap;
use std::sync::Arc;

use shardwright_solver::{Choice, Problem};

/// The layouts of a tensor on one axis are `R` (replicated), `P` (a pending sum), and a split along the batch, the
/// sequence or the hidden dim (`B`, `S`, `H`), or along a weight's rows or columns (`0`, `1`).
/// A strategy is three layouts: of the main input, of the weight, and of the output.
type Strategies = &'static [&'static [u8; 3]];

const MATMUL: Strategies = &[b"RRR", b"BRB", b"SRS", b"R1H", b"H0P", b"PRP"];
const NORM: Strategies = &[b"RRR", b"BRB", b"SRS", b"H1H", b"BRR"];
const POINTWISE: Strategies = &[b"RRR", b"BRB", b"SRS", b"HRH", b"PRR"];
const LINEAR: Strategies = &[b"RRR", b"BRB", b"SRS", b"HRH", b"PRP", b"RRP"];
const ATTENTION: Strategies = &[b"RRR", b"B0B", b"H1H", b"SRS", b"RRS"];
/// Stored as the first layout, and used as the last.
const STORED: Strategies = &[b"RRR", b"0R0", b"1R1", b"0RR", b"1RR", b"0R1"];

const ACTIVATION: f64 = 64e6;
const SQUARE: f64 = 32e6;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) seed: u64,
    pub(crate) layers: usize,
    /// The size of each mesh axis. A node has five or six options for each.
    pub(crate) mesh: &'static [u64],
    /// Whether the embedding is also the head's weight, which closes a ring round all layers.
    pub(crate) tied: bool,
    /// Whether every layer reads one more stored tensor.
    pub(crate) hub: bool,
}

pub(crate) fn transformer(shape: Shape) -> Problem {
    let mut graph = Graph { shape, problem: Problem::new(), nodes: HashMap::new(), edges: HashMap::new() };
    let embedding = graph.stored("embedding", 32.0 * SQUARE, true);
    let hub = shape.hub.then(|| graph.stored("positions", SQUARE / 4.0, false));
    let mut stream = graph.op("embed", MATMUL, 1e-4, &[]);
    graph.connect(embedding, stream, 1);
    for _ in 0..shape.layers {
        let normed = graph.normed("attention norm", stream);
        let [q, k, v] = [("q", 1.0), ("k", 0.25), ("v", 0.25)].map(|(name, size)| graph.linear(name, size, normed));
        let [q, k] = [("rotate q", q), ("rotate k", k)].map(|(name, x)| graph.op(name, POINTWISE, 4e-5, &[x]));
        let [k, v] = [k, v].map(|x| {
            let cache = graph.stored("cache", SQUARE / 2.0, false);
            let append = graph.op("append", ATTENTION, 2e-5, &[x]);
            graph.connect(cache, append, 1);
            append
        });
        let attention = graph.op("attention", ATTENTION, 8e-4, &[q, k, v]);
        if let Some(hub) = hub {
            graph.connect(hub, attention, 1);
        }
        let merged = graph.op("merge heads", LINEAR, 1e-6, &[attention]);
        let out = graph.linear("o", 1.0, merged);
        stream = graph.residual(stream, out);

        let normed = graph.normed("mlp norm", stream);
        let [gate, up] = ["gate", "up"].map(|name| graph.linear(name, 3.5, normed));
        let gate = graph.op("silu", POINTWISE, 1e-4, &[gate]);
        let product = graph.op("product", POINTWISE, 1e-4, &[gate, up]);
        let down = graph.linear("down", 3.5, product);
        stream = graph.residual(stream, down);
    }
    let normed = graph.normed("last norm", stream);
    let head = graph.op("head", MATMUL, 32.0 * 6e-4, &[normed]);
    let weight = if shape.tied { embedding } else { graph.stored("head weight", 32.0 * SQUARE, true) };
    graph.connect(weight, head, 1);
    graph.problem
}

#[derive(Clone, Copy)]
struct Node {
    index: usize,
    name: &'static str,
    strategies: Strategies,
    output_bytes: f64,
}

struct Graph {
    shape: Shape,
    problem: Problem,
    nodes: HashMap<&'static str, Arc<[Choice]>>,
    edges: HashMap<(&'static str, &'static str), Arc<[f64]>>,
}

impl Graph {
    fn linear(&mut self, name: &'static str, size: f64, input: Node) -> Node {
        let weight =
            self.stored(["small weight", "weight", "large weight"][(size as usize).min(2)], size * SQUARE, true);
        let matmul = self.op(name, MATMUL, size * 6e-4, &[input]);
        self.connect(weight, matmul, 1);
        Node { output_bytes: ACTIVATION * if name == "down" { 1.0 } else { size }, ..matmul }
    }

    fn normed(&mut self, name: &'static str, input: Node) -> Node {
        let scale = self.stored("scale", 8192.0, true);
        let norm = self.op(name, NORM, 6e-5, &[input]);
        self.connect(scale, norm, 1);
        self.op("normed value", LINEAR, 0.0, &[norm])
    }

    fn residual(&mut self, stream: Node, branch: Node) -> Node {
        let sum = self.op("add", LINEAR, 6e-5, &[stream, branch]);
        self.op("stream value", LINEAR, 0.0, &[sum])
    }

    fn op(&mut self, name: &'static str, strategies: Strategies, seconds: f64, inputs: &[Node]) -> Node {
        let shape = self.shape;
        let node = self.node(name, strategies, ACTIVATION, |option| {
            let ranks = shape.shards(option.iter().map(|s| if s[1] == b'R' { s[0] } else { s[1] }));
            Choice { cost: shape.jitter(name) * seconds / ranks, memory: [0; 2] }
        });
        inputs.iter().for_each(|&input| self.connect(input, node, 0));
        node
    }

    fn stored(&mut self, name: &'static str, bytes: f64, is_weight: bool) -> Node {
        let shape = self.shape;
        let bytes = bytes * shape.jitter(name);
        self.node(name, STORED, bytes, |option| {
            let held = (bytes / shape.shards(option.iter().map(|strategy| strategy[0]))) as u64;
            let cost = shape.redistribution(bytes, option.iter().map(|strategy| (strategy[0], strategy[2])));
            Choice { cost, memory: [held, if is_weight { held } else { 0 }] }
        })
    }

    fn node(
        &mut self,
        name: &'static str,
        strategies: Strategies,
        output_bytes: f64,
        choice: impl Fn(&[[u8; 3]]) -> Choice,
    ) -> Node {
        let make = || self.shape.options(strategies).iter().map(|option| choice(option)).collect();
        let index = self.problem.add_node(self.nodes.entry(name).or_insert_with(make).clone());
        Node { index, name, strategies, output_bytes }
    }

    /// Feeds the output of `from` to an operand of `to`. A weight must arrive as it is wanted, or whole; only the
    /// hub can be moved again for each reader.
    fn connect(&mut self, from: Node, to: Node, operand: usize) {
        let shape = self.shape;
        let cost = |have: &[[u8; 3]], want: &[[u8; 3]]| {
            let changes = have.iter().zip(want).map(|(have, want)| (have[2], want[operand]));
            let forbids = |(have, want)| {
                have != want && (want == b'P' || operand == 1 && have != b'R' && from.name != "positions")
            };
            if changes.clone().any(forbids) { f64::INFINITY } else { shape.redistribution(from.output_bytes, changes) }
        };
        let table = self.edges.entry((from.name, to.name)).or_insert_with(|| {
            let (rows, columns) = (shape.options(from.strategies), shape.options(to.strategies));
            rows.iter().flat_map(|have| columns.iter().map(|want| cost(have, want))).collect()
        });
        self.problem.add_edge(from.index, to.index, table.clone()).unwrap();
    }
}

impl Shape {
    fn options(&self, strategies: Strategies) -> Vec<Vec<[u8; 3]>> {
        self.mesh.iter().fold(vec![Vec::new()], |options, _| {
            options.iter().flat_map(|option| strategies.iter().map(|&&last| [&option[..], &[last]].concat())).collect()
        })
    }

    fn shards(&self, layouts: impl Iterator<Item = u8>) -> f64 {
        layouts.zip(self.mesh).map(|(layout, &size)| if b"RP".contains(&layout) { 1.0 } else { size as f64 }).product()
    }

    /// One collective for each axis whose layout changes. Later axes have faster links.
    fn redistribution(&self, bytes: f64, changes: impl Iterator<Item = (u8, u8)> + Clone) -> f64 {
        let local = bytes / self.shards(changes.clone().map(|(have, want)| if have == want { have } else { b'R' }));
        let collective = |(axis, (have, want))| {
            let size = self.mesh[axis] as f64;
            let volume = match (have, want) {
                _ if have == want || have == b'R' => return 0.0,
                (b'P', b'R') => 2.0,
                (b'P', _) | (_, b'R') => 1.0,
                _ => 1.0 / size,
            };
            let bandwidth = if axis + 1 == self.mesh.len() { 3e11 } else { 5e10 };
            self.jitter("link") * (1e-5 + volume * local * (size - 1.0) / size / bandwidth)
        };
        changes.enumerate().map(collective).sum()
    }

    /// A factor between a half and one and a half, fixed by the seed and the name.
    fn jitter(&self, name: &str) -> f64 {
        let mix = |hash: u64, byte| (hash.rotate_left(29) ^ u64::from(byte)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        0.5 + (name.bytes().fold(self.seed, mix) >> 40) as f64 / f64::from(1 << 24)
    }
}
