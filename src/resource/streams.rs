//! Random numbers in the caller's own threads and kernels.

use super::generators::Generator;
use crate::philox::{Address, normal_pair, unit};

/// A named generator for your own threads and kernels. Clones are the same generator.
///
/// Give each unit of work, not each thread, a stream of its own. The results then do not depend
/// on the number of threads.
///
/// ```
/// use parablob::{Context, ResourceManager};
///
/// let streams = ResourceManager::new(1).parallel_random(Context::Cpu, "augment")?.next_streams();
/// let mut rows = [[0.0; 100]; 4];
/// std::thread::scope(|scope| {
///     for (row, index) in rows.iter_mut().zip(0..) {
///         let mut random = streams.get(index);
///         scope.spawn(move || row.fill_with(|| random.normal()));
///     }
/// });
/// assert_eq!(rows[2][0], streams.get(2).normal());
/// # Ok::<(), parablob::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ParallelRandom(pub(super) Generator);

impl ParallelRandom {
    /// New streams, for one parallel job.
    pub fn next_streams(&self) -> RandomStreams {
        RandomStreams::at(self.0.reserve(1))
    }
}

/// 2^64 independent streams of random numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RandomStreams {
    key: u64,
}

impl RandomStreams {
    /// The source of `parablob_philox.h`, with which a CUDA or C kernel gets the same numbers.
    pub const HEADER: &str = include_str!("../../kernels/parablob_philox.h");

    pub(super) fn at(address: Address) -> Self {
        let [low, high, ..] = address.words();
        Self { key: u64::from(high) << 32 | u64::from(low) }
    }

    /// One of the streams, from its start.
    pub fn get(self, index: u64) -> Philox {
        Philox { next: Address { key: self.key, stream: index, block: 0 }, words: [0; 4], used: 4 }
    }

    /// What to pass to a kernel: stream `index` is `parablob_philox(key, index, block)` for the
    /// blocks 0, 1 and so on.
    pub fn key(self) -> u64 {
        self.key
    }
}

/// One stream of Philox4x32-10. With the `rand_core` feature it is a generator for `rand`.
#[derive(Clone, Debug)]
pub struct Philox {
    next: Address,
    words: [u32; 4],
    used: usize,
}

impl Philox {
    /// The next word.
    #[inline]
    pub fn next_u32(&mut self) -> u32 {
        if self.used == 4 {
            (self.words, self.next, self.used) = (self.next.words(), self.next.plus(1), 0);
        }
        self.used += 1;
        self.words[self.used - 1]
    }

    /// The next two words, the low one first.
    #[inline]
    pub fn next_u64(&mut self) -> u64 {
        u64::from(self.next_u32()) | u64::from(self.next_u32()) << 32
    }

    /// A number from 0 up to but not including 1, from one word.
    #[inline]
    pub fn uniform(&mut self) -> f32 {
        unit(self.next_u32())
    }

    /// A standard normal, from two words: the first of their pair.
    #[inline]
    pub fn normal(&mut self) -> f32 {
        normal_pair(self.next_u32(), self.next_u32())[0]
    }
}

#[cfg(feature = "rand_core")]
mod rand {
    use std::convert::Infallible;

    use rand_core::TryRng;

    use super::Philox;
    use crate::resource::Random;

    impl TryRng for Philox {
        type Error = Infallible;

        fn try_next_u32(&mut self) -> Result<u32, Infallible> {
            Ok(self.next_u32())
        }

        fn try_next_u64(&mut self) -> Result<u64, Infallible> {
            Ok(self.next_u64())
        }

        fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
            bytes.chunks_mut(4).for_each(|part| {
                part.copy_from_slice(&self.next_u32().to_le_bytes()[..part.len()])
            });
            Ok(())
        }
    }

    impl Random {
        /// Each call takes whole blocks, so that the saved position is all the state there is.
        fn take(&self, bytes: usize) -> Philox {
            Philox { next: self.0.reserve(bytes.div_ceil(16)), words: [0; 4], used: 4 }
        }
    }

    impl TryRng for Random {
        type Error = Infallible;

        fn try_next_u32(&mut self) -> Result<u32, Infallible> {
            self.take(4).try_next_u32()
        }

        fn try_next_u64(&mut self) -> Result<u64, Infallible> {
            self.take(8).try_next_u64()
        }

        fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
            self.take(bytes.len()).try_fill_bytes(bytes)
        }
    }
}
