//! Any serializable value, into a tree.

use serde::ser::{self, Error as _, Serialize};

use super::{Failure, handoff};
use crate::state::{FromValue, Key, Map, Value, convert};

/// Tells `Some(None)` and `Some(())` from `None`, which would otherwise all be null.
pub(super) const SOME: &str = "Some";

pub(super) struct Serializer;

type Made = Result<Value, Failure>;

fn in_variant(variant: Option<&str>, made: Made) -> Made {
    match variant {
        Some(name) => {
            Ok(Map::from_iter([(name, made.map_err(|failure| failure.under(name))?)]).into())
        }
        None => made,
    }
}

macro_rules! scalars {
    ($($method:ident $type:ty),+) => {$(
        fn $method(self, value: $type) -> Made {
            Ok(value.into())
        }
    )+};
}

impl ser::Serializer for Serializer {
    type Ok = Value;
    type Error = Failure;
    type SerializeSeq = Items;
    type SerializeTuple = Items;
    type SerializeTupleStruct = Items;
    type SerializeTupleVariant = Items;
    type SerializeMap = Entries;
    type SerializeStruct = Entries;
    type SerializeStructVariant = Entries;

    scalars!(serialize_bool bool, serialize_f32 f32, serialize_f64 f64, serialize_str &str, serialize_bytes &[u8]);
    scalars!(serialize_i8 i8, serialize_i16 i16, serialize_i32 i32, serialize_i64 i64, serialize_i128 i128);
    scalars!(serialize_u8 u8, serialize_u16 u16, serialize_u32 u32, serialize_u64 u64, serialize_u128 u128);

    fn serialize_char(self, value: char) -> Made {
        Ok(value.to_string().into())
    }

    fn serialize_none(self) -> Made {
        Ok(Value::Null)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Made {
        let inner = value.serialize(self)?;
        Ok(if matches!(inner.untagged(), Value::Null) { Value::tagged(SOME, inner) } else { inner })
    }

    fn serialize_unit(self) -> Made {
        Ok(Value::Null)
    }

    fn serialize_unit_struct(self, _: &str) -> Made {
        Ok(Value::Null)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Made {
        Ok(variant.into())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Made {
        let inner = value.serialize(self)?;
        if name != handoff::TICKET {
            return Ok(inner);
        }
        u64::from_value(&inner)
            .ok()
            .and_then(handoff::redeem)
            .ok_or_else(|| Failure::custom("a blob was serialized on another thread"))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Made {
        in_variant(Some(variant), value.serialize(self))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Items, Failure> {
        Ok(Items::default())
    }

    fn serialize_tuple(self, _: usize) -> Result<Items, Failure> {
        Ok(Items::default())
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Items, Failure> {
        Ok(Items::default())
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Items, Failure> {
        Ok(Items { variant: Some(variant), ..Items::default() })
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Entries, Failure> {
        Ok(Entries::default())
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Entries, Failure> {
        Ok(Entries::default())
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Entries, Failure> {
        Ok(Entries { variant: Some(variant), ..Entries::default() })
    }
}

fn child<T: Serialize + ?Sized>(
    variant: Option<&str>,
    part: impl std::fmt::Display,
    value: &T,
) -> Made {
    let made = value.serialize(Serializer).map_err(|failure| failure.under(part));
    made.or_else(|failure| in_variant(variant, Err(failure)))
}

#[derive(Default)]
pub(super) struct Items {
    variant: Option<&'static str>,
    items: Vec<Value>,
}

macro_rules! items {
    ($($trait:ident $method:ident),+) => {$(
        impl ser::$trait for Items {
            type Ok = Value;
            type Error = Failure;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Failure> {
                child(self.variant, self.items.len(), value).map(|item| self.items.push(item))
            }

            fn end(self) -> Made {
                let remedy = "make the field a Blob, or give it #[serde(with = \"parablob::as_blob\")]";
                in_variant(self.variant, Ok(convert::list(self.items, remedy)))
            }
        }
    )+};
}

items!(SerializeSeq serialize_element, SerializeTuple serialize_element);
items!(SerializeTupleStruct serialize_field, SerializeTupleVariant serialize_field);

#[derive(Default)]
pub(super) struct Entries {
    variant: Option<&'static str>,
    map: Map,
    key: Option<Key>,
}

impl Entries {
    fn put<T: Serialize + ?Sized>(&mut self, key: Key, value: &T) -> Result<(), Failure> {
        let value = child(self.variant, &key, value)?;
        self.map.insert(key, value).map_err(Failure)
    }
}

impl ser::SerializeMap for Entries {
    type Ok = Value;
    type Error = Failure;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Failure> {
        self.key = Some(key.serialize(Serializer)?.try_into().map_err(Failure)?);
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Failure> {
        let key = self.key.take().ok_or_else(|| Failure::custom("a value came before its key"))?;
        self.put(key, value)
    }

    fn end(self) -> Made {
        Ok(self.map.into())
    }
}

macro_rules! fields {
    ($($trait:ident),+) => {$(
        impl ser::$trait for Entries {
            type Ok = Value;
            type Error = Failure;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result<(), Failure> {
                self.put(name.into(), value)
            }

            fn end(self) -> Made {
                in_variant(self.variant, Ok(self.map.into()))
            }
        }
    )+};
}

fields!(SerializeStruct, SerializeStructVariant);
