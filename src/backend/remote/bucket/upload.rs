//! Writing an object: in one request if it is small, and otherwise in parts, several at a time.

use std::collections::VecDeque;
use std::io::{self, Write};

use bytes::{Bytes, BytesMut};
use object_store::multipart::PartId;
use object_store::{Attribute, Attributes, GetOptions, MultipartId, ObjectStore, PutMode};

use super::client::Reply;
use super::{Object, Service};
use crate::backend::Upload;
use crate::base::error::{Result, ensure};
use crate::base::hash::random_id;

const MIB: usize = 1 << 20;
const MOST_PARTS: usize = 10_000;
const SMALLEST_PART: usize = 8 * MIB;
/// Azure's limit for a block, which is the lowest of the services' limits.
const LARGEST_PART: usize = 4000 * MIB;
/// Cloudflare R2 takes only parts of one size, so this many parts are equal. Their size is chosen so
/// that the expected bytes fill four fifths of them.
const EQUAL_PARTS: usize = 5000;
const MOST_IN_FLIGHT: usize = 16;
const BYTES_IN_FLIGHT: usize = 512 * MIB;
/// Each upload puts a random *mark* in its object's metadata, under this name. When a reply is lost,
/// the mark shows whether the object under the key is this upload's.
const MARK: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("parablob-upload"));

/// The size of the part with this number. After the equal parts, the size doubles every 500 parts, so
/// that an object of 5 TiB fits even if nothing was expected.
fn part_bytes(expected: usize, part: usize) -> usize {
    let equal = (expected / (EQUAL_PARTS / 5 * 4)).next_multiple_of(MIB);
    let doublings = part.checked_sub(EQUAL_PARTS).map_or(0, |past| 1 + past / 500);
    (equal.clamp(SMALLEST_PART, LARGEST_PART) << doublings).min(LARGEST_PART)
}

pub(super) struct ObjectUpload {
    object: Object,
    expected: usize,
    /// The part that is being filled.
    buffer: BytesMut,
    /// Set from the first part until the upload is completed.
    id: Option<MultipartId>,
    mark: String,
    done: Vec<PartId>,
    /// Each with its bytes, whose memory a later part takes over.
    in_flight: VecDeque<(Reply<PartId>, Bytes)>,
}

impl ObjectUpload {
    pub fn new(object: Object) -> Self {
        Self {
            object,
            expected: 0,
            buffer: BytesMut::new(),
            id: None,
            mark: format!("{:016x}", random_id()),
            done: Vec::new(),
            in_flight: VecDeque::new(),
        }
    }

    fn parts(&self) -> usize {
        self.done.len() + self.in_flight.len()
    }

    fn part_bytes(&self) -> usize {
        part_bytes(self.expected, self.parts())
    }

    /// Waits until no more than this many parts are in flight. Returns the memory of one that has arrived.
    fn wait_until(&mut self, in_flight: usize) -> Result<Option<BytesMut>> {
        let mut freed = None;
        while self.in_flight.len() > in_flight {
            let (reply, bytes) = self.in_flight.pop_front().expect("there is one");
            self.done.push(self.object.wait("write", reply)?);
            freed = bytes.try_into_mut().ok();
        }
        Ok(freed)
    }

    fn begin(&self) -> Result<MultipartId> {
        // Azure takes no attributes here, and needs no mark: its last request can be repeated.
        let mark =
            (self.object.bucket.service != Service::Azure).then(|| (MARK, self.mark.clone()));
        let attributes = Attributes::from_iter(mark);
        self.object.request("write", move |store, key| {
            let options = attributes.clone().into();
            async move { store.create_multipart_opts(&key, options).await }
        })
    }

    fn send_part(&mut self) -> Result<()> {
        let number = self.parts();
        ensure!(number < MOST_PARTS, Limit, "the object needs more than {MOST_PARTS} parts");
        let id = self.id.clone().map_or_else(|| self.begin(), Ok)?;
        self.id = Some(id.clone());
        let most_in_flight = (BYTES_IN_FLIGHT / self.part_bytes()).clamp(1, MOST_IN_FLIGHT);
        let mut next_buffer = self.wait_until(most_in_flight - 1)?.unwrap_or_default();
        next_buffer.clear();
        let part = std::mem::replace(&mut self.buffer, next_buffer).freeze();
        let kept = part.clone();
        let reply = self.object.start(part.len(), move |store, key| {
            let id = id.clone();
            let part = part.clone();
            async move { store.put_part(&key, &id, number, part.into()).await }
        })?;
        self.in_flight.push_back((reply, kept));
        Ok(())
    }

    fn complete(&mut self) -> Result<()> {
        self.finish()?;
        let Some(id) = self.id.clone() else {
            return self.object.put(std::mem::take(&mut self.buffer).freeze(), PutMode::Overwrite);
        };
        let parts = self.done.clone();
        let completed = self.object.request("write", move |store, key| {
            let id = id.clone();
            let parts = parts.clone();
            async move { store.complete_multipart(&key, &id, parts).await }
        });
        match completed {
            // If the first try's reply was lost, the second finds no such upload.
            Err(error) if !self.has_arrived() => return Err(error),
            _ => self.id = None,
        }
        Ok(())
    }

    /// Whether the object under the key is this upload's. An older one may have the same size, so
    /// only the mark is proof.
    fn has_arrived(&self) -> bool {
        let attributes = self.object.request("open", |store, key| async move {
            let options = GetOptions { head: true, ..Default::default() };
            Ok(store.get_opts(&key, options).await?.attributes)
        });
        attributes.is_ok_and(|found| found.get(&MARK).is_some_and(|mark| **mark == self.mark))
    }
}

impl Write for ObjectUpload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == self.part_bytes() {
            self.send_part().map_err(io::Error::other)?;
            self.buffer.reserve(self.part_bytes());
        }
        let taken = bytes.len().min(self.part_bytes() - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for ObjectUpload {
    fn expect(&mut self, bytes: &dyn Fn() -> usize) {
        self.expected = bytes();
    }

    fn finish(&mut self) -> Result<()> {
        if self.id.is_some() && !self.buffer.is_empty() {
            self.send_part()?;
        }
        if self.id.is_some() {
            self.buffer = BytesMut::new();
        }
        self.wait_until(0).map(drop)
    }

    fn commit(&mut self) -> Result<()> {
        self.complete().map_err(|error| error.in_file(&self.object.url))
    }
}

impl Drop for ObjectUpload {
    fn drop(&mut self) {
        // A part that arrives after the abort would be kept, and paid for.
        for (reply, _) in self.in_flight.drain(..) {
            // Once the waits are cancelled, each of the others would only add to the delay.
            if reply.wait().is_err() {
                break;
            }
        }
        if let Some(id) = self.id.take() {
            let abort = self.object.start(0, move |store, key| {
                let id = id.clone();
                async move { store.abort_multipart(&key, &id).await }
            });
            drop(abort.and_then(|reply| reply.detached().wait()));
        }
    }
}

#[cfg(test)]
#[test]
fn parts_are_equal_well_past_the_expected_size_and_hold_the_largest_object() {
    for expected in [0, 1, 30 << 30, 100 << 30, 1 << 40, 5 << 40, usize::MAX] {
        let sizes: Vec<_> = (0..MOST_PARTS).map(|part| part_bytes(expected, part)).collect();
        assert!(sizes.iter().all(|size| (5 << 20..5 << 30).contains(size)));
        assert!(sizes.iter().sum::<usize>() > 5 << 40);
        let equal: usize = sizes.iter().take_while(|&&size| size == sizes[0]).sum();
        assert!(equal >= expected.min(5 << 40) / 10 * 12, "{expected}");
    }
}
