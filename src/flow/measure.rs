//! Measuring the blobs of one step after another. Stored bytes that were measured before are not
//! read again.

use std::collections::HashMap;

use super::{BlobReader, LazyBlob, Named, Reader, Scratch, Span, stream_batches};
use crate::base::error::Result;
use crate::base::hash::hash;
use crate::base::progress;
use crate::blob::Accumulator;
use crate::types::dtype::DType;
use crate::types::non_finite::NonFinite;
use crate::types::numbers::{BLOCK_BYTES, widen};

#[derive(Clone, Copy, Default)]
pub(crate) struct Measure {
    pub non_finite: NonFinite,
    /// The sum of the squares of the finite values. 0 for integers.
    pub squares: f64,
    /// The same of the differences from the earlier blob, if one was given.
    pub moved_squares: f64,
    /// The same for blobs with the same bytes.
    pub digest: u128,
}

impl Measure {
    fn of(dtype: DType, values: &[u8]) -> Self {
        let mut measure = Self { digest: hash(values), ..Self::default() };
        let mut numbers = Vec::new();
        for block in values.chunks(BLOCK_BYTES).filter(|_| is_inexact(dtype)) {
            widen(dtype, block, &mut numbers);
            measure.squares += finite_squares(&mut numbers, &mut measure.non_finite);
        }
        measure
    }

    fn extend(&mut self, next: Self) {
        self.non_finite.nans += next.non_finite.nans;
        self.non_finite.infinities += next.non_finite.infinities;
        self.squares += next.squares;
        self.moved_squares += next.moved_squares;
        self.digest = hash(bytemuck::bytes_of(&[self.digest, next.digest]));
    }
}

/// Whether the type is a float or a pair of them.
pub(crate) fn is_inexact(dtype: DType) -> bool {
    dtype.is_float() || matches!(dtype, DType::C64 | DType::C128)
}

/// Counts the numbers that are not finite, and sums the squares of the rest.
fn finite_squares(numbers: &mut Vec<f64>, counts: &mut NonFinite) -> f64 {
    let sum = |numbers: &[f64]| {
        let mut sum = Accumulator::default();
        sum.add_all(numbers, |number| number * number);
        sum.total()
    };
    let all = sum(numbers);
    if all.is_finite() {
        return all;
    }
    counts.nans += numbers.iter().filter(|number| number.is_nan()).count() as u64;
    counts.infinities += numbers.iter().filter(|number| number.is_infinite()).count() as u64;
    numbers.retain(|number| number.is_finite());
    sum(numbers)
}

fn moved_squares(dtype: DType, values: &[u8], earlier: &[u8]) -> f64 {
    let mut moves = Vec::new();
    let mut old = Vec::new();
    let blocks = values.chunks(BLOCK_BYTES).zip(earlier.chunks(BLOCK_BYTES));
    let squares = blocks.filter(|(new, old)| new != old).map(|(values, earlier)| {
        widen(dtype, values, &mut moves);
        widen(dtype, earlier, &mut old);
        moves.iter_mut().zip(&old).for_each(|(new, old)| *new -= old);
        finite_squares(&mut moves, &mut NonFinite::default())
    });
    squares.sum()
}

type SpanKey = (u128, DType);

/// Remembers the spans of the last two steps that it measured, since a step leans on either.
#[derive(Default)]
pub(crate) struct StepMeasurer {
    last: HashMap<SpanKey, Measure>,
    before_last: HashMap<SpanKey, Measure>,
}

/// What a span held in the earlier step.
#[derive(Clone, Copy)]
struct Earlier<'a> {
    blob: &'a LazyBlob,
    reader: &'a dyn Reader,
    /// The digest of its values, if those have been measured.
    digest: Option<u128>,
}

impl StepMeasurer {
    fn known(&self, key: Option<SpanKey>) -> Option<Measure> {
        self.last.get(&key?).or_else(|| self.before_last.get(&key?)).copied()
    }

    /// `earlier` gives what the blob at a position was, under the same form, to measure its move.
    pub fn measure<'a>(
        &mut self,
        blobs: &[Named<'_>],
        earlier: impl Fn(usize) -> Option<&'a LazyBlob>,
    ) -> Result<Vec<Measure>> {
        let open = |at| {
            let blob = earlier(at).filter(|blob| is_inexact(blob.dtype()));
            blob.map(|blob| Ok((blob, blob.reader().map_err(|error| blob.add_location(error))?)))
        };
        let earlier =
            (0..blobs.len()).map(|at| open(at).transpose()).collect::<Result<Vec<_>>>()?;
        let prepare = |spans: Vec<Span<'_>>, (): &mut (), scratch: &mut Scratch| {
            let plan = |span: &Span<'_>| {
                let dtype = span.reader.blob.dtype();
                let key = span.reader.fingerprint(span.range.clone()).map(|print| (print, dtype));
                let before = earlier[span.blob].as_ref().map(|(blob, reader)| {
                    let key = reader.fingerprint(span.range.clone()).map(|print| (print, dtype));
                    let digest = self.known(key).map(|measure| measure.digest);
                    Earlier { blob, reader: &**reader, digest }
                });
                let has_not_moved =
                    |now: &Measure| before.is_none_or(|before| before.digest == Some(now.digest));
                (key, before, self.known(key).filter(has_not_moved))
            };
            let plans: Vec<_> = spans.iter().map(plan).collect();
            let unknown = spans.iter().zip(&plans).filter(|(_, (.., known))| known.is_none());
            scratch.expect(unknown.map(|(span, _)| (&*span.reader, span.range.clone())));
            let measure = |(Span { blob, range, reader }, (key, before, known))| {
                let measure = match known {
                    Some(known) => {
                        progress::advance(reader.blob.settings().progress.as_ref(), range.len())?;
                        known
                    }
                    None => scratch.with_buffer(range.len(), |values, scratch| {
                        read(&reader, before, range.start, values, scratch)
                    })?,
                };
                Ok((blob, key, measure))
            };
            spans.into_iter().zip(plans).map(measure).collect::<Result<Vec<_>>>()
        };
        let mut totals = vec![Measure::default(); blobs.len()];
        let mut seen = HashMap::new();
        let threads = blobs.first().map_or(0, |(_, blob)| blob.settings().threads);
        stream_batches(blobs, threads, true, 1 << 19, prepare, |measures, ()| {
            for (blob, key, measure) in measures {
                totals[blob].extend(measure);
                seen.extend(key.map(|key| (key, Measure { moved_squares: 0.0, ..measure })));
            }
            Ok(())
        })?;
        self.before_last = std::mem::replace(&mut self.last, seen);
        Ok(totals)
    }
}

fn read(
    reader: &BlobReader<'_>,
    earlier: Option<Earlier<'_>>,
    offset: usize,
    values: &mut [u8],
    scratch: &mut Scratch,
) -> Result<Measure> {
    reader.read_at(offset, values, scratch)?;
    let dtype = reader.blob.dtype();
    let mut measure = Measure::of(dtype, values);
    let may_have_moved =
        |earlier: &Earlier<'_>| !values.is_empty() && earlier.digest != Some(measure.digest);
    if let Some(Earlier { blob, reader: earlier, .. }) = earlier.filter(may_have_moved) {
        measure.moved_squares = scratch.with_buffer(values.len(), |old, scratch| {
            earlier.read_at(offset, old, scratch).map_err(|error| blob.add_location(error))?;
            Ok(moved_squares(dtype, values, old))
        })?;
    }
    Ok(measure)
}
