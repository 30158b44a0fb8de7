//! A prefix of a bucket of S3, Google Cloud Storage or Azure, as a directory.

mod answers;
mod aws;
mod azure;
mod client;
mod credentials;
mod download;
mod failure;
mod google;
mod profile;
mod services;
mod upload;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use bytes::Bytes;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use crate::backend::liveness::temporary_name;
use crate::backend::{Directory, Input, Upload, WriterLock};
use crate::base::address::Address;
use crate::base::error::{Error, ErrorKind, Result, ensure, err};
use crate::base::hash::random_id;
use client::{Bucket, Reply};
use failure::Failure;
pub(super) use services::Service;
use services::Store;
use upload::ObjectUpload;

pub(super) struct Prefix {
    bucket: Arc<Bucket>,
    /// The address of the bucket alone, as the user spelled it.
    root: Address,
    prefix: String,
}

#[derive(Clone)]
struct Object {
    bucket: Arc<Bucket>,
    key: Key,
    url: PathBuf,
}

impl Prefix {
    pub fn new(service: Service, address: &Address) -> Result<Self> {
        let (authority, prefix) = address.place().split_once('/').unwrap_or((address.place(), ""));
        let scheme = address.scheme();
        let bucket = Bucket::new(service, authority).ok_or_else(|| {
            err!(InvalidInput, "the address is {scheme}://bucket/prefix, with no credentials in it")
        })?;
        let prefix = prefix.trim_end_matches('/').into();
        Ok(Self { bucket: bucket.into(), root: address.at(authority), prefix })
    }

    fn object(&self, name: impl AsRef<Path>) -> Result<Object> {
        let url = self.path_of(name.as_ref());
        let name = name.as_ref().to_string_lossy();
        let key = Key::parse(format!("{}/{}", self.prefix, name.trim_start_matches("./")));
        Ok(Object {
            bucket: self.bucket.clone(),
            key: key.map_err(|cause| err!(InvalidInput, "{cause}").in_file(&url))?,
            url,
        })
    }

    /// On a server that ignores `If-None-Match`, two writers could both win a commit. So each process
    /// tests the server once, by creating one object twice.
    fn expect_conditional_puts(&self) -> Result<()> {
        let known = &self.bucket.client()?.has_conditional_puts;
        if !known.load(Relaxed) {
            let name = temporary_name(random_id());
            let empty = Bytes::new();
            let probe = self.object(&name)?;
            let overwrote = probe.create(&empty).and_then(|_| probe.create(&empty));
            drop(self.remove(&name));
            ensure!(
                !overwrote?,
                Unsupported,
                "the server has no conditional puts (If-None-Match), which a store needs"
            );
            known.store(true, Relaxed);
        }
        Ok(())
    }
}

impl Object {
    /// Starts a request that is safe to repeat, and that sends about this many bytes.
    fn start<T: Send + 'static, F>(
        &self,
        sent: usize,
        request: impl Fn(Store, Key) -> F + Send + 'static,
    ) -> Result<Reply<T>>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let key = self.key.clone();
        let client = self.bucket.client().map_err(|error| error.in_file(&self.url))?;
        client.start(sent, move |store| request(store, key.clone()))
    }

    fn wait<T: Send + 'static>(&self, action: &str, reply: Reply<T>) -> Result<T> {
        reply.wait()?.map_err(|failure| self.explain(action, &failure))
    }

    fn explain(&self, action: &str, failure: &Failure) -> Error {
        self.bucket.explain(action, failure).in_file(&self.url)
    }

    fn request<T: Send + 'static, F>(
        &self,
        action: &str,
        request: impl Fn(Store, Key) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        self.wait(action, self.start(0, request)?)
    }

    fn put(&self, contents: Bytes, mode: PutMode) -> Result<()> {
        let reply = self.start(contents.len(), move |store, key| {
            let contents = contents.clone();
            let mode = mode.clone();
            async move { store.put_opts(&key, contents.into(), mode.into()).await.map(drop) }
        })?;
        self.wait("write", reply)
    }

    fn head(&self) -> Result<ObjectMeta> {
        self.request("open", |store, key| async move { store.head(&key).await })
    }

    fn create(&self, contents: &Bytes) -> Result<bool> {
        match self.put(contents.clone(), PutMode::Create) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            other => other.map(|_| true),
        }
    }
}

impl Directory for Prefix {
    fn path_of(&self, name: &Path) -> PathBuf {
        let parts = [self.root.place(), &self.prefix, &name.to_string_lossy()];
        let parts = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty()));
        self.root.at(parts.join("/")).to_string().into()
    }

    fn open(&self, name: &Path) -> Result<Input> {
        download::open(self.object(name)?)
    }

    fn replace(&self, name: &Path, _: bool) -> Result<Box<dyn Upload>> {
        Ok(Box::new(ObjectUpload::new(self.object(name)?)))
    }

    fn create(&self, name: &str) -> Result<Box<dyn Upload>> {
        self.expect_conditional_puts()?;
        self.replace(name.as_ref(), true)
    }

    fn publish(&self, name: &str, contents: &[u8]) -> Result<bool> {
        self.expect_conditional_puts().map_err(|error| error.in_file(self.path_of("".as_ref())))?;
        self.object(name)?.create(&Bytes::copy_from_slice(contents))
    }

    fn list(&self) -> Result<Vec<String>> {
        let folder = self.object("")?;
        let found = folder.request("list", |store, key| async move {
            store.list_with_delimiter(Some(&key)).await
        })?;
        let keys =
            found.objects.iter().map(|object| &object.location).chain(&found.common_prefixes);
        // The services' consoles mark a folder with an empty object that has the folder's own name.
        Ok(keys
            .filter(|key| **key != folder.key)
            .filter_map(|key| key.filename().map(str::to_owned))
            .collect())
    }

    fn remove(&self, name: &str) -> Result<()> {
        match self
            .object(name)?
            .request("remove", |store, key| async move { store.delete(&key).await })
        {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    /// An object is durable before a bucket shows it, so there is nothing to wait for.
    fn sync(&self) -> Result<()> {
        Ok(())
    }

    /// A prefix needs no making.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    fn for_saving(self: Arc<Self>) -> Arc<dyn Directory> {
        self
    }

    fn new_id(&self) -> u64 {
        random_id()
    }

    fn writer_lock(&self, _: &str, _: u64) -> WriterLock {
        WriterLock::Unknown
    }

    fn modified(&self, name: &str) -> Result<Option<SystemTime>> {
        match self.object(name)?.head() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => Ok(Some(found?.last_modified.into())),
        }
    }

    fn its_time(&self) -> Result<SystemTime> {
        let name = temporary_name(random_id());
        let probe = self.object(&name)?;
        let found = probe.create(&Bytes::new()).and_then(|_| probe.head());
        drop(self.remove(&name));
        Ok(found?.last_modified.into())
    }

    fn is_local(&self) -> bool {
        false
    }
}
