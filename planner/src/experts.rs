//! The requests that fix `ep`, where the user has left it to the search.

use shardwright_search::Candidate;

use crate::meshes::Freedom;
use crate::request::Request;
use crate::round::Planner;

impl Planner<'_> {
    /// The requested candidates with some pairs of `cp` and `tp`, each held to one `ep`.
    pub(crate) fn at_each_expert_degree(&self, inner_degrees: &[[usize; 2]]) -> Vec<Candidate> {
        let request = self.request;
        let cluster = &self.round.task.cluster;
        let fixed_ep = request.mesh.as_ref().map_or(request.degrees.settings, |mesh| self.settings_on(mesh)).ep;
        let is_open = request.train.is_some()
            && request.recipe.is_none()
            && fixed_ep.is_none()
            && self.goes_by_roles(Freedom::Roles);
        let Some(experts) = self.round.experts().filter(|_| is_open) else { return Vec::new() };
        let mut candidates = Vec::new();
        for &inner in inner_degrees {
            for ep in (1..=experts).filter(|&ep| cluster.devices().is_multiple_of(ep)) {
                let planner = Planner { request: &with_degrees(request, inner, ep), ..*self };
                if planner.check_experts().is_ok() {
                    candidates.extend(planner.requested(cluster, Freedom::Roles).unwrap_or_default());
                }
            }
        }
        candidates
    }
}

fn with_degrees(request: &Request, [cp, tp]: [usize; 2], ep: usize) -> Request {
    let mut fixed = request.clone();
    fixed.degrees.cp = Some(cp);
    fixed.degrees.tp = Some(tp);
    fixed.degrees.settings.ep = Some(ep);
    fixed
}
