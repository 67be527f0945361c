//! Writing a checkpoint.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use shardwright_ir::Shard;

use super::manifest::{self, Manifest, Piece, RankFile, Run, Sharded};
use super::{SHARDS, rank_file, shards_folder};
use crate::Error;
use crate::folder::{Folder, names, sync};
use crate::train::tensors::TensorFile;

/// What is saved: f32 tensors, of which each rank holds a shard.
pub(in crate::train) trait Source {
    fn ranks(&self) -> usize;

    /// The tensors' names. The other methods take an index into them.
    fn keys(&self) -> Vec<String>;

    /// Shows a tensor's whole shape, and a rank's shard of it with its bytes.
    fn with_shard<T>(
        &self,
        tensor: usize,
        rank: usize,
        see: impl FnOnce(&[usize], Shard, &[u8]) -> T,
    ) -> Result<T, Error>;
}

/// A folder that checkpoints are saved to, each in place of the last.
pub(in crate::train) struct Saver {
    folder: Folder,
    /// That of the checkpoint that it holds.
    generation: Option<u64>,
}

impl Saver {
    /// Fails unless the folder is new or empty, or holds a checkpoint or what a killed save left of one.
    pub(in crate::train) fn claim(path: &Path) -> Result<Self, Error> {
        const HELP: &str = "give --save a new or empty folder";
        let folder = Folder::claim(path, "--save")?;
        let names = names(path).map_err(|error| folder.failure(&error))?;
        let generation = if names.iter().any(|name| name == manifest::NAME) {
            Some(Manifest::read(&path.join(manifest::NAME)).map_err(|error| error.help(HELP))?.generation)
        } else if let Some(name) = names.iter().find(|name| saved_generation(path, name).is_none()) {
            return Err(Error::bad(format!("{} holds `{name}`, and is not a checkpoint", path.display())).help(HELP));
        } else {
            None
        };
        let saver = Self { folder, generation };
        saver.remove_others();
        Ok(saver)
    }

    pub(in crate::train) fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(in crate::train) fn save(&mut self, run: Run, source: &impl Source) -> Result<(), Error> {
        let mut generation = self.generation.map_or(1, |last| last.wrapping_add(1));
        while shards_folder(self.path(), generation).symlink_metadata().is_ok() {
            generation = generation.wrapping_add(1);
        }
        let written = self.write(generation, run, source);
        if written.is_ok() {
            self.generation = Some(generation);
        }
        self.remove_others();
        let kept =
            if self.generation.is_some() { "the checkpoint that was there is whole" } else { "nothing was saved" };
        written.map_err(|error| self.folder.failure(&error).help(kept))
    }

    fn write(&self, generation: u64, run: Run, source: &impl Source) -> io::Result<()> {
        let shards = shards_folder(self.path(), generation);
        fs::create_dir(&shards)?;
        let (keys, mut written) = (source.keys(), HashSet::new());
        let (mut files, mut tensors) = (Vec::new(), BTreeMap::new());
        for rank in 0..source.ranks() {
            // Shards are told apart by their indices. Their offsets would not do: an empty one has a full one's.
            let mut pieces = Vec::new();
            for (tensor, key) in keys.iter().enumerate() {
                let described = source.with_shard(tensor, rank, |shape, shard, _| {
                    let ranges = |dim| shard.ranges(dim).iter().map(|range| [range.start, range.end]).collect();
                    (shape.to_vec(), (0..shape.len()).map(ranges).collect::<Vec<Vec<_>>>())
                });
                let (shape, ranges) = described.map_err(io::Error::other)?;
                tensors.entry(key.clone()).or_insert(Sharded { shape, shards: Vec::new() });
                if written.insert((tensor, ranges.clone())) {
                    pieces.push((tensor, Piece { rank, offset: 0, ranges }));
                }
            }
            let header = pieces.iter().map(|(tensor, piece)| (keys[*tensor].as_str(), piece.shape()));
            let mut file = TensorFile::create(&rank_file(&shards, rank), header)?;
            for (tensor, piece) in pieces {
                let (key, offset) = (&keys[tensor], file.bytes());
                source.with_shard(tensor, rank, |_, _, bytes| file.write(key, bytes)).map_err(io::Error::other)??;
                tensors.entry(key.clone()).and_modify(|tensor| tensor.shards.push(Piece { offset, ..piece }));
            }
            files.push(RankFile { bytes: file.bytes(), sha256: file.finish()? });
        }
        // Written beside the shards, so that all that a killed save leaves is one folder.
        let staged = shards.join(manifest::NAME);
        let mut file = File::create(&staged)?;
        file.write_all(Manifest { run, generation, files, tensors }.to_text().as_bytes())?;
        file.sync_all()?;
        sync(&shards);
        sync(self.path());
        fs::rename(staged, self.path().join(manifest::NAME))?;
        sync(self.path());
        Ok(())
    }

    /// Removes the shards of earlier saves, finished or not. What cannot be removed now is tried again next time.
    fn remove_others(&self) {
        for name in names(self.path()).unwrap_or_default() {
            if saved_generation(self.path(), &name).is_some_and(|generation| Some(generation) != self.generation) {
                let _ = fs::remove_dir_all(self.path().join(name));
            }
        }
    }
}

/// The generation of a folder that a save made, and that holds nothing else.
fn saved_generation(checkpoint: &Path, name: &str) -> Option<u64> {
    let generation = name.strip_prefix(SHARDS)?.parse().ok()?;
    let shards = checkpoint.join(name);
    let is_ours = |file: &String| {
        let rank = file.strip_prefix("rank-").and_then(|rest| rest.strip_suffix(".safetensors"));
        file == manifest::NAME || rank.is_some_and(|rank| rank.parse::<usize>().is_ok())
    };
    let made = shards == shards_folder(checkpoint, generation) && !shards.is_symlink();
    (made && names(&shards).ok()?.iter().all(is_ours)).then_some(generation)
}
