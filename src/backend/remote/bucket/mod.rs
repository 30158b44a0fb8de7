//! A prefix of a bucket of S3, Google Cloud Storage or Azure, as a directory.

mod answers;
mod client;
mod failure;
mod profile;
mod services;
mod upload;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use bytes::Bytes;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use crate::backend::liveness::temporary_name;
use crate::backend::{Directory, Input, ReadFile, Upload, WriterLock};
use crate::base::error::{ErrorKind, Result, ensure, err};
use crate::base::hash::random_id;
use client::{Bucket, Reply};
pub(super) use services::Service;
use services::Store;
use upload::ObjectUpload;

pub(super) struct Prefix {
    bucket: Arc<Bucket>,
    prefix: String,
}

#[derive(Clone)]
struct Object {
    bucket: Arc<Bucket>,
    key: Key,
    url: PathBuf,
}

impl Prefix {
    /// `location` is `bucket/prefix`.
    pub fn new(service: Service, location: &str) -> Result<Self> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let is_name = !bucket.is_empty()
            && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        ensure!(
            is_name,
            InvalidInput,
            "the address is {}://bucket/prefix, with no credentials in it",
            service.scheme()
        );
        Ok(Self {
            bucket: Arc::new(Bucket::new(service, bucket)),
            prefix: prefix.trim_end_matches('/').into(),
        })
    }

    fn object(&self, name: impl AsRef<Path>) -> Result<Object> {
        let url = self.locate(name.as_ref());
        let name = name.as_ref().to_string_lossy();
        let key = Key::parse(format!("{}/{}", self.prefix, name.trim_start_matches("./")));
        Ok(Object {
            bucket: self.bucket.clone(),
            key: key.map_err(|cause| err!(InvalidInput, "{cause}").in_file(&url))?,
            url,
        })
    }

    /// A server that ignores `If-None-Match` would let two writers both win, so it is tried once.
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
        reply.wait()?.map_err(|failure| self.bucket.explain(action, &failure).in_file(&self.url))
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

    fn open(&self) -> Result<Input> {
        let ObjectMeta { size, e_tag, .. } = self.head()?;
        Ok(Input::new(
            Box::new(OpenObject { object: self.clone(), e_tag }),
            size as usize,
            self.url.clone(),
        ))
    }

    fn create(&self, contents: &Bytes) -> Result<bool> {
        match self.put(contents.clone(), PutMode::Create) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            other => other.map(|_| true),
        }
    }
}

struct OpenObject {
    object: Object,
    /// Every read is of the version that was opened.
    e_tag: Option<String>,
}

impl ReadFile for OpenObject {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> io::Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        let range = offset as u64..(offset + to.len()) as u64;
        let e_tag = self.e_tag.clone();
        let bytes = self.object.request("read", move |store, key| {
            let options = GetOptions {
                if_match: e_tag.clone(),
                range: Some(range.clone().into()),
                ..Default::default()
            };
            async move {
                let reply = store.get_opts(&key, options).await;
                // Azure gives this answer for an object that was deleted, too.
                if matches!(reply, Err(object_store::Error::Precondition { .. })) {
                    store.head(&key).await?;
                }
                reply?.bytes().await
            }
        });
        io::Read::read_exact(&mut &bytes.map_err(io::Error::other)?[..], to)
    }

    fn read_ahead(&self) -> usize {
        1 << 20
    }
}

impl Directory for Prefix {
    fn locate(&self, name: &Path) -> PathBuf {
        let parts = [&self.bucket.name, &self.prefix, &*name.to_string_lossy()].map(str::to_owned);
        format!(
            "{}://{}",
            self.bucket.service.scheme(),
            parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
        )
        .into()
    }

    fn open(&self, name: &Path) -> Result<Input> {
        self.object(name)?.open()
    }

    fn replace(&self, name: &Path, _: bool) -> Result<Box<dyn Upload>> {
        Ok(Box::new(ObjectUpload::new(self.object(name)?)))
    }

    fn create(&self, name: &str) -> Result<Box<dyn Upload>> {
        self.expect_conditional_puts()?;
        self.replace(name.as_ref(), true)
    }

    fn publish(&self, name: &str, contents: &[u8]) -> Result<bool> {
        self.expect_conditional_puts().map_err(|error| error.in_file(self.locate("".as_ref())))?;
        self.object(name)?.create(&Bytes::copy_from_slice(contents))
    }

    fn list(&self) -> Result<Vec<String>> {
        let found = self.object("")?.request("list", |store, key| async move {
            store.list_with_delimiter(Some(&key)).await
        })?;
        let keys =
            found.objects.iter().map(|object| &object.location).chain(&found.common_prefixes);
        Ok(keys.filter_map(|key| key.filename().map(str::to_owned)).collect())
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

    /// What a bucket shows is durable.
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
