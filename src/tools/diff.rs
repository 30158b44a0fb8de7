//! Comparing two states.

use std::collections::{HashMap, VecDeque};

use crate::base::error::Result;
use crate::flow::{self, BlobReader, Scratch, Span};
use crate::state::{State, Value};
use crate::types::dtype::DType;
use crate::types::numbers::{BLOCK_BYTES, small_codes, widen};

/// One flat name under which two states differ.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Difference {
    /// The flat name.
    pub name: String,
    /// What the first state has there.
    pub a: Option<Value>,
    /// What the second state has there.
    pub b: Option<Value>,
    /// How they differ.
    pub change: Change,
}

/// How two states differ under one name.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Change {
    /// Only one of them has it.
    Presence,
    /// The blobs differ in type or shape.
    Form,
    /// Some of the blobs' elements differ in their bits.
    #[non_exhaustive]
    Elements {
        /// How many.
        count: u64,
        /// The greatest absolute difference among them. NaN if one of a pair is NaN.
        max: f64,
        /// The mean absolute difference over all elements.
        mean: f64,
    },
    /// The blobs have the same elements and different versions.
    Version,
    /// Plain values differ, or only one is a blob.
    Value,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    count: u64,
    max: f64,
    sum: f64,
}

impl Tally {
    fn add(&mut self, other: Self) {
        // Unlike `f64::max`, this keeps a NaN.
        let max = if other.max > self.max || other.max.is_nan() { other.max } else { self.max };
        *self = Self { count: self.count + other.count, max, sum: self.sum + other.sum };
    }

    fn of(dtype: DType, a: &[u8], b: &[u8]) -> Self {
        let mut tally = Self::default();
        let mut left = Vec::new();
        let mut right = Vec::new();
        for (a, b) in a.chunks(BLOCK_BYTES).zip(b.chunks(BLOCK_BYTES)).filter(|(a, b)| a != b) {
            widen(dtype, a, &mut left);
            widen(dtype, b, &mut right);
            let distance = |at: usize| {
                let word = |bytes: &[u8]| bytes.as_chunks().0[at];
                match dtype {
                    DType::C64 | DType::C128 => {
                        (left[2 * at] - right[2 * at]).hypot(left[2 * at + 1] - right[2 * at + 1])
                    }
                    // These do not fit an f64, so they are subtracted first.
                    DType::I64 => {
                        i64::from_le_bytes(word(a)).abs_diff(i64::from_le_bytes(word(b))) as f64
                    }
                    DType::U64 => {
                        u64::from_le_bytes(word(a)).abs_diff(u64::from_le_bytes(word(b))) as f64
                    }
                    _ => (left[at] - right[at]).abs(),
                }
            };
            let note = |(at, differs): (usize, bool)| {
                if differs {
                    let distance = distance(at);
                    tally.add(Self { count: 1, max: distance, sum: distance });
                }
            };
            match dtype.bits() / 8 {
                0 => small_codes(dtype, a)
                    .zip(small_codes(dtype, b))
                    .map(|(a, b)| a != b)
                    .enumerate()
                    .for_each(note),
                width => a
                    .chunks(width)
                    .zip(b.chunks(width))
                    .map(|(a, b)| a.iter().ne(b))
                    .enumerate()
                    .for_each(note),
            }
        }
        tally
    }
}

/// Compares blobs and plain values by flat name, to the bit and in bounded memory.
///
/// Order, ties, tags and metadata are not compared. Returns nothing for equal states.
pub fn diff(a: &State, b: &State) -> Result<Vec<Difference>> {
    let in_a = a.leaves();
    let in_b = b.leaves();
    // A flat name can occur twice. Occurrences are paired in order.
    let mut unpaired = HashMap::<&str, VecDeque<usize>>::with_capacity(in_b.len());
    in_b.iter()
        .enumerate()
        .for_each(|(at, (name, _))| unpaired.entry(name).or_default().push_back(at));
    let mut pairs: Vec<_> = in_a
        .iter()
        .map(|(name, value)| {
            (
                name,
                Some(*value),
                unpaired.get_mut(&name[..]).and_then(VecDeque::pop_front).map(|at| in_b[at].1),
            )
        })
        .collect();
    let mut only_in_b: Vec<_> = unpaired.into_values().flatten().collect();
    only_in_b.sort_unstable();
    pairs.extend(only_in_b.into_iter().map(|at| (&in_b[at].0, None, Some(in_b[at].1))));

    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for &(name, a, b) in &pairs {
        if let (Some(Value::Blob(a)), Some(Value::Blob(b))) = (a, b)
            && a.form == b.form
        {
            ours.push((name.clone(), a));
            theirs.push(BlobReader::open(name, b)?);
        }
    }
    let compare = |span: &Span<'_>, values: &[u8], scratch: &mut Scratch| {
        scratch.with_buffer(values.len(), |other, scratch| {
            theirs[span.blob].read_at(span.range.start, other, scratch)?;
            Ok(Tally::of(span.reader.blob.dtype(), values, other))
        })
    };
    let mut tallies = vec![Tally::default(); ours.len()];
    flow::stream(
        &ours,
        ours.first().map_or(0, |(_, blob)| blob.settings().threads),
        compare,
        |span, _, tally| {
            tallies[span.blob].add(tally);
            Ok(())
        },
    )?;

    let mut tallies = tallies.into_iter();
    let difference = |(name, a, b): (&String, Option<&Value>, Option<&Value>)| {
        let change = match (a, b) {
            (Some(Value::Blob(a)), Some(Value::Blob(b))) if a.form != b.form => Change::Form,
            (Some(Value::Blob(a)), Some(Value::Blob(b))) => match tallies.next()? {
                Tally { count: 0, .. } => {
                    (a.version() != b.version()).then_some(Change::Version)?
                }
                Tally { count, max, sum } => {
                    Change::Elements { count, max, mean: sum / a.count() as f64 }
                }
            },
            (Some(a), Some(b)) => (a != b).then_some(Change::Value)?,
            _ => Change::Presence,
        };
        Some(Difference { name: name.clone(), a: a.cloned(), b: b.cloned(), change })
    };
    Ok(pairs.into_iter().filter_map(difference).collect())
}
