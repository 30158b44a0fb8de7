//! Writing an object: in one request if it is small, and otherwise in parts, several at a time.

use std::collections::VecDeque;
use std::io::{self, Write};

use bytes::Bytes;
use object_store::multipart::{MultipartStore, PartId};
use object_store::{MultipartId, ObjectStoreExt};

use super::Object;
use super::client::Reply;
use crate::backend::Upload;
use crate::base::error::{Result, ensure};

const MOST_PARTS: usize = 10_000;
const IN_FLIGHT: usize = 8;

/// The size is not known in advance, so parts double after every thousand. S3's 10,000 parts of
/// 5 MiB to 5 GiB then hold 8 TiB.
fn part_bytes(part: usize) -> usize {
    8 << 20 << (part / 1000)
}

pub(super) struct ObjectUpload {
    object: Object,
    buffer: Vec<u8>,
    /// Set from the first part until the upload is completed.
    id: Option<MultipartId>,
    done: Vec<PartId>,
    in_flight: VecDeque<Reply<PartId>>,
    len: usize,
    /// The last bytes sent, by which the object can be recognised.
    tail: Vec<u8>,
}

impl ObjectUpload {
    pub fn new(object: Object) -> Self {
        Self {
            object,
            buffer: Vec::new(),
            id: None,
            done: Vec::new(),
            in_flight: VecDeque::new(),
            len: 0,
            tail: Vec::new(),
        }
    }

    fn parts(&self) -> usize {
        self.done.len() + self.in_flight.len()
    }

    fn wait_until(&mut self, in_flight: usize) -> Result<()> {
        while self.in_flight.len() > in_flight {
            let reply = self.in_flight.pop_front().expect("there is one");
            self.done
                .push(reply.wait().map_err(|error| self.object.bucket.failure("write", error))?);
        }
        Ok(())
    }

    fn send_part(&mut self) -> Result<()> {
        let Object { bucket, key, .. } = self.object.clone();
        let number = self.parts();
        ensure!(number < MOST_PARTS, Limit, "the object needs more than {MOST_PARTS} parts");
        let id = match &self.id {
            Some(id) => id.clone(),
            None => {
                self.id
                    .insert(self.object.request("write", |s3, key| async move {
                        s3.create_multipart(&key).await
                    })?)
                    .clone()
            }
        };
        self.wait_until(IN_FLIGHT - 1)?;
        let part = Bytes::from(std::mem::take(&mut self.buffer));
        (self.len, self.tail) =
            (self.len + part.len(), part[part.len().saturating_sub(4096)..].to_vec());
        self.in_flight.push_back(
            bucket
                .client()?
                .start(|s3| async move { s3.put_part(&key, &id, number, part.into()).await }),
        );
        Ok(())
    }

    fn complete(&mut self) -> Result<()> {
        self.finish()?;
        let Some(id) = &self.id else {
            let contents = Bytes::from(std::mem::take(&mut self.buffer));
            return self.object.request("write", |s3, key| {
                let contents = contents.clone();
                async move { s3.put(&key, contents.into()).await.map(drop) }
            });
        };
        let completed = self.object.request("write", |s3, key| {
            let id = id.clone();
            let parts = self.done.clone();
            async move { s3.complete_multipart(&key, &id, parts).await }
        });
        match completed {
            // If the first try's reply was lost, the second finds no such upload.
            Err(error) if !(error.kind() == crate::ErrorKind::NotFound && self.has_arrived()) => {
                return Err(error);
            }
            _ => self.id = None,
        }
        Ok(())
    }

    fn has_arrived(&self) -> bool {
        let tail = self
            .object
            .open()
            .ok()
            .filter(|input| input.len() == self.len)
            .map(|input| input.read_vec(self.len - self.tail.len(), self.tail.len()));
        tail.is_some_and(|tail| tail.is_ok_and(|tail| tail == self.tail))
    }
}

impl Write for ObjectUpload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == part_bytes(self.parts()) {
            self.send_part().map_err(io::Error::other)?;
            self.buffer.reserve(part_bytes(self.parts()));
        }
        self.buffer.write(&bytes[..bytes.len().min(part_bytes(self.parts()) - self.buffer.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Upload for ObjectUpload {
    fn finish(&mut self) -> Result<()> {
        if self.id.is_some() && !self.buffer.is_empty() {
            self.send_part()?;
        }
        self.wait_until(0)
    }

    fn commit(&mut self) -> Result<()> {
        self.complete().map_err(|error| error.in_file(&self.object.url))
    }
}

impl Drop for ObjectUpload {
    fn drop(&mut self) {
        // A part that arrives after the abort would be kept, and paid for.
        self.in_flight.drain(..).for_each(|reply| drop(reply.wait()));
        if let Some(id) = &self.id {
            drop(self.object.request("abort the upload", |s3, key| {
                let id = id.clone();
                async move { s3.abort_multipart(&key, &id).await }
            }));
        }
    }
}

#[cfg(test)]
#[test]
fn parts_stay_within_the_limits_of_s3_and_hold_its_largest_object() {
    let sizes = || (0..MOST_PARTS).map(part_bytes);
    assert!(
        sizes().all(|size| (5 << 20..=5 << 30).contains(&size)) && sizes().sum::<usize>() > 5 << 40
    );
}
