//! Reading an object by ranges, all of the version that was opened.

use std::future::poll_fn;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt};

use super::Object;
use crate::backend::remote::read_ahead::{self, RemoteFile};
use crate::backend::{Input, ReadFile};
use crate::base::error::{Result, ensure};
use crate::base::sync::lock;

/// Every format is opened by several small reads of its first and last bytes, so those are kept.
const HEAD_BYTES: usize = 8 << 10;
const TAIL_BYTES: usize = 32 << 10;

struct OpenObject {
    object: Object,
    len: usize,
    e_tag: Option<String>,
    head: Bytes,
    /// Fetched by the first read that lies in it.
    tail: OnceLock<Vec<u8>>,
}

/// One request gives the object's size, its version and its first bytes.
pub(super) fn open(object: Object) -> Result<Input> {
    let reply = object.start(0, |store, key| async move {
        let options =
            GetOptions { range: Some((0..HEAD_BYTES as u64).into()), ..Default::default() };
        let found = store.get_opts(&key, options).await?;
        Ok((found.meta.clone(), found.bytes().await?))
    })?;
    let (meta, head) = match reply.wait()? {
        Ok(found) => found,
        // An empty object has no range at all.
        Err(failure) if failure.status() == Some(416) => (object.head()?, Bytes::new()),
        Err(failure) => return Err(object.explain("open", &failure)),
    };
    let len = meta.size as usize;
    let shown = object.url.clone();
    let file = OpenObject { object, len, e_tag: meta.e_tag, head, tail: OnceLock::new() };
    Ok(read_ahead::open(file, len, shown))
}

impl OpenObject {
    fn fetch(&self, range: Range<usize>, mut buffer: Vec<u8>) -> Result<Vec<u8>> {
        let len = range.len();
        buffer.clear();
        buffer.reserve_exact(len);
        let buffer = Arc::new(Mutex::new(buffer));
        let e_tag = self.e_tag.clone();
        let bytes = self.object.request("read", move |store, key| {
            // A try that was cut off has left its bytes. One at least is asked for, as a range must.
            let received = lock(&buffer).len().min(len.saturating_sub(1));
            lock(&buffer).truncate(received);
            let options = GetOptions {
                if_match: e_tag.clone(),
                range: Some(((range.start + received) as u64..range.end as u64).into()),
                ..Default::default()
            };
            let buffer = buffer.clone();
            async move {
                let reply = store.get_opts(&key, options).await;
                // Azure says that the condition failed when the object was deleted, too. Asking
                // for the object alone tells the two apart.
                if matches!(reply, Err(object_store::Error::Precondition { .. })) {
                    store.head(&key).await?;
                }
                let mut body = reply?.into_stream();
                while let Some(bytes) = poll_fn(|context| body.as_mut().poll_next(context)).await {
                    lock(&buffer).extend_from_slice(&bytes?);
                }
                Ok(std::mem::take(&mut *lock(&buffer)))
            }
        })?;
        ensure!(
            bytes.len() == len,
            Io,
            "cannot read: the server sent {} bytes of {len}",
            bytes.len()
        );
        Ok(bytes)
    }

    fn tail(&self, start: usize) -> Result<&[u8]> {
        if let Some(tail) = self.tail.get() {
            return Ok(tail);
        }
        let tail = self.fetch(start..self.len, Vec::new())?;
        Ok(self.tail.get_or_init(|| tail))
    }
}

impl ReadFile for OpenObject {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        let range = offset..offset + to.len();
        if let Some(mut bytes) = self.head.get(range.clone()) {
            return bytes.read_exact(to);
        }
        let tail_start = self.len.saturating_sub(TAIL_BYTES);
        if offset >= tail_start {
            let tail = self.tail(tail_start).map_err(io::Error::other)?;
            return tail.get(offset - tail_start..).unwrap_or_default().read_exact(to);
        }
        to.copy_from_slice(&self.read_into_buffer(range, Vec::new())?);
        Ok(())
    }

    fn read_ahead(&self) -> usize {
        1 << 20
    }
}

impl RemoteFile for OpenObject {
    fn read_into_buffer(&self, range: Range<usize>, buffer: Vec<u8>) -> io::Result<Vec<u8>> {
        self.fetch(range, buffer).map_err(io::Error::other)
    }
}
