//! The released items of `shardwright_search`. `rust_items.py` wrote this file; never edit it.

mod Candidate {
    use crate::{same, type_of};
    fn fields(x: shardwright_search::Candidate) {
        let shardwright_search::Candidate { mesh, pins, zero, .. } = &x;
        same::<shardwright_ir::Mesh>(type_of(mesh));
        same::<Vec<shardwright_ir::Pin>>(type_of(pins));
        same::<Option<shardwright_search::ZeroPin>>(type_of(zero));
    }
    fn new(x0: shardwright_ir::Mesh) -> shardwright_search::Candidate {
        <shardwright_search::Candidate>::new(x0)
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_search::Candidate>();
    }
}

mod Choice {
    use crate::{same, type_of};
    fn fields(x: shardwright_search::Choice) {
        let shardwright_search::Choice { cost, memory } = &x;
        same::<f64>(type_of(cost));
        same::<[u64; 2]>(type_of(memory));
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + Copy
                + std::fmt::Debug
                + PartialEq,
        >() {
        }
        has::<shardwright_search::Choice>();
    }
}

mod Found {
    use crate::{same, type_of};
    fn fields(x: shardwright_search::Found) {
        let shardwright_search::Found { plan, program, objective, step_seconds, lower_bound, timed_out, .. } = &x;
        same::<shardwright_ir::Plan>(type_of(plan));
        same::<shardwright_passes::Program>(type_of(program));
        same::<f64>(type_of(objective));
        same::<f64>(type_of(step_seconds));
        same::<f64>(type_of(lower_bound));
        same::<bool>(type_of(timed_out));
    }
    fn traits0() {
        fn has<
            X: Send + Sync + Unpin + std::panic::UnwindSafe + std::panic::RefUnwindSafe + Clone + std::fmt::Debug,
        >() {
        }
        has::<shardwright_search::Found>();
    }
}

mod Limits {
    use crate::{same, type_of};
    fn fields<'a>(x: shardwright_search::Limits<'a>) {
        let shardwright_search::Limits { memory, param_memory, deadline, threads, progress, .. } = &x;
        same::<Option<u64>>(type_of(memory));
        same::<Option<u64>>(type_of(param_memory));
        same::<Option<std::time::Instant>>(type_of(deadline));
        same::<Option<usize>>(type_of(threads));
        same::<Option<&'a (dyn Fn(usize, usize) + Sync)>>(type_of(progress));
    }
    fn traits0<'a>() {
        fn has<'a, X: Send + Sync + Unpin + Clone + Copy + Default>() {}
        has::<shardwright_search::Limits<'a>>();
    }
}

mod Problem {
    use crate::{same, type_of};
    fn fields(x: shardwright_search::Problem) {
        let shardwright_search::Problem { .. } = &x;
    }
    fn from_json(x0: &str) -> Result<(shardwright_search::Problem, u64), shardwright_search::ProblemError> {
        <shardwright_search::Problem>::from_json(x0)
    }
    fn to_json<'own>(x0: &'own shardwright_search::Problem, x1: u64) -> String {
        <shardwright_search::Problem>::to_json(x0, x1)
    }
    fn new() -> shardwright_search::Problem {
        <shardwright_search::Problem>::new()
    }
    fn add_node<'own>(
        x0: &'own mut shardwright_search::Problem,
        x1: std::sync::Arc<[shardwright_search::Choice]>,
    ) -> usize {
        <shardwright_search::Problem>::add_node(x0, x1)
    }
    fn add_edge<'own>(
        x0: &'own mut shardwright_search::Problem,
        x1: usize,
        x2: usize,
        x3: std::sync::Arc<[f64]>,
    ) -> Result<(), shardwright_search::ProblemError> {
        <shardwright_search::Problem>::add_edge(x0, x1, x2, x3)
    }
    fn solve<'own>(
        x0: &'own shardwright_search::Problem,
        x1: [u64; 2],
        x2: &shardwright_search::SolveSettings,
    ) -> Result<shardwright_search::Solution, shardwright_search::Unsolved> {
        <shardwright_search::Problem>::solve(x0, x1, x2)
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + std::fmt::Debug
                + Default,
        >() {
        }
        has::<shardwright_search::Problem>();
    }
}

mod ProblemError {
    use crate::{same, type_of};
    fn fields(x: shardwright_search::ProblemError) {
        let shardwright_search::ProblemError { .. } = &x;
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + std::fmt::Debug
                + PartialEq
                + Eq
                + std::error::Error
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_search::ProblemError>();
    }
}

mod Search {
    use crate::{same, type_of};
    fn fields<'a>(x: shardwright_search::Search<'a>) {
        let shardwright_search::Search { .. } = &x;
    }
    fn new<'a>(
        x0: &'a shardwright_ir::Graph,
        x1: &'a shardwright_comm::Cluster,
        x2: &'a [shardwright_ir::Phase],
    ) -> shardwright_search::Search<'a> {
        <shardwright_search::Search<'a>>::new(x0, x1, x2)
    }
    fn training<'a>(
        x0: &'a shardwright_ir::Graph,
        x1: &'a shardwright_comm::Cluster,
        x2: &'a [shardwright_ir::Phase],
        x3: shardwright_ir::Training,
        x4: Option<shardwright_ir::Recompute>,
    ) -> Result<shardwright_search::Search<'a>, shardwright_ir::Error> {
        <shardwright_search::Search<'a>>::training(x0, x1, x2, x3, x4)
    }
    fn best<'own, 'a>(
        x0: &'own shardwright_search::Search<'a>,
        x1: &[shardwright_search::Candidate],
        x2: &shardwright_search::Limits<'_>,
    ) -> Result<shardwright_search::Found, shardwright_search::SearchError> {
        <shardwright_search::Search<'a>>::best(x0, x1, x2)
    }
    fn smallest<'own, 'a>(
        x0: &'own shardwright_search::Search<'a>,
        x1: &[shardwright_search::Candidate],
        x2: &shardwright_search::Limits<'_>,
    ) -> Result<shardwright_passes::Memory, shardwright_search::SearchError> {
        <shardwright_search::Search<'a>>::smallest(x0, x1, x2)
    }
    fn problem<'own, 'a>(
        x0: &'own shardwright_search::Search<'a>,
        x1: &shardwright_search::Candidate,
    ) -> Result<shardwright_search::Problem, shardwright_search::SearchError> {
        <shardwright_search::Search<'a>>::problem(x0, x1)
    }
    fn traits0<'a>() {
        fn has<'a, X: Send + Sync + Unpin>() {}
        has::<shardwright_search::Search<'a>>();
    }
}

mod SearchError {
    use crate::{same, type_of};
    fn variants(x: shardwright_search::SearchError) {
        match &x {
            shardwright_search::SearchError::BadInput { 0: field0 } => {
                same::<shardwright_ir::Error>(type_of(field0));
            }
            shardwright_search::SearchError::NoFit => {}
            _ => {}
        }
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + std::fmt::Debug
                + PartialEq
                + Eq
                + std::error::Error
                + std::fmt::Display
                + From<shardwright_ir::Error>,
        >() {
        }
        has::<shardwright_search::SearchError>();
    }
}

mod Solution {
    use crate::{same, type_of};
    fn fields(x: shardwright_search::Solution) {
        let shardwright_search::Solution { choices, cost, lower_bound, memory, timed_out, .. } = &x;
        same::<Vec<usize>>(type_of(choices));
        same::<f64>(type_of(cost));
        same::<f64>(type_of(lower_bound));
        same::<[u64; 2]>(type_of(memory));
        same::<bool>(type_of(timed_out));
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + std::fmt::Debug
                + PartialEq,
        >() {
        }
        has::<shardwright_search::Solution>();
    }
}

mod SolveSettings {
    use crate::{same, type_of};
    fn fields(x: shardwright_search::SolveSettings) {
        let shardwright_search::SolveSettings { deadline, cutoff, tolerance, widest, .. } = &x;
        same::<Option<std::time::Instant>>(type_of(deadline));
        same::<Option<f64>>(type_of(cutoff));
        same::<f64>(type_of(tolerance));
        same::<Option<usize>>(type_of(widest));
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + std::fmt::Debug
                + Default,
        >() {
        }
        has::<shardwright_search::SolveSettings>();
    }
}

mod Unsolved {
    use crate::{same, type_of};
    fn variants(x: shardwright_search::Unsolved) {
        match &x {
            shardwright_search::Unsolved::Forbidden => {}
            shardwright_search::Unsolved::OverBudget { smallest } => {
                same::<[u64; 2]>(type_of(smallest));
            }
            shardwright_search::Unsolved::Cutoff { lower_bound } => {
                same::<f64>(type_of(lower_bound));
            }
            shardwright_search::Unsolved::NotFound { lower_bound } => {
                same::<f64>(type_of(lower_bound));
            }
            shardwright_search::Unsolved::Invalid { 0: field0 } => {
                same::<shardwright_search::ProblemError>(type_of(field0));
            }
            _ => {}
        }
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + std::fmt::Debug
                + PartialEq
                + std::error::Error
                + std::fmt::Display,
        >() {
        }
        has::<shardwright_search::Unsolved>();
    }
}

mod ZeroPin {
    use crate::{same, type_of};
    fn fields(x: shardwright_search::ZeroPin) {
        let shardwright_search::ZeroPin { stage, axis, .. } = &x;
        same::<u8>(type_of(stage));
        same::<Option<shardwright_ir::Axis>>(type_of(axis));
    }
    fn new(x0: u8, x1: Option<shardwright_ir::Axis>) -> shardwright_search::ZeroPin {
        <shardwright_search::ZeroPin>::new(x0, x1)
    }
    fn traits0() {
        fn has<
            X: Send
                + Sync
                + Unpin
                + std::panic::UnwindSafe
                + std::panic::RefUnwindSafe
                + Clone
                + Copy
                + std::fmt::Debug
                + PartialEq
                + Eq,
        >() {
        }
        has::<shardwright_search::ZeroPin>();
    }
}

mod meshes {
    use crate::{same, type_of};
    fn meshes(x0: &shardwright_comm::Cluster) -> Vec<shardwright_ir::Mesh> {
        shardwright_search::meshes(x0)
    }
}
