//! One block of each quantized type as f32. Each product and sum is rounded in the order in which
//! the `gguf` package rounds it, so the results have the same bits.

use half::f16;

pub(super) type Decode = fn(block: &[u8], to: &mut [f32]);

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// The legacy types keep element `i` in the low half of byte `i`, and element `16 + i` in its high
/// half. Bit `i` of `fifth_bits` tops element `i`.
#[inline(always)]
fn legacy(nibbles: &[u8], fifth_bits: &[u8], to: &mut [f32], value: impl Fn(f32) -> f32) {
    let fifth_bits = fifth_bits.first_chunk().map_or(0, |bits| u32::from_le_bytes(*bits));
    for (half, to) in to.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        for (at, (to, byte)) in to.iter_mut().zip(&nibbles[..16]).enumerate() {
            let fifth = (fifth_bits >> (16 * half + at) & 1) as u8;
            *to = value((byte >> (4 * half) & 15 | fifth << 4).into());
        }
    }
}

pub(super) fn q4_0(block: &[u8], to: &mut [f32]) {
    let scale = half_at(block, 0);
    legacy(&block[2..], &[], to, |code| scale * (code - 8.0));
}

pub(super) fn q4_1(block: &[u8], to: &mut [f32]) {
    let [scale, least] = [0, 2].map(|at| half_at(block, at));
    legacy(&block[4..], &[], to, |code| scale * code + least);
}

pub(super) fn q5_0(block: &[u8], to: &mut [f32]) {
    let scale = half_at(block, 0);
    legacy(&block[6..], &block[2..], to, |code| scale * (code - 16.0));
}

pub(super) fn q5_1(block: &[u8], to: &mut [f32]) {
    let [scale, least] = [0, 2].map(|at| half_at(block, at));
    legacy(&block[8..], &block[4..], to, |code| scale * code + least);
}

pub(super) fn q8_0(block: &[u8], to: &mut [f32]) {
    let scale = half_at(block, 0);
    to.iter_mut().zip(&block[2..]).for_each(|(to, &code)| *to = f32::from(code as i8) * scale);
}

/// The `BITS` bits of each of `N` elements from `first` on. The K types pack them in rows of `ROW`
/// bytes: a row holds the next `ROW` elements in its lowest bits, then the next above those, and so on.
#[inline(always)]
fn unpack<const BITS: usize, const ROW: usize, const N: usize>(
    packed: &[u8],
    first: usize,
) -> [u8; N] {
    let layers = 8 / BITS;
    let layer = first / ROW;
    let bytes = &packed[layer / layers * ROW + first % ROW..][..N];
    std::array::from_fn(|at| bytes[at] >> (layer % layers * BITS) & ((1 << BITS) - 1))
}

/// The groups of `N` elements that share a scale, each with its number.
fn groups<const N: usize>(to: &mut [f32]) -> impl Iterator<Item = (usize, &mut [f32; N])> {
    to.as_chunks_mut().0.iter_mut().enumerate()
}

pub(super) fn q2_k(block: &[u8], to: &mut [f32]) {
    let [step, depth] = [80, 82].map(|at| half_at(block, at));
    for (group, to) in groups::<16>(to) {
        let scale = step * f32::from(block[group] & 15);
        let offset = depth * f32::from(block[group] >> 4);
        *to = unpack::<2, 32, 16>(&block[16..], 16 * group)
            .map(|code| scale * f32::from(code) - offset);
    }
}

pub(super) fn q3_k(block: &[u8], to: &mut [f32]) {
    let step = half_at(block, 108);
    for (group, to) in groups::<16>(to) {
        let [low] = unpack::<4, 8, 1>(&block[96..], group);
        let [high] = unpack::<2, 4, 1>(&block[104..], group);
        let scale = step * (f32::from(low | high << 4) - 32.0);
        let low = unpack::<2, 32, 16>(&block[32..], 16 * group);
        let high = unpack::<1, 32, 16>(block, 16 * group);
        *to = std::array::from_fn(|at| scale * (f32::from(low[at] | high[at] << 2) - 4.0));
    }
}

/// The scale and the offset of a group of Q4_K or Q5_K, which have six bits each.
fn scale_and_offset(block: &[u8], group: usize) -> [f32; 2] {
    let packed = &block[4..16];
    [0, 1].map(|which| {
        let code = match group {
            ..4 => packed[4 * which + group] & 63,
            _ => packed[4 + group] >> (4 * which) & 15 | packed[4 * which + group - 4] >> 6 << 4,
        };
        half_at(block, 2 * which) * f32::from(code)
    })
}

pub(super) fn q4_k(block: &[u8], to: &mut [f32]) {
    for (group, to) in groups::<32>(to) {
        let [scale, offset] = scale_and_offset(block, group);
        *to = unpack::<4, 32, 32>(&block[16..], 32 * group)
            .map(|code| scale * f32::from(code) - offset);
    }
}

pub(super) fn q5_k(block: &[u8], to: &mut [f32]) {
    for (group, to) in groups::<32>(to) {
        let [scale, offset] = scale_and_offset(block, group);
        let low = unpack::<4, 32, 32>(&block[48..], 32 * group);
        let high = unpack::<1, 32, 32>(&block[16..], 32 * group);
        *to = std::array::from_fn(|at| scale * f32::from(low[at] | high[at] << 4) - offset);
    }
}

pub(super) fn q6_k(block: &[u8], to: &mut [f32]) {
    let step = half_at(block, 208);
    for (group, to) in groups::<16>(to) {
        let scale = step * f32::from(block[192 + group] as i8);
        let low = unpack::<4, 64, 16>(block, 16 * group);
        let high = unpack::<2, 32, 16>(&block[128..], 16 * group);
        *to = std::array::from_fn(|at| scale * (f32::from(low[at] | high[at] << 4) - 32.0));
    }
}
