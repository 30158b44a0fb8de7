//! What other systems do where Linux has a call of its own.

use std::fs::File;
use std::io::{self, ErrorKind::Unsupported};
use std::ops::Range;
use std::path::Path;

pub fn expect_sequential_reads(_: &File) {}

pub fn is_cached(_: &File, _: usize) -> io::Result<bool> {
    Err(Unsupported.into())
}

pub fn reopen_direct(_: &File) -> io::Result<File> {
    Err(Unsupported.into())
}

pub fn read_some(_: &File, _: usize, _: &mut [u8]) -> io::Result<usize> {
    Err(Unsupported.into())
}

pub fn create_unnamed(_: &Path) -> io::Result<File> {
    Err(Unsupported.into())
}

pub fn give_name(_: &File, _: &Path) -> io::Result<()> {
    Err(Unsupported.into())
}

pub fn rename_new(_: &Path, _: &Path) -> io::Result<()> {
    Err(Unsupported.into())
}

pub fn set_direct(_: &File, _: bool) -> io::Result<()> {
    Ok(())
}

pub fn has_extents(_: &File) -> bool {
    false
}

pub fn allocate(_: &File, _: Range<usize>) -> io::Result<()> {
    Err(Unsupported.into())
}

pub fn boot_id() -> Option<Vec<u8>> {
    None
}
