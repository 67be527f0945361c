//! Writing a checkpoint.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use shardwright_base::Error;
use shardwright_base::folder::{Folder, names, sync};
use shardwright_exec::{Job, together};
use shardwright_ir::Shard;

use super::manifest::{self, Manifest, Piece, RankFile, Run, Sharded};
use super::{SHARDS, rank_file, shards_folder};
use crate::trained_tensors::TensorFile;

/// What is saved: f32 tensors, of which each rank holds a shard.
pub trait Source {
    /// The number of ranks.
    fn ranks(&self) -> usize;

    /// The tensors' names. The other methods take an index into them.
    fn keys(&self) -> Vec<String>;

    /// A tensor's whole shape, and any rank's shard of it. A rank of another pipeline stage has none.
    fn describe(&self, tensor: usize, rank: usize) -> Result<(Vec<usize>, Option<Shard>), Error>;

    /// Shows the shard of a rank of this process.
    fn with_bytes<T>(&self, tensor: usize, rank: usize, see: impl FnOnce(&[u8]) -> T) -> Result<T, Error>;
}

/// A folder that checkpoints are saved to, each in place of the last.
///
/// In a job every process has one, and makes the same calls. Each writes its own rank's file, and the first all else.
pub struct Saver {
    path: PathBuf,
    /// Held by the first process.
    claim: Option<Folder>,
    /// That of the checkpoint that it holds.
    generation: Option<u64>,
}

impl Saver {
    /// Fails unless the folder is new or empty, or holds a checkpoint or what a killed save left of one.
    pub fn claim(path: &Path) -> Result<Self, Error> {
        const HELP: &str = "give --save a new or empty folder";
        let mut saver = Self { path: path.to_owned(), claim: None, generation: None };
        saver.generation = together::once("folder to save to", || {
            let folder = saver.claim.insert(Folder::claim(path, "--save")?);
            let names = names(path).map_err(|error| folder.failure(&error))?;
            if names.iter().any(|name| name == manifest::NAME) {
                Ok(Some(Manifest::read(&path.join(manifest::NAME)).map_err(|error| error.help(HELP))?.generation))
            } else if let Some(name) = names.iter().find(|name| saved_generation(path, name).is_none()) {
                Err(Error::bad(format!("{} holds `{name}`, and is not a checkpoint", path.display())).help(HELP))
            } else {
                Ok(None)
            }
        })?;
        let shared = if Job::current()?.is_some() { saver.check_shared() } else { Ok(()) };
        saver.remove_others();
        shared.map(|()| saver)
    }

    /// Fails unless every process can write into a folder that the first has just made, as it must in a save.
    fn check_shared(&self) -> Result<(), Error> {
        // A number that no earlier run can have left in another host's folder.
        let shards = shards_folder(&self.path, self.begin(RandomState::new().hash_one(0))?);
        let written =
            File::create(rank_file(&shards, Job::current()?.map_or(0, Job::rank))).map(drop).map_err(|error| {
                Error::bad(format!("cannot write to rank 0's {}: {error}", self.path.display()))
                    .help("give --save a folder that all hosts share")
            });
        together::gather("folder to save to", written).map(drop)
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a checkpoint in place of the last. If that fails, the last stays whole.
    pub fn save(&mut self, run: Run, source: &impl Source) -> Result<(), Error> {
        let written = self.write(run, source).map(|generation| self.generation = Some(generation));
        self.remove_others();
        written
    }

    fn failure(&self, error: &io::Error) -> Error {
        let kept =
            if self.generation.is_some() { "the checkpoint that was there is whole" } else { "nothing was saved" };
        Error::failed(format!("cannot write to {}: {error}", self.path.display())).help(kept)
    }

    /// Makes the folder of the first generation from this one on that has none.
    fn begin(&self, mut generation: u64) -> Result<u64, Error> {
        together::once("start of a save", || {
            while shards_folder(&self.path, generation).symlink_metadata().is_ok() {
                generation = generation.wrapping_add(1);
            }
            fs::create_dir(shards_folder(&self.path, generation)).map(|()| generation).map_err(|e| self.failure(&e))
        })
    }

    fn write(&self, run: Run, source: &impl Source) -> Result<u64, Error> {
        let generation = self.begin(self.generation.map_or(1, |last| last.wrapping_add(1)))?;
        let (shards, keys) = (shards_folder(&self.path, generation), source.keys());
        let (mut tensors, mut pieces, mut seen) = (BTreeMap::new(), Vec::new(), HashSet::new());
        for rank in 0..source.ranks() {
            // Shards are told apart by their indices. Their offsets would not do: an empty one has a full one's.
            let mut own = Vec::new();
            for (tensor, key) in keys.iter().enumerate() {
                let (shape, Some(shard)) = source.describe(tensor, rank)? else { continue };
                let ranges = |dim| shard.ranges(dim).iter().map(|range| [range.start, range.end]).collect();
                let ranges: Vec<Vec<_>> = (0..shape.len()).map(ranges).collect();
                tensors.entry(key.clone()).or_insert(Sharded { shape, shards: Vec::new() });
                if seen.insert((tensor, ranges.clone())) {
                    own.push((tensor, Piece { rank, offset: 0, ranges }));
                }
            }
            pieces.push(own);
        }
        let write_rank = |rank: usize| {
            let header = pieces[rank].iter().map(|(tensor, piece)| (keys[*tensor].as_str(), piece.shape()));
            let (mut file, mut offsets) = (TensorFile::create(&rank_file(&shards, rank), header)?, Vec::new());
            for &(tensor, _) in &pieces[rank] {
                offsets.push(file.bytes());
                source
                    .with_bytes(tensor, rank, |bytes| file.write(&keys[tensor], bytes))
                    .map_err(io::Error::other)??;
            }
            Ok((RankFile { bytes: file.bytes(), sha256: file.finish()? }, offsets))
        };
        let held = Job::current()?.map_or(0..source.ranks(), |job| job.rank()..job.rank() + 1);
        let written = held.map(write_rank).collect::<io::Result<Vec<_>>>().map_err(|error| self.failure(&error));
        let mut files = Vec::new();
        for ((file, offsets), pieces) in together::gather("saved shards", written)?.into_iter().flatten().zip(pieces) {
            files.push(file);
            for ((tensor, piece), offset) in pieces.into_iter().zip(offsets) {
                tensors.entry(keys[tensor].clone()).and_modify(|tensor| tensor.shards.push(Piece { offset, ..piece }));
            }
        }
        let manifest = Manifest { run, generation, files, tensors };
        together::once("end of a save", || self.commit(&shards, &manifest).map_err(|error| self.failure(&error)))?;
        Ok(generation)
    }

    fn commit(&self, shards: &Path, manifest: &Manifest) -> io::Result<()> {
        // Written beside the shards, so that all that a killed save leaves is one folder.
        let staged = shards.join(manifest::NAME);
        let mut file = File::create(&staged)?;
        file.write_all(manifest.to_text().as_bytes())?;
        file.sync_all()?;
        sync(shards);
        sync(self.path());
        fs::rename(staged, self.path().join(manifest::NAME))?;
        sync(self.path());
        Ok(())
    }

    /// Removes the shards of earlier saves, finished or not. What cannot be removed now is tried again next time.
    fn remove_others(&self) {
        for name in self.claim.iter().flat_map(|folder| names(folder.path()).unwrap_or_default()) {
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
