//! The library's own kernels, whose source is `kernels/kernels.cu`.

use super::{DeviceBuffer, Stream};
use crate::base::error::Result;
use crate::philox::{Address, Distribution};
use crate::types::dtype::DType;

/// Enough threads to fill the largest GPU. Each takes every so-manyth element.
const MOST_THREADS: u64 = 1 << 18;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kernel {
    Fill,
    Combine,
    Sum,
    Uniform,
    Normal,
    Mask,
    HashChunks,
}

/// What every kernel is given. Each reads the fields that it needs.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Arguments {
    pub out: u64,
    pub input: u64,
    pub count: u64,
    pub threads: u64,
    pub key: u64,
    pub stream: u64,
    pub block: u64,
    pub threshold: u64,
    pub bits: [u64; 2],
    pub dtype: u32,
    pub width: u32,
    pub absolute: u32,
    pub unused: u32,
    pub scale: f32,
    pub shift: f32,
    pub low: f32,
    pub high: f32,
}

/// Elements on a GPU.
#[derive(Clone, Copy)]
pub(crate) struct Elements {
    pub address: u64,
    pub dtype: DType,
    pub count: usize,
}

impl Elements {
    fn as_out(self) -> Arguments {
        let count = self.count as u64;
        let dtype = self.dtype as u32;
        let width = self.dtype.bits() as u32 / 8;
        Arguments {
            out: self.address,
            count,
            threads: count.min(MOST_THREADS),
            dtype,
            width,
            ..Default::default()
        }
    }
}

/// # Safety
/// For each of these, the elements must be valid, with no conflicting work that the stream is
/// not behind, until the stream has run the kernel.
impl Stream {
    pub(super) unsafe fn launch(&self, kernel: Kernel, arguments: Arguments) -> Result<()> {
        if arguments.count == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.device().launch(kernel, arguments, self.handle()) }
    }

    pub(crate) unsafe fn fill(&self, out: Elements, element: &[u8]) -> Result<()> {
        let mut arguments = out.as_out();
        bytemuck::bytes_of_mut(&mut arguments.bits)[..element.len()].copy_from_slice(element);
        // SAFETY: the caller's promise.
        unsafe { self.launch(Kernel::Fill, arguments) }
    }

    /// Adds `factor` times as many floats at `input` as `out` has or, with no input, multiplies by it.
    pub(crate) unsafe fn combine(
        &self,
        out: Elements,
        factor: f64,
        input: Option<u64>,
    ) -> Result<()> {
        let arguments = Arguments {
            input: input.unwrap_or(0),
            scale: factor as f32,
            bits: [factor.to_bits(), 0],
            ..out.as_out()
        };
        // SAFETY: the caller's promise.
        unsafe { self.launch(Kernel::Combine, arguments) }
    }

    pub(crate) unsafe fn random(
        &self,
        out: Elements,
        distribution: Distribution,
        start: Address,
    ) -> Result<()> {
        let base =
            Arguments { key: start.key, stream: start.stream, block: start.block, ..out.as_out() };
        let (kernel, arguments) = match distribution {
            Distribution::Uniform { scale, shift, low, high } => {
                (Kernel::Uniform, Arguments { scale, shift, low, high, ..base })
            }
            Distribution::Normal { scale, shift } => {
                (Kernel::Normal, Arguments { scale, shift, ..base })
            }
            Distribution::Mask { threshold, bits } => {
                (Kernel::Mask, Arguments { threshold, bits: [bits, 0], ..base })
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.launch(kernel, arguments) }
    }

    /// Sums in rounds, each of which leaves fewer partial sums, and fetches the last one.
    pub(crate) unsafe fn sum(&self, mut values: Elements, absolute: bool) -> Result<f64> {
        const ROUNDS: [usize; 3] = [1 << 17, 512, 1];
        let mut partial = DeviceBuffer::zeroed(self, 8 * ROUNDS.iter().sum::<usize>())?;
        let mut out = partial.address();
        let mut total = [0; 8];
        let summed = ROUNDS.into_iter().try_for_each(|threads| {
            let count = threads.min(values.count);
            let arguments = Arguments {
                out,
                input: values.address,
                threads: count as u64,
                absolute: absolute.into(),
                ..values.as_out()
            };
            values = Elements { address: out, dtype: DType::F64, count };
            out += 8 * threads as u64;
            // SAFETY: the caller vouches for the first input; all else is within `partial`.
            unsafe { self.launch(Kernel::Sum, arguments) }
        });
        partial.end_use(self, true);
        // SAFETY: the last round's one sum is within `partial`, and this stream wrote it.
        summed.and_then(|()| unsafe { self.download(&mut total, values.address) })?;
        Ok(f64::from_le_bytes(total))
    }
}
