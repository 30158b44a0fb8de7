//! Run-time choice of vector instructions.

/// Runs `work` compiled for the widest vectors that this processor has.
///
/// The closure, and whatever its loops call, must be `#[inline(always)]`: only code inlined here
/// gets the wider instructions. Rust neither fuses nor reorders floating-point operations, so
/// every choice gives the same bits.
#[inline]
pub(crate) fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,fma")]
        fn avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        use std::arch::is_x86_feature_detected as has;
        if has!("avx512f")
            && has!("avx512bw")
            && has!("avx512dq")
            && has!("avx512vl")
            && has!("fma")
        {
            // SAFETY: the processor has the features, as just checked.
            return unsafe { avx512(work) };
        }
        if has!("avx2") && has!("fma") {
            // SAFETY: the processor has the features, as just checked.
            return unsafe { avx2(work) };
        }
    }
    work()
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
            _mm_sfence();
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
