//! Opens a data file, and tells its format by its name and its first lines.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use serde_json::Value;
use shardwright_base::Error;
use shardwright_base::files::refuse_lfs_pointer;

use crate::lines::Lines;
use crate::record::CONTENT_FIELDS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Text,
    JsonLines,
    JsonArray,
    /// Objects that each take several lines, as `jq` prints them.
    JsonStream,
}

pub(crate) fn open(path: &Path) -> Result<(Lines, Format), Error> {
    let unreadable =
        |error| Error::bad(format!("cannot read {}: {error}", path.display())).help("give one file on this machine");
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    let start = file.fill_buf().map_err(unreadable)?;
    refuse_lfs_pointer(path, start)?;
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let unpacked_name = name.strip_suffix(".gz");
    let ending = unpacked_name.unwrap_or(&name).rsplit_once('.').map_or("", |(_, ending)| ending);
    refuse_table(path, if start.starts_with(b"PAR1\x15") { "parquet" } else { ending })?;
    let mut lines = match unpacked_name {
        Some(_) => Lines::new(Box::new(BufReader::new(MultiGzDecoder::new(file)))),
        None => Lines::new(Box::new(file)),
    };
    let format = format(ending, lines.head());
    Ok((lines, format))
}

/// The `datasets` library would read these by columns, so they are no plain text.
fn refuse_table(path: &Path, ending: &str) -> Result<(), Error> {
    let by_datasets = |loader: &str| {
        format!(
            "python -c 'import sys, datasets; datasets.Dataset.{loader}(sys.argv[1]).to_json(sys.argv[2])' FILE data.jsonl"
        )
    };
    // `datasets` would make a number of `007`, and a null of `None`.
    let by_csv = |dialect: &str| {
        format!(
            "python -c 'import csv, json, sys; csv.field_size_limit(1 << 24); [print(json.dumps(row)) for row in \
             csv.DictReader(open(sys.argv[1], encoding=\"utf-8-sig\", newline=\"\"), dialect=\"{dialect}\")]' \
             FILE > data.jsonl"
        )
    };
    let command = match ending {
        "parquet" => by_datasets("from_parquet"),
        "arrow" => by_datasets("from_file"),
        "csv" => by_csv("excel"),
        "tsv" => by_csv("excel-tab"),
        _ => return Ok(()),
    };
    Err(Error::bad(format!("{} is a table in {ending} format, and tables are not read", path.display()))
        .help(format!("convert it to JSON Lines, with its path for FILE: {command}")))
}

fn format(ending: &str, head: &str) -> Format {
    let head = head.trim_start_matches(|character: char| character.is_whitespace() || character == '\u{feff}');
    let in_array = head.strip_prefix('[').map(str::trim_start);
    let fields = in_array.unwrap_or(head).strip_prefix('{').map(str::trim_start).filter(|rest| rest.starts_with('"'));
    let is_json = match ending {
        "json" | "jsonl" | "ndjson" => true,
        // This is the way to train on JSON as a text.
        "txt" => fields.is_some() && starts_with_record(in_array.unwrap_or(head)),
        _ => fields.is_some(),
    };
    match (is_json, in_array) {
        (false, _) => Format::Text,
        (true, None) if head.split(['\n', '\r']).next().map(str::trim) == Some("{") => Format::JsonStream,
        (true, None) => Format::JsonLines,
        (true, Some(_)) => Format::JsonArray,
    }
}

/// Whether the first object has the fields of a form of record.
fn starts_with_record(head: &str) -> bool {
    match serde_json::Deserializer::from_str(head).into_iter::<Value>().next() {
        Some(Ok(first)) => CONTENT_FIELDS.iter().any(|field| first.get(field).is_some()),
        // It is longer than the head, or broken.
        _ => CONTENT_FIELDS.iter().any(|field| head.contains(&format!("\"{field}\":"))),
    }
}
