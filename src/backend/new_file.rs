//! A local file from its creation until it is whole under a name.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::block::Block;
use super::block_writer::BlockWriter;
use super::disk::{Access, Disk, DiskFile, Lock};

/// It holds its lock until it is dropped.
pub(super) struct NewFile {
    /// Until the file is finished.
    writer: Option<BlockWriter>,
    file: Arc<dyn DiskFile>,
    /// The name that the file is yet to be given.
    unnamed: Option<PathBuf>,
    durable: bool,
    /// What is written over the first bytes, once all the rest is there.
    pub new_start: Vec<u8>,
}

impl NewFile {
    pub fn create(disk: &dyn Disk, path: &Path, durable: bool) -> io::Result<Self> {
        let folder = path.parent().unwrap_or(Path::new(""));
        let (file, unnamed) = match disk.open(folder, Access::CreateUnnamed) {
            Ok(file) => (file, Some(path.to_owned())),
            Err(_) => (disk.open(path, Access::CreateNew)?, None),
        };
        // A file system without locks refuses them to collectors too. One that only failed to give
        // this lock would let a collector take the file, and the commit would then not find it.
        drop(file.lock(Lock::Wait));
        // A collector may have come between the name and the lock, and taken it for a dead writer's.
        let is_gone = |error: io::Error| error.kind() == io::ErrorKind::NotFound;
        let file = match unnamed.is_none() && disk.stat(path).is_err_and(is_gone) {
            true => disk
                .open(path, Access::CreateNew)
                .inspect(|new| drop(new.lock(Lock::Wait)))
                .unwrap_or(file),
            false => file,
        };
        let file = Arc::<dyn DiskFile>::from(file);
        let writer = BlockWriter::new(file.clone(), durable);
        Ok(Self { writer: Some(writer), file, unnamed, durable, new_start: Vec::new() })
    }

    pub fn file(&self) -> &dyn DiskFile {
        &*self.file
    }

    /// After this the file is whole under its name, and synced if it was made durable.
    /// Its folder is not synced.
    pub fn finish(&mut self) -> io::Result<()> {
        let Some(mut writer) = self.writer.take() else { return Ok(()) };
        writer.flush()?;
        drop(writer);
        if !self.new_start.is_empty() {
            self.file.write_at(0, &std::mem::take(&mut self.new_start))?;
        }
        let sync = || if self.durable { self.file.sync() } else { Ok(()) };
        sync()?;
        self.file.close_duplicate()?;
        if let Some(path) = self.unnamed.take() {
            self.file.give_name(&path)?;
            // The link count has changed. The slow sync came first, while a kill left nothing.
            sync()?;
        }
        Ok(())
    }

    fn writer(&mut self) -> &mut BlockWriter {
        self.writer.as_mut().expect("nothing is written after the end")
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer().write(bytes)
    }

    pub fn write_block(&mut self, block: &mut Block) -> io::Result<()> {
        self.writer().write_block(block)
    }
}
