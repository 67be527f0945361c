//! Times our work beside its prediction, and beside the same work in eager PyTorch.

pub(crate) mod attention;
pub(crate) mod llama;

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shardwright::format_seconds;
use shardwright::ir::DType;

/// After one to warm up.
const REPEATS: usize = 9;

struct Timed {
    /// Its key among PyTorch's times.
    name: &'static str,
    seconds: f64,
    predicted: f64,
}

/// The median seconds of so many runs, after one to warm up.
fn median<T, E>(count: usize, mut work: impl FnMut() -> Result<T, E>) -> Result<f64, E> {
    work()?;
    let timed = |_| {
        let start = Instant::now();
        work().map(|_| start.elapsed().as_secs_f64())
    };
    (0..count).map(timed).collect::<Result<_, _>>().map(middle)
}

fn middle(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

/// PyTorch's seconds for some work on one GPU, by name. Without PyTorch there are none.
fn pytorch(python: &str, dtype: DType, work: &Value) -> Value {
    let task = json!({ "work": work, "repeats": REPEATS, "dtype": dtype.to_string() });
    let run = || -> Result<Value> {
        let output = Command::new(python).args(["-c", include_str!("pytorch.py"), &task.to_string()]).output();
        let output = output.with_context(|| format!("`{python}` did not start"))?;
        let complaints = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", complaints.lines().last().unwrap_or_default());
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    match run() {
        Ok(times) => {
            println!("The peer is {}.", times["peer"].as_str().unwrap_or("PyTorch"));
            times
        }
        Err(error) => {
            println!("PyTorch was not timed: {error:#}");
            Value::Null
        }
    }
}

/// A line for each time, under the line of its check.
fn table(times: &[Timed], theirs: &Value) -> String {
    let row = |&Timed { name, seconds, predicted }: &Timed| {
        let beside = |who: &str, other: f64| format!("{:.2}x {who} {:9}", seconds / other, format_seconds(other));
        let peer = theirs[name].as_f64().map(|peer| beside("PyTorch's", peer)).unwrap_or_default();
        let row =
            format!("\n        {name:14} {:9} {} {peer}", format_seconds(seconds), beside("the predicted", predicted));
        row.trim_end().to_owned()
    };
    times.iter().map(row).collect()
}
