//! Opens a data file, and tells its format by its name and its first lines.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use shardwright_base::Error;
use shardwright_base::files::refuse_lfs_pointer;

use crate::lines::Lines;
use crate::record::CONTENT_FIELDS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Text,
    JsonLines,
    JsonArray,
}

pub(crate) fn open(path: &Path) -> Result<(Lines, Format), Error> {
    let unreadable = |error| Error::bad(format!("cannot read {}: {error}", path.display()));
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
    let loader = match ending {
        "parquet" => "from_parquet(sys.argv[1])",
        "arrow" => "from_file(sys.argv[1])",
        "csv" => "from_csv(sys.argv[1])",
        "tsv" => r#"from_csv(sys.argv[1], sep="\t")"#,
        _ => return Ok(()),
    };
    let script = format!("import sys, datasets; datasets.Dataset.{loader}.to_json(sys.argv[2])");
    Err(Error::bad(format!("{} is a {ending} table, and tables are not read", path.display()))
        .help(format!("convert it to JSON Lines: python -c '{script}' FILE data.jsonl")))
}

fn format(ending: &str, head: &str) -> Format {
    let head = head.trim_start_matches(|character: char| character.is_whitespace() || character == '\u{feff}');
    let in_array = head.strip_prefix('[').map(str::trim_start);
    let fields = in_array.unwrap_or(head).strip_prefix('{').map(str::trim_start).filter(|rest| rest.starts_with('"'));
    let has_content = |fields: &str| {
        let first_line = fields.split(['\n', '\r']).next().unwrap_or_default();
        CONTENT_FIELDS.iter().any(|field| first_line.contains(&format!("\"{field}\"")))
    };
    let is_json = match ending {
        "json" | "jsonl" | "ndjson" => true,
        // This is the way to train on JSON as a text.
        "txt" => fields.is_some_and(has_content),
        _ => fields.is_some(),
    };
    match (is_json, in_array) {
        (false, _) => Format::Text,
        (true, None) => Format::JsonLines,
        (true, Some(_)) => Format::JsonArray,
    }
}
