use shardwright_frameworks::{Choices, Engine, Job, Outcome, Priced, Pricer, check, search, smallest};
use shardwright_ir::Recompute;

use crate::{ENGINES, job};

const GIB: u64 = 1 << 30;

fn jobs() -> [Job; 3] {
    [
        job("llama-3.1-8b", "h100:16", 32, 4096),
        job("qwen3-30b-a3b", "h100:16", 16, 4096),
        job("gemma-2-9b", "l40s:8", 8, 2048),
    ]
}

fn found(engine: &dyn Engine, job: &Job, choices: &Choices, budget: u64) -> Option<(Priced, f64)> {
    let Outcome::Found(priced, fastest) = search(&Pricer::new(engine, job), choices, budget) else { return None };
    assert_eq!(check(engine, job, &priced.setup), Ok(()));
    assert!(priced.peak() <= budget && (fastest..=1.005 * fastest).contains(&priced.estimate.seconds()));
    Some((*priced, fastest))
}

/// With all of these fixed, the search has next to nothing to prune.
fn narrow_choices() -> Vec<Choices> {
    let mut all = Vec::new();
    for [tp, cp, pp] in (0..40).map(|code| [1 << (code % 4), 1 << (code / 4 % 2), 1 << (code / 8)].map(Some)) {
        for micro_batch in [1, 2, 4].map(Some) {
            let with = |&mode| Choices { tp, cp, pp, micro_batch, recompute: Some(mode), ..Choices::default() };
            all.extend(Recompute::ALL.iter().map(with));
        }
    }
    all
}

#[test]
fn no_setup_beats_the_bound_and_none_is_smaller_than_the_smallest() {
    for (engine, job) in ENGINES.into_iter().flat_map(|engine| jobs().map(|job| (engine, job))) {
        let least = smallest(&Pricer::new(engine, &job), &Choices::default()).unwrap().peak();
        assert!(matches!(search(&Pricer::new(engine, &job), &Choices::default(), least - 1), Outcome::NoFit));
        let mut tighter = f64::INFINITY;
        for budget in [least, least + 4 * GIB, least + 40 * GIB] {
            let (_, bound) = found(engine, &job, &Choices::default(), budget).unwrap();
            assert!(bound <= tighter);
            tighter = bound;
            for choices in narrow_choices() {
                let Some((priced, seconds)) = found(engine, &job, &choices, budget) else { continue };
                assert!(seconds >= bound, "{}: {:?} beats the bound", engine.name(), priced.setup);
                let setup = &priced.setup;
                assert_eq!([setup.tp, setup.cp, setup.pp].map(Some), [choices.tp, choices.cp, choices.pp]);
                assert_eq!((Some(setup.micro_batch), Some(setup.recompute)), (choices.micro_batch, choices.recompute));
            }
        }
    }
}

#[test]
fn a_refusal_names_the_rule() {
    let job = job("llama-3.1-8b", "h100:24", 24, 4096);
    for engine in ENGINES {
        let outcome = search(&Pricer::new(engine, &job), &Choices { tp: Some(3), ..Choices::default() }, 80 * GIB);
        assert!(matches!(outcome, Outcome::Refused("tp must divide the attention heads")), "{outcome:?}");
    }
}
