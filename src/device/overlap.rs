//! Downloads that go on after the call that started their save has returned.

use std::sync::{Arc, Condvar, Mutex};

use super::{Event, Stream};
use crate::base::error::Result;
use crate::base::sync::{PerProcess, lock, wait_while};

static UNFINISHED: PerProcess<Vec<Arc<Fence>>> = PerProcess::new();

#[derive(Default)]
struct Fence {
    /// The end of the copies on each GPU, once all of them have been queued.
    ends: Mutex<Option<Arc<[Event]>>>,
    is_queued: Condvar,
}

/// Holds back [`Stream::wait_for_saves`] until the copies are queued. Drop it once they have ended.
pub(crate) struct Overlap(Arc<Fence>);

impl Overlap {
    pub fn begin() -> Self {
        let fence = Arc::<Fence>::default();
        UNFINISHED.lock().push(fence.clone());
        Self(fence)
    }

    pub fn set_queued(&self, ends: Arc<[Event]>) {
        *lock(&self.0.ends) = Some(ends);
        self.0.is_queued.notify_all();
    }
}

impl Drop for Overlap {
    fn drop(&mut self) {
        self.set_queued(Arc::new([]));
        UNFINISHED.lock().retain(|fence| !Arc::ptr_eq(fence, &self.0));
    }
}

impl Stream {
    /// Makes the later work of this stream wait until every background save has downloaded the
    /// blobs that were [promised to stay steady](crate::LazyBlob::steady) on its GPU.
    ///
    /// The caller waits only until those copies have been queued, and not for the copies.
    pub fn wait_for_saves(&self) -> Result<()> {
        let unfinished = UNFINISHED.lock().clone();
        for fence in unfinished {
            let ends =
                wait_while(&fence.is_queued, lock(&fence.ends), |ends| ends.is_none()).clone();
            for end in ends.iter().flat_map(|ends| ends.iter()) {
                if end.stream.context() == self.context() {
                    self.wait(end)?;
                }
            }
        }
        Ok(())
    }
}
