//! The meshes to search when hints name axes.

use shardwright_comm::Cluster;
use shardwright_ir::Mesh;
use shardwright_search::meshes;

use super::bind::Target;
use super::{Bound, Style};
use crate::Error;

impl Target {
    /// The axes that it names. A style that names none means `tp`, unless it only replicates weights.
    fn axes(&self) -> Vec<&str> {
        match self {
            Self::Style(style, _) if *style == Style::replicate() => Vec::new(),
            Self::Style(style, _) => vec![style.axis.as_deref().unwrap_or("tp")],
            Self::Mark(spec, _) => spec.axes().collect(),
        }
    }
}

impl Bound<'_> {
    /// The meshes that have the hints' axes. `usual` are those that would be searched with no hints; if they are a
    /// recipe's, others are tried only where they lack an axis.
    pub(crate) fn meshes(&self, usual: Vec<Mesh>, of_recipe: bool, cluster: &Cluster) -> Result<Vec<Mesh>, Error> {
        let named: Vec<&str> = self.hints.iter().flat_map(|(_, target)| target).flat_map(Target::axes).collect();
        let searched = |name: &&str| ["dp", "tp"].contains(name);
        let suits = |mesh: &Mesh| named.iter().copied().filter(searched).all(|name| mesh.axis(name).is_ok());
        let mut all = usual.clone();
        let settled = named.is_empty() || (of_recipe && usual.iter().any(suits));
        if !settled {
            let pairs: Vec<Mesh> = meshes(cluster).into_iter().filter(|mesh| mesh.axes().len() == 2).collect();
            // The usual list leaves out mirror images, which stop being alike once a hint tells the axes apart.
            let mirror = |mesh: &Mesh| Mesh::new(["dp", "tp"].into_iter().zip(mesh.axes().rev().map(|a| a.size())));
            let mut more = pairs.iter().map(mirror).collect::<Result<Vec<_>, _>>()?;
            more.retain(|_| cluster.devices() <= cluster.devices_per_node());
            more.extend((!of_recipe).then(|| Mesh::new([("dp", cluster.devices())])).transpose()?);
            for mesh in pairs.into_iter().chain(more) {
                if !all.contains(&mesh) {
                    all.push(mesh);
                }
            }
        }
        all.retain(suits);
        if all.is_empty() {
            // The ranks do not factor, so one of the two axes has size 1. A recipe keeps its one axis for all styles.
            let ranks = cluster.devices();
            let flat = |dp, tp| Mesh::new([("dp", dp), ("tp", tp)]);
            all = if of_recipe && ranks > 1 { usual } else { vec![flat(1, ranks)?, flat(ranks, 1)?] };
        }
        let check = |target: &Target| match target.axes().into_iter().find(|name| !searched(name)) {
            Some(name) => Err(Error::bad(format!("a searched mesh has only the axes dp and tp, and no `{name}`"))
                .help("use those names, or fix the axes with --mesh, as in --mesh dp=2,tp=4")),
            None => Ok(()),
        };
        if !named.iter().all(searched) {
            self.resolve_checked(&all[0], Vec::new(), check)?;
        }
        Ok(all)
    }
}
