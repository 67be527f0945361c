//! Which meshes a request is searched on, and the roles of their axes.

use shardwright_base::Error;
use shardwright_comm::Cluster;
use shardwright_ir::Mesh;
use shardwright_models::Recipe;
use shardwright_search::{AxisRole, MeshChoice, MeshFamily, RoleMeshes, ZeroStage, data_degree, role_of};
use shardwright_targets::Target;

use crate::round::Planner;

/// In training, a mesh of so many axes or more gets roles by their names. On fewer, every axis may do anything.
const AXES_WITH_ROLES: usize = 3;

/// Whether a search is one of plans whose axes have roles, where the user has left that open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Freedom {
    Roles,
    AnyAxisAnything,
}

/// The roles that a mesh's axes have by their names alone, which need three axes or more.
pub(crate) fn roles_by_name(mesh: &Mesh, named_by_hints: &[&str]) -> Vec<AxisRole> {
    if mesh.axes().len() < AXES_WITH_ROLES {
        return Vec::new();
    }
    roles(mesh, named_by_hints)
}

pub(crate) fn has_roles_by_name(mesh: &Mesh) -> bool {
    roles_by_name(mesh, &[]).iter().any(|&role| role != AxisRole::Free)
}

/// An axis that a hint splits along is free to do as it says.
pub(crate) fn roles(mesh: &Mesh, named_by_hints: &[&str]) -> Vec<AxisRole> {
    let role = |name: String| if is_named(&name, named_by_hints) { AxisRole::Free } else { role_of(&name) };
    mesh.axes().map(|axis| role(mesh.name(axis))).collect()
}

/// Whether some names include an axis, or a half of it.
pub(crate) fn is_named(axis: &str, names: &[&str]) -> bool {
    names.iter().any(|name| name.split(['/', '%']).next() == Some(axis))
}

impl Planner<'_> {
    pub(crate) fn has_labels(&self) -> bool {
        !self.round.task.inputs.batch.is_empty()
    }

    /// Whether the search would go by roles of its own accord, so that it may drop them if no such plan fits.
    pub(crate) fn assumes_roles(&self) -> bool {
        let request = self.request;
        let by_default = match &request.mesh {
            Some(mesh) => request.stages.fixed().is_some() || has_roles_by_name(mesh) || mesh.axis("cp").is_ok(),
            None => request.hints.is_empty() && self.other_carrier().is_none(),
        };
        let could_have_roles = request.train.is_some() && request.target == Target::Native && self.has_labels();
        by_default && could_have_roles && !request.asks_for_roles()
    }

    pub(crate) fn goes_by_roles(&self, freedom: Freedom) -> bool {
        let names_ep = self.request.mesh.as_ref().is_some_and(|mesh| self.settings_on(mesh).ep.is_some());
        let is_asked = (self.request.asks_for_roles() || names_ep) && self.request.target == Target::Native;
        is_asked || (self.assumes_roles() && freedom == Freedom::Roles)
    }

    /// The meshes that have the degrees which the user has asked for, whatever the micro-batch.
    pub(crate) fn meshes_of_the_degrees(&self, cluster: &Cluster, freedom: Freedom) -> Result<Vec<Mesh>, Error> {
        let request = self.request;
        let mut meshes = match &request.mesh {
            Some(mesh) => vec![mesh.clone()],
            None if self.goes_by_roles(freedom)
                && (request.recipe.is_none() || request.degrees.given().count() > 0) =>
            {
                self.meshes_with_roles(cluster)?
            }
            None => self.mesh_choice(request.recipe, cluster).meshes_with_axes(&self.hints.axes())?,
        };
        if request.mesh.is_none() && !meshes.iter().all(|mesh| request.degrees.are_those_of(mesh)) {
            meshes.retain(|mesh| request.degrees.are_those_of(mesh));
            if meshes.is_empty() {
                let cause = format!("the target {} has no mesh with {}", request.target, request.degrees.flags());
                return Err(Error::bad(cause).help("give the mesh itself with --mesh"));
            }
        }
        Ok(meshes)
    }

    /// The meshes for what the user has asked for, on the round's cluster or on a larger one.
    pub(crate) fn requested_meshes(&self, cluster: &Cluster, freedom: Freedom) -> Result<Vec<Mesh>, Error> {
        let request = self.request;
        let mut meshes = self.meshes_of_the_degrees(cluster, freedom)?;
        let Some(micro_batch) = self.round.task.workload.batch_of_one_run().filter(|_| request.train.is_some()) else {
            return Ok(meshes);
        };
        if let Some(sequences) = request.micro_batch() {
            meshes.retain(|mesh| sequences.checked_mul(data_degree(mesh)) == Some(micro_batch));
        } else if !self.is_first_round && self.goes_by_roles(freedom) {
            // More micro-batches would only leave replicas idle.
            meshes.retain(|mesh| self.data_ranks(mesh) <= micro_batch);
        }
        Ok(meshes)
    }

    fn meshes_with_roles(&self, cluster: &Cluster) -> Result<Vec<Mesh>, Error> {
        let request = self.request;
        let mut named = self.hints.axes();
        named.extend(match request.recipe {
            Some(Recipe::Ddp | Recipe::Fsdp) => &["dp"][..],
            Some(Recipe::Tp) => &["tp"],
            Some(_) => &["dp", "tp"],
            None => &[],
        });
        let data_axis = self.data_axis();
        named.extend(request.zero().and_then(ZeroStage::axis));
        // A stage beside a degree is one over all of that degree.
        let fixes_shards = request.degrees.dp.is_some() && request.zero().is_some();
        let may_split_data_axis = request.train.is_some() && named.is_empty() && !fixes_shards;
        let mut fixed = request.degrees;
        if !self.has_labels() {
            fixed.dp = Some(1);
        }
        if self.round.task.inputs.sequence.is_empty() {
            fixed.cp = Some(1);
        }
        // No recipe has context parallelism.
        let tokens = self.round.task.workload.training().filter(|_| request.recipe.is_none()).map(|sizes| sizes.seq);
        let mut meshes =
            RoleMeshes { cluster, fixed, tokens, data_axis, may_split_data_axis, named: &named }.meshes()?;
        let is_wide = |mesh: &Mesh, name: &str| mesh.axis(name).is_ok_and(|axis| axis.size() > 1);
        if matches!(request.recipe, Some(Recipe::Ddp | Recipe::Fsdp)) && meshes.iter().any(|mesh| !is_wide(mesh, "tp"))
        {
            meshes.retain(|mesh| !is_wide(mesh, "tp"));
        }
        if let Some(carrier) = self.other_carrier() {
            meshes.retain(|mesh| is_wide(mesh, carrier));
            if meshes.is_empty() {
                let cause =
                    format!("--zero needs an axis `{carrier}` above size 1, and no mesh with these degrees has one");
                return Err(Error::bad(cause).help(format!("drop @{carrier}")));
            }
        }
        Ok(meshes)
    }

    /// The axis that must carry ZeRO on a searched mesh, if that is not the data axis.
    fn other_carrier(&self) -> Option<&str> {
        self.request.zero().and_then(ZeroStage::axis).filter(|&name| name != self.data_axis())
    }

    /// The name of the data axis on a searched mesh.
    fn data_axis(&self) -> &str {
        let carrier = self.request.zero().and_then(ZeroStage::axis).filter(|_| self.request.mesh.is_none());
        carrier.filter(|name| role_of(name) == AxisRole::Free).unwrap_or("dp")
    }

    fn is_data_axis(&self, name: &str) -> bool {
        role_of(name) == AxisRole::Data || name == self.data_axis()
    }

    fn data_ranks(&self, mesh: &Mesh) -> usize {
        mesh.axes().filter(|&axis| self.is_data_axis(&mesh.name(axis))).map(|axis| axis.size()).product()
    }

    /// The user's mesh, or else those that suit a recipe.
    pub(crate) fn recipe_meshes(&self, recipe: Recipe) -> Result<Vec<Mesh>, Error> {
        let mut meshes = match &self.request.mesh {
            Some(mesh) => vec![mesh.clone()],
            None => self.mesh_choice(Some(recipe), &self.round.task.cluster).meshes()?,
        };
        let micro_batch = self.round.task.workload.batch_of_one_run().unwrap_or(1);
        if !self.is_first_round && self.request.mesh.is_none() {
            meshes.retain(|mesh| self.data_ranks(mesh) <= micro_batch);
        }
        Ok(meshes)
    }

    fn mesh_choice<'c>(&'c self, recipe: Option<Recipe>, cluster: &'c Cluster) -> MeshChoice<'c> {
        let request = self.request;
        let family = match recipe {
            Some(Recipe::Ddp | Recipe::Fsdp) => MeshFamily::DataParallel,
            Some(Recipe::Tp) => MeshFamily::TensorParallel,
            Some(_) => MeshFamily::DataOverTensor,
            None if request.target == Target::Torch => MeshFamily::FixedRoles,
            None => MeshFamily::Free,
        };
        MeshChoice {
            cluster,
            family,
            trains: request.train.is_some(),
            zero: request.zero(),
            has_hints: !request.hints.is_empty(),
        }
    }

    /// The roles on one of the requested meshes.
    pub(crate) fn requested_roles(&self, mesh: &Mesh, freedom: Freedom) -> Vec<AxisRole> {
        let request = self.request;
        let mut roles = roles(mesh, &self.hints.axes());
        if request.target != Target::Native {
            // The target has its own rules for the axes, to which only sequence parallelism is added.
            let is_needed =
                |role: AxisRole| role == AxisRole::Tensor && request.degrees.settings.sequence_parallel.is_some();
            return roles.into_iter().map(|role| if is_needed(role) { role } else { AxisRole::Free }).collect();
        }
        if !self.goes_by_roles(freedom) {
            return Vec::new();
        }
        if let Some(axis) = mesh.axis(self.data_axis()).ok().filter(|_| self.data_axis() != "dp") {
            roles[axis.index()] = AxisRole::Data;
        }
        request.recipe.map_or(roles.clone(), |recipe| self.beside(recipe, mesh, roles))
    }

    /// The roles on a mesh on which a recipe is priced. They only make its search quicker.
    pub(crate) fn recipe_roles(&self, recipe: Recipe, mesh: &Mesh) -> Vec<AxisRole> {
        let request = self.request;
        let has_roles = request.mesh.as_ref().is_none_or(|mesh| mesh.axes().len() >= AXES_WITH_ROLES);
        if has_roles && request.train.is_some() && request.target == Target::Native {
            self.beside(recipe, mesh, roles(mesh, &[]))
        } else {
            Vec::new()
        }
    }

    /// Frees the axes on which a recipe's pins would contradict the roles.
    fn beside(&self, recipe: Recipe, mesh: &Mesh, mut roles: Vec<AxisRole>) -> Vec<AxisRole> {
        // With fewer sequences than replicas, a recipe spreads the tokens over the spare ones.
        let has_enough_sequences = self.round.task.workload.batch_of_one_run() >= Some(self.data_ranks(mesh));
        for role in &mut roles {
            let contradicts = match role {
                AxisRole::Tensor => matches!(recipe, Recipe::Ddp | Recipe::Fsdp),
                AxisRole::Data => recipe != Recipe::Tp && !has_enough_sequences,
                AxisRole::Context | AxisRole::Free => false,
            };
            *role = if contradicts { AxisRole::Free } else { *role };
        }
        roles
    }
}
