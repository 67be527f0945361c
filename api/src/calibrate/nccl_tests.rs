//! Reads what a program of nccl-tests printed.

use std::collections::BTreeMap;
use std::path::Path;

use shardwright_base::files::read_text;
use shardwright_base::{Error, ensure};
use shardwright_ir::Collective;

const MAX_BYTES: u64 = 64 << 20;
const RUN: &str = "save all that a program such as `all_reduce_perf -b 8K -e 4G -f 2` prints";
const PROGRAMS: [(&str, Collective); 5] = [
    ("all_reduce", Collective::AllReduce),
    ("all_gather", Collective::AllGather),
    ("reduce_scatter", Collective::ReduceScatter),
    ("alltoall", Collective::AllToAll),
    ("sendrecv", Collective::Permute),
];

/// One run of one collective.
pub(super) struct Table {
    pub(super) collective: Collective,
    /// The ranks on each host.
    pub(super) hosts: Vec<usize>,
    pub(super) rows: Vec<Row>,
}

/// One size, out of place.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub(super) bytes: u64,
    pub(super) seconds: f64,
    reduces: bool,
    /// The bus bandwidth over the algorithm's.
    bus_factor: f64,
}

/// A run as far as it has been read.
#[derive(Default)]
struct Draft<'t> {
    program: Option<&'t str>,
    /// The host of each rank.
    ranks: BTreeMap<usize, &'t str>,
    rows: Vec<Row>,
}

/// A file may hold several runs, among lines of NCCL's log, and each line may begin with a launcher's tag.
pub(super) fn read(path: &Path) -> Result<Vec<Table>, Error> {
    let text = read_text(path, MAX_BYTES)?;
    let mut drafts = vec![Draft::default()];
    for line in text.lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        let after =
            |word: &str| words.iter().position(|&other| other == word).and_then(|place| words.get(place + 1).copied());
        let program = after("starting:");
        let rank = after("Rank").and_then(|rank| rank.parse().ok()).zip(after("on")).filter(|_| words.contains(&"Pid"));
        if (program.is_some() || rank.is_some()) && drafts.last().is_some_and(|draft| !draft.rows.is_empty()) {
            drafts.push(Draft::default());
        }
        let Some(draft) = drafts.last_mut() else { continue };
        draft.program = program.or(draft.program);
        draft.ranks.extend(rank);
        draft.rows.extend(row(&words));
    }
    drafts.retain(|draft| !draft.rows.is_empty());
    ensure!(!drafts.is_empty(), "{} has no table of nccl-tests", path.display(); "{RUN}");
    let file_name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    drafts.into_iter().map(|draft| draft.finish(&file_name).map_err(|error| error.within(path.display()))).collect()
}

/// The columns are the size, the count, the type, the reduction, the root, and then the time in microseconds and two rates.
fn row(words: &[&str]) -> Option<Row> {
    let reduction = words.iter().position(|word| ["sum", "none", "prod", "max", "min", "avg"].contains(word))?;
    let &[bytes, count, _, _, _, time, algorithm, bus, ..] = words.get(reduction.checked_sub(3)?..)? else {
        return None;
    };
    count.parse::<u64>().ok()?;
    let [time, algorithm, bus] = [time, algorithm, bus].map(|word| word.parse::<f64>().ok());
    let row = Row {
        bytes: bytes.parse().ok()?,
        seconds: time? / 1e6,
        reduces: words[reduction] != "none",
        bus_factor: bus? / algorithm?,
    };
    (row.bytes > 0 && row.seconds > 0.0 && row.seconds.is_finite()).then_some(row)
}

impl Draft<'_> {
    fn finish(self, file_name: &str) -> Result<Table, Error> {
        ensure!(self.ranks.len() > 1, "it lists fewer than two ranks under `Using devices`"; "{RUN}, on several GPUs");
        let mut hosts: BTreeMap<&str, usize> = BTreeMap::new();
        self.ranks.values().for_each(|host| *hosts.entry(host).or_default() += 1);
        Ok(Table { collective: self.collective(file_name)?, hosts: hosts.into_values().collect(), rows: self.rows })
    }

    /// Older releases do not print their program's name. The file's may give it, and a reduction shows in the two rates.
    fn collective(&self, file_name: &str) -> Result<Collective, Error> {
        let letters = |name: &str| name.replace(['_', '-'], "");
        let named_in = |text: &str| {
            PROGRAMS.iter().find(|program| letters(text).contains(&letters(program.0))).map(|program| program.1)
        };
        if let Some(program) = self.program {
            let unknown = || Error::bad(format!("no plan has the collective of `{program}`")).help(RUN);
            return named_in(program).ok_or_else(unknown);
        }
        let largest = self.rows.iter().max_by_key(|row| row.bytes).filter(|row| row.reduces);
        let share = 1.0 - 1.0 / self.ranks.len() as f64;
        let factors = [(2.0 * share, Collective::AllReduce), (share, Collective::ReduceScatter)];
        let by_rates =
            largest.and_then(|row| factors.into_iter().find(|factor| (row.bus_factor / factor.0 - 1.0).abs() < 0.02));
        let unnamed = || {
            Error::bad("it does not say which collective it timed")
                .help("put the program's name in the file's, as in all_gather.txt")
        };
        named_in(file_name).or(by_rates.map(|factor| factor.1)).ok_or_else(unnamed)
    }
}
