//! Puts a partition in a folder, in place of any that is there.
//!
//! The folder itself is never replaced, since it may be a mount point or hold its user's files. The new files are
//! written to a subfolder, which is then named after the new manifest, and that manifest is renamed over the old one.
//! Only then do the files move up, one by one. A reader looks for each in its manifest's subfolder first.
//!
//! Invariant: at every instant, the files that the folder's manifest names are whole where a reader looks for them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use shardwright_base::Error;
use shardwright_base::folder::{Folder, names, sync};
use shardwright_ir::Weights;
use shardwright_passes::Program;

use super::manifest::{self, Entry, MAX_RANKS, Manifest, PROGRAM, STAGING, is_file_name, rank_file, read_bytes};
use super::program::Programs;
use super::shards;

/// In the subfolder: the earlier partition's files that the new one lacks, a name a line.
const OBSOLETE: &str = "obsolete";
const HELP: &str = "give -o a new or empty folder";

/// A folder that a partition will be written to.
pub struct Writer {
    folder: Folder,
    /// That of the partition that it holds.
    manifest: Option<Manifest>,
}

impl Writer {
    /// Fails unless the folder is new or empty, or holds a partition or what an interruption left of one.
    pub fn claim(path: &Path) -> Result<Self, Error> {
        let folder = Folder::claim(path, "-o")?;
        let names = names(path).map_err(|error| folder.failure(&error))?;
        let manifest = if names.iter().any(|name| name == manifest::NAME) {
            // Without a sound manifest, nothing tells our files from the user's.
            let kept =
                |error: Error| error.within("the folder was left as it is").help(format!("{HELP}, or empty this one"));
            Some(Manifest::read(path).map_err(kept)?)
        } else if let Some(name) = names.iter().find(|name| !is_staging(path, name)) {
            return Err(Error::bad(format!("{} holds `{name}`, and is not a partition", path.display())).help(HELP));
        } else {
            None
        };
        let writer = Self { folder, manifest };
        writer.settle().map_err(|error| writer.folder.failure(&error))?;
        Ok(writer)
    }

    /// Writes the plans, each rank's weights, and the small files that go with them. It returns the bytes of each file.
    pub fn write(
        self,
        programs: &Programs,
        weights: &dyn Weights,
        companions: &[(String, Vec<u8>)],
    ) -> Result<BTreeMap<String, u64>, Error> {
        let planned = programs.main();
        let ranks = planned.program.ranks();
        if ranks > MAX_RANKS {
            let cause = format!("the plan has {ranks} ranks, and a partition at most {MAX_RANKS}");
            return Err(Error::bad(cause).help("plan for fewer"));
        }
        let program = programs.to_bytes()?;
        let mut small = vec![(PROGRAM, &program)];
        small.extend(companions.iter().map(|(name, bytes)| (name.as_str(), bytes)));
        let mut names: Vec<String> = small.iter().map(|(name, _)| (*name).to_owned()).collect();
        names.extend((0..ranks).map(rank_file));
        let files = self.replace(&planned.task.name, &planned.program, &names, |staging| {
            let mut files = shards::write(planned, weights, staging)?;
            for (name, bytes) in small {
                write_file(&staging.join(name), bytes)?;
                files.insert(name.to_owned(), Entry::of(bytes));
            }
            Ok(files)
        })?;
        Ok(files.into_iter().map(|(name, entry)| (name, entry.bytes)).collect())
    }

    /// `fill` writes the files of these names into the folder that it is given, and returns their entries.
    fn replace(
        mut self,
        model: &str,
        program: &Program,
        files: &[String],
        fill: impl FnOnce(&Path) -> io::Result<BTreeMap<String, Entry>>,
    ) -> Result<BTreeMap<String, Entry>, Error> {
        let path = self.folder.path().to_owned();
        let is_ours = |name: &String| self.manifest.as_ref().is_some_and(|old| old.files.contains_key(name));
        if let Some(name) = files.iter().find(|name| !is_ours(name) && path.join(name).symlink_metadata().is_ok()) {
            let cause = format!("{} holds a `{name}` that is not its partition's, and would lose it", path.display());
            return Err(Error::bad(cause).help(format!("move that file, or {HELP}")));
        }
        let committed = self.commit(&path, |staging| Ok(Manifest::new(model, program, fill(staging)?)));
        let kept =
            if self.manifest.is_some() { "the partition that was there is whole" } else { "nothing was written" };
        let written = committed.map(|new| self.manifest.insert(new).files.clone());
        let settled = self.settle();
        let files = written.map_err(|error| match error.downcast::<Error>() {
            Ok(of_source) => of_source,
            Err(error) => self.folder.failure(&error).help(kept),
        })?;
        settled.map_err(|error| {
            self.folder.failure(&error).help("the new partition is whole, but partly in a subfolder")
        })?;
        Ok(files)
    }

    fn commit(&self, path: &Path, fill: impl FnOnce(&Path) -> io::Result<Manifest>) -> io::Result<Manifest> {
        let staging = path.join(format!("{STAGING}writing"));
        fs::create_dir(&staging)?;
        let new = fill(&staging)?;
        let old = self.manifest.iter().flat_map(|old| old.files.keys());
        let obsolete: String =
            old.filter(|&name| !new.files.contains_key(name)).map(|name| format!("{name}\n")).collect();
        write_file(&staging.join(OBSOLETE), obsolete.as_bytes())?;
        write_file(&staging.join(manifest::NAME), new.to_text().as_bytes())?;
        sync(&staging);
        let room = new.waiting_room(path);
        fs::rename(&staging, &room)?;
        sync(path);
        fs::rename(room.join(manifest::NAME), path.join(manifest::NAME))?;
        sync(path);
        Ok(new)
    }

    /// Moves up the manifest's files that still wait, and removes what is left of any other attempt.
    fn settle(&self) -> io::Result<()> {
        let path = self.folder.path();
        let room = self.manifest.as_ref().map(|manifest| (manifest, manifest.waiting_room(path)));
        if let Some((manifest, room)) = room.filter(|(_, room)| room.is_dir()) {
            let obsolete = read_bytes(&room.join(OBSOLETE), 1 << 20).unwrap_or_default();
            for name in String::from_utf8_lossy(&obsolete).lines() {
                if is_file_name(name) && !manifest.files.contains_key(name) {
                    let _ = fs::remove_file(path.join(name));
                }
            }
            for name in manifest.files.keys().filter(|name| room.join(name).exists()) {
                fs::rename(room.join(name), path.join(name))?;
            }
            sync(path);
        }
        names(path)?
            .iter()
            .filter(|name| is_staging(path, name))
            .try_for_each(|name| fs::remove_dir_all(path.join(name)))
    }
}

/// Whether an entry of a folder is a subfolder that a write made, and that holds nothing else.
pub(super) fn is_staging(folder: &Path, name: &str) -> bool {
    let is_sum = |rest: &str| rest.len() == 16 && rest.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_ours = |file: &String| is_file_name(file) || file == OBSOLETE || file == manifest::NAME;
    name.strip_prefix(STAGING).is_some_and(|rest| rest == "writing" || is_sum(rest))
        && !folder.join(name).is_symlink()
        && names(&folder.join(name)).is_ok_and(|files| files.iter().all(is_ours))
}

fn write_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(bytes).and_then(|()| file.sync_all())
}
