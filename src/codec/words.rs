//! Numbers to byte planes and back.

use crate::base::simd::vectorised;
use crate::types::dtype::DType;

/// What is done to each number before it is split into bytes.
#[derive(Clone, Copy)]
pub(super) struct Transform {
    /// The bytes in a number, and so the number of planes.
    pub width: usize,
    /// 1 moves the sign to the bottom, which leaves an 8-bit exponent alone in the top byte.
    rotation: u32,
    is_delta: bool,
}

macro_rules! for_width {
    ($width:expr, $body:ident) => {
        match $width {
            1 => $body!(u8, i8, 1),
            2 => $body!(u16, i16, 2),
            4 => $body!(u32, i32, 4),
            _ => $body!(u64, i64, 8),
        }
    };
}

pub(super) use for_width;

impl Transform {
    pub fn new(dtype: DType, is_delta: bool) -> Self {
        let rotates =
            matches!(dtype, DType::BF16 | DType::F32 | DType::F64 | DType::C64 | DType::C128);
        Self { width: dtype.word_bytes(), rotation: rotates.into(), is_delta }
    }

    /// Writes byte `significance` of each transformed number to `plane`.
    pub fn extract(
        self,
        values: &[u8],
        previous: Option<&[u8]>,
        significance: usize,
        plane: &mut [u8],
    ) {
        let shift = 8 * significance as u32;
        macro_rules! extract {
            ($word:ty, $signed:ty, $width:literal) => {{
                let pairs = plane.iter_mut().zip(values.as_chunks::<$width>().0);
                match previous {
                    None => {
                        for (byte, value) in pairs {
                            *byte = (<$word>::from_le_bytes(*value).rotate_left(self.rotation)
                                >> shift) as u8;
                        }
                    }
                    Some(previous) => {
                        for ((byte, value), old) in pairs.zip(previous.as_chunks::<$width>().0) {
                            let change = <$signed>::from_le_bytes(*value)
                                .wrapping_sub(<$signed>::from_le_bytes(*old));
                            let zigzag = (change << 1 ^ change >> (<$word>::BITS - 1)) as $word;
                            *byte = (zigzag >> shift) as u8;
                        }
                    }
                }
            }};
        }
        vectorised(
            #[inline(always)]
            || for_width!(self.width, extract),
        );
    }

    /// The inverse of [`Transform::extract`] for all planes at once.
    pub fn combine(self, planes: &[&[u8]; 8], values: &mut [u8]) {
        macro_rules! combine {
            ($word:ty, $signed:ty, $width:literal) => {{
                let values = values.as_chunks_mut::<$width>().0;
                let planes: [&[u8]; $width] =
                    std::array::from_fn(|significance| &planes[significance][..values.len()]);
                let word = |at: usize| {
                    (0..$width).fold(0, |word, significance| {
                        word | <$word>::from(planes[significance][at]) << (8 * significance)
                    })
                };
                if self.is_delta {
                    for at in 0..values.len() {
                        let zigzag: $word = word(at);
                        let change = zigzag >> 1 ^ (zigzag & 1).wrapping_neg();
                        values[at] =
                            <$word>::from_le_bytes(values[at]).wrapping_add(change).to_le_bytes();
                    }
                } else {
                    for at in 0..values.len() {
                        values[at] = <$word>::rotate_right(word(at), self.rotation).to_le_bytes();
                    }
                }
            }};
        }
        vectorised(
            #[inline(always)]
            || for_width!(self.width, combine),
        );
    }
}
