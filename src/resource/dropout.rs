//! Dropout masks.

use super::generators::Generator;
use super::random::threshold;
use crate::base::error::Result;
use crate::blob::Blob;
use crate::philox::{Distribution, narrow};
use crate::types::element::Float;

/// The named state of one dropout layer. Clones are the same state.
#[derive(Clone, Debug)]
pub struct Dropout {
    pub(super) generator: Generator,
    #[cfg(feature = "cudnn")]
    pub(super) cudnn: std::sync::Arc<super::cudnn::States>,
}

impl Dropout {
    pub(super) fn new(generator: Generator) -> Self {
        Self {
            generator,
            #[cfg(feature = "cudnn")]
            cudnn: Default::default(),
        }
    }

    /// Fills `mask` with zeros at this rate, and with `1 / (1 - rate)` elsewhere. Multiply by it
    /// in both the forward and the backward pass. A GPU gives the CPU's bits.
    pub fn mask<T: Float>(&self, mask: &mut Blob<T>, rate: f64) -> Result<()> {
        let threshold = (1 << 32) - threshold(rate)?;
        let scale = 1.0 / (1.0 - rate);
        let bits =
            if size_of::<T>() == 8 { scale.to_bits() } else { narrow(T::DTYPE, scale as f32) };
        self.generator.fill(mask, Distribution::Mask { threshold, bits })
    }
}
