//! A tree, into any deserializable value.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeSeed, Error as _, Visitor};
use serde::forward_to_deserialize_any;

use super::ser::SOME;
use super::{Failure, handoff};
use crate::flow::LazyBlob;
use crate::state::{Key, Value, names};
use crate::types::dtype::DType;

#[derive(Clone, Copy)]
pub(super) struct Deserializer<'a>(pub &'a Value);

fn visit_ticket<'de, V: Visitor<'de>>(value: &Value, visitor: V) -> Result<V::Value, Failure> {
    visitor.visit_map(MapDeserializer::new(
        [(handoff::TICKET, handoff::issue(value.clone()))].into_iter(),
    ))
}

/// A blob's elements in row-major order, for a plain `Vec` or an array.
fn visit_elements<'de, V: Visitor<'de>>(blob: &LazyBlob, visitor: V) -> Result<V::Value, Failure> {
    macro_rules! visit {
        ($($dtype:ident $type:ty $(: $widen:path)?),+) => {
            match blob.dtype() {
                $(DType::$dtype => {
                    let values = blob.to_vec::<$type>().map_err(handoff::failed::<Failure>)?;
                    let items = SeqDeserializer::new(values.into_iter()$(.map($widen))?);
                    de::Deserializer::deserialize_any(items, visitor)
                })+
                other => Err(Failure::custom(format_args!("a blob of {other} needs a Blob to go into"))),
            }
        };
    }
    visit!(Bool bool, U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64,
        F16 half::f16: f32::from, BF16 half::bf16: f32::from, F32 f32, F64 f64)
}

/// A visitor that expects no blob must not be shown a ticket, which it would take for a map.
macro_rules! not_blobs {
    ($($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
            match self.0.untagged() {
                Value::Blob(_) => Err(Failure::invalid_type(de::Unexpected::Other("a blob"), &visitor)),
                _ => self.deserialize_any(visitor),
            }
        }
    )+};
}

impl<'de> de::Deserializer<'de> for Deserializer<'_> {
    type Error = Failure;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Int(int) => match (int.to(), int.to(), int.to(), int.to()) {
                (Some(value), ..) => visitor.visit_u64(value),
                (_, Some(value), ..) => visitor.visit_i64(value),
                (_, _, Some(value), _) => visitor.visit_u128(value),
                (.., Some(value)) => visitor.visit_i128(value),
                _ => Err(Failure::custom(format_args!("{int} does not fit in 128 bits"))),
            },
            Value::Float(value) => visitor.visit_f64(*value),
            Value::Str(text) => visitor.visit_str(text),
            Value::Bytes(bytes) => visitor.visit_bytes(bytes),
            Value::Blob(_) => visit_ticket(self.0, visitor),
            Value::Tagged(tag, inner) if tag == SOME => visitor.visit_some(Deserializer(inner)),
            Value::Tagged(_, inner) => Deserializer(inner).deserialize_any(visitor),
            Value::List(items) | Value::PerRank(items) => {
                let mut rest = Items(items.iter().enumerate());
                let value = visitor.visit_seq(&mut rest)?;
                match rest.0.len() {
                    0 => Ok(value),
                    extra => Err(Failure::custom(format_args!(
                        "expected {} items, found {}",
                        items.len() - extra,
                        items.len()
                    ))),
                }
            }
            Value::Map(map) => {
                let entries = map.iter().filter(|(key, item)| !names::is_bookkeeping(key, item));
                visitor.visit_map(Entries { entries, current: None })
            }
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match self.0 {
            Value::Null => visitor.visit_none(),
            Value::Tagged(tag, inner) if tag == SOME => visitor.visit_some(Deserializer(inner)),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, Failure> {
        if name == handoff::TICKET {
            visit_ticket(self.0, visitor)
        } else {
            visitor.visit_newtype_struct(self)
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match self.0.untagged() {
            Value::Blob(blob) => visit_elements(blob, visitor),
            Value::Bytes(bytes) => {
                SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Failure> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Failure> {
        match self.0.untagged() {
            Value::Str(name) => visitor.visit_enum(Variant(&name.into(), &Value::Null)),
            Value::Map(map) if map.len() == 1 => {
                let (name, contents) = map.iter().next().expect("there is one");
                visitor.visit_enum(Variant(name, contents))
            }
            other => Err(Failure::custom(format_args!(
                "expected a variant's name, or a map with one, found {}",
                other.description()
            ))),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        visitor.visit_unit()
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Failure> {
        self.deserialize_map(visitor)
    }

    not_blobs! {
        deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128 deserialize_f32
        deserialize_f64 deserialize_char deserialize_str deserialize_string deserialize_map
    }

    forward_to_deserialize_any! { bytes byte_buf unit unit_struct tuple_struct identifier }
}

struct Items<'a>(std::iter::Enumerate<std::slice::Iter<'a, Value>>);

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Failure;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Failure> {
        let next = self.0.next();
        next.map(|(at, item)| {
            seed.deserialize(Deserializer(item)).map_err(|failure| failure.under(at))
        })
        .transpose()
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.0.len())
    }
}

struct Entries<'a, I> {
    entries: I,
    current: Option<(&'a Key, &'a Value)>,
}

impl<'de, 'a, I: Iterator<Item = (&'a Key, &'a Value)>> de::MapAccess<'de> for Entries<'a, I> {
    type Error = Failure;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Failure> {
        self.current = self.entries.next();
        let read = |(key, _): (&Key, _)| {
            seed.deserialize(Deserializer(&key.clone().into()))
                .map_err(|failure| failure.under(key))
        };
        self.current.map(read).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Failure> {
        let (key, value) = self
            .current
            .take()
            .ok_or_else(|| Failure::custom("a value was asked for before its key"))?;
        seed.deserialize(Deserializer(value)).map_err(|failure| failure.under(key))
    }
}

struct Variant<'a>(&'a Key, &'a Value);

impl<'de> de::EnumAccess<'de> for Variant<'_> {
    type Error = Failure;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self), Failure> {
        Ok((seed.deserialize(Deserializer(&self.0.clone().into()))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_> {
    type Error = Failure;

    fn unit_variant(self) -> Result<(), Failure> {
        self.newtype_variant()
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Failure> {
        seed.deserialize(Deserializer(self.1)).map_err(|failure| failure.under(self.0))
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Failure> {
        de::Deserializer::deserialize_seq(Deserializer(self.1), visitor)
            .map_err(|failure| failure.under(self.0))
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &[&str], visitor: V) -> Result<V::Value, Failure> {
        de::Deserializer::deserialize_map(Deserializer(self.1), visitor)
            .map_err(|failure| failure.under(self.0))
    }
}
