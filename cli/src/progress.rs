//! Progress bars on stderr. They draw only on a terminal.

use std::io::IsTerminal;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use shardwright::{Progress, SearchProgress, TrainEvent, TrainStep, format_bytes};

/// A search that ends sooner than this shows no bar.
const QUIET: Duration = Duration::from_millis(300);
/// A wait between two tries of a download is told of if it has this many seconds.
const LONG_WAIT: u32 = 3;

fn bar(total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = if crate::job::is_first() { ProgressBar::new(total) } else { ProgressBar::hidden() };
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// A bar for each file that is downloaded; in a log, a line.
pub(crate) fn downloads() -> Progress {
    let current = Mutex::new(None::<ProgressBar>);
    let progress = Progress::new(move |file, done, total| {
        crate::job::keep_alive();
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        current.take_if(|bar| bar.message() != file);
        let start = || {
            if !std::io::stderr().is_terminal() {
                crate::log(&format!("downloading {file} ({})", format_bytes(total)));
            }
            bar(total, "{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left").with_message(file.to_owned())
        };
        current.get_or_insert_with(start).set_position(done);
        current.take_if(|_| done == total);
    });
    progress.with_waits(|waited, seconds| {
        crate::job::keep_alive();
        if waited == 0 && seconds >= LONG_WAIT {
            crate::log(&format!("the server is busy, or limits the rate of requests: trying again in {seconds} s"));
        }
    })
}

pub(crate) fn search() -> SearchProgress {
    let (start, current) = (Instant::now(), Mutex::new(None::<ProgressBar>));
    SearchProgress::new(move |done, total| {
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        if done < total && start.elapsed() >= QUIET {
            let start = || bar(total as u64, "searching {wide_bar} {pos} of {len} meshes");
            current.get_or_insert_with(start).set_position(done as u64);
        } else {
            current.take();
        }
    })
}

/// A line for each step, so that the losses stay on the screen or in a log, above a bar with the time left.
pub(crate) fn training(last: u64) -> impl FnMut(TrainEvent<'_>) {
    let mut current = None::<ProgressBar>;
    move |event| {
        let line = match event {
            TrainEvent::Note(note) => format!("note: {note}"),
            TrainEvent::Planned(plan) => {
                let mesh: Vec<String> = plan.mesh.iter().map(|axis| format!("{}={}", axis.name, axis.size)).collect();
                format!(
                    "planned for {} as {}, with {} a rank",
                    plan.cluster,
                    mesh.join(","),
                    format_bytes(plan.peak_bytes)
                )
            }
            TrainEvent::Step(&TrainStep { step, loss, grad_norm, skipped, tokens, seconds, .. }) => {
                current.get_or_insert_with(|| bar(last + 1 - step, "training {wide_bar} {eta} left")).inc(1);
                let (width, speed) = (last.to_string().len(), tokens as f64 / seconds);
                let update =
                    if skipped { "skipped: f16 overflowed".into() } else { format!("grad norm {grad_norm:.4}") };
                format!("step {step:width$}/{last}  loss {loss:.4}  {update}  {speed:.0} tokens/s")
            }
            TrainEvent::Saved(folder) => format!("saved {}", folder.display()),
            TrainEvent::Exported(folder) => format!("exported {}", folder.display()),
            _ => return,
        };
        match &current {
            Some(bar) => bar.suspend(|| crate::log(&line)),
            None => crate::log(&line),
        }
    }
}

/// Opens a model, and shows its downloads and its notes.
pub(crate) fn open_model(name: &str) -> Result<shardwright::Model, shardwright::Error> {
    let model = shardwright::Model::open(name, downloads())?;
    show_notes(model.notes());
    Ok(model)
}

pub(crate) fn show_notes(notes: &[String]) {
    for note in notes {
        crate::log(&format!("note: {note}"));
    }
}
