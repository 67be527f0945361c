//! What HiGHS answered for fixed problems, stored so that checking the solver need not wait for it again.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::highs::Answer;
use crate::{COST_TOLERANCE, Grade, read, timed};

/// The answers for each problem, by its file's name.
pub(crate) type Optima = BTreeMap<String, Vec<Optimum>>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Optimum {
    pub(crate) budget: u64,
    pub(crate) answer: Answer,
}

pub(crate) fn save(optima: &Optima, path: &Path) -> Result<()> {
    fs::write(path, serde_json::to_string_pretty(optima)? + "\n")
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Solves the problems in a folder at the stored budgets, and says whether every answer was good enough.
pub(crate) fn check(path: &Path, folder: &Path) -> Result<bool> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let optima: Optima = serde_json::from_str(&text).with_context(|| path.display().to_string())?;
    let mut grades = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))? {
        let file = entry?.path();
        let Some(name) = file.file_name().and_then(|name| name.to_str()?.strip_suffix(".json")) else { continue };
        let stored = optima.get(name).with_context(|| format!("no optima are stored for {name}; use --record"))?;
        let (problem, _) = read(&file)?;
        for &Optimum { budget, answer } in stored {
            let (result, _) = timed(&problem, budget);
            let grade = Grade::of(&result, budget, answer);
            if grade == Grade::Missed {
                let ours = result.map(|found| (found.cost, found.lower_bound));
                println!("MISSED {name} at {budget}: HiGHS says {answer:?}, and our cost and bound are {ours:?}");
            }
            grades.push(grade);
        }
    }
    let count = |wanted| grades.iter().filter(|&&grade| grade == wanted).count();
    let [good, missed, unchecked] = [Grade::Good, Grade::Missed, Grade::Unchecked].map(count);
    println!(
        "within {}% of HiGHS: {good} good, {missed} missed, {unchecked} that it did not finish",
        100.0 * COST_TOLERANCE
    );
    Ok(missed == 0 && good > 0)
}
