//! Files on web servers and on the Hugging Face Hub. They are only read.

mod file;
mod hub;
mod hub_settings;
mod link;
mod request;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use percent_encoding::percent_decode_str;

use crate::backend::{Directory, Input, Upload, WriterLock};
use crate::base::address::Address;
use crate::base::error::{Error, Result, err};
use file::Route;
use link::Link;
use request::Resource;

/// The half of a `Directory` that reads.
trait Readable: Send + Sync + 'static {
    fn path_of(&self, name: &Path) -> PathBuf;
    fn open(&self, name: &Path) -> Result<Input>;
    fn list(&self) -> Result<Vec<String>>;
    fn subfolder(&self, name: &str) -> Arc<dyn Directory>;
}

pub(super) fn hub_folder(address: &str) -> Result<Arc<dyn Directory>> {
    Ok(Arc::new(ReadOnly(hub::Folder::new(address)?)))
}

/// The folder of the file at an address, and its name there.
pub(in crate::backend) fn site(address: &Address) -> Result<(Arc<dyn Directory>, PathBuf)> {
    let url = Link::new(address).map_err(|error| error.in_file(address.to_string()))?;
    let last = url.path().rsplit('/').next().unwrap_or("");
    let name = PathBuf::from(&*percent_decode_str(last).decode_utf8_lossy());
    if let Some(folder) = hub::Folder::of_link(&url) {
        return Ok((Arc::new(ReadOnly(folder)), name));
    }
    Ok((Arc::new(ReadOnly(Site { url, name: name.clone() })), name))
}

/// The folder of one file. The files beside it get the same query, which may be what grants access.
struct Site {
    url: Link,
    name: PathBuf,
}

impl Site {
    fn url(&self, name: &Path) -> Link {
        if name == self.name {
            return self.url.clone();
        }
        self.url.parent().with_segments(name.to_string_lossy().split('/'))
    }
}

impl Readable for Site {
    fn path_of(&self, name: &Path) -> PathBuf {
        self.url(name).shown()
    }

    fn open(&self, name: &Path) -> Result<Input> {
        file::open(Route::new(Resource::new(self.url(name), self.path_of(name))))
    }

    fn list(&self) -> Result<Vec<String>> {
        Err(err!(Unsupported, "a web server cannot list a folder; name a file")
            .in_file(self.path_of("".as_ref())))
    }

    fn subfolder(&self, name: &str) -> Arc<dyn Directory> {
        let url = self.url(&PathBuf::from(format!("{name}/_")));
        Arc::new(ReadOnly(Self { url, name: "_".into() }))
    }
}

struct ReadOnly<T>(T);

impl<T: Readable> ReadOnly<T> {
    fn refusal(&self) -> Error {
        err!(Unsupported, "parablob only reads from such an address")
            .in_file(self.0.path_of("".as_ref()))
    }
}

impl<T: Readable> Directory for ReadOnly<T> {
    fn path_of(&self, name: &Path) -> PathBuf {
        self.0.path_of(name)
    }

    fn open(&self, name: &Path) -> Result<Input> {
        self.0.open(name)
    }

    fn list(&self) -> Result<Vec<String>> {
        self.0.list()
    }

    fn subfolder(&self, name: &str) -> Result<Arc<dyn Directory>> {
        Ok(self.0.subfolder(name))
    }

    fn for_saving(self: Arc<Self>) -> Arc<dyn Directory> {
        self
    }

    fn new_id(&self) -> u64 {
        crate::base::hash::random_id()
    }

    fn replace(&self, _: &Path, _: bool) -> Result<Box<dyn Upload>> {
        Err(self.refusal())
    }

    fn create(&self, _: &str) -> Result<Box<dyn Upload>> {
        Err(self.refusal())
    }

    fn publish(&self, _: &str, _: &[u8]) -> Result<bool> {
        Err(self.refusal())
    }

    fn remove(&self, _: &str) -> Result<()> {
        Err(self.refusal())
    }

    fn sync(&self) -> Result<()> {
        Ok(())
    }

    fn prepare(&self) -> Result<()> {
        Err(self.refusal())
    }

    fn writer_lock(&self, _: &str, _: u64) -> WriterLock {
        WriterLock::Unknown
    }

    fn modified(&self, _: &str) -> Result<Option<SystemTime>> {
        Err(self.refusal())
    }

    fn its_time(&self) -> Result<SystemTime> {
        Err(self.refusal())
    }

    fn is_local(&self) -> bool {
        false
    }
}
