//! One writer's share of a state that many writers save.

use super::Value;
use crate::base::error::{Result, ensure, err};
use crate::base::wire;
use crate::flow::LazyBlob;
use crate::types::shape::{Dims, Form, Region};

/// Over a list: bytes with the whole shape and then each box's origin, as varints; then the boxes.
const BOXES: &str = "parablob.boxes";
const OWN: &str = "parablob.own";

pub(crate) enum Share<'a> {
    /// A whole blob's type and shape, and the boxes of it that this writer has.
    Boxes(Form, Vec<(Region, &'a LazyBlob)>),
    Own(&'a Value),
}

impl Value {
    /// For [`Store::save_part`](crate::Store::save_part): this writer's boxes of a blob whose
    /// whole shape is `shape`. Each box is its origin and its values. There must be at least one,
    /// which may be empty.
    pub fn boxes(
        shape: &[usize],
        boxes: impl IntoIterator<Item = (impl AsRef<[usize]>, impl Into<LazyBlob>)>,
    ) -> Result<Self> {
        let mut numbers = Vec::new();
        let mut items = vec![Self::Null];
        shape.iter().for_each(|&dim| wire::put_varint(&mut numbers, dim as u64));
        for (origin, blob) in boxes {
            let origin = origin.as_ref();
            let blob = blob.into();
            ensure!(
                [origin.len(), blob.shape().len()] == [shape.len(); 2],
                InvalidInput,
                "the box {} at {origin:?} does not have the axes of {shape:?}",
                blob.form
            );
            origin.iter().for_each(|&start| wire::put_varint(&mut numbers, start as u64));
            items.push(blob.into());
        }
        items[0] = Self::Bytes(numbers);
        let value = Self::tagged(BOXES, items);
        Share::of(&value).map(drop).map(|()| value)
    }

    /// For [`Store::save_part`](crate::Store::save_part): a value that differs between the
    /// writers. The step holds a [`Value::PerRank`] in its place.
    pub fn of_this_rank(value: impl Into<Value>) -> Self {
        Self::tagged(OWN, value)
    }
}

impl<'a> Share<'a> {
    /// `None` for a value that is the same for all the writers that have it.
    pub fn of(value: &'a Value) -> Result<Option<Self>> {
        let items = match value {
            Value::Tagged(tag, inner) if tag == OWN => return Ok(Some(Self::Own(inner))),
            Value::Tagged(tag, inner) if tag == BOXES => &**inner,
            _ => return Ok(None),
        };
        let malformed = || err!(InvalidInput, "a writer's share of a blob needs at least one box");
        let Value::List(items) = items else { return Err(malformed()) };
        let [Value::Bytes(encoded), Value::Blob(first), ..] = &items[..] else {
            return Err(malformed());
        };
        let mut encoded = &encoded[..];
        let mut next_dims = || -> Result<Dims> {
            first.shape().iter().map(|_| Ok(wire::take_varint(&mut encoded)? as usize)).collect()
        };
        let whole = Form::new(first.dtype(), &next_dims()?)?;
        let boxes = items[1..].iter().map(|item| {
            let Value::Blob(blob) = item else { return Err(malformed()) };
            ensure!(
                (blob.dtype(), blob.shape().len()) == (whole.dtype, whole.dims.len()),
                Mismatch,
                "{} is no box of {whole}",
                blob.form
            );
            let origin = next_dims()?.into_iter().zip(blob.shape());
            let ranges: smallvec::SmallVec<[_; 4]> =
                origin.map(|(start, &length)| start..start.saturating_add(length)).collect();
            Ok((Region::new(&whole, &ranges)?, blob))
        });
        let boxes = boxes.collect::<Result<_>>()?;
        Ok(Some(Self::Boxes(whole, boxes)))
    }
}
