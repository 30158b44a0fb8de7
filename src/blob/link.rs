//! How a state or a graph follows the blob that it was given.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::RawBlob;
use crate::base::sync::lock;

/// A copy of a blob's shape, version and memory, which the blob keeps up to date. It outlives the
/// blob, and then stays as the blob last was.
pub(crate) struct Link(Mutex<RawBlob>);

/// A blob's end of its link. It is weak, so a blob that nothing follows shares its memory with nothing.
#[derive(Debug, Default)]
pub(crate) struct Followers(Mutex<Weak<Link>>);

impl Link {
    pub fn now(&self) -> MutexGuard<'_, RawBlob> {
        lock(&self.0)
    }

    pub fn blob_is_gone(self: &Arc<Self>) -> bool {
        Arc::weak_count(self) == 0
    }
}

impl RawBlob {
    /// The same values, shape and version, with no followers.
    pub fn alias(&self) -> Self {
        Self::new(self.form.clone(), self.version, self.memory.alias())
    }

    pub fn link(&self) -> Arc<Link> {
        let mut known = lock(&self.followers.0);
        known.upgrade().unwrap_or_else(|| {
            let link = Arc::new(Link(Mutex::new(self.alias())));
            *known = Arc::downgrade(&link);
            link
        })
    }

    /// The one way to change a blob's shape, version or memory.
    pub fn update(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        if let Some(link) = lock(&self.followers.0).upgrade() {
            *link.now() = self.alias();
        }
    }
}
