//! Having the system supply new memory, in whichever size of page is the cheaper today.
//!
//! A huge page that is at hand costs a tenth of its small pages. One that the kernel must first
//! assemble, or that a virtual machine has handed back to its host, costs five times as much as they
//! do. Only the clock tells the two kinds apart.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use memmap2::MmapMut;

/// Mappings that nothing has touched yet, by address.
#[derive(Default)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) struct NewPages {
    maps: BTreeMap<usize, Arc<MmapMut>>,
    /// The nanoseconds that huge pages have lately cost beyond what small ones would have.
    overpaid: AtomicU64,
    gave_up: OnceLock<()>,
}

impl NewPages {
    pub(super) fn add(&mut self, map: Arc<MmapMut>) {
        self.maps.insert(map.as_ptr().addr(), map);
    }

    pub(super) fn len(&self) -> usize {
        self.maps.values().map(|map| map.len()).sum()
    }

    /// The mapping that these bytes lie in, and their offset there.
    fn find(&self, bytes: &[u8]) -> Option<(&MmapMut, usize)> {
        let address = bytes.as_ptr().addr();
        let (start, map) = self.maps.range(..=address).next_back()?;
        (address - start + bytes.len() <= map.len()).then_some((map, address - start))
    }

    pub fn contains(&self, bytes: &[u8]) -> bool {
        self.find(bytes).is_some()
    }

    /// Call this just before writing `bytes`, so that their zeroing is still in this core's cache.
    /// It is all advice: if the kernel refuses it, the writes fault.
    #[cfg(target_os = "linux")]
    pub fn supply(&self, bytes: &[u8]) {
        use std::sync::atomic::Ordering::Relaxed;

        use memmap2::Advice;

        /// Fewer pages than these are not worth a system call.
        const SMALLEST: usize = 32 << 10;
        /// Small pages come at about 2 GB/s.
        const BYTES_IN_A_NANOSECOND: u64 = 2;
        /// Two or three slow pages may be chance.
        const MOST_OVERPAID: u64 = 8_000_000;

        let Some((map, offset)) = self.find(bytes).filter(|_| bytes.len() >= SMALLEST) else {
            return;
        };
        let began = thread_nanoseconds();
        drop(map.advise_range(Advice::PopulateWrite, offset, bytes.len()));
        let cost = thread_nanoseconds() - began;
        let usual = bytes.len() as u64 / BYTES_IN_A_NANOSECOND;
        let settle = |overpaid: u64| Some((overpaid + cost).saturating_sub(usual));
        if self.overpaid.fetch_update(Relaxed, Relaxed, settle).is_ok_and(|it| it > MOST_OVERPAID) {
            let use_small = |map: &Arc<MmapMut>| drop(map.advise(Advice::NoHugePage));
            self.gave_up.get_or_init(|| self.maps.values().for_each(use_small));
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn supply(&self, _: &[u8]) {}
}

/// This thread's processor time. The wall clock would also count the turns of other threads.
#[cfg(target_os = "linux")]
fn thread_nanoseconds() -> u64 {
    // As with the size of a page, rustix's form of this call crashes under Valgrind.
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
