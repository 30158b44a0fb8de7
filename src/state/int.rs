//! Integers of any size.

use std::fmt;

/// An integer of any size, such as the 128-bit state of one of NumPy's generators.
///
/// It prints in decimal up to 128 bits, and in hexadecimal beyond.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Int(Repr);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Repr {
    Small(i64),
    /// The shortest form, which has more than 8 bytes.
    Big(Box<[u8]>),
}

fn sign_fill(bytes: &[u8]) -> u8 {
    bytes.last().map_or(0, |&top| (top as i8 >> 7) as u8)
}

fn extended<const N: usize>(bytes: &[u8]) -> Option<[u8; N]> {
    let mut wide = [sign_fill(bytes); N];
    wide.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(wide)
}

impl Int {
    /// From little-endian two's complement of any length.
    pub fn from_le_bytes(mut bytes: &[u8]) -> Self {
        while let Some((&top, rest)) = bytes.split_last()
            && top == sign_fill(rest)
        {
            bytes = rest;
        }
        Self(extended(bytes).map_or_else(
            || Repr::Big(bytes.into()),
            |small| Repr::Small(i64::from_le_bytes(small)),
        ))
    }

    /// As little-endian two's complement, in 8 bytes or more.
    pub fn to_le_bytes(&self) -> Vec<u8> {
        match &self.0 {
            Repr::Small(value) => value.to_le_bytes().into(),
            Repr::Big(bytes) => bytes.to_vec(),
        }
    }

    /// As a Rust integer, if it fits.
    pub fn to<T: TryFrom<i128> + TryFrom<u128>>(&self) -> Option<T> {
        match &self.0 {
            Repr::Small(value) => T::try_from(i128::from(*value)).ok(),
            Repr::Big(bytes) => match (extended(bytes), bytes.split_first_chunk()) {
                (Some(signed), _) => T::try_from(i128::from_le_bytes(signed)).ok(),
                (_, Some((unsigned, [0]))) => T::try_from(u128::from_le_bytes(*unsigned)).ok(),
                _ => None,
            },
        }
    }
}

macro_rules! from_integers {
    ($($type:ty),+) => {$(
        impl From<$type> for Int {
            fn from(value: $type) -> Self {
                let sign = if value > 0 { 0 } else { 0xff };
                i64::try_from(value).map_or_else(|_| Self::from_le_bytes(&[&value.to_le_bytes()[..], &[sign]].concat()), |small| Self(Repr::Small(small)))
            }
        }
    )+};
}

from_integers!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);

impl fmt::Display for Int {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(value) = self.to::<i128>() {
            return value.fmt(f);
        } else if let Some(value) = self.to::<u128>() {
            return value.fmt(f);
        }
        let mut magnitude = self.to_le_bytes();
        if sign_fill(&magnitude) != 0 {
            f.write_str("-")?;
            let mut carry = true;
            for byte in &mut magnitude {
                (*byte, carry) = (!*byte).overflowing_add(carry.into());
            }
        }
        f.write_str("0x")?;
        magnitude
            .iter()
            .rev()
            .skip_while(|&&byte| byte == 0)
            .try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Int {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
