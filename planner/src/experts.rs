//! The requests that fix `ep`, where the user has left it to the search.

use shardwright_ir::Mesh;
use shardwright_search::{Candidate, inner_degrees};

use crate::meshes::Freedom;
use crate::request::Request;
use crate::round::Planner;

impl Planner<'_> {
    /// The request with the `cp` and `tp` of one of its meshes, under each `--ep` that it can take.
    fn requests_for_each_ep(&self, mesh: &Mesh) -> Vec<Request> {
        let request = self.request;
        let is_open = request.train.is_some()
            && request.recipe.is_none()
            && self.settings_on(mesh).ep.is_none()
            && self.goes_by_roles(Freedom::Roles);
        let experts = is_open.then(|| self.round.experts()).flatten().unwrap_or(0);
        let [cp, tp] = inner_degrees(mesh);
        let with_ep = |ep: usize| {
            let mut fixed = request.clone();
            fixed.degrees.cp = Some(cp);
            fixed.degrees.tp = Some(tp);
            fixed.degrees.settings.ep = Some(ep);
            fixed
        };
        let requests = (1..=experts).filter(|&ep| mesh.ranks().is_multiple_of(ep)).map(with_ep);
        requests.filter(|request| Planner { request, ..*self }.check_experts().is_ok()).collect()
    }

    /// The candidates of those requests.
    pub(crate) fn at_each_expert_degree(&self, mesh: &Mesh) -> Vec<Candidate> {
        let candidates = |request: &Request| {
            Planner { request, ..*self }.requested(&self.round.task.cluster, Freedom::Roles).unwrap_or_default()
        };
        self.requests_for_each_ep(mesh).iter().flat_map(candidates).collect()
    }
}
