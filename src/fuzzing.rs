//! The parsers that the public interface reaches only through a checksum, for the fuzzers.

use crate::{DType, codec};

/// Decodes `bytes` as a chunk, and checks that they come back if they are encoded as one.
pub fn codec(dtype: DType, is_delta: bool, words: usize, bytes: &[u8]) {
    // Sixteen bytes are a whole number of words of any type.
    drop(codec::decode(dtype, bytes, is_delta, &mut vec![0; 16 * words]));
    let values = &bytes[..bytes.len() / 16 * 16];
    let mut other = values.iter().rev().copied().collect::<Vec<_>>();
    let mut encoded = Vec::new();
    codec::encode(dtype, values, is_delta.then_some(&other), &mut encoded).unwrap();
    codec::decode(dtype, &encoded, is_delta, &mut other).unwrap();
    assert!(other == values && encoded.len() <= values.len() + codec::MOST_OVERHEAD);
}
