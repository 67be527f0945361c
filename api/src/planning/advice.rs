//! Why a search found no plan, and what would give one.

use shardwright_comm::format_bytes;
use shardwright_passes::Memory;
use shardwright_search::{Search, SearchError};

use super::Planner;
use crate::hints::{Resolved, culprits};
use crate::planned::Subject;
use crate::report::breakdown;
use crate::{Error, ErrorKind};

/// When nothing fits, clusters of up to so many times the devices are tried for the advice.
const LARGEST_GROWTH: usize = 1024;

impl Planner<'_> {
    fn fits(&self, used: &Memory) -> bool {
        used.peak <= self.subject.memory && self.subject.param_memory.is_none_or(|budget| used.parameters <= budget)
    }

    /// Why a search failed, naming the hints without which it would not have.
    pub(super) fn failure(&self, error: SearchError, search: &Search<'_>, resolved: &[Resolved<'_>]) -> Error {
        let smallest = |keep: &dyn Fn(usize) -> bool| search.smallest(&self.candidates(resolved, keep), &self.limits());
        let count = self.options.hints.list().len();
        if let Ok(least) = smallest(&|_| true) {
            let blamed = culprits(count, |keep| smallest(keep).is_ok_and(|least| self.fits(&least)));
            let lines = blamed.iter().map(|culprit| format!("\n  {}", self.hints.blame(culprit, "does not fit")));
            return self.no_fit(&least, &lines.collect::<String>());
        }
        let blamed = culprits(count, |keep| smallest(keep).is_ok());
        if blamed.is_empty() {
            return match error {
                SearchError::NoFit => Error::bad("no plan meets all the pins together").help("drop some of them"),
                other => other.into(),
            };
        }
        let lines: String =
            blamed.iter().map(|one| format!("\n  {}", self.hints.blame(one, "cannot be met"))).collect();
        let recipe = self.options.recipe.map(|recipe| format!(" beside the recipe {recipe}")).unwrap_or_default();
        Error::bad(format!("no plan meets the hints{recipe}{lines}")).help(
            "drop or change what is named: an op needs some dims whole, such as a norm's last and a cache's tokens, \
             and reads its operands only in layouts that agree",
        )
    }

    /// `blamed` has a line for each hint that is in the way.
    fn no_fit(&self, smallest: &Memory, blamed: &str) -> Error {
        let Subject { cluster, memory, param_memory, .. } = self.subject;
        let plan = self.options.recipe.map_or("plan".to_owned(), |recipe| format!("{recipe} plan"));
        let (cause, flag, needed) = match param_memory.filter(|&budget| smallest.parameters > budget) {
            Some(budget) => {
                let (budget, needed) = (format_bytes(budget), format_bytes(smallest.parameters));
                let cause =
                    format!("{budget} of weights per rank on {cluster}\n  the smallest needs {needed} of weights");
                (cause, "--param-memory", smallest.parameters)
            }
            None => {
                let (budget, needed) = (format_bytes(*memory), breakdown(smallest));
                (format!("{budget} per rank on {cluster}\n  the smallest needs {needed}"), "--memory", smallest.peak)
            }
        };
        // Rounded up, so that the advice works when it is typed back.
        let size =
            |bytes: u64| if bytes < 1 << 24 { bytes.to_string() } else { format!("{}MiB", bytes.div_ceil(1 << 20)) };
        let both = flag != "--memory" && smallest.peak > *memory;
        let also = if both { format!(" --memory {}", size(smallest.peak)) } else { String::new() };
        let possible = if both { smallest.peak } else { needed } <= cluster.memory();
        let raise = possible.then(|| format!("{flag} {}{also} would fit", size(needed)));
        let grow = self.ranks_that_fit(smallest).map(|ranks| format!("{ranks} ranks would fit"));
        let help = match (raise, grow) {
            (Some(raise), Some(grow)) => format!("{grow}, and {raise}"),
            (raise, grow) => {
                raise.or(grow).unwrap_or("use more or larger devices, or a smaller batch or length".into())
            }
        };
        let help = if blamed.is_empty() { help } else { format!("drop or narrow what is named; otherwise, {help}") };
        Error::new(ErrorKind::NoFit, format!("no {plan} fits in {cause}{blamed}")).help(help)
    }

    /// The least doubling of the cluster on which a plan fits.
    fn ranks_that_fit(&self, smallest: &Memory) -> Option<usize> {
        let Subject { cluster, phases, memory, param_memory, .. } = self.subject;
        // More ranks on one machine share the same memory.
        if self.options.mesh.is_some() || (cluster.is_cpu() && self.options.memory.is_none() && smallest.peak > *memory)
        {
            return None;
        }
        let excess = ((smallest.parameters + smallest.cache) / memory.max(&1))
            .max(param_memory.map_or(0, |budget| smallest.parameters / budget.max(1)));
        let first = usize::try_from(excess).ok()?.max(2).checked_next_power_of_two()?;
        let growths = [first, first.saturating_mul(2), first.saturating_mul(4)];
        growths.into_iter().filter(|&growth| growth <= LARGEST_GROWTH).find_map(|growth| {
            let larger = cluster.with_devices(cluster.devices() * growth).ok()?;
            let mut candidates = self.candidates(&self.resolved(&larger).ok()?, |_| true);
            candidates.truncate(2);
            let smallest = Search::new(self.graph, &larger, phases).smallest(&candidates, &self.limits()).ok()?;
            self.fits(&smallest).then_some(larger.devices())
        })
    }
}
