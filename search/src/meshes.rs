//! The meshes worth trying on a cluster.

use shardwright_comm::Cluster;
use shardwright_ir::{Error, Mesh};

use crate::ZeroStage;

/// The meshes of one or two axes that use every device and suit the topology, likeliest first.
///
/// The minor axis is `tp` and the major one `dp`, though the search is free to use either for anything. Across nodes,
/// `tp` divides a node or spans whole nodes, unless the device count allows neither.
pub fn meshes(cluster: &Cluster) -> Vec<Mesh> {
    let (devices, node) = (cluster.devices(), cluster.devices_per_node());
    let mut minors: Vec<usize> = (2..devices).filter(|&minor| devices.is_multiple_of(minor)).collect();
    let aligned = |minor: &usize| node.is_multiple_of(*minor) || minor.is_multiple_of(node);
    if devices <= node {
        // All links are alike, so a mesh and its mirror image are one.
        minors.retain(|minor| minor * minor >= devices);
    } else if devices.is_multiple_of(node) {
        minors.retain(aligned);
    }
    minors.sort_by_key(|&minor| (minor != node, minor));
    let pairs = minors.into_iter().map(|minor| Mesh::new([("dp", devices / minor), ("tp", minor)]));
    [Mesh::new([("tp", devices)])].into_iter().chain(pairs).filter_map(Result::ok).collect()
}

/// The kind of plan that meshes are wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MeshFamily {
    /// Any axis may do anything.
    Free,
    /// `tp` splits tensors and the other axes split the batch, so a mesh and its mirror image differ.
    FixedRoles,
    /// The one axis `dp`.
    DataParallel,
    /// The one axis `tp`.
    TensorParallel,
    /// `dp` over `tp`, which stays within a node as it does by hand.
    DataOverTensor,
}

/// All that decides which meshes are searched, where the user has fixed none.
#[derive(Clone, Copy, Debug)]
pub struct MeshChoice<'a> {
    /// The devices, all of which a mesh uses.
    pub cluster: &'a Cluster,
    /// The kind of plan.
    pub family: MeshFamily,
    /// Whether the plan is for a training step.
    pub trains: bool,
    /// The ZeRO stage that was asked for, which needs an axis to carry it.
    pub zero: Option<&'a ZeroStage>,
    /// Whether the user has given hints.
    pub has_hints: bool,
}

impl MeshChoice<'_> {
    /// The only axes that hints may name on a searched mesh.
    pub const AXES: [&'static str; 2] = ["dp", "tp"];

    /// The family's meshes, likeliest first.
    pub fn meshes(&self) -> Result<Vec<Mesh>, Error> {
        match self.family {
            MeshFamily::Free => self.free(),
            MeshFamily::FixedRoles => self.with_fixed_roles(),
            MeshFamily::DataParallel => Ok(vec![self.flat("dp")?]),
            MeshFamily::TensorParallel => Ok(vec![self.flat("tp")?]),
            MeshFamily::DataOverTensor => self.data_over_tensor(),
        }
    }

    /// The meshes that have the axes that hints name. A recipe's own are widened only where they lack one.
    pub fn meshes_with_axes(&self, named: &[&str]) -> Result<Vec<Mesh>, Error> {
        let usual = self.meshes()?;
        let is_recipe = !matches!(self.family, MeshFamily::Free | MeshFamily::FixedRoles);
        let needed = || named.iter().filter(|name| Self::AXES.contains(name));
        let suits = |mesh: &Mesh| needed().all(|name| mesh.axis(name).is_ok());
        let is_settled = named.is_empty() || (is_recipe && usual.iter().any(suits));
        let mut all = usual.clone();
        if !is_settled {
            for mesh in self.with_distinct_axes(is_recipe)? {
                if !all.contains(&mesh) {
                    all.push(mesh);
                }
            }
        }
        all.retain(suits);
        if !all.is_empty() {
            return Ok(all);
        }
        // The ranks do not factor, so one of the two axes has size 1. A recipe keeps its one axis for all styles.
        let ranks = self.cluster.devices();
        Ok(if is_recipe && ranks > 1 { usual } else { vec![self.pair(ranks)?, self.pair(1)?] })
    }

    /// The usual list leaves out mirror images, which stop being alike once a hint tells the axes apart.
    fn with_distinct_axes(&self, is_recipe: bool) -> Result<Vec<Mesh>, Error> {
        let pairs: Vec<Mesh> = meshes(self.cluster).into_iter().filter(|mesh| mesh.axes().len() == 2).collect();
        let mut all = pairs.clone();
        if self.cluster.devices() <= self.cluster.devices_per_node() {
            for mesh in &pairs {
                let mirrored_sizes = mesh.axes().rev().map(|axis| axis.size());
                all.push(Mesh::new(Self::AXES.into_iter().zip(mirrored_sizes))?);
            }
        }
        if !is_recipe {
            all.push(self.flat("dp")?);
        }
        Ok(all)
    }

    fn free(&self) -> Result<Vec<Mesh>, Error> {
        let mut meshes = meshes(self.cluster);
        // In training one axis is nearly always data parallel. Styles need it under its other name.
        if self.trains && (!self.has_hints || self.zero.is_some()) {
            meshes[0] = self.flat(self.data_axis())?;
            meshes.retain(|mesh| self.zero.is_none_or(|zero| zero.on(mesh).is_ok() || mesh.axes().len() == 1));
        }
        Ok(meshes)
    }

    fn with_fixed_roles(&self) -> Result<Vec<Mesh>, Error> {
        let devices = self.cluster.devices();
        let node = self.cluster.devices_per_node();
        let mut meshes = meshes(self.cluster);
        if devices > 1 {
            meshes.insert(usize::from(!self.trains), self.flat(self.data_axis())?);
        }
        for tp in (2..devices).filter(|&tp| devices <= node && devices.is_multiple_of(tp)) {
            let mesh = self.pair(tp)?;
            if !meshes.contains(&mesh) {
                meshes.push(mesh);
            }
        }
        if self.trains && node > 1 && devices > node && devices.is_multiple_of(node) {
            meshes.push(Mesh::new([("rep", devices / node), ("dp", node)])?);
        }
        // A stage needs a data axis to carry it.
        let carries =
            |zero: &ZeroStage, mesh: &Mesh| zero.on(mesh).is_ok_and(|pin| pin.axis.is_some() || pin.stage == 0);
        meshes.retain(|mesh| devices == 1 || self.zero.is_none_or(|zero| carries(zero, mesh)));
        Ok(meshes)
    }

    fn data_over_tensor(&self) -> Result<Vec<Mesh>, Error> {
        let devices = self.cluster.devices();
        let within_a_node = 2..devices.min(self.cluster.devices_per_node() + 1);
        let degrees = within_a_node.rev().filter(|&tp| devices.is_multiple_of(tp));
        let meshes = degrees.map(|tp| self.pair(tp)).collect::<Result<Vec<_>, _>>()?;
        if meshes.is_empty() {
            let cause = format!("fsdp+tp needs two mesh axes, and {} cannot be arranged so", self.cluster);
            return Err(Error::new(cause).with_help("use --recipe tp or fsdp, or give a --mesh"));
        }
        Ok(meshes)
    }

    fn data_axis(&self) -> &str {
        self.zero.and_then(ZeroStage::axis).unwrap_or("dp")
    }

    fn flat(&self, axis: &str) -> Result<Mesh, Error> {
        Mesh::new([(axis, self.cluster.devices())])
    }

    fn pair(&self, tp: usize) -> Result<Mesh, Error> {
        Mesh::new([("dp", self.cluster.devices() / tp), ("tp", tp)])
    }
}
