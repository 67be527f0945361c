//! Meshes whose axes have roles: data, context and tensor parallelism.

use shardwright_comm::Cluster;
use shardwright_ir::{Error, Mesh};
use shardwright_rules::{AxisRole, RoleSettings};

/// The data axis that crosses the nodes, where `dp` stays within one.
const OUTER_DATA_AXIS: &str = "dp_outer";
/// The part of tensor parallelism that does not split the experts, where `tp` does.
const OUTER_TENSOR_AXIS: &str = "tp_outer";
/// Context parallelism is searched only where it leaves a rank at least so many tokens of a sequence.
const FEWEST_TOKENS: usize = 256;
/// Tensor parallelism is searched over at most so many nodes. Its collectives are not hidden, and cross the network in every layer.
const MOST_TENSOR_NODES: usize = 2;

/// The degrees of parallelism that a user has fixed. The search chooses the others.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FixedDegrees {
    pub dp: Option<usize>,
    pub cp: Option<usize>,
    pub tp: Option<usize>,
    pub settings: RoleSettings,
}

/// What the meshes with roles are chosen for.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct RoleMeshes<'a> {
    /// The devices, all of which a mesh uses.
    pub cluster: &'a Cluster,
    pub fixed: FixedDegrees,
    /// The tokens of a sequence, if context parallelism is to be searched.
    pub tokens: Option<usize>,
    /// The name of the data axis, and whether a second one may cross the nodes.
    pub data_axis: &'a str,
    pub may_split_data_axis: bool,
    /// The axes that must be there even with one position, since hints name them.
    pub named: &'a [&'a str],
}

/// The role that an axis has by its name.
#[doc(hidden)]
pub fn role_of(name: &str) -> AxisRole {
    match name {
        "dp" | "ep" | OUTER_DATA_AXIS => AxisRole::Data,
        "cp" => AxisRole::Context,
        "tp" | OUTER_TENSOR_AXIS => AxisRole::Tensor,
        _ => AxisRole::Free,
    }
}

/// The number of replicas on a mesh, on which every axis but `cp` and `tp` is taken to split the batch.
#[doc(hidden)]
pub fn data_degree(mesh: &Mesh) -> usize {
    mesh.ranks() / degree_of(mesh, "cp") / degree_of(mesh, "tp")
}

/// The degrees `cp` and `tp` of a mesh, by the names of its axes.
#[doc(hidden)]
pub fn inner_degrees(mesh: &Mesh) -> [usize; 2] {
    ["cp", "tp"].map(|name| degree_of(mesh, name))
}

/// The ranks along the axes that have the role of this name.
fn degree_of(mesh: &Mesh, name: &str) -> usize {
    mesh.axes().filter(|&axis| role_of(&mesh.name(axis)) == role_of(name)).map(|axis| axis.size()).product()
}

impl FixedDegrees {
    /// Each degree that is fixed, with the name of its axis and its flag.
    pub fn given(&self) -> impl Iterator<Item = (&'static str, usize)> {
        [("dp", self.dp), ("cp", self.cp), ("tp", self.tp)]
            .into_iter()
            .filter_map(|(name, degree)| Some((name, degree?)))
    }

    /// Whether anything is fixed.
    pub fn any(&self) -> bool {
        *self != Self::default()
    }

    /// The flags that fix the degrees, as they are typed.
    pub fn flags(&self) -> String {
        self.given()
            .chain(self.settings.ep.map(|ep| ("ep", ep)))
            .map(|(name, degree)| format!("--{name} {degree}"))
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Whether a mesh has these degrees, by the names of its axes.
    pub fn are_those_of(&self, mesh: &Mesh) -> bool {
        let degree = |name: &str| if name == "dp" { data_degree(mesh) } else { degree_of(mesh, name) };
        self.given().all(|(name, size)| degree(name) == size)
    }

    /// Fails unless the degrees can multiply to so many ranks.
    pub fn check(&self, ranks: usize) -> Result<(), Error> {
        if let Some((name, _)) = self.given().find(|&(_, degree)| degree == 0) {
            return Err(Error::new(format!("--{name} is 0, and must be at least 1"))
                .with_help(format!("use --{name} 1 for none")));
        }
        if let Some(ep) = self.settings.ep.filter(|&ep| !ranks.is_multiple_of(ep)) {
            let smaller = divisors(ranks).take_while(|&divisor| divisor < ep).last().unwrap_or(1);
            return Err(Error::new(format!("--ep {ep} does not divide the {ranks} ranks")).with_help(format!(
                "ep regroups the ranks of dp x cp x tp, and adds none; --ep {smaller} divides them"
            )));
        }
        let product = self.given().try_fold(1_usize, |product, (_, degree)| product.checked_mul(degree));
        let is_complete = self.given().count() == 3;
        if product.is_some_and(|product| if is_complete { product == ranks } else { ranks.is_multiple_of(product) }) {
            return Ok(());
        }
        let relation = if is_complete { "is not" } else { "does not divide" };
        let cause = format!(
            "the product of {} {relation} the {ranks} ranks",
            Self { settings: RoleSettings::default(), ..*self }.flags()
        );
        Err(Error::new(cause).with_help("dp x cp x tp is the number of ranks; leave a degree out to have it searched"))
    }
}

impl RoleMeshes<'_> {
    /// Every mesh that has the fixed degrees, the likeliest first. Tensor parallelism gets the fastest links, and data
    /// parallelism the slowest.
    pub fn meshes(&self) -> Result<Vec<Mesh>, Error> {
        let devices = self.cluster.devices();
        self.fixed.check(devices)?;
        let mut degrees = Vec::new();
        for tp in divisors(devices).filter(|&tp| self.fixed.tp.is_none_or(|fixed| fixed == tp)) {
            for cp in divisors(devices / tp).filter(|&cp| self.fixed.cp.is_none_or(|fixed| fixed == cp)) {
                let dp = devices / tp / cp;
                if self.fixed.dp.is_none_or(|fixed| fixed == dp) {
                    degrees.push(Degrees { dp, cp, tp });
                }
            }
        }
        let has_enough_tokens = |cp: usize| self.tokens.is_some_and(|tokens| tokens / cp >= FEWEST_TOKENS);
        keep_if_any(&mut degrees, |degrees| degrees.cp == 1 || has_enough_tokens(degrees.cp));
        keep_if_any(&mut degrees, |degrees| {
            self.suits_the_nodes(degrees.tp) && self.suits_the_nodes(degrees.tp * degrees.cp)
        });
        let widest = MOST_TENSOR_NODES * self.cluster.devices_per_node().max(4);
        keep_if_any(&mut degrees, |degrees| degrees.tp <= widest);
        degrees.sort_by_key(|degrees| (degrees.tp * degrees.cp, degrees.cp));
        let mut meshes = Vec::new();
        for degrees in degrees {
            for inner in self.inner_degrees(degrees) {
                meshes.push(self.mesh(degrees, inner)?);
            }
        }
        if meshes.is_empty() {
            let cause = format!("no mesh of {devices} ranks has {}", self.fixed.flags());
            return Err(
                Error::new(cause).with_help("ep takes all of cp or none of it; leave a degree out to have it searched")
            );
        }
        Ok(meshes)
    }

    /// The sizes of the inner axes. With a fixed `ep`, some of them multiply to that.
    fn inner_degrees(&self, degrees: Degrees) -> Vec<Degrees> {
        let Degrees { dp, cp, tp } = degrees;
        let Some(ep) = self.fixed.settings.ep.filter(|&ep| ep > 1) else {
            return self.inner_data_degrees(degrees).into_iter().map(|dp| Degrees { dp, ..degrees }).collect();
        };
        let mut all = Vec::new();
        for of_tensor in divisors(tp).filter(|&part| ep.is_multiple_of(part)) {
            for of_context in [1, cp].into_iter().filter(|&part| (ep / of_tensor).is_multiple_of(part)) {
                let of_data = ep / of_tensor / of_context;
                let whole_if_unused = |part: usize, whole: usize| if part == 1 { whole } else { part };
                let inner = Degrees { dp: whole_if_unused(of_data, dp), cp, tp: whole_if_unused(of_tensor, tp) };
                all.extend(Some(inner).filter(|inner| dp.is_multiple_of(of_data) && !all.contains(inner)));
            }
        }
        keep_if_any(&mut all, |inner| inner.tp == tp);
        all
    }

    /// Whether so many neighbouring ranks divide a node or span whole nodes.
    fn suits_the_nodes(&self, ranks: usize) -> bool {
        let node = self.cluster.devices_per_node();
        let devices = self.cluster.devices();
        devices <= node || !devices.is_multiple_of(node) || node.is_multiple_of(ranks) || ranks.is_multiple_of(node)
    }

    /// The sizes of the inner data axis: all of the data parallelism, or what fills whole nodes. ZeRO may then split a weight
    /// along that axis alone, and a gradient may be reduced along it first.
    fn inner_data_degrees(&self, Degrees { dp, cp, tp }: Degrees) -> Vec<usize> {
        let node = self.cluster.devices_per_node();
        let fills_a_node = |&inner: &usize| 1 < inner && inner < dp && inner * cp * tp == node;
        [dp].into_iter().chain(divisors(dp).filter(fills_a_node).filter(|_| self.may_split_data_axis)).collect()
    }

    fn mesh(&self, Degrees { dp, cp, tp }: Degrees, inner: Degrees) -> Result<Mesh, Error> {
        let axes = [
            (OUTER_DATA_AXIS, dp / inner.dp),
            (self.data_axis, inner.dp),
            ("cp", cp),
            (OUTER_TENSOR_AXIS, tp / inner.tp),
            ("tp", inner.tp),
        ];
        let is_needed = |&(name, size): &(&str, usize)| {
            size > 1 || self.named.contains(&name) || (name == self.data_axis && dp * cp * tp == 1)
        };
        Mesh::new(axes.into_iter().filter(is_needed))
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Degrees {
    dp: usize,
    cp: usize,
    tp: usize,
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}

/// Keeps the usual degrees, unless what the user has fixed leaves none of those.
fn keep_if_any(degrees: &mut Vec<Degrees>, is_usual: impl Fn(&Degrees) -> bool) {
    if degrees.iter().any(&is_usual) {
        degrees.retain(is_usual);
    }
}
