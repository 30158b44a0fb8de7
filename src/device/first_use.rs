//! The check that a GPU gets before its hashes are trusted.
//!
//! A known pattern goes up the bus, through the hashing kernel and down again. The driver compiles
//! that kernel for whatever card is there, so no test of ours can have seen the code that runs.

use super::hashing::{Chunk, ChunkSum};
use super::{DeviceBuffer, Stream};
use crate::base::error::{ErrorKind, Result, ensure};
use crate::base::sync::lock;
use crate::types::dtype::DType;

const LONGEST: usize = 1 << 20;

/// Starts, lengths and types that take each branch of the kernel.
const CASES: [(usize, usize, DType); 9] = [
    (0, LONGEST, DType::BF16),
    (2, 70_002, DType::F16),
    (16, 4100, DType::F32),
    (8, 2048, DType::F64),
    (1, 1025, DType::F8E4M3Fnuz),
    (32, 1024, DType::F8E8M0),
    (3, 241, DType::F8E4M3),
    (5, 240, DType::F8E5M2),
    (7, 1, DType::U8),
];

fn pattern() -> Vec<u8> {
    let noise = |at: u64| {
        let word = at.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (word ^ word >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9)
    };
    bytemuck::cast_slice(&Vec::from_iter((1..=LONGEST as u64 / 8).map(noise))).to_vec()
}

fn check(stream: &Stream) -> Result<()> {
    let pattern = pattern();
    let mut buffer = DeviceBuffer::zeroed(stream, pattern.len())?;
    buffer.upload(stream, &pattern)?;
    let mut returned = vec![0; pattern.len()];
    buffer.download(stream, &mut returned)?;
    ensure!(returned == pattern, Device, "a test pattern came back changed from the card");

    let chunks = CASES.map(|(at, len, dtype)| Chunk::new(buffer.address() + at as u64, len, dtype));
    // SAFETY: each chunk is within the buffer, and its upload has ended.
    let sums = unsafe { stream.sum_chunks(&chunks) }?;
    for ((start, len, dtype), sum) in CASES.into_iter().zip(sums) {
        ensure!(
            sum == ChunkSum::of(dtype, &pattern[start..start + len]),
            Device,
            "the hashing kernel gave a wrong result for {len} bytes of a test pattern"
        );
    }
    Ok(())
}

impl Stream {
    /// Whether this stream's GPU has passed the check, which the first call runs.
    pub(crate) fn expect_checked(&self) -> Result<()> {
        let mut verdict = lock(&self.gpu().verdict);
        if let Some(verdict) = &*verdict {
            return verdict.clone();
        }
        let outcome = check(&self.side()).map_err(|error| {
            error.context(format!("{} failed its first-use check", self.context()))
        });
        // A card that is full now may have room at the next save.
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            *verdict = Some(outcome.clone());
        }
        outcome
    }
}
