//! Where files live: a `Directory` is a local folder, a prefix of a bucket or a folder on the web.

mod block;
mod block_writer;
mod bulk;
mod descriptors;
mod disk;
mod extent;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod family;
mod folder;
mod input;
mod liveness;
mod new_file;
mod real;
#[cfg(feature = "remote")]
mod remote;
mod sibling;
#[cfg(test)]
pub(crate) mod simulated;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod system;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub(crate) use block::{Block, PAGE};
use disk::Disk;
pub(crate) use family::{sync, sync_folder};
use folder::Folder;
pub(crate) use input::{Input, ReadFile};
pub(crate) use liveness::{parse_id, temporary_id};
use real::RealDisk;
#[cfg(feature = "remote")]
use remote::directory as remote_directory;

use crate::base::address::{self, Address};
use crate::base::error::{IoContext, Result, err};

/// A flat set of named files. Errors name the file.
pub(crate) trait Directory: Send + Sync {
    /// What to call a file in messages.
    fn path_of(&self, name: &Path) -> PathBuf;

    fn open(&self, name: &Path) -> Result<Input>;

    /// As `open`, for a shard or a part, of which there may be more than the process may keep open.
    /// The file may be opened again for each read, and a read then fails if it has changed.
    fn open_one_of_many(&self, name: &Path) -> Result<Input> {
        self.open(name)
    }

    fn subfolder(&self, name: &str) -> Result<Arc<dyn Directory>> {
        directory(&self.path_of(name.as_ref()))
    }

    /// The same directory, for a save: a child that is forked meanwhile keeps none of its files open.
    fn for_saving(self: Arc<Self>) -> Arc<dyn Directory>;

    /// A random id for a new file's name, from which `writer_lock` can tell where it was made.
    fn new_id(&self) -> u64;

    /// Starts a file that, on commit, takes the place of any other of its name in one step.
    fn replace(&self, name: &Path, durable: bool) -> Result<Box<dyn Upload>>;

    /// Starts a file whose name was never used. Its commit makes it durable. Where there are
    /// locks, it holds one until it is dropped.
    fn create(&self, name: &str) -> Result<Box<dyn Upload>>;

    /// Makes a small file, whole and durable, unless the name is taken: then it returns false.
    /// After an error the file may or may not be there.
    fn publish(&self, name: &str, contents: &[u8]) -> Result<bool>;

    /// The names, in any order. A folder that does not exist is `NotFound`.
    fn list(&self) -> Result<Vec<String>>;

    /// A file that is gone already is no error.
    fn remove(&self, name: &str) -> Result<()>;

    /// Makes durable whatever others have published.
    fn sync(&self) -> Result<()>;

    /// Makes the folder, durably, if it is missing.
    fn prepare(&self) -> Result<()>;

    /// What is known of the lock of the file whose name has this id.
    fn writer_lock(&self, name: &str, id: u64) -> WriterLock;

    /// When a file was last written, or `None` if it is not there.
    fn modified(&self, name: &str) -> Result<Option<SystemTime>>;

    fn our_time(&self) -> SystemTime {
        SystemTime::now()
    }

    /// The time that a file would get if it were written now. Finding that out writes one.
    fn its_time(&self) -> Result<SystemTime>;

    /// Whether a file was last written a day ago, by our clock and by the directory's. One that
    /// is too full to tell its time goes by ours.
    fn is_stale(&self, name: &str) -> Result<bool> {
        let Some(modified) = self.modified(name)? else { return Ok(false) };
        let is_late =
            |now: SystemTime| now.duration_since(modified).is_ok_and(|age| age > ABANDONED_AFTER);
        Ok(is_late(self.our_time()) && self.its_time().ok().is_none_or(is_late))
    }

    /// Removes those of these files that are temporary, and whose writers are dead.
    fn sweep_temporaries(&self, names: &[String]) {
        for name in names.iter().filter(|name| temporary_id(name).is_some()) {
            if self.is_stale(name).unwrap_or(false) {
                drop(self.remove(name));
            }
        }
    }

    /// Whether this is a folder on a disk. Reading is cheap there, and nothing else checks its bytes
    /// at rest, as a bucket's service does.
    fn is_local(&self) -> bool;
}

/// A file that has not been written for this long has no live writer, since no save takes so long.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// A file being written. Dropping it before its commit removes it.
pub(crate) trait Upload: Write + Send {
    /// Called before the first write. `bytes` estimates the file's largest size; that takes a pass
    /// over the blobs, so only an upload that needs the size calls it.
    fn expect(&mut self, _bytes: &dyn Fn() -> usize) {}

    /// As `write_all`. It may keep the block, and leave another with any contents.
    fn write_block(&mut self, block: &mut Block) -> std::io::Result<()> {
        self.write_all(block.bytes())
    }

    /// Whether the first bytes can be written again at the end, as a local file's can.
    fn can_replace_start(&self) -> bool {
        false
    }

    /// Gives the bytes that take the place of the first ones before the file is synced.
    fn replace_start(&mut self, _start: Vec<u8>) {
        unreachable!("the caller has asked `can_replace_start`")
    }

    /// For a replacement: does the slow part of the commit, and frees the buffers and the
    /// descriptor. Nothing more may be written.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn commit(&mut self) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum WriterLock {
    Held,
    /// The writer has certainly finished or died.
    Released,
    /// There are no locks, or the writer's would not be seen from here.
    Unknown,
}

/// Splits a path into the directory that holds it and its name there.
pub(crate) fn resolve(path: &Path) -> Result<(Arc<dyn Directory>, PathBuf)> {
    let no_file = || err!(InvalidInput, "this is not the name of a file").in_file(path);
    let Some(address) = remote_address(path) else {
        refuse_a_folded_address(path)?;
        let name = path.file_name().ok_or_else(no_file)?;
        return Ok((directory(path.parent().unwrap_or(Path::new("")))?, name.into()));
    };
    #[cfg(feature = "remote")]
    if address.is_http() {
        return remote::site(&address);
    }
    let (parent, name) = address.place().rsplit_once('/').unwrap_or((address.place(), ""));
    let directory = remote_directory(&address.at(parent)).map_err(|error| error.in_file(path))?;
    if name.is_empty() { Err(no_file()) } else { Ok((directory, name.into())) }
}

/// `None` for a local path.
fn remote_address(path: &Path) -> Option<Address> {
    Address::of(path.to_str()?).filter(Address::is_well_formed)
}

pub(crate) fn is_remote(path: &Path) -> bool {
    remote_address(path).is_some()
}

/// The path of a name under a folder. An address has slashes on every system, and keeps its query last.
pub(crate) fn join(folder: &Path, name: &str) -> PathBuf {
    let Some(address) = remote_address(folder) else { return folder.join(name) };
    address.at(format!("{}/{name}", address.place().trim_end_matches('/'))).with_secrets().into()
}

/// Whether the path is on a web server or the Hub. Those hold no stores, so an `@` in it names no step.
pub(crate) fn is_on_the_web(path: &Path) -> bool {
    remote_address(path).is_some_and(|address| address.is_http() || address.scheme() == "hf")
}

/// What to call a path in messages: with no secrets, and as the open file will call itself.
pub(crate) fn shown(path: &Path) -> PathBuf {
    let is_http = remote_address(path).is_some_and(|address| address.is_http());
    match is_http.then(|| resolve(path)) {
        Some(Ok((directory, name))) => directory.path_of(&name),
        _ => address::shown(path),
    }
}

/// Whether the path can only mean a folder. An address may be either, until it is tried.
pub(crate) fn is_folder(path: &Path) -> bool {
    let Some(address) = remote_address(path) else { return path.is_dir() };
    let place = address.place();
    if address.is_http() {
        return false;
    }
    // Some slashes are part of a repository's name on the Hub, as in `datasets/OWNER/NAME@refs/pr/1`.
    let mut slashes_of_the_name = 0;
    if address.scheme() == "hf" {
        let kinds = ["models/", "datasets/", "spaces/", "kernels/"];
        let has_a_kind = kinds.iter().any(|kind| place.starts_with(kind));
        let is_reference = place.contains("@refs/pr/") || place.contains("@refs/convert/");
        slashes_of_the_name = 1 + usize::from(has_a_kind) + 2 * usize::from(is_reference);
    }
    place.ends_with('/') || place.matches('/').count() <= slashes_of_the_name
}

/// The threads to read with, where 0 is the default. Requests mostly wait, so more than the cores pay.
pub(crate) fn reading_threads(path: &Path, requested: usize) -> usize {
    if requested == 0 && is_remote(path) { 32 } else { requested }
}

/// Whether a path is the address of something on a server, such as `s3://bucket/run`.
///
/// Path libraries fold the two slashes. Such an address counts too, so that it is refused, and
/// its checkpoints do not land on the local disk.
pub fn is_address(path: &Path) -> bool {
    Address::of(path).is_some_and(|address| address.is_well_formed() || address.is_folded())
}

fn refuse_a_folded_address(path: &Path) -> Result<()> {
    if !is_address(path) {
        return Ok(());
    }
    let message =
        "an address needs both slashes, as in s3://; pass it as text, not as a path object";
    Err(err!(InvalidInput, "{message}").in_file(path))
}

pub(crate) fn directory(path: &Path) -> Result<Arc<dyn Directory>> {
    if let Some(address) = remote_address(path) {
        return remote_directory(&address).map_err(|error| error.in_file(path));
    }
    refuse_a_folded_address(path)?;
    Ok(Arc::new(Folder::new(Arc::new(RealDisk), path)))
}

#[cfg(not(feature = "remote"))]
fn remote_directory(address: &Address) -> Result<Arc<dyn Directory>> {
    let scheme = address.scheme();
    Err(err!(Unsupported, "this build lacks the remote feature, which {scheme}:// needs"))
}

/// Starts an atomic replacement of the file at `path`.
///
/// A symbolic link is replaced, and what it points to stays: that may be a best checkpoint, or a
/// file in a cache. A pipe or a device is written to, since renaming over it would destroy it.
pub(crate) fn create(path: &Path, durable: bool) -> Result<Box<dyn Upload>> {
    // `/dev/stdout` is a link too, even when it leads to a file.
    let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
        .iter()
        .any(|start| path.starts_with(start));
    if path
        .metadata()
        .is_ok_and(|metadata| !metadata.is_file() || is_descriptor && path.is_symlink())
    {
        let file = std::fs::File::create(path).cannot("write");
        return Ok(Box::new(std::io::BufWriter::new(file.map_err(|error| error.in_file(path))?)));
    }
    let (directory, name) = resolve(path)?;
    directory.replace(&name, durable)
}

impl Upload for std::io::BufWriter<std::fs::File> {
    fn commit(&mut self) -> Result<()> {
        self.flush().cannot("write")
    }
}

/// Whether a name, joined to a folder of this system, can only mean a file at or below that folder.
pub(crate) fn stays_inside(name: &str) -> bool {
    use std::path::Component::{CurDir, Normal};
    let path = Path::new(name);
    path.components().all(|part| matches!(part, Normal(_) | CurDir))
        && path.file_name().is_some()
        && !name.contains('\0')
}

/// Checks a name that was found in a file, for a folder of any kind. A web server, like Windows,
/// may take a backslash for a slash.
pub(crate) fn confined(name: &str) -> Result<&Path> {
    if stays_inside(name) && !name.contains('\\') {
        Ok(Path::new(name))
    } else {
        Err(err!(Damaged, "it refers to \"{name}\", which is not a file in its folder"))
    }
}
