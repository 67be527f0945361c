//! The search for training steps, on random graphs. In a test build it also asserts that what the solver paid is the
//! program's objective, and that the bytes it counted are within the program's peak.

use shardwright_comm::Cluster;
use shardwright_ir::{DType, Optimizer, Phase, Recompute, Training};
use shardwright_search::{Candidate, Limits, Search, SearchError, ZeroPin};

use super::gradients::Confirmed;
use super::steps::random_training_case;
use crate::dice::for_cases;

const MESHES: &[&str] = &["a=2", "a=2", "a=3", "a=3", "a=4", "a=4", "a=2,b=2"];

fn within(memory: u64) -> Limits<'static> {
    let mut limits = Limits::default();
    limits.memory = Some(memory);
    limits
}

#[test]
fn searched_plans_have_the_right_gradients() {
    for_cases(40, |dice| {
        let (mesh, training_case) = (dice.mesh(MESHES), random_training_case(dice, DType::F32));
        let (cluster, phases) = (Cluster::cpu(mesh.ranks(), 1 << 30).unwrap(), [Phase::new("step", vec![], 1)]);
        let (training, mode) = (Training::new(Optimizer::Sgd, 1), dice.pick(Recompute::ALL));
        let search = Search::training(&training_case.graph, &cluster, &phases, training, Some(mode)).unwrap();
        let mut candidate = [Candidate::new(mesh)];
        candidate[0].zero = dice.one_in(2).then(|| ZeroPin::new(dice.below(4) as u8, None));
        // Such small graphs are split only when memory forces it.
        let smallest = search.smallest(&candidate, &Limits::default()).unwrap().peak;
        let found = search.best(&candidate, &within(smallest)).unwrap();
        assert!(found.program.memory().peak <= smallest);
        Confirmed::new(&training_case).check(&found.plan);
    });
}

#[test]
fn no_plan_within_a_budget_beats_its_bound() {
    for_cases(40, |dice| {
        let (mesh, training_case) =
            (dice.mesh(MESHES), random_training_case(dice, dice.pick(&[DType::F32, DType::Bf16])));
        let (ranks, count) = (mesh.ranks(), 1 + dice.below(3));
        let cluster = dice.pick(&[Cluster::cpu(ranks, 1 << 30), Cluster::preset(&format!("h100:{ranks}"))]).unwrap();
        let (phases, training) = ([Phase::new("step", vec![], count)], Training::new(Optimizer::AdamW, count));
        let search = |mode| Search::training(&training_case.graph, &cluster, &phases, training, mode).unwrap();
        let (free, anywhere) = (search(None), [Candidate::new(mesh)]);
        for mode in [None, Some(dice.pick(Recompute::ALL))] {
            let (held, mut candidate) = (search(mode), anywhere.clone());
            candidate[0].zero = dice.one_in(2).then(|| ZeroPin::new(dice.below(4) as u8, None));
            let smallest = held.smallest(&candidate, &Limits::default()).unwrap().peak;
            let pinned = held.best(&candidate, &within(smallest + smallest / 4 * dice.below(3) as u64)).unwrap();
            match free.best(&anywhere, &within(pinned.program.memory().peak)) {
                Ok(found) => {
                    assert!(
                        found.lower_bound <= pinned.objective.min(found.objective) * (1.0 + 1e-6),
                        "{}",
                        training_case.graph
                    );
                    assert!(found.program.memory().peak <= pinned.program.memory().peak);
                }
                // On graphs this small the peak is nearly all transients, which the search only guesses at.
                Err(error) => assert_eq!(error, SearchError::NoFit),
            }
        }
    });
}
