//! Copying large runs of bytes.

use super::cores::{BYTES_PER_THREAD, threads_for};
use super::parallel::for_all;

/// `copy_from_slice`, on several threads when the slices are large.
pub(crate) fn copy_bytes(to: &mut [u8], from: &[u8]) {
    copy_bytes_on(0, to, from);
}

pub(crate) fn copy_bytes_on(threads: usize, to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    if to.len() < 2 * BYTES_PER_THREAD {
        return to.copy_from_slice(from);
    }
    copy_all(threads, vec![(to, from)]);
}

/// Copies each pair, on as many threads as all of them together are worth.
pub(crate) fn copy_all(threads: usize, pairs: Vec<(&mut [u8], &[u8])>) {
    let threads = threads_for(threads, pairs.iter().map(|(to, _)| to.len()).sum());
    let parts = pairs
        .into_iter()
        .flat_map(|(to, from)| to.chunks_mut(BYTES_PER_THREAD).zip(from.chunks(BYTES_PER_THREAD)));
    for_all(threads, parts, |(to, from)| match to.len() {
        ..0x1_0000 => to.copy_from_slice(from),
        _ => copy_past_cache(to, from),
    });
}

/// `copy_from_slice` for data that is far larger than the caches. Stores that bypass them do not
/// first read the memory that they replace, which saves a third of the traffic.
pub(crate) fn copy_past_cache(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx") {
        use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
        #[target_feature(enable = "avx")]
        fn stream(to: &mut [__m256i], from: &[[u8; 32]]) {
            for (to, from) in to.iter_mut().zip(from) {
                // SAFETY: both are references to 32 bytes, and `to` is aligned. Nothing touches
                // it again before the fence.
                unsafe { _mm256_stream_si256(to, _mm256_loadu_si256(from.as_ptr().cast())) };
            }
            // SAFETY: every x86-64 processor has it. Only older compilers ask.
            #[allow(unused_unsafe)]
            unsafe {
                _mm_sfence()
            };
        }
        // SAFETY: any bytes are a valid vector.
        let (head, middle, tail) = unsafe { to.align_to_mut::<__m256i>() };
        head.copy_from_slice(&from[..head.len()]);
        tail.copy_from_slice(&from[from.len() - tail.len()..]);
        // SAFETY: the processor has the feature, as just checked.
        return unsafe { stream(middle, from[head.len()..].as_chunks().0) };
    }
    to.copy_from_slice(from);
}
