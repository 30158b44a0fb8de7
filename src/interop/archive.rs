//! Zip archives, whose entries are read on demand and checked against their CRCs.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Mutex;

use bytes::Bytes;
use flate2::read::DeflateDecoder;
use indexmap::IndexMap;
use zip::{CompressionMethod, ZipArchive, result::ZipError};

use super::cursor::Cursor;
use super::import::Importer;
use super::readers::Data;
use super::surroundings;
use crate::backend::Input;
use crate::base::error::{Error, Result, ensure, err};
use crate::base::limits::Limits;
use crate::base::sync::lock;
use crate::flow::Wanted;
use crate::flow::{Reader, Scratch};
use crate::memory::{HostBuffer, resize_buffer};

const LOCAL_NAME_OFFSET: usize = 30;
/// The highest ratio that deflate can reach. An entry that claims more is damaged.
const BEST_RATIO: usize = 1032;
/// A deflated entry can only be read forwards. This much of what was stepped over is kept, for
/// threads whose reads come a little out of order.
const MOST_KEPT: usize = 64 << 20;

#[derive(Clone)]
pub(super) struct Entry {
    pub input: Input,
    offset: usize,
    stored: usize,
    pub len: usize,
    is_deflated: bool,
    pub crc: Option<u32>,
}

fn zip_error(error: ZipError) -> Error {
    match error {
        ZipError::Io(cause) => Error::io("read", cause),
        ZipError::UnsupportedArchive(cause) => {
            err!(Unsupported, "the zip archive cannot be read: {cause}")
        }
        other => err!(Damaged, "the zip archive is damaged or cut short: {other}"),
    }
}

fn open(input: &Input) -> Result<ZipArchive<Cursor<'_>>> {
    surroundings::expect_one_archive(input)?;
    let archive = ZipArchive::new(Cursor::new(input)).map_err(zip_error)?;
    surroundings::expect_no_member(input, archive.offset() as usize)?;
    Ok(archive)
}

pub(super) fn names(input: &Input) -> Result<Vec<String>> {
    let archive = open(input)?;
    archive.file_names().map(|name| Ok(name.map_err(zip_error)?.into_owned())).collect()
}

pub(super) fn entries(
    importer: &mut Importer<'_>,
    verify: bool,
) -> Result<IndexMap<String, Entry>> {
    let input = importer.input;
    let mut archive = open(input)?;
    importer.limits.check_entries(archive.len())?;
    let mut entries = IndexMap::new();
    let mut total = 0usize;
    let mut headers = Cursor::new(input);
    let directory = archive.central_directory_start() as usize;
    let mut first = directory;
    for index in 0..archive.len() {
        let file = archive.by_index_raw(index).map_err(zip_error)?;
        let name = file.name().map_err(zip_error)?.into_owned();
        let method = file.compression();
        first = first.min(file.header_start() as usize);
        let entry = Entry {
            input: input.clone(),
            offset: file.data_start().unwrap_or(u64::MAX) as usize,
            stored: file.compressed_size() as usize,
            len: file.size() as usize,
            is_deflated: method == CompressionMethod::DEFLATE,
            crc: verify.then_some(file.crc32()),
        };
        let mut check = || {
            let is_plain =
                (entry.is_deflated || method == CompressionMethod::STORE) && !file.encrypted();
            ensure!(
                is_plain,
                Unsupported,
                "the entry is encrypted, or compressed by another method than deflate"
            );
            input.check_range(entry.offset, entry.stored)?;
            // No checksum covers an entry's name. It is stored twice, so the two are compared.
            headers.position = (file.header_start() as usize).saturating_add(LOCAL_NAME_OFFSET);
            ensure!(
                !verify || Cursor::bytes(&mut headers, file.name_raw().len())? == file.name_raw(),
                Damaged,
                "the entry has another name in its own header"
            );
            let fits = if entry.is_deflated {
                entry.len / BEST_RATIO <= entry.stored
            } else {
                entry.len == entry.stored
            };
            ensure!(fits, Damaged, "{} stored bytes cannot give {}", entry.stored, entry.len);
            Ok(())
        };
        check().map_err(|error| error.in_blob(&name))?;
        total = total.saturating_add(entry.stored);
        if !name.ends_with('/') {
            entries.insert(name, entry);
        }
    }
    surroundings::check_the_rest(importer, first, directory, archive.len())?;
    // Entries that overlap can describe far more bytes than the file has, so the excess counts
    // toward the limit on expansion.
    importer.expand(total.saturating_sub(input.len()))?;
    Ok(entries)
}

impl Entry {
    /// The first bytes, unchecked.
    pub fn head(&self, len: usize) -> Result<Vec<u8>> {
        let mut head = vec![0; len.min(self.len)];
        Self { crc: None, ..self.clone() }.data(0).reader.read_at(
            0,
            &mut head,
            &mut Scratch::default(),
        )?;
        Ok(head)
    }

    /// The contents from `start` on. The CRC is checked by the read that completes a pass.
    pub fn data(&self, start: usize) -> Data {
        match self.is_deflated {
            true => Data::new(
                Deflated { entry: self.clone(), start, state: Mutex::default() },
                self.len - start,
            ),
            false => Data::new(
                Stored { entry: self.clone(), start, so_far: Mutex::default() },
                self.len - start,
            ),
        }
    }

    /// A small entry, checked.
    pub fn read(&self, limits: &Limits) -> Result<Vec<u8>> {
        limits.check_index_bytes(self.len)?;
        self.data(0).read(0..self.len)
    }

    /// The entry as a file of its own. A deflated one cannot be read out of order, so it is
    /// inflated into memory.
    pub fn open(&self, importer: &mut Importer<'_>) -> Result<Input> {
        if !self.is_deflated {
            return self.input.window(self.offset, self.len);
        }
        importer.expand(self.len)?;
        let mut bytes = Vec::new();
        let to = resize_buffer(&mut bytes, self.len)?;
        self.data(0).reader.read_at(0, to, &mut Scratch::default())?;
        Ok(Input::from_bytes(bytes.into(), self.input.path()))
    }

    fn check(&self, found: u32) -> Result<()> {
        ensure!(self.crc.is_none_or(|crc| crc == found), Damaged, "the zip entry fails its CRC");
        Ok(())
    }
}

struct Stored {
    entry: Entry,
    start: usize,
    so_far: Mutex<CrcSoFar>,
}

/// What has been summed of an entry's CRC. The CRCs of neighbouring ranges can be joined, so each
/// thread sums what it reads, and the check needs no pass of its own.
#[derive(Default)]
struct CrcSoFar {
    /// The end and the CRC of each range that has been read, by its start.
    ranges: BTreeMap<usize, (usize, crc32fast::Hasher)>,
    result: Option<Result<()>>,
}

impl Stored {
    fn sum(&self, range: std::ops::Range<usize>) -> Result<crc32fast::Hasher> {
        let mut crc = crc32fast::Hasher::new();
        let step = 4 * self.entry.input.read_ahead();
        let mut buffer = vec![0; range.len().min(step)];
        for start in range.clone().step_by(step) {
            let part = &mut buffer[..(range.end - start).min(step)];
            self.entry.input.read_at(self.entry.offset + start, part)?;
            crc.update(part);
        }
        Ok(crc)
    }

    /// The outcome of the entry's check, if there is nothing left to sum.
    fn result(&self) -> Option<Result<()>> {
        self.entry.crc.map_or(Some(Ok(())), |_| lock(&self.so_far).result.clone())
    }

    /// Notes the CRC of a range of the values, and checks the entry once the ranges cover it.
    fn note(&self, range: std::ops::Range<usize>, of_range: &crc32fast::Hasher) -> Result<()> {
        let mut crc = self.sum(0..if range.start == 0 { self.start } else { 0 })?;
        crc.combine(of_range);
        let CrcSoFar { ranges, result } = &mut *lock(&self.so_far);
        ranges.insert(range.start, (range.end, crc));
        let Some((mut end, mut crc)) = ranges.remove(&0) else { return Ok(()) };
        while let Some((next_end, next)) = ranges.remove(&end) {
            crc.combine(&next);
            end = next_end;
        }
        if self.start + end < self.entry.len {
            ranges.insert(0, (end, crc));
            return Ok(());
        }
        ranges.clear();
        result.insert(self.entry.check(crc.finalize())).clone()
    }
}

impl Reader for Stored {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let (input, place) = (&self.entry.input, self.entry.offset + self.start + offset);
        if let Some(result) = self.result() {
            return input.read_buffered(place, to, scratch).and(result);
        }
        let mut crc = crc32fast::Hasher::new();
        input.read_inspected(place, to, scratch, &mut |slice| crc.update(slice))?;
        self.note(offset..offset + to.len(), &crc)
    }

    fn announce(&self, range: std::ops::Range<usize>, wanted: &mut Wanted) {
        self.entry.input.announce(
            self.entry.offset + self.start + range.start,
            range.len(),
            wanted,
        );
    }

    fn check_whole(&self) -> Result<()> {
        let result = &mut lock(&self.so_far).result;
        if result.is_none() && self.entry.crc.is_some() {
            *result = Some(self.entry.check(self.sum(0..self.entry.len)?.finalize()));
        }
        result.clone().unwrap_or(Ok(()))
    }

    fn mapped(&self) -> Option<HostBuffer> {
        self.entry.input.mapped(self.entry.offset + self.start, self.entry.len - self.start, 1)
    }

    fn check_mapped(&self, offset: usize, span: &[u8]) -> Result<()> {
        self.result().unwrap_or_else(|| {
            let mut crc = crc32fast::Hasher::new();
            crc.update(span);
            self.note(offset..offset + span.len(), &crc)
        })
    }
}

struct Deflated {
    entry: Entry,
    start: usize,
    state: Mutex<Inflation>,
}

#[derive(Default)]
struct Inflation {
    decoder: Option<flate2::CrcReader<DeflateDecoder<Compressed>>>,
    position: usize,
    /// What was stepped over and has not been asked for, by its position.
    skipped: BTreeMap<usize, Bytes>,
    is_checked: bool,
}

/// What is left of an entry's stored bytes.
struct Compressed(Entry);

impl Read for Compressed {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let Entry { input, offset, stored, .. } = &mut self.0;
        let len = to.len().min(*stored);
        input.read_at(*offset, &mut to[..len]).map_err(io::Error::other)?;
        (*offset, *stored) = (*offset + len, *stored - len);
        Ok(len)
    }
}

impl Inflation {
    fn inflate(&mut self, entry: &Entry, to: &mut [u8]) -> Result<()> {
        let start = || flate2::CrcReader::new(DeflateDecoder::new(Compressed(entry.clone())));
        let mut decoder = self.decoder.take().unwrap_or_else(start);
        let position = std::mem::take(&mut self.position);
        decoder.read_exact(to).map_err(|cause| {
            cause
                .downcast()
                .unwrap_or_else(|cause| err!(Damaged, "the zip entry does not inflate: {cause}"))
        })?;
        if position + to.len() < entry.len {
            (self.decoder, self.position) = (Some(decoder), position + to.len());
            return Ok(());
        }
        entry.check(decoder.crc().sum()).map(|()| self.is_checked = true)
    }

    /// Fills as much of `to` as was stepped over, and returns how much that is.
    fn recall(&mut self, offset: usize, to: &mut [u8]) -> usize {
        let holder = self
            .skipped
            .range(..=offset)
            .next_back()
            .filter(|(start, bytes)| offset < *start + bytes.len());
        let Some((start, mut before)) =
            holder.map(|(start, _)| *start).and_then(|start| self.skipped.remove_entry(&start))
        else {
            return 0;
        };
        let mut wanted = before.split_off(offset - start);
        let after = wanted.split_off(wanted.len().min(to.len()));
        to[..wanted.len()].copy_from_slice(&wanted);
        // Copies, so that a small remainder does not keep a large buffer alive.
        let rests = [(start, before), (offset + wanted.len(), after)]
            .into_iter()
            .filter(|(_, rest)| !rest.is_empty());
        self.skipped.extend(rests.map(|(start, rest)| {
            (start, if rest.len() < 4096 { Bytes::copy_from_slice(&rest) } else { rest })
        }));
        wanted.len()
    }

    fn skip_to(&mut self, entry: &Entry, offset: usize, kept_from: usize) -> Result<()> {
        if offset < self.position {
            (self.decoder, self.position) = (None, 0);
        }
        while self.position < offset {
            let start = self.position;
            let end = if self.position < kept_from { kept_from } else { offset };
            let mut bytes = vec![0; (end.min(offset) - start).min(1 << 20)];
            self.inflate(entry, &mut bytes)?;
            if start >= kept_from {
                self.skipped.insert(start, bytes.into());
            }
            if self.position == 0 {
                break;
            }
        }
        self.skipped.retain(|start, _| offset.abs_diff(*start) <= MOST_KEPT);
        Ok(())
    }
}

impl Reader for Deflated {
    fn read_at(&self, offset: usize, mut to: &mut [u8], _: &mut Scratch) -> Result<()> {
        let state = &mut *lock(&self.state);
        let mut offset = self.start + offset;
        while let recalled @ 1.. = state.recall(offset, to) {
            (offset, to) = (offset + recalled, &mut to[recalled..]);
        }
        if to.is_empty() {
            return Ok(());
        }
        state.skip_to(&self.entry, offset, offset.saturating_sub(MOST_KEPT).max(self.start))?;
        state.inflate(&self.entry, to)
    }

    fn check_whole(&self) -> Result<()> {
        let state = &mut *lock(&self.state);
        if state.is_checked || self.entry.crc.is_none() {
            Ok(())
        } else {
            state.skip_to(&self.entry, self.entry.len, usize::MAX)
        }
    }
}
