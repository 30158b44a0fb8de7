//! Casts in which an integer, a bool or a complex number takes part.

use super::{Counts, Rounding, cast_block};
use crate::base::error::{Result, ensure};
use crate::types::dtype::DType::{self, *};
use crate::types::numbers::{BLOCK_BYTES, widen};

/// The type of each of a complex number's two parts.
fn part_of(dtype: DType) -> Option<DType> {
    match dtype {
        C64 => Some(F32),
        C128 => Some(F64),
        _ => None,
    }
}

/// The least and the greatest value of an integer type.
fn range_of(dtype: DType) -> Option<(i128, i128)> {
    let bits = dtype.bits() as u32;
    match dtype {
        Bool => Some((0, 1)),
        U8 | U16 | U32 | U64 => Some((0, (1 << bits) - 1)),
        I8 | I16 | I32 | I64 => Some((-(1 << (bits - 1)), (1 << (bits - 1)) - 1)),
        _ => None,
    }
}

pub(super) fn can_cast(from: DType, to: DType) -> bool {
    if part_of(to).is_some() {
        return true;
    }
    let is_writable = to == F64 || Rounding::of(to).is_some() || range_of(to).is_some();
    is_writable && part_of(from).is_none()
}

pub(super) fn across_kinds(
    from: DType,
    values: &[u8],
    dtype: DType,
    to: &mut [u8],
) -> Result<Counts> {
    let room = dtype.bytes_for(from.count_in(BLOCK_BYTES))?;
    let (mut numbers, mut spare) = (Vec::new(), Vec::new());
    let mut counts = Vec::new();
    for (values, to) in values.chunks(BLOCK_BYTES).zip(to.chunks_mut(room)) {
        widen(from, values, &mut numbers);
        if let Some(range) = range_of(dtype) {
            to_integers(from, values, &numbers, dtype, range, to)?;
            continue;
        }
        if part_of(dtype).is_some() && part_of(from).is_none() {
            numbers = numbers.iter().flat_map(|&real| [real, 0.0]).collect();
        }
        let float = part_of(dtype).unwrap_or(dtype);
        counts.push(cast_block(F64, bytemuck::cast_slice(&numbers), float, to, &mut spare));
    }
    Ok(counts.into_iter().sum())
}

/// `numbers` are `values` as `f64`, which is exact for every type but the 64-bit integers.
fn to_integers(
    from: DType,
    values: &[u8],
    numbers: &[f64],
    dtype: DType,
    (least, greatest): (i128, i128),
    to: &mut [u8],
) -> Result<()> {
    let words = values.as_chunks::<8>().0;
    for (at, element) in to.chunks_mut(dtype.word_bytes()).enumerate() {
        let number = numbers[at];
        let whole = match from {
            I64 => i128::from(i64::from_le_bytes(words[at])),
            U64 => i128::from(u64::from_le_bytes(words[at])),
            _ => number as i128,
        };
        let fits = number.fract() == 0.0 && (least..=greatest).contains(&whole);
        ensure!(fits, Mismatch, "it holds {number}, which {dtype} cannot");
        element.copy_from_slice(&whole.to_le_bytes()[..element.len()]);
    }
    Ok(())
}
