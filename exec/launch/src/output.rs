//! The ranks' output, on its way from the relays through `mpirun` to our own.
//!
//! `mpirun` mixes its ranks' streams in pieces of up to 4 KiB, which cuts lines apart. So a relay sends records of one
//! size that divides that, all on its stderr, which is a pipe. Every piece is then made of whole records.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, Write};

use crate::signals::{Flags, SIGPIPE};

const RECORD: usize = 128;
/// A record has this byte, its kind, the rank in two bytes, and the length of the rest.
const START: u8 = 0x1e;
const HEAD: usize = 5;
/// The most that is sent at once: a write to a pipe of up to 4 KiB stays whole.
pub(crate) const PIECE: usize = 4096 / RECORD * (RECORD - HEAD);
/// A longer line is passed on in pieces, each as a line.
const LINE_BYTES: usize = 16 << 20;

pub(crate) const STDOUT: u8 = 1;
pub(crate) const STDERR: u8 = 2;
/// How the program ended, in words, if it failed.
pub(crate) const KILLED: u8 = 3;
pub(crate) const EXITED: u8 = 4;

/// Sends up to [`PIECE`] bytes from a relay. With no one left to read them, they are dropped.
pub(crate) fn send(rank: u16, kind: u8, bytes: &[u8]) {
    let mut records = Vec::new();
    for part in bytes.chunks(RECORD - HEAD) {
        records.extend([&[START, kind], &rank.to_le_bytes(), &[part.len() as u8][..], part].concat());
        records.resize(records.len().next_multiple_of(RECORD), 0);
    }
    let _ = io::stderr().write_all(&records);
}

/// Makes labelled lines of the records.
#[derive(Default)]
pub(crate) struct Output {
    is_plain: bool,
    /// The unfinished line of each rank and stream.
    lines: BTreeMap<(u16, u8), Vec<u8>>,
    /// The ranks that have printed an error. That one then exits is no news, and the fault may be another's.
    explained: BTreeSet<u16>,
    /// Whether a rank has failed. That others then do is no news either.
    has_ended: bool,
    /// The latest of those errors, and the first failure that was told of here.
    pub(crate) error: Option<String>,
    pub(crate) failure: Option<String>,
    pub(crate) has_result: bool,
}

impl Output {
    /// Reads `mpirun`'s stderr to its end. If no one reads our stdout any more, it raises SIGPIPE in `flags`.
    pub(crate) fn copy(mut from: impl BufRead, is_plain: bool, flags: &Flags) -> Self {
        let (mut output, mut record) = (Self { is_plain, ..Self::default() }, [0; RECORD]);
        while let Ok(bytes @ [_, ..]) = from.fill_buf() {
            // What lies between records is mpirun's own. Once a failure has been told of, that only names the rank
            // that told, as if it were at fault.
            let own = bytes.iter().position(|&byte| byte == START).unwrap_or(bytes.len());
            if own > 0 {
                if output.failure.is_none() && output.error.is_none() && !flags.has_caught() {
                    let _ = io::stderr().write_all(&bytes[..own]);
                }
                from.consume(own);
            } else if from.read_exact(&mut record).is_ok() {
                let ([_, kind, low, high, length, ..], rest) = (record, &record[HEAD..]);
                let taken = output.take(u16::from_le_bytes([low, high]), kind, &rest[..rest.len().min(length.into())]);
                taken.unwrap_or_else(|_| flags.raise(SIGPIPE));
            }
        }
        for ((rank, kind), line) in std::mem::take(&mut output.lines).into_iter().filter(|line| !line.1.is_empty()) {
            let _ = output.print(rank, kind, &line);
        }
        output
    }

    fn take(&mut self, rank: u16, kind: u8, bytes: &[u8]) -> io::Result<()> {
        match kind {
            STDOUT if self.is_plain && rank == 0 => {
                self.has_result = true;
                io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
            }
            STDOUT | STDERR => bytes.split_inclusive(|&byte| byte == b'\n').try_for_each(|part| {
                let line = self.lines.entry((rank, kind)).or_default();
                line.extend(part);
                if !line.ends_with(b"\n") && line.len() < LINE_BYTES {
                    return Ok(());
                }
                let line = std::mem::take(line);
                self.print(rank, kind, &line)
            }),
            _ => {
                if kind == KILLED || !self.has_ended && !self.explained.contains(&rank) {
                    let failure = format!("rank {rank} {}", String::from_utf8_lossy(bytes));
                    let _ = io::stderr().write_all(format!("error: {failure}\n").as_bytes());
                    self.failure.get_or_insert(failure);
                }
                self.has_ended = true;
                Ok(())
            }
        }
    }

    fn print(&mut self, rank: u16, kind: u8, line: &[u8]) -> io::Result<()> {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        if let Some(error) = line.strip_prefix(b"error: ").filter(|_| kind == STDERR) {
            self.explained.insert(rank);
            self.error = Some(String::from_utf8_lossy(error).into_owned());
        }
        let labelled = [format!("[{rank}] ").as_bytes(), line, b"\n"].concat();
        if kind == STDOUT && !self.is_plain {
            return io::stdout().write_all(&labelled);
        }
        let _ = io::stderr().write_all(&labelled);
        Ok(())
    }
}
