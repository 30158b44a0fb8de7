//! Parts of bytes, packed: two nibbles to a byte, and low bits in numbers that masks give.

/// Packs symbols, of which each counts as 15 at most.
#[inline(always)]
pub(super) fn pack_pairs(symbols: &[u8], pairs: &mut [u8]) {
    let (twos, odd) = symbols.as_chunks::<2>();
    for (pair, two) in pairs.iter_mut().zip(twos) {
        let both = u16::from_le_bytes(*two);
        *pair = (both & 0xff).min(15) as u8 | ((both >> 8).min(15) << 4) as u8;
    }
    if let [last] = odd {
        pairs[twos.len()] = (*last).min(15);
    }
}

/// Each symbol is its nibble plus `base`, wrapping.
#[inline(always)]
pub(super) fn unpack_pairs(pairs: &[u8], base: u8, symbols: &mut [u8]) {
    let (twos, odd) = symbols.as_chunks_mut::<2>();
    for (two, pair) in twos.iter_mut().zip(pairs) {
        *two = [(pair & 15).wrapping_add(base), (pair >> 4).wrapping_add(base)];
    }
    if let [last] = odd {
        *last = (pairs[twos.len()] & 15).wrapping_add(base);
    }
}

/// Reading and writing move eight bytes at a time, so a run of bits has this many after it.
pub(super) const SLACK: usize = 8;

#[cfg(target_arch = "x86_64")]
fn has_bit_instructions() -> bool {
    is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("popcnt")
}

fn extract_portably(bytes: u64, masks: u64) -> u64 {
    let pairs = bytes.to_le_bytes().into_iter().zip(masks.to_le_bytes()).rev();
    pairs.fold(0, |bits, (byte, mask)| bits << mask.count_ones() | u64::from(byte & mask))
}

fn deposit_portably(mut bits: u64, masks: u64) -> u64 {
    u64::from_le_bytes(masks.to_le_bytes().map(|mask| {
        let byte = bits as u8 & mask;
        bits >>= mask.count_ones();
        byte
    }))
}

/// Appends to the `position` bits of `run` the bits of each byte under its mask, which is of up to
/// seven low bits. Returns the new position.
pub(super) fn append(bytes: &[u64], masks: &[u64], run: &mut [u8], position: usize) -> usize {
    #[cfg(target_arch = "x86_64")]
    if has_bit_instructions() {
        #[target_feature(enable = "bmi2,popcnt")]
        fn fast(bytes: &[u64], masks: &[u64], run: &mut [u8], position: usize) -> usize {
            append_with(
                |bytes, masks| std::arch::x86_64::_pext_u64(bytes, masks),
                bytes,
                masks,
                run,
                position,
            )
        }
        // SAFETY: the processor has the features, as just checked.
        return unsafe { fast(bytes, masks, run, position) };
    }
    append_with(extract_portably, bytes, masks, run, position)
}

#[inline(always)]
fn append_with(
    extract: impl Fn(u64, u64) -> u64,
    bytes: &[u64],
    masks: &[u64],
    run: &mut [u8],
    mut position: usize,
) -> usize {
    let mut pending = u64::from(run[position / 8]) & ((1 << (position % 8)) - 1);
    for (&bytes, &masks) in bytes.iter().zip(masks) {
        pending |= extract(bytes, masks) << (position % 8);
        run[position / 8..][..8].copy_from_slice(&pending.to_le_bytes());
        let end = position + masks.count_ones() as usize;
        pending >>= 8 * (end / 8 - position / 8);
        position = end;
    }
    position
}

/// The inverse of [`append`]. Gives `None` if the run ends too soon.
pub(super) fn take(run: &[u8], position: usize, masks: &[u64], bytes: &mut [u64]) -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    if has_bit_instructions() {
        #[target_feature(enable = "bmi2,popcnt")]
        fn fast(run: &[u8], position: usize, masks: &[u64], bytes: &mut [u64]) -> Option<usize> {
            take_with(
                |bits, masks| std::arch::x86_64::_pdep_u64(bits, masks),
                run,
                position,
                masks,
                bytes,
            )
        }
        // SAFETY: the processor has the features, as just checked.
        return unsafe { fast(run, position, masks, bytes) };
    }
    take_with(deposit_portably, run, position, masks, bytes)
}

#[inline(always)]
fn take_with(
    deposit: impl Fn(u64, u64) -> u64,
    run: &[u8],
    mut position: usize,
    masks: &[u64],
    bytes: &mut [u64],
) -> Option<usize> {
    for (bytes, &masks) in bytes.iter_mut().zip(masks) {
        let bits = u64::from_le_bytes(*run.get(position / 8..)?.first_chunk()?);
        *bytes = deposit(bits >> (position % 8), masks);
        position += masks.count_ones() as usize;
    }
    Some(position)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_portable_loops_agree_with_the_processors() {
        let mut random = SmallRng::seed_from_u64(0);
        for _ in 0..1000 {
            let bytes: u64 = random.random();
            let masks = u64::from_le_bytes([(); 8].map(|()| (1 << random.random_range(0..8)) - 1));
            let mut run = [0; 2 * SLACK];
            append(&[bytes], &[masks], &mut run, 0);
            let bits = extract_portably(bytes, masks);
            assert_eq!(run[..8], bits.to_le_bytes());
            let mut back = [0];
            take(&run, 0, &[masks], &mut back).unwrap();
            assert_eq!([back[0], deposit_portably(bits, masks)], [bytes & masks; 2]);
        }
    }
}
