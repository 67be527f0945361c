//! The mesh axes that hints name.

use shardwright_base::Error;
use shardwright_ir::Mesh;
use shardwright_search::MeshChoice;

use super::bind::Target;
use super::{BoundHints, Style};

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

impl BoundHints<'_> {
    /// The axes that the hints name.
    pub(crate) fn axes(&self) -> Vec<&str> {
        self.hints.iter().flat_map(|(_, target)| target).flat_map(Target::axes).collect()
    }

    /// Fails if a hint names an axis that no searched mesh has. `mesh` is any of those.
    pub(crate) fn check_axes_are_searched(&self, mesh: &Mesh) -> Result<(), Error> {
        let is_searched = |name: &&str| MeshChoice::AXES.contains(name);
        let check = |target: &Target| match target.axes().into_iter().find(|name| !is_searched(name)) {
            Some(name) => Err(Error::bad(format!("a searched mesh has only the axes dp and tp, and no `{name}`"))
                .help("use those names, or fix the axes with --mesh, as in --mesh dp=2,tp=4")),
            None => Ok(()),
        };
        if !self.axes().iter().all(is_searched) {
            self.resolve_checked(mesh, Vec::new(), check)?;
        }
        Ok(())
    }
}
