//! Reading a checkpoint as whole tensors, whatever plan wrote it.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use shardwright_base::Error;
use shardwright_exec::{Job, together};
use shardwright_ir::{self as ir, DType, Graph, Optimizer, Weights};

use super::manifest::{self, Manifest, Piece, RESTORE, RankFile, Run, Sharded};
use super::{key, rank_file, shards_folder};

/// Fields of a config that say how it was saved or is to be used, and not what the model computes.
const INCIDENTAL: [&str; 8] = [
    "_name_or_path",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

/// A checkpoint whose checksums match. Its files stay open, so it outlasts a save that replaces it.
pub struct Stored {
    path: PathBuf,
    manifest: Manifest,
    files: Vec<Mutex<File>>,
}

/// A checkpoint's weights, or one of their moments, by the weights' names.
pub struct Part<'a> {
    stored: &'a Stored,
    moment: Option<usize>,
}

impl Stored {
    /// In a job, the ranks of a host share the work of checking the files, and fail together.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let job = Job::current()?;
        let is_own = |file| job.is_none_or(|job| job.local_ranks()[file % job.local_ranks().len()] == job.rank());
        let opened = Self::open_checking(path, is_own);
        together::gather("checkpoint", opened.as_ref().map(drop).map_err(Clone::clone))?;
        let stored = opened?;
        together::agree("checkpoint", &stored.manifest.files).map(|()| stored)
    }

    fn open_checking(path: &Path, is_own: impl Fn(usize) -> bool) -> Result<Self, Error> {
        if !path.join(manifest::NAME).exists() {
            let lack = if path.exists() { format!("it has no {}", manifest::NAME) } else { "it does not exist".into() };
            return Err(Error::bad(format!("{} is not a checkpoint: {lack}", path.display()))
                .help("give --resume a folder that --save wrote, or drop it to start anew"));
        }
        let manifest = Manifest::read(&path.join(manifest::NAME))?;
        let shards = shards_folder(path, manifest.generation);
        // All are opened before any is read, so that a run that is still saving does not take them away meanwhile.
        let paths = (0..manifest.files.len()).map(|rank| rank_file(&shards, rank));
        let opened: Vec<_> = paths.map(|path| (File::open(&path), path)).collect();
        let check = |(index, ((file, path), expected)): (_, ((_, PathBuf), _))| {
            checked(file, &path, expected, is_own(index)).map(Mutex::new)
        };
        let files = opened.into_iter().zip(&manifest.files).enumerate().map(check).collect::<Result<_, _>>();
        Ok(Self { path: path.to_owned(), files: files.map_err(|error| error.help(RESTORE))?, manifest })
    }

    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where its run had got to, and with which settings.
    pub fn run(&self) -> &Run {
        &self.manifest.run
    }

    /// Its weights, or with a number their moments of that order.
    pub fn part(&self, moment: Option<usize>) -> Part<'_> {
        Part { stored: self, moment }
    }

    /// Fails if the model's config says otherwise than the one that was trained.
    pub fn check_config(&self, model: &str, config: &Map<String, Value>) -> Result<(), Error> {
        let differs = |(field, theirs): (&String, &Value)| {
            let ours = config.get(field).filter(|_| !INCIDENTAL.contains(&field.as_str()))?;
            let same = ours == theirs || ours.is_number() && ours.as_f64() == theirs.as_f64();
            (!same).then(|| format!("its `{field}` is {theirs}, not {ours}"))
        };
        self.refuse(model, self.run().config.iter().find_map(differs))
    }

    /// Fails unless it holds exactly the graph's weights.
    pub fn check_weights(&self, model: &str, graph: &Graph) -> Result<(), Error> {
        let differs = |weight| {
            let (name, shape) = (graph.node(weight).path(), graph.ty(weight).shape(&[]));
            match self.manifest.tensors.get(&key(name, None)) {
                None => Some(format!("it has no `{name}`")),
                Some(ours) => {
                    (ours.shape[..] != shape[..]).then(|| format!("its `{name}` is {:?}, not {shape:?}", ours.shape))
                }
            }
        };
        let prefix = key("", None);
        let mut names = self.manifest.tensors.keys().filter_map(|key| key.strip_prefix(&prefix));
        let extra = || names.find(|name| graph.find(name).is_none()).map(|name| format!("it also has `{name}`"));
        self.refuse(model, graph.parameters().find_map(differs).or_else(extra))
    }

    /// Fails unless it was trained with this optimizer.
    pub fn check_optimizer(&self, optimizer: Optimizer) -> Result<(), Error> {
        let (shown, theirs) = (self.path.display(), &self.run().optimizer);
        if *theirs == optimizer.to_string() {
            return Ok(());
        }
        Err(Error::bad(format!("{shown} was trained with {theirs}, and cannot go on with {optimizer}"))
            .help(format!("use --optimizer {theirs}; or --export the checkpoint, and train that model anew")))
    }

    fn refuse(&self, model: &str, difference: Option<String>) -> Result<(), Error> {
        let Some(difference) = difference else { return Ok(()) };
        let (shown, theirs) = (self.path.display(), &self.run().model);
        let cause = format!("{shown} is a checkpoint of {theirs}, and does not suit {model}: {difference}");
        Err(Error::bad(cause).help("name the model that it was trained from, or drop --resume"))
    }
}

fn checked(file: io::Result<File>, path: &Path, expected: &RankFile, in_full: bool) -> Result<File, Error> {
    let shown = path.display();
    let unreadable = |error| Error::bad(format!("cannot read {shown}: {error}"));
    let file = file.map_err(unreadable)?;
    let (bytes, wanted) = (file.metadata().map_err(unreadable)?.len(), expected.bytes);
    if bytes != wanted {
        let fault = if bytes < wanted { "truncated" } else { "damaged" };
        return Err(Error::bad(format!("{shown} is {fault}: it has {bytes} bytes, not {wanted}")));
    }
    if !in_full {
        return Ok(file);
    }
    let mut hash = Sha256::new();
    io::copy(&mut BufReader::with_capacity(1 << 20, &file), &mut hash).map_err(unreadable)?;
    if format!("{:x}", hash.finalize()) != expected.sha256 {
        return Err(Error::bad(format!("{shown} is damaged: its checksum does not match")));
    }
    Ok(file)
}

impl Part<'_> {
    fn tensor(&self, name: &str) -> Result<&Sharded, ir::Error> {
        let (key, Stored { path, manifest, .. }) = (key(name, self.moment), self.stored);
        manifest.tensors.get(&key).ok_or_else(|| ir::Error::new(format!("{} has no `{key}`", path.display())))
    }
}

impl Weights for Part<'_> {
    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>), ir::Error> {
        self.tensor(name).map(|tensor| (DType::F32, tensor.shape.clone()))
    }

    fn read(&self, name: &str, mut start: usize, mut out: &mut [u8]) -> Result<(), ir::Error> {
        let (Sharded { shape, shards }, shown) = (self.tensor(name)?, self.stored.path.display());
        while !out.is_empty() {
            let found = shards.iter().find_map(|piece| Some((piece, locate(piece, shape, start)?)));
            let (piece, (local, run)) =
                found.ok_or_else(|| ir::Error::new(format!("{shown} lacks element {start} of `{name}`")))?;
            let (now, rest) = out.split_at_mut(out.len().min(4 * run));
            let mut file = self.stored.files[piece.rank].lock().unwrap_or_else(PoisonError::into_inner);
            let read = file.seek(SeekFrom::Start(piece.offset + 4 * local as u64)).and_then(|_| file.read_exact(now));
            read.map_err(|error| ir::Error::new(format!("cannot read `{name}` from {shown}: {error}")))?;
            (start, out) = (start + run, rest);
        }
        Ok(())
    }
}

/// If a shard holds the tensor's element `at`: its place in the shard, and how many from it on are adjacent in both.
fn locate(piece: &Piece, shape: &[usize], mut at: usize) -> Option<(usize, usize)> {
    let (mut local, mut stride, mut run, mut whole) = (0, 1, 1, true);
    for (ranges, &size) in piece.ranges.iter().zip(shape).rev() {
        let index = at.checked_rem(size)?;
        let (before, rest) = ranges.split_at(ranges.partition_point(|&[_, end]| end <= index));
        let &[start, end] = rest.first().filter(|&&[start, _]| start <= index)?;
        let count = |ranges: &[[usize; 2]]| ranges.iter().map(|[start, end]| end - start).sum::<usize>();
        // A run goes on into the next index of this dim only if the shard has all of every later dim.
        if whole {
            run += (end - index - 1) * stride;
        }
        whole &= end - start == size;
        local += (count(before) + index - start) * stride;
        (stride, at) = (stride * count(ranges), at / size);
    }
    (at == 0).then_some((local, run))
}
