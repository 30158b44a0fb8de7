//! Having the system supply new memory, in whichever size of page is the cheaper today.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use memmap2::MmapMut;

use super::host::HUGE_PAGE;

/// Watches work that takes huge pages, of our own or for the page cache.
///
/// One that is at hand costs a tenth of its small pages. One that the kernel must first assemble,
/// or that a virtual machine has handed back to its host, costs five times as much as they do. Only
/// the clock tells them apart.
#[derive(Default)]
pub(crate) struct HugePageWatch {
    slow_turns: AtomicUsize,
}

impl HugePageWatch {
    /// More than the small pages of a huge one take.
    const SLOW: Duration = Duration::from_micros(1500);

    pub fn time<T>(&self, bytes: usize, work: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let result = work();
        if began.elapsed() > Self::SLOW * bytes.div_ceil(HUGE_PAGE) as u32 {
            self.slow_turns.fetch_add(1, Relaxed);
        }
        result
    }

    /// A single slow turn may be the scheduler's doing.
    pub fn are_dear(&self) -> bool {
        self.slow_turns.load(Relaxed) > 1
    }
}

/// Mappings that nothing has touched yet, by address.
#[derive(Default)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) struct NewPages {
    maps: BTreeMap<usize, Arc<MmapMut>>,
    watch: HugePageWatch,
    gave_up: OnceLock<()>,
}

impl NewPages {
    pub(super) fn add(&mut self, map: Arc<MmapMut>) {
        self.maps.insert(map.as_ptr().addr(), map);
    }

    pub(super) fn len(&self) -> usize {
        self.maps.values().map(|map| map.len()).sum()
    }

    /// Call this just before writing `bytes`, so that their zeroing is still in this core's cache.
    /// It is all advice: if the kernel refuses it, the writes fault.
    #[cfg(target_os = "linux")]
    pub fn supply(&self, bytes: &[u8]) {
        use memmap2::Advice;

        /// Fewer pages than these are not worth a system call.
        const SMALLEST: usize = 32 << 10;

        let address = bytes.as_ptr().addr();
        let Some((start, map)) = self.maps.range(..=address).next_back() else { return };
        let (offset, len) = (address - start, bytes.len());
        if len < SMALLEST || offset + len > map.len() {
            return;
        }
        drop(self.watch.time(len, || map.advise_range(Advice::PopulateWrite, offset, len)));
        if self.watch.are_dear() {
            let use_small = |map: &Arc<MmapMut>| drop(map.advise(Advice::NoHugePage));
            self.gave_up.get_or_init(|| self.maps.values().for_each(use_small));
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn supply(&self, _: &[u8]) {}
}
