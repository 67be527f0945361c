//! Progress bars on stderr. They draw only on a terminal.

use std::io::IsTerminal;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use shardwright::{Progress, SearchProgress, format_bytes};

/// A search that ends sooner than this shows no bar.
const QUIET: Duration = Duration::from_millis(300);

fn bar(total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// A bar for each file that is downloaded; in a log, a line.
pub(crate) fn downloads() -> Progress {
    let current = Mutex::new(None::<ProgressBar>);
    Progress::new(move |file, done, total| {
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
