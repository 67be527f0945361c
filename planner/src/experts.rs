//! The requests that fix `ep`, where the user has left it to the search.

use shardwright_ir::Mesh;
use shardwright_search::{Candidate, MeshChoice, inner_degrees};

use crate::meshes::{Freedom, is_named};
use crate::request::Request;
use crate::round::Planner;
use crate::stages::Arranged;

impl Planner<'_> {
    /// The requested candidates with some pairs of `cp` and `tp`, each held to one `ep`.
    pub(crate) fn at_each_expert_degree(&self, inner_degrees: &[[usize; 2]]) -> Vec<Candidate> {
        let cluster = &self.round.task.cluster;
        let requests = inner_degrees.iter().flat_map(|&inner| self.with_each_ep(inner, cluster.devices()));
        let candidates = |request| Planner { request: &request, ..*self }.requested(cluster, Freedom::Roles);
        let all = requests.flat_map(|request| candidates(request).unwrap_or_default());
        all.filter(|candidate| self.keeps_hinted_axes_whole(&candidate.mesh)).collect()
    }

    /// The arrangements with the stages and the degrees of one, each held to one `ep`.
    pub(crate) fn arranged_at_each_expert_degree(&self, arranged: &Arranged) -> Vec<Arranged> {
        let ranks = arranged.mesh.ranks();
        let Ok(cluster) = self.request.cluster.with_devices(ranks) else { return Vec::new() };
        let mut all = Vec::new();
        for request in self.with_each_ep(inner_degrees(&arranged.mesh), ranks) {
            let meshes = Planner { request: &request, ..*self }.meshes_of_the_degrees(&cluster, Freedom::Roles);
            let ep = request.degrees.settings.ep;
            all.extend(meshes.into_iter().flatten().map(|mesh| Arranged { mesh, ep, ..arranged.clone() }));
        }
        all.retain(|one| self.keeps_hinted_axes_whole(&one.mesh));
        all
    }

    /// An `ep` may cut a searched axis in two, and a hint on that axis would then mean only its inner part.
    fn keeps_hinted_axes_whole(&self, mesh: &Mesh) -> bool {
        let hinted = self.hints.axes();
        let is_cut = |name: &str| is_named(name, &hinted) && mesh.axis(&format!("{name}_outer")).is_ok();
        self.request.mesh.is_some() || !MeshChoice::AXES.into_iter().any(is_cut)
    }

    /// The request with this `cp` and `tp`, and with each `ep` that suits a stage of so many ranks. There is none unless that
    /// degree is left to be searched.
    fn with_each_ep(&self, inner_degrees: [usize; 2], ranks: usize) -> Vec<Request> {
        let request = self.request;
        let fixed_ep = request.mesh.as_ref().map_or(request.degrees.settings, |mesh| self.settings_on(mesh)).ep;
        let is_open = request.train.is_some()
            && request.recipe.is_none()
            && fixed_ep.is_none()
            && self.goes_by_roles(Freedom::Roles);
        let Some(experts) = self.round.experts().filter(|_| is_open) else { return Vec::new() };
        let degrees = (1..=experts).filter(|&ep| ranks.is_multiple_of(ep));
        let requests = degrees.map(|ep| with_degrees(request, inner_degrees, ep));
        requests.filter(|request| Planner { request, ..*self }.check_experts().is_ok()).collect()
    }
}

fn with_degrees(request: &Request, [cp, tp]: [usize; 2], ep: usize) -> Request {
    let mut fixed = request.clone();
    fixed.degrees.cp = Some(cp);
    fixed.degrees.tp = Some(tp);
    fixed.degrees.settings.ep = Some(ep);
    fixed
}
