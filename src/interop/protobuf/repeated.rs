//! A repeated number field as a blob's values, however its writer laid it out.

use std::ops::Range;

use super::fields::{self, Field};
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::interop::cursor::Cursor;
use crate::interop::readers::{Computed, Data, computed};

/// How one entry is encoded, and so how many bytes of values it gives.
#[derive(Clone, Copy)]
pub(super) enum Scalar {
    Fixed(usize),
    /// A varint, of which this many low bytes are the value.
    Varint(usize),
}

pub(super) struct Repeated {
    input: Input,
    message: Range<usize>,
    number: u64,
    scalar: Scalar,
    /// The bytes of values.
    pub len: usize,
    /// Where they lie, if they do so in one stretch and as they are.
    pub stretch: Option<Range<usize>>,
}

enum Values {
    Stretch(Range<usize>),
    One([u8; 8], usize),
}

impl Repeated {
    pub fn find(
        cursor: &mut Cursor<'_>,
        message: &Range<usize>,
        number: u64,
        scalar: Scalar,
    ) -> Result<Self> {
        let mut found = Self {
            input: cursor.input.clone(),
            message: message.clone(),
            number,
            scalar,
            len: 0,
            stretch: None,
        };
        let mut len = 0;
        let mut stretch = Some(0..0);
        found.each(cursor, |_, values| {
            (stretch, len) = match values {
                Values::Stretch(range) => ((len == 0).then_some(range.clone()), len + range.len()),
                Values::One(_, width) => (None, len + width),
            };
            Ok(())
        })?;
        (found.len, found.stretch) = (len, stretch);
        Ok(found)
    }

    /// The value of a `bytes` field.
    pub fn raw(input: &Input, range: Range<usize>) -> Self {
        Self {
            input: input.clone(),
            message: 0..0,
            number: 0,
            scalar: Scalar::Fixed(1),
            len: range.len(),
            stretch: Some(range),
        }
    }

    /// Visits the field's values in order. For values that lie in the file as one stretch, `visit`
    /// also gets the cursor, to read them with.
    fn each(
        &self,
        cursor: &mut Cursor<'_>,
        mut visit: impl FnMut(Option<&mut Cursor<'_>>, Values) -> Result<()>,
    ) -> Result<()> {
        fields::each(cursor, &self.message, |cursor, number, field| match (self.scalar, field) {
            _ if number != self.number => Ok(()),
            (Scalar::Varint(width), field) => fields::each_integer(cursor, field, |value| {
                visit(None, Values::One(value.to_le_bytes(), width))
            }),
            (Scalar::Fixed(width), Field::Delimited(range)) => {
                ensure!(
                    range.len().is_multiple_of(width),
                    Damaged,
                    "a packed field ends inside a number"
                );
                visit(Some(cursor), Values::Stretch(range))
            }
            (Scalar::Fixed(4), Field::Fixed32(range))
            | (Scalar::Fixed(8), Field::Fixed64(range)) => {
                visit(Some(cursor), Values::Stretch(range))
            }
            _ => Err(err!(Damaged, "protobuf field {number} has the wrong wire type")),
        })
    }

    pub fn into_data(self) -> Result<Data> {
        match &self.stretch {
            Some(range) => Data::raw(&self.input, range.start, range.len()),
            None => {
                let len = self.len;
                Ok(computed(self, len))
            }
        }
    }
}

/// Varints and scattered entries cannot be found without decoding all that come before them, so the
/// whole field is one slab.
impl Computed for Repeated {
    fn slab_at(&self, _: usize) -> Range<usize> {
        0..self.len
    }

    fn compute(&self, _: usize, mut slab: &mut [u8]) -> Result<()> {
        let changed = || err!(Damaged, "the file has changed since it was opened");
        self.each(&mut Cursor::new(&self.input), |cursor, values| {
            match (values, cursor) {
                (Values::One(bytes, width), _) => slab
                    .split_off_mut(..width)
                    .ok_or_else(changed)?
                    .copy_from_slice(&bytes[..width]),
                (Values::Stretch(range), cursor) => {
                    let cursor = cursor.expect("it comes with a stretch");
                    cursor.position = range.start;
                    slab.split_off_mut(..range.len())
                        .ok_or_else(changed)?
                        .copy_from_slice(&cursor.peek(range.len())?[..range.len()]);
                }
            }
            Ok(())
        })
    }
}
