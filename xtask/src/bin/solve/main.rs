//! Runs the solver on a problem file, or compares it with HiGHS.
#![allow(clippy::print_stdout, clippy::print_stderr)]

mod highs;
mod optima;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use shardwright_search::{Problem, Solution, SolveSettings, Unsolved};

use crate::highs::{Answer, Highs};
use crate::optima::{Optima, Optimum};

const USAGE: &str = "usage: solve FILE [--budget N]
       solve --check FILE... --python PATH --highs solve_highs.py [--budgets N] [--highs-seconds N] [--record FILE]
       solve --optima FILE FOLDER";

/// How far above HiGHS's optimum a cost may be.
const COST_TOLERANCE: f64 = 1e-3;
/// How far from the true optimum HiGHS's own tolerances may leave it.
const HIGHS_TOLERANCE: f64 = 1e-6;
const HIGHS_SECONDS: u64 = 30;
const MEAN_SPEEDUP: f64 = 200.0;
const LEAST_SPEEDUP: f64 = 30.0;
/// The solver takes about a millisecond, which one interruption would double, so its time is a median.
const REPEATS: usize = 5;

#[derive(Default)]
struct Arguments {
    files: Vec<PathBuf>,
    budget: Option<u64>,
    check: bool,
    python: Option<PathBuf>,
    highs: Option<PathBuf>,
    budgets: u64,
    highs_seconds: Option<u64>,
    record: Option<PathBuf>,
    optima: Option<PathBuf>,
}

fn main() -> ExitCode {
    let outcome = parse_arguments().and_then(|arguments| match (&arguments.optima, &arguments.files[..]) {
        (Some(optima), [folder]) => optima::check(optima, folder),
        (Some(_), _) => bail!("--optima needs the folder of its problems\n{USAGE}"),
        (None, _) if arguments.check => check(&arguments),
        (None, _) => solve(&arguments),
    });
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            println!("{}", json!({ "error": format!("{error:#}") }));
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn parse_arguments() -> Result<Arguments> {
    let mut arguments = Arguments::default();
    let mut words = std::env::args_os().skip(1);
    while let Some(word) = words.next() {
        let flag = word.to_string_lossy();
        let mut value = || words.next().with_context(|| format!("{flag} needs a value"));
        let number = |value: std::ffi::OsString| {
            let text = value.to_string_lossy();
            text.parse::<u64>().with_context(|| format!("{flag} takes a whole number, not `{text}`"))
        };
        match &*flag {
            "--check" => arguments.check = true,
            "--budget" => arguments.budget = Some(number(value()?)?),
            "--budgets" => arguments.budgets = number(value()?)?,
            "--highs-seconds" => arguments.highs_seconds = Some(number(value()?)?),
            "--python" => arguments.python = Some(value()?.into()),
            "--highs" => arguments.highs = Some(value()?.into()),
            "--record" => arguments.record = Some(value()?.into()),
            "--optima" => arguments.optima = Some(value()?.into()),
            _ if flag.starts_with('-') => bail!("unknown flag {flag}\n{USAGE}"),
            _ => arguments.files.push(word.into()),
        }
    }
    Ok(arguments)
}

fn read(path: &Path) -> Result<(Problem, u64)> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Problem::from_json(&text).with_context(|| path.display().to_string())
}

fn timed(problem: &Problem, budget: u64) -> (Result<Solution, Unsolved>, f64) {
    let start = Instant::now();
    let result = problem.solve([budget, u64::MAX], &SolveSettings::default());
    (result, start.elapsed().as_secs_f64())
}

/// Prints the solution of one file, and says whether there was one.
fn solve(arguments: &Arguments) -> Result<bool> {
    let [file] = &arguments.files[..] else { bail!("expected one problem file\n{USAGE}") };
    let compares = arguments.python.is_some() || arguments.highs.is_some() || arguments.budgets > 0;
    ensure!(!compares, "--python, --highs and --budgets need --check\n{USAGE}");
    let (problem, budget) = read(file)?;
    let (result, seconds) = timed(&problem, arguments.budget.unwrap_or(budget));
    let report = match &result {
        Ok(Solution { cost, lower_bound, memory, choices, .. }) => json!({
            "cost": cost, "lower_bound": lower_bound, "memory": memory[0], "seconds": seconds, "choices": choices,
        }),
        Err(error @ Unsolved::OverBudget { smallest, .. }) => {
            json!({ "error": format!("{error}: the smallest needs {}", smallest[0]), "smallest_memory": smallest[0] })
        }
        Err(error) => json!({ "error": error.to_string() }),
    };
    println!("{report}");
    Ok(result.is_ok())
}

/// Prints a table of the solver against HiGHS, and says whether every answer was good enough.
fn check(arguments: &Arguments) -> Result<bool> {
    let (Some(python), Some(script)) = (&arguments.python, &arguments.highs) else {
        bail!("--check needs --python and --highs\n{USAGE}")
    };
    ensure!(!arguments.files.is_empty(), "--check needs a problem file\n{USAGE}");
    ensure!(arguments.budget.is_none(), "--check takes --budgets, not --budget\n{USAGE}");
    let highs = Highs { python, script, limit: Duration::from_secs(arguments.highs_seconds.unwrap_or(HIGHS_SECONDS)) };
    println!(
        "{:<28} {:>14} {:>13} {:>9} {:>8} {:>9} {:>9} {:>8}",
        "problem", "budget", "cost", "excess", "gap", "ours ms", "HiGHS ms", "ratio"
    );
    let mut ratios = Vec::new();
    let mut grades = Vec::new();
    let mut optima = Optima::new();
    for file in &arguments.files {
        let (problem, own_budget) = read(file)?;
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        for (place, budget) in [own_budget].into_iter().chain(sweep(&problem, arguments.budgets)).enumerate() {
            let row = compare(if place == 0 { &name } else { "" }, &problem, budget, &highs)?;
            if place == 0 {
                ratios.push(row.speedup);
            }
            grades.push(row.grade);
            optima.entry(name.to_string()).or_default().push(Optimum { budget, answer: row.answer });
        }
    }
    if let Some(path) = &arguments.record {
        optima::save(&optima, path)?;
    }

    let met = |is_met: bool| if is_met { "met" } else { "MISSED" };
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let least = ratios.iter().copied().fold(f64::INFINITY, f64::min);
    println!("speed at the files' own budgets:");
    println!("  geometric mean {mean:.0}x (target {MEAN_SPEEDUP}x: {})", met(mean >= MEAN_SPEEDUP));
    println!("  least {least:.0}x (target {LEAST_SPEEDUP}x: {})", met(least >= LEAST_SPEEDUP));
    let [good, missed, unchecked] = [Grade::Good, Grade::Missed, Grade::Unchecked]
        .map(|wanted| grades.iter().filter(|&&grade| grade == wanted).count());
    let passes = missed == 0 && good > 0;
    println!("within {}% of HiGHS, with no bound above it: {}", 100.0 * COST_TOLERANCE, met(passes));
    println!("  {good} good, {missed} missed, {unchecked} unchecked after {:?} of HiGHS", highs.limit);
    Ok(passes)
}

/// `count` budgets, from the smallest that fits to the one that no longer binds, closer together at the tight end.
fn sweep(problem: &Problem, count: u64) -> Vec<u64> {
    let Ok(unconstrained) = timed(problem, u64::MAX).0 else { return Vec::new() };
    let smallest = match timed(problem, 0).0 {
        Err(Unsolved::OverBudget { smallest, .. }) => smallest[0],
        _ => 0,
    };
    let range = unconstrained.memory[0].saturating_sub(smallest);
    let share = |step: u64| (step as f64 / (count - 1).max(1) as f64).powf(1.5);
    let mut budgets: Vec<u64> =
        (0..count).map(|step| smallest + range.min((range as f64 * share(step)) as u64)).collect();
    budgets.dedup();
    budgets
}

#[derive(Clone, Copy, PartialEq)]
enum Grade {
    Good,
    Missed,
    /// HiGHS ran out of time.
    Unchecked,
}

impl Grade {
    /// How good our result is, beside the answer of HiGHS.
    fn of(result: &Result<Solution, Unsolved>, budget: u64, answer: Answer) -> Self {
        let good_if = |holds: bool| if holds { Self::Good } else { Self::Missed };
        match (result, answer) {
            (_, Answer::TimedOut) => Self::Unchecked,
            (Ok(Solution { cost, lower_bound, memory, .. }), Answer::Optimum(optimum)) => good_if(
                memory[0] <= budget
                    && (cost - optimum).abs() <= optimum * COST_TOLERANCE
                    && *lower_bound <= optimum * (1.0 + HIGHS_TOLERANCE),
            ),
            (Err(Unsolved::OverBudget { .. } | Unsolved::Forbidden), Answer::Infeasible) => Self::Good,
            _ => Self::Missed,
        }
    }
}

/// One comparison with HiGHS.
struct Row {
    answer: Answer,
    grade: Grade,
    /// How many times faster than HiGHS our answer came, at least.
    speedup: f64,
}

/// Solves a problem both ways, and prints the row.
fn compare(name: &str, problem: &Problem, budget: u64, highs: &Highs) -> Result<Row> {
    let mut runs: Vec<_> = (0..REPEATS).map(|_| timed(problem, budget)).collect();
    runs.sort_by(|a, b| a.1.total_cmp(&b.1));
    let (result, seconds) = runs.swap_remove(REPEATS / 2);
    let (answer, highs_seconds) = highs.solve(problem, budget, result.as_ref().map_or(0.0, |found| found.cost))?;

    let grade = Grade::of(&result, budget, answer);

    let percent = |over: f64, base: f64| format!("{:.4}%", if over == 0.0 { 0.0 } else { 100.0 * over / base });
    let (cost, gap) = result.as_ref().map_or(("none".into(), "-".into()), |found| {
        (format!("{:.6e}", found.cost), percent(found.cost - found.lower_bound, found.cost))
    });
    let excess = match (&result, answer) {
        (Ok(found), Answer::Optimum(optimum)) => percent(found.cost - optimum, optimum),
        _ => "-".into(),
    };
    let note = match grade {
        Grade::Good => String::new(),
        Grade::Missed => format!("  MISSED: HiGHS says {answer:?}"),
        Grade::Unchecked => "  HiGHS timed out".into(),
    };
    let budget = if budget == u64::MAX { "none".into() } else { budget.to_string() };
    let (ours, theirs, ratio) = (1e3 * seconds, 1e3 * highs_seconds, highs_seconds / seconds);
    println!("{name:<28} {budget:>14} {cost:>13} {excess:>9} {gap:>8} {ours:>9.3} {theirs:>9.1} {ratio:>7.0}x{note}");
    Ok(Row { answer, grade, speedup: ratio })
}
