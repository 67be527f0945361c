//! The records of a JSON file, one at a time: those of JSON Lines, the items of one array, or objects in a row.

use std::cell::Cell;
use std::{fmt, io};

use serde::Deserializer;
use serde::de::{self, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::de::IoRead;
use shardwright_base::Error;

use crate::lines::Lines;
use crate::record::FORMS;

pub(crate) const MAX_RECORD_BYTES: usize = 16 << 20;

/// Is given each record, with its line or its place in the array, from 1.
pub(crate) type Take<'a> = &'a mut dyn FnMut(Value, usize) -> Result<(), Error>;

pub(crate) fn read_lines(lines: &mut Lines, take: Take<'_>) -> Result<(), Error> {
    let mut line = String::new();
    while lines.piece(&mut line)? {
        while !line.ends_with('\n') && lines.piece(&mut line)? {
            check_size(line.len())?;
        }
        if !line.trim().is_empty() {
            take(parse_line(line.trim_end())?, lines.line())?;
        }
        line.clear();
    }
    Ok(())
}

fn parse_line(line: &str) -> Result<Value, Error> {
    serde_json::from_str(line).map_err(|error| {
        let refusal = invalid(&error.to_string().replace(" at line 1 column ", " at column "));
        // Python's `json` writes it for a table's empty cell.
        let is_nan = line.get(error.column().saturating_sub(1)..).is_some_and(|rest| rest.starts_with("NaN"));
        if is_nan {
            refusal.help("JSON has no NaN: write null in its place, as pandas' `to_json` does")
        } else {
            refusal
        }
    })
}

/// `count` is left at the number of the item that was read last, or that failed.
pub(crate) fn read_array(lines: &mut Lines, count: &mut usize, take: Take<'_>) -> Result<(), Error> {
    let progress = Progress::default();
    let mut parser = parser(lines, &progress);
    let parsed = parser.deserialize_seq(Items { count, take, progress: &progress }).and_then(|()| parser.end());
    parsed.map_err(|error| progress.explain(&error))
}

/// `count` is as for [`read_array`].
pub(crate) fn read_stream(lines: &mut Lines, count: &mut usize, take: Take<'_>) -> Result<(), Error> {
    let progress = Progress::default();
    for record in parser(lines, &progress).into_iter() {
        *count += 1;
        take(record.map_err(|error| progress.explain(&error))?, *count)?;
        progress.item_bytes.set(0);
    }
    Ok(())
}

fn parser<'a>(
    lines: &'a mut Lines,
    progress: &'a Progress,
) -> serde_json::Deserializer<IoRead<io::BufReader<Bytes<'a>>>> {
    let bytes = Bytes { lines, piece: String::new(), taken: 0, progress };
    serde_json::Deserializer::from_reader(io::BufReader::new(bytes))
}

fn invalid(cause: &dyn fmt::Display) -> Error {
    Error::bad(format!("this is not valid JSON: {cause}"))
        .help(format!("give one object a line, or one array of them; {FORMS}"))
}

fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes <= MAX_RECORD_BYTES {
        return Ok(());
    }
    Err(Error::bad(format!("the record is longer than the limit of {} MiB", MAX_RECORD_BYTES >> 20))
        .help("split it, or give the text as a plain file, whose lines may have any length"))
}

/// What the two ends of the parser share.
#[derive(Default)]
struct Progress {
    /// The bytes since the last item ended.
    item_bytes: Cell<usize>,
    /// Our own error, which the parser could only pass on as text.
    failure: Cell<Option<Error>>,
}

impl Progress {
    /// Why the parser stopped: our own error if there is one, and otherwise its.
    fn explain(&self, error: &serde_json::Error) -> Error {
        self.failure.take().unwrap_or_else(|| invalid(error))
    }
}

struct Bytes<'a> {
    lines: &'a mut Lines,
    piece: String,
    taken: usize,
    progress: &'a Progress,
}

impl io::Read for Bytes<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.taken == self.piece.len() {
            self.piece.clear();
            self.taken = 0;
            if let Err(error) =
                check_size(self.progress.item_bytes.get()).and_then(|()| self.lines.piece(&mut self.piece))
            {
                self.progress.failure.set(Some(error));
                return Err(io::ErrorKind::InvalidData.into());
            }
        }
        let read = (&self.piece.as_bytes()[self.taken..]).read(out)?;
        self.taken += read;
        self.progress.item_bytes.update(|bytes| bytes + read);
        Ok(read)
    }
}

struct Items<'a, 't> {
    count: &'a mut usize,
    take: Take<'t>,
    progress: &'a Progress,
}

impl<'de> Visitor<'de> for Items<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of records")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        *self.count = 1;
        while let Some(record) = items.next_element()? {
            if let Err(error) = (self.take)(record, *self.count) {
                self.progress.failure.set(Some(error));
                return Err(de::Error::custom("a record was refused"));
            }
            self.progress.item_bytes.set(0);
            *self.count += 1;
        }
        Ok(())
    }
}
