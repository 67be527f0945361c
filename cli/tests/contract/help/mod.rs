//! One refusal of each kind: its `help:` gives some advice, and the command works once that is followed.
//!
//! A row of a table is what is wrong, the advice, and what is right. Advice that takes Python is in `test_help.py`.

mod data;
mod flags;
mod hints;
mod models;
mod saved;

use std::fs;
use std::path::Path;

use crate::Folder;

type Row<'a> = [&'a str; 3];

impl Folder {
    /// The command fails, with this advice in its help.
    fn advises(&self, line: &str, advice: &str) {
        let ran = self.run(line);
        let help = ran.stderr.split_once("help: ").map_or("", |(_, help)| help);
        assert!(ran.status != Some(0) && help.contains(advice), "{line}\nshould advise: {advice}\n{}", ran.stderr);
    }

    fn works(&self, line: &str) {
        let ran = self.run(line);
        assert!(ran.status == Some(0), "{line}\n{}", ran.stderr);
    }

    /// The rows hold the ends of a command.
    fn follow_flags(&self, command: &str, rows: &[Row]) {
        for [wrong, advice, right] in rows {
            self.advises(&format!("{command} {wrong}"), advice);
            self.works(&format!("{command} {right}"));
        }
    }

    /// The rows hold the texts of a file that the command reads.
    fn follow_texts(&self, line: &str, file: &str, rows: &[Row]) {
        for [wrong, advice, right] in rows {
            self.write(file, wrong);
            self.follow(line, advice, || self.write(file, right));
        }
    }

    /// The same command works after the mending.
    fn follow(&self, line: &str, advice: &str, mend: impl FnOnce()) {
        self.advises(line, advice);
        mend();
        self.works(line);
    }

    fn write(&self, file: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    /// With `bert.onnx`, whose dims are `batch` and `seq`.
    fn with_onnx() -> Self {
        let folder = Self::new();
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../models/onnx/tests/fixtures/bert.onnx");
        folder.write("bert.onnx", fs::read(fixture).unwrap());
        folder
    }

    /// Writes a safetensors file of i64 tensors that each have one row.
    fn write_inputs(&self, file: &str, tensors: &[(&str, &[i64])]) {
        let mut header = serde_json::Map::new();
        let mut data = Vec::new();
        for (name, row) in tensors {
            let start = data.len();
            data.extend(row.iter().flat_map(|element| element.to_le_bytes()));
            let entry =
                serde_json::json!({"dtype": "I64", "shape": [1, row.len()], "data_offsets": [start, data.len()]});
            header.insert((*name).to_owned(), entry);
        }
        let header = serde_json::to_vec(&header).unwrap();
        self.write(file, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat());
    }
}
