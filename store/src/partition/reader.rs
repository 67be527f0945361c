//! Opens a partition's files, and checks each as it is needed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use shardwright_base::folder::names;
use shardwright_base::{Error, parallel};
use shardwright_planner::Planned;

use super::manifest::{self, FORMAT, Manifest, PROGRAM, damaged, rank_file, rank_of, read_bytes};
use super::program::Programs;
use super::shards::Shards;
use super::writer::is_staging;

/// Whether a path is a partition rather than a model, even a damaged one.
pub fn is_at(path: &Path) -> bool {
    let names = names(path).unwrap_or_default();
    let start = read_bytes(&path.join(manifest::NAME), 16 << 20).unwrap_or_default();
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    String::from_utf8_lossy(&start).contains(FORMAT)
        || has(PROGRAM) && names.iter().any(|name| rank_of(name).is_some())
        || !names.is_empty() && names.iter().all(|name| is_staging(path, name))
}

/// A partition's folder, with its manifest checked.
#[derive(Clone, Debug)]
pub struct Reader {
    folder: PathBuf,
    manifest: Manifest,
}

impl Reader {
    /// Checks every file but the ranks' weights, and loads the plans.
    pub fn open(folder: &Path) -> Result<(Self, Programs), Error> {
        let manifest = Manifest::read(folder)?;
        for name in manifest.files.keys().filter(|&name| name != PROGRAM && rank_of(name).is_none()) {
            manifest.verified(folder, name)?;
        }
        let path = manifest.path(folder, PROGRAM);
        let programs = Programs::read(&path, &manifest.contents(folder, PROGRAM)?)?;
        let mesh = programs.run.program.mesh();
        if mesh.to_string() != manifest.mesh || programs.run.program.ranks() != manifest.ranks {
            return Err(damaged(&path, format!("its mesh is {mesh}, which is not that of {}", manifest::NAME)));
        }
        Ok((Self { folder: folder.to_owned(), manifest }, programs))
    }

    /// The folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.manifest.ranks
    }

    /// The checksum that names the partition as a whole.
    pub fn sha256(&self) -> &str {
        &self.manifest.sha256
    }

    /// Where each of its files is, by its name.
    pub fn paths(&self) -> BTreeMap<String, PathBuf> {
        self.manifest.files.keys().map(|name| (name.clone(), self.manifest.path(&self.folder, name))).collect()
    }

    /// Checks and opens the files of some ranks. Checksums are the slow part, so each core takes some of the files.
    pub fn shards(&self, planned: &Planned, ranks: &[usize]) -> Result<Shards, Error> {
        let verify = |&rank: &usize| Ok((rank, self.manifest.verified(&self.folder, &rank_file(rank))?));
        let paths = parallel::map(ranks, None, verify).into_iter().collect::<Result<Vec<_>, Error>>()?;
        Shards::open(planned, &paths)
    }
}
