//! Run-time choice of vector instructions.
//!
//! The crate `multiversion` makes copies of whole functions. Our loops are closures inside macros
//! over the element's width, and this one function serves them all.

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
