//! Writing any state as `torch.save` would: a zip archive of one pickle and the storages.

mod pickler;
mod tensors;
mod zip;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::Write;

use super::record;
use crate::base::error::{IoContext, Result, ensure};
use crate::flow::{self, LazyBlob, Named};
use crate::format::WriteSettings;
use crate::interop::output::{Frame, Output};
use crate::interop::readers::Data;
use crate::interop::tree_record;
use crate::state::State;
use crate::types::shape::Form;

/// torch reads a folder of any name, and gives this one to an archive that has no file name.
const FOLDER: &str = "archive";

/// The storages of an archive, whose keys are their positions.
struct Storages<'a> {
    /// The first blob of each.
    blobs: Vec<Named<'a>>,
    /// The strides by which each lies in the file, unless it is row-major.
    strides: Vec<Option<&'a [usize]>>,
    /// The position of each blob's storage, by the blob's address in the tree.
    positions: HashMap<*const LazyBlob, usize>,
}

impl<'a> Storages<'a> {
    /// Also returns the position of each blob's storage, in the tree's order.
    fn of(state: &'a State) -> (Self, Vec<usize>) {
        let users = state.blobs();
        let (blobs, ties) = flow::distinct(users.clone());
        let mut strides = Vec::from_iter(
            blobs.iter().map(|(_, blob)| blob.strides().filter(|_| blob.is_reordered())),
        );
        let mut positions = HashMap::with_capacity(users.len());
        for ((_, blob), &position) in users.into_iter().zip(&ties) {
            // Tied blobs that disagree on their layout can share only a row-major storage.
            if (blob.shape(), blob.strides()) != (blobs[position].1.shape(), strides[position]) {
                strides[position] = None;
            }
            positions.insert(std::ptr::from_ref(blob), position);
        }
        (Self { blobs, strides, positions }, ties)
    }

    fn position_of(&self, blob: &LazyBlob) -> usize {
        self.positions[&std::ptr::from_ref(blob)]
    }
}

fn row_major(dims: &[usize]) -> Vec<usize> {
    let mut strides = vec![1usize; dims.len()];
    for axis in (1..dims.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(dims[axis].max(1));
    }
    strides
}

/// The blob's values in the order that these dense strides give them in memory.
fn in_memory_order(blob: &LazyBlob, strides: &[usize]) -> Result<LazyBlob> {
    let mut axes = Vec::from_iter(0..strides.len());
    axes.sort_by_key(|&axis| Reverse(strides[axis]));
    let usual = row_major(blob.shape());
    let (dims, steps): (Vec<_>, Vec<_>) =
        axes.iter().map(|&axis| (blob.shape()[axis], usual[axis])).unzip();
    let (width, len) = (blob.dtype().bits() / 8, blob.size());
    Ok(blob.derive(Form::new(blob.dtype(), &dims)?, move |reader| {
        let reordered = Data { reader, len }.reordered(width, &dims, &steps);
        reordered.expect("the same axes in another order reach no further").reader
    }))
}

pub(super) fn write(state: &State, out: &mut Output<'_>, settings: &WriteSettings) -> Result<()> {
    let (storages, ties) = Storages::of(state);
    let pickle = pickler::pickle(state.root(), &storages)?;
    let tree = tree_record::encode(state, &storages.blobs, &ties);
    let forms = storages.blobs.iter().map(|(_, blob)| &blob.form);
    let record = record::encode(state, &pickle, forms.zip(storages.strides.clone()), tree);
    settings.limits.check_index_bytes(pickle.len().max(record.len()))?;

    let mut entries = Vec::with_capacity(4 + storages.blobs.len());
    let mut head = Vec::new();
    let small_entries: [(_, &[u8]); 4] = [
        ("data.pkl", &pickle),
        (record::NAME, &record),
        ("byteorder", b"little"),
        ("version", b"3\n"),
    ];
    for (name, contents) in small_entries {
        let entry = zip::Entry {
            name: format!("{FOLDER}/{name}"),
            offset: head.len(),
            len: contents.len(),
            crc: crc32fast::hash(contents),
        };
        for part in [&entry.header()[..], contents, &entry.trailer()] {
            head.extend_from_slice(part);
        }
        entries.push(entry);
    }

    let mut end = head.len();
    let mut frames = Vec::with_capacity(storages.blobs.len());
    let mut stored = Vec::with_capacity(storages.blobs.len());
    for (key, ((_, blob), strides)) in storages.blobs.iter().zip(&storages.strides).enumerate() {
        let name = format!("{FOLDER}/data/{key}");
        let entry = zip::Entry { name, offset: end, len: blob.size(), crc: 0 };
        let frame = Frame { header: entry.header(), trailer_bytes: entry.trailer().len() };
        end += frame.header.len() + entry.len + frame.trailer_bytes;
        ensure!(end < 1 << 62, Limit, "the blobs overflow a 64-bit size");
        entries.push(entry);
        frames.push(frame);
        stored.push(strides.map(|strides| in_memory_order(blob, strides)).transpose()?);
    }
    let blobs = storages.blobs.iter().zip(&stored);
    let blobs = Vec::from_iter(
        blobs.map(|((name, blob), reordered)| (name.clone(), reordered.as_ref().unwrap_or(blob))),
    );

    // CRCs can be joined, so each thread sums the chunks that it copies.
    let sum = |values: &[u8]| {
        let mut crc = crc32fast::Hasher::new();
        crc.update(values);
        crc
    };
    let mut so_far = crc32fast::Hasher::new();
    out.write_framed(&head, &blobs, &frames, settings, sum, |span, crc, trailer| {
        match span.range.start {
            0 => so_far = crc,
            _ => so_far.combine(&crc),
        }
        if span.is_last() {
            let entry = &mut entries[small_entries.len() + span.blob];
            entry.crc = so_far.clone().finalize();
            trailer.copy_from_slice(&entry.trailer());
        }
    })?;
    out.write_all(&zip::directory(&entries, end)).cannot("write")
}
