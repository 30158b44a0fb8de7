//! Transposing a matrix of elements of any width.

/// A matrix's shape, and the elements from one row to the next on each side.
#[derive(Clone, Copy)]
pub(super) struct Transposition {
    pub rows: usize,
    pub columns: usize,
    pub from_stride: usize,
    pub to_stride: usize,
}

const TILE: usize = 8;
/// Tiles are taken in squares of this side, so that both matrices' lines stay in the cache.
const SQUARE: usize = 32;

impl Transposition {
    /// Sets `to[column][row]` to `from[row][column]`.
    pub fn run(self, width: usize, from: &[u8], to: &mut [u8]) {
        match width {
            1 => self.by_tiles::<1>(from, to, tile),
            2 => self.by_tiles::<2>(from, to, tile),
            #[cfg(target_arch = "x86_64")]
            4 if std::arch::is_x86_feature_detected!("avx") => {
                #[target_feature(enable = "avx")]
                fn run(shape: Transposition, from: &[u8], to: &mut [u8]) {
                    shape.by_tiles::<4>(from, to, |shape, from, to| avx_tile(shape, from, to));
                }
                // SAFETY: the processor has the feature, as just checked.
                unsafe { run(self, from, to) }
            }
            4 => self.by_tiles::<4>(from, to, tile),
            8 => self.by_tiles::<8>(from, to, tile),
            _ => self.by_tiles::<16>(from, to, tile),
        }
    }

    #[inline(always)]
    fn by_tiles<const N: usize>(
        self,
        from: &[u8],
        to: &mut [u8],
        whole_tile: impl Fn(Self, &[[u8; N]], &mut [[u8; N]]),
    ) {
        let from = from.as_chunks::<N>().0;
        let to = to.as_chunks_mut::<N>().0;
        let rows = self.rows / TILE * TILE;
        let columns = self.columns / TILE * TILE;
        for top in (0..rows).step_by(SQUARE) {
            for left in (0..columns).step_by(SQUARE) {
                for column in (left..columns.min(left + SQUARE)).step_by(TILE) {
                    for row in (top..rows.min(top + SQUARE)).step_by(TILE) {
                        whole_tile(
                            self,
                            &from[row * self.from_stride + column..],
                            &mut to[column * self.to_stride + row..],
                        );
                    }
                }
            }
        }
        for row in 0..self.rows {
            for column in if row < rows { columns } else { 0 }..self.columns {
                to[column * self.to_stride + row] = from[row * self.from_stride + column];
            }
        }
    }
}

#[inline(always)]
fn tile<T: Copy>(shape: Transposition, from: &[T], to: &mut [T]) {
    let rows: [&[T]; TILE] = std::array::from_fn(|row| &from[row * shape.from_stride..][..TILE]);
    for column in 0..TILE {
        to[column * shape.to_stride..][..TILE].copy_from_slice(&rows.map(|row| row[column]));
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
#[inline]
fn avx_tile(shape: Transposition, from: &[[u8; 4]], to: &mut [[u8; 4]]) {
    use std::arch::x86_64::*;
    let from = &from[..7 * shape.from_stride + TILE];
    let to = &mut to[..7 * shape.to_stride + TILE];
    for half in [0, 4] {
        // Four columns of row `row` in the low lane, and of row `row + 4` in the high one.
        // SAFETY: the rows are below 8 and the columns end by 8, which is within `from`.
        let load = |row: usize| unsafe {
            let start = from.as_ptr().add(row * shape.from_stride + half);
            _mm256_loadu2_m128(start.add(4 * shape.from_stride).cast(), start.cast())
        };
        let a = load(0);
        let b = load(1);
        let c = load(2);
        let d = load(3);
        let low_ab = _mm256_unpacklo_ps(a, b);
        let low_cd = _mm256_unpacklo_ps(c, d);
        let high_ab = _mm256_unpackhi_ps(a, b);
        let high_cd = _mm256_unpackhi_ps(c, d);
        let columns = [
            _mm256_shuffle_ps::<0x44>(low_ab, low_cd),
            _mm256_shuffle_ps::<0xee>(low_ab, low_cd),
            _mm256_shuffle_ps::<0x44>(high_ab, high_cd),
            _mm256_shuffle_ps::<0xee>(high_ab, high_cd),
        ];
        for (column, values) in (half..).zip(columns) {
            // SAFETY: the column is below 8, so its eight elements are within `to`.
            unsafe {
                _mm256_storeu_ps(to.as_mut_ptr().add(column * shape.to_stride).cast(), values)
            };
        }
    }
}
