//! A text file of any size, line by line, whatever editor or shell wrote it.

use std::fs::File;
use std::io::{BufRead, BufReader, Chain, Cursor, Read};
use std::path::Path;

use shardwright_base::Error;

/// A longer line comes in several pieces.
pub(crate) const PIECE_BYTES: usize = 1 << 16;
const NOT_TEXT: &str = "save it as UTF-8; unpack it first if it is compressed, or convert it if it is Parquet or Arrow";

/// Reads UTF-8, or the UTF-16 that PowerShell writes. As in Python's text mode, CRLF and CR both become LF.
pub(crate) struct Lines {
    bytes: BufReader<Chain<Cursor<Vec<u8>>, File>>,
    /// For UTF-16, how two bytes make a unit.
    wide: Option<fn([u8; 2]) -> u16>,
    /// The line of the latest piece, from 1.
    line: usize,
    at_line_start: bool,
    after_cr: bool,
}

impl Lines {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let unreadable = |error| Error::bad(format!("cannot read {}: {error}", path.display()));
        let (file, mut start) = (File::open(path).map_err(unreadable)?, Vec::new());
        (&file).take(2).read_to_end(&mut start).map_err(unreadable)?;
        let wide: Option<fn([u8; 2]) -> u16> = match start[..] {
            [0xff, 0xfe] => Some(u16::from_le_bytes),
            [0xfe, 0xff] => Some(u16::from_be_bytes),
            _ => None,
        };
        let bytes = BufReader::new(Cursor::new(start).chain(file));
        Ok(Self { bytes, wide, line: 0, at_line_start: true, after_cr: false })
    }

    pub(crate) fn line(&self) -> usize {
        self.line
    }

    /// Appends the rest of a line with its LF, or about [`PIECE_BYTES`] of it. False at the end of the file.
    pub(crate) fn piece(&mut self, text: &mut String) -> Result<bool, Error> {
        let start = text.len();
        self.line += usize::from(self.at_line_start);
        while text.len() - start < PIECE_BYTES {
            let Some(character) = self.character()? else { break };
            let after_cr = std::mem::replace(&mut self.after_cr, character == '\r');
            match character {
                '\n' if after_cr => continue,
                // Files that were joined have a byte-order mark at the start of each part.
                '\u{feff}' if self.at_line_start => continue,
                '\0' => return Err(Error::bad("this is not text: it has a zero byte").help(NOT_TEXT)),
                '\r' => text.push('\n'),
                other => text.push(other),
            }
            self.at_line_start = matches!(character, '\r' | '\n');
            if self.at_line_start {
                break;
            }
        }
        Ok(text.len() > start)
    }

    fn character(&mut self) -> Result<Option<char>, Error> {
        let invalid = || Error::bad("this is not UTF-8 text").help(NOT_TEXT);
        let Some(first) = self.byte()? else { return Ok(None) };
        if self.wide.is_none() && first.is_ascii() {
            return Ok(Some(first.into()));
        }
        let (wide, mut bytes) = (self.wide, [first, 0, 0, 0]);
        let mut fill = |bytes: &mut [u8]| {
            bytes.iter_mut().try_for_each(|slot| self.byte()?.map(|byte| *slot = byte).ok_or_else(invalid))
        };
        let character = match wide {
            None => {
                let length = first.leading_ones().min(4) as usize;
                fill(&mut bytes[1..length])?;
                str::from_utf8(&bytes[..length]).ok().and_then(|text| text.chars().next())
            }
            Some(unit) => {
                fill(&mut bytes[1..2])?;
                let leading = unit([bytes[0], bytes[1]]);
                if (0xd800..0xdc00).contains(&leading) {
                    fill(&mut bytes[2..])?;
                }
                char::decode_utf16([leading, unit([bytes[2], bytes[3]])]).next().and_then(Result::ok)
            }
        };
        character.map(Some).ok_or_else(invalid)
    }

    fn byte(&mut self) -> Result<Option<u8>, Error> {
        let buffer = self.bytes.fill_buf().map_err(|error| Error::bad(format!("cannot read it: {error}")))?;
        let byte = buffer.first().copied();
        self.bytes.consume(usize::from(byte.is_some()));
        Ok(byte)
    }
}
