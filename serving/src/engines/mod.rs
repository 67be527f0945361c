//! What sets one inference server apart from another, and the script that starts a deployment.

mod script;
mod sglang;
mod vllm;

use shardwright_comm::Cluster;

use self::script::Command;
pub use self::script::{Checkpoint, Launch, script};
pub use self::sglang::Sglang;
pub use self::vllm::Vllm;
use crate::{Pricer, Rates, Replica, Role, Service};

const MIB: f64 = (1 << 20) as f64;

/// An engine: its limits, its accounting of memory, its overheads and its command line.
pub trait Server: Sync {
    /// Its name in a sentence, with the version that its commands are written for.
    fn name(&self) -> &'static str;

    /// Why it would not start a replica that meets [the common rules](crate::check).
    fn objection(&self, service: &Service, replica: Replica) -> Option<&'static str>;

    /// Whether it can dispatch tokens with DeepEP in a pool of this role.
    fn has_deep_ep(&self, role: Role) -> bool;

    /// Whether a layer with a window caches only that.
    fn caches_only_windows(&self) -> bool;

    /// The bytes of a GPU that it takes by default.
    fn budget(&self, cluster: &Cluster) -> u64;

    /// The bytes of its budget that go to neither the weights nor the cache.
    fn reserve(&self, pricer: &Pricer<'_>) -> u64;

    /// The most tokens in a step of one `dp` group.
    fn token_budget(&self, service: &Service, _: Replica) -> usize {
        service.token_budget()
    }

    /// The constants that were fitted to its runs.
    fn rates(&self) -> Rates;

    /// The command that starts one replica.
    fn command(&self, launch: &Launch<'_>, checkpoint: &Checkpoint) -> Command;

    /// What joins a prefill pool to a decode pool.
    fn router(&self) -> &'static str;
}
