//! The parsers that the public interface reaches only through a checksum, for the fuzzers.

use crate::base::wire::pb::Codec;
use crate::{DType, codec};

/// Decodes `bytes` as a chunk, and checks that they come back if they are encoded as one.
pub fn codec(dtype: DType, is_delta: bool, words: usize, bytes: &[u8]) {
    for codec in Codec::all().filter(|codec| codec.is_delta() == is_delta) {
        // Sixteen bytes are a whole number of words of any type.
        drop(codec::decode(codec, dtype, bytes, &mut vec![0; 16 * words]));
    }
    // The later codecs are chosen only for longer chunks.
    let values = bytes[..bytes.len() / 16 * 16].repeat(1 + words % 64);
    let mut other = values.clone();
    for (byte, change) in other.iter_mut().step_by(1 + words % 23).zip(values.iter().rev()) {
        *byte ^= change >> (words % 8);
    }
    let mut encoded = Vec::new();
    let chosen = match is_delta {
        true => codec::delta(dtype, &values, &other, false, &mut encoded),
        false => codec::compress(dtype, &values, &mut encoded),
    };
    if let Some(codec) = chosen.unwrap() {
        codec::decode(codec, dtype, &encoded, &mut other).unwrap();
        assert!(other == values && encoded.len() < values.len());
    }
}
