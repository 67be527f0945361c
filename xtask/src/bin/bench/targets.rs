//! The table of targets, and the statistics that feed it.

#[derive(Default)]
pub(crate) struct Targets {
    rows: Vec<(String, bool)>,
}

impl Targets {
    pub(crate) fn at_least(&mut self, what: &str, measured: f64, target: f64) {
        self.rows.push((format!("{what:68} {measured:8.3} >= {target}"), measured >= target));
    }

    pub(crate) fn at_most(&mut self, what: &str, measured: f64, target: f64) {
        self.rows.push((format!("{what:68} {measured:8.3} <= {target}"), measured <= target));
    }

    /// Prints the table, and returns how many targets were missed.
    pub(crate) fn report(&self) -> usize {
        println!();
        for (row, met) in &self.rows {
            println!("{:7}{row}", if *met { "met" } else { "MISSED" });
        }
        self.rows.iter().filter(|row| !row.1).count()
    }
}

pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// A figure in KiB from a process's status in `/proc`, as bytes. Other systems have none.
pub(crate) fn status_bytes(process: &str, field: &str) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?;
    Some(1024.0 * kib.parse::<f64>().ok()?)
}
