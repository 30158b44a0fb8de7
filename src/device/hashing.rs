//! Hashing chunks where they lie, on a GPU. The kernel is `hash_chunks` in `kernels/kernels.cu`.
//!
//! The kernel reads its list of chunks from pinned host memory, and writes its reports there. So it
//! needs no room on the card.

use std::ptr::NonNull;

use bytemuck::{Pod, Zeroable};

use super::kernel::{Arguments, Kernel};
use super::{Gpu, Stream};
use crate::base::error::Result;
use crate::base::hash::hash;
use crate::base::sync::lock;
use crate::types::dtype::DType;
use crate::types::non_finite::{Marks, NonFinite};

/// What a chunk was when it was looked at.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ChunkSum {
    pub hash: u128,
    pub non_finite: NonFinite,
}

impl ChunkSum {
    pub fn of(dtype: DType, values: &[u8]) -> Self {
        Self { hash: hash(values), non_finite: Marks::of(dtype).count(values) }
    }
}

/// A run of whole elements on a GPU.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Chunk {
    pub(super) address: u64,
    pub(super) length: u64,
    pub(super) marks: Marks,
    unused: u64,
}

impl Chunk {
    pub fn new(address: u64, length: usize, dtype: DType) -> Self {
        Self { address, length: length as u64, marks: Marks::of(dtype), unused: 0 }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Keys {
    pub secret: [u64; 24],
    pub for_last_stripe: [u64; 8],
    pub accumulators: [u64; 8],
}

/// What the four threads of a chunk write. Each has two accumulators and two counts, and then
/// nothing. For a short chunk it is the bytes themselves.
pub(super) type Report = [[u64; 8]; 4];

/// XXH3 hashes an input of up to this length in other ways, which are left to the host.
pub(super) const LONGEST_SHORT: u64 = 240;
/// These chunks take 5 MiB of pinned memory, and have more threads than a card runs at once.
const CHUNKS_IN_A_LAUNCH: usize = if cfg!(test) { 1 << 10 } else { 1 << 14 };
const REPORTS_AT: usize = size_of::<Keys>() + CHUNKS_IN_A_LAUNCH * size_of::<Chunk>();

// The constants of XXH3, as its specification gives them. The secret is in big-endian words here,
// so that the digits read as its bytes do.
const PRIMES_32: [u64; 3] = [0x9E37_79B1, 0x85EB_CA77, 0xC2B2_AE3D];
const PRIMES_64: [u64; 5] = [
    0x9E37_79B1_85EB_CA87,
    0xC2B2_AE3D_27D4_EB4F,
    0x1656_67B1_9E37_79F9,
    0x85EB_CA77_C2B2_AE63,
    0x27D4_EB2F_1656_67C5,
];
const AVALANCHE_PRIME: u64 = 0x1656_6791_9E37_79F9;
const SECRET: [u128; 12] = [
    0xb8fe6c39_23a44bbe_7c01812c_f721ad1c,
    0xded46de9_839097db_7240a4a4_b7b3671f,
    0xcb79e64e_ccc0e578_825ad07d_ccff7221,
    0xb8084674_f743248e_e03590e6_813a264c,
    0x3c2852bb_91c300cb_88d0658b_1b532ea3,
    0x71644897_a20df94e_3819ef46_a9deacd8,
    0xa8fa763f_e39c343f_f9dcbbc7_c70b4f1d,
    0x8a51e04b_cdb45931_c89f7ec9_d9787364,
    0xeac5ac83_34d3ebc3_c581a0ff_fa1363eb,
    0x170ddd51_b7f0da49_d3165526_29d4689e,
    0x2b16be58_7d47a1fc_8ff8b8d1_7ad031ce,
    0x45cb3a8f_95160428_afd7fbca_bb4b407e,
];

/// Eight little-endian words of the secret, from any byte on.
fn secret_at(start: usize) -> [u64; 8] {
    let bytes = SECRET.map(u128::to_be_bytes);
    bytemuck::pod_read_unaligned(&bytes.as_flattened()[start..start + 64])
}

fn keys() -> Keys {
    let ([a, b, c], [p, q, r, s, t]) = (PRIMES_32, PRIMES_64);
    Keys {
        secret: bytemuck::cast([0, 64, 128].map(secret_at)),
        for_last_stripe: secret_at(121),
        accumulators: [c, p, q, r, s, b, t, a],
    }
}

/// The last step of the hash, which makes each half of it from all eight accumulators.
fn merged(report: &Report, keys: &[u64; 8], start: u64) -> u64 {
    let mut sum = start;
    for (quarter, keys) in report.iter().zip(keys.chunks(2)) {
        let product = u128::from(quarter[0] ^ keys[0]) * u128::from(quarter[1] ^ keys[1]);
        sum = sum.wrapping_add(product as u64 ^ (product >> 64) as u64);
    }
    let mixed = (sum ^ sum >> 37).wrapping_mul(AVALANCHE_PRIME);
    mixed ^ mixed >> 32
}

fn sum_of(chunk: &Chunk, report: &Report, [low_keys, high_keys]: &[[u64; 8]; 2]) -> ChunkSum {
    if chunk.length <= LONGEST_SHORT {
        let values = &bytemuck::bytes_of(report)[..chunk.length as usize];
        return ChunkSum { hash: hash(values), non_finite: chunk.marks.count(values) };
    }
    let low = merged(report, low_keys, chunk.length.wrapping_mul(PRIMES_64[0]));
    let high = merged(report, high_keys, !chunk.length.wrapping_mul(PRIMES_64[1]));
    let total = |at: usize| report.iter().fold(0, |sum: u64, it| sum.saturating_add(it[at]));
    let non_finite = NonFinite { nans: total(3), infinities: total(2).saturating_sub(total(3)) };
    ChunkSum { hash: u128::from(high) << 64 | u128::from(low), non_finite }
}

/// The keys, the chunks and the reports of one launch, in memory that the card can reach.
pub(super) struct Table(NonNull<u8>);

// SAFETY: it is plain memory with one owner.
unsafe impl Send for Table {}

impl Table {
    fn new(gpu: &Gpu) -> Result<Self> {
        let len = REPORTS_AT + CHUNKS_IN_A_LAUNCH * size_of::<Report>();
        let start = gpu.device.allocate_pinned(len)?;
        // SAFETY: the memory is new, and has this size.
        unsafe {
            start.write_bytes(0, len);
            start.cast().write_unaligned(keys());
        }
        Ok(Self(start))
    }
}

impl Stream {
    /// Hashes the chunks after the work that this stream has now, and waits for that.
    ///
    /// # Safety
    /// The chunks must be valid on this stream's GPU, with no write that the stream is not behind.
    pub(crate) unsafe fn sum_chunks(&self, chunks: &[Chunk]) -> Result<Vec<ChunkSum>> {
        let merging_keys = [secret_at(11), secret_at(117)];
        let mut kept = lock(&self.gpu().hashing_table);
        let mut sums = Vec::with_capacity(chunks.len());
        for chunks in chunks.chunks(CHUNKS_IN_A_LAUNCH) {
            // After a failure the kernel might yet write the table, so that one is never used again.
            let table = kept.take().map_or_else(|| Table::new(self.gpu()), Ok)?;
            let start = table.0.as_ptr();
            let arguments = Arguments {
                input: start as u64,
                out: start as u64 + REPORTS_AT as u64,
                count: chunks.len() as u64,
                threads: 4 * chunks.len() as u64,
                ..Arguments::default()
            };
            // SAFETY: the table has room for these chunks and their reports, and the card uses it
            // only between the launch and the event. The caller vouches for the chunks.
            unsafe {
                let listed = bytemuck::cast_slice::<_, u8>(chunks);
                start.add(size_of::<Keys>()).copy_from(listed.as_ptr(), listed.len());
                let launched = self.launch(Kernel::HashChunks, arguments);
                self.mark_end_of(launched)?.synchronize()?;
                let reports = start.add(REPORTS_AT).cast::<Report>();
                for (at, chunk) in chunks.iter().enumerate() {
                    sums.push(sum_of(chunk, &reports.add(at).read_unaligned(), &merging_keys));
                }
            }
            *kept = Some(table);
        }
        Ok(sums)
    }
}
