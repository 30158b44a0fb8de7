//! Getting blobs past serde, whose data model has no place for a reference.
//!
//! During one of our calls, a blob waits in a table on this thread, and its number goes through
//! serde as a *ticket*. A ticket survives the buffering that `flatten` and tagged enums do. With any
//! other serializer, a blob is a struct with its bytes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;

use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use super::Failure;
use crate::base::error::{Error, ErrorKind, Result, ensure};
use crate::base::sync::OnDrop;
use crate::blob::{AnyBlob, Blob};
use crate::flow::LazyBlob;
use crate::state::{FromValue, Value};
use crate::types::element::Contents;

/// The name of the newtype that a ticket is written as, and the key of the map that it is read as.
pub(super) const TICKET: &str = "$parablob::ticket";

#[derive(Default)]
struct Table {
    waiting: Vec<Option<Value>>,
    /// The tickets that were given to a serializer, and have not reached ours.
    unredeemed: usize,
    /// The blobs that have been read, so that ties stay.
    read: HashMap<[usize; 4], LazyBlob>,
    /// A failure to read. serde passes on only its text, and an untagged enum not even that.
    failure: Option<Error>,
}

thread_local! {
    /// A table for each of our calls that is under way on this thread, since one may call another.
    static TABLES: RefCell<Vec<Table>> = const { RefCell::new(Vec::new()) };
}

fn with_table<R>(work: impl FnOnce(&mut Table) -> R) -> Option<R> {
    TABLES.with_borrow_mut(|tables| tables.last_mut().map(work))
}

pub(super) fn is_ours() -> bool {
    with_table(|_| ()).is_some()
}

pub(super) fn during<T>(work: impl FnOnce() -> Result<T, Failure>) -> Result<T> {
    TABLES.with_borrow_mut(|tables| tables.push(Table::default()));
    let _pop = OnDrop(|| drop(TABLES.with_borrow_mut(Vec::pop)));
    let outcome = work().map_err(|Failure(error)| error);
    let table = with_table(std::mem::take).expect("it was just pushed");
    match (table.failure, outcome) {
        (Some(failure), outcome) => {
            Err(match (failure.blob(), outcome.as_ref().err().and_then(Error::blob)) {
                (None, Some(name)) => failure.in_blob(name),
                _ => failure,
            })
        }
        (None, outcome) => {
            let value = outcome?;
            ensure!(
                table.unredeemed == 0,
                Unsupported,
                "a blob was given to another serializer, inside a call of ours"
            );
            Ok(value)
        }
    }
}

pub(super) fn issue(value: Value) -> u64 {
    let push = |table: &mut Table| {
        table.waiting.push(Some(value));
        table.waiting.len() as u64 - 1
    };
    with_table(push).expect("one of our calls is under way")
}

fn look_up(ticket: u64) -> Option<Value> {
    with_table(|table| table.waiting.get(ticket as usize)?.clone())?
}

/// Takes the blob that a ticket stands for out of the table. Only our serializer calls this.
pub(super) fn redeem(ticket: u64) -> Option<Value> {
    with_table(|table| {
        table.unredeemed = table.unredeemed.saturating_sub(1);
        table.waiting.get_mut(ticket as usize)?.take()
    })?
}

/// Turns our error into the deserializer's, and remembers one that is about the stored bytes.
pub(super) fn failed<E: de::Error>(error: Error) -> E {
    if error.kind() == ErrorKind::Mismatch {
        return E::custom(error.message());
    }
    with_table(|table| table.failure = table.failure.take().or(Some(error.clone())));
    E::custom(error)
}

pub(super) fn serialize_ticket<S: Serializer>(
    value: Value,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    with_table(|table| table.unredeemed += 1);
    serializer.serialize_newtype_struct(TICKET, &issue(value))
}

struct Ticket;

impl<'de> Visitor<'de> for Ticket {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a blob")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<Value, D::Error> {
        inner.deserialize_any(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let is_ticket = map.next_key::<String>()?.is_some_and(|key| key == TICKET);
        let ticket = if is_ticket { look_up(map.next_value()?) } else { None };
        ticket.ok_or_else(|| de::Error::invalid_type(de::Unexpected::Map, &self))
    }
}

pub(super) fn deserialize_ticket<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Value, D::Error> {
    deserializer.deserialize_newtype_struct(TICKET, Ticket)
}

/// A blob for other serializers.
#[derive(Serialize, Deserialize)]
#[serde(rename = "Blob")]
struct Portable {
    dtype: String,
    shape: Vec<usize>,
    version: Option<i64>,
    /// Little-endian, in row-major order.
    bytes: Vec<u8>,
}

impl Serialize for LazyBlob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if is_ours() {
            return serialize_ticket(self.clone().into(), serializer);
        }
        let bytes = self
            .read()
            .and_then(|blob| Ok(blob.cpu_data()?.to_vec()))
            .map_err(ser::Error::custom)?;
        Portable {
            dtype: self.dtype().to_string(),
            shape: self.shape().into(),
            version: self.version(),
            bytes,
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for LazyBlob {
    /// Its values are not read.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if is_ours() {
            return Self::from_value(&deserialize_ticket(deserializer)?).map_err(failed);
        }
        let Portable { dtype, shape, version, bytes } = Portable::deserialize(deserializer)?;
        let blob = dtype.parse().and_then(|dtype| AnyBlob::from_bytes(dtype, shape, &bytes));
        let mut blob = blob.map_err(de::Error::custom)?;
        blob.set_version(version);
        Ok(Self::detached(&blob))
    }
}

impl<T: Contents> Serialize for Blob<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        LazyBlob::from(self).serialize(serializer)
    }
}

impl<'de, T: Contents> Deserialize<'de> for Blob<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let lazy = LazyBlob::deserialize(deserializer)?;
        let read = || {
            // The type is checked before anything is read.
            AnyBlob::zeroed(lazy.dtype(), [0])?.alias_as::<T>()?;
            let known = with_table(|table| table.read.get(&lazy.identity()).cloned()).flatten();
            let mut blob = known.as_ref().unwrap_or(&lazy).read()?;
            with_table(|table| table.read.insert(lazy.identity(), LazyBlob::detached(&blob)));
            blob.reshape(lazy.shape())?;
            blob.set_version(lazy.version());
            blob.alias_as()
        };
        read().map_err(failed)
    }
}

const ONLY_OURS: &str =
    "a parablob::Value goes only through State::from_serde and State::deserialize";

impl Serialize for Value {
    /// Only for [`State::from_serde`](crate::State::from_serde).
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if is_ours() {
            serialize_ticket(self.clone(), serializer)
        } else {
            Err(ser::Error::custom(ONLY_OURS))
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    /// Only for [`State::deserialize`](crate::State::deserialize), and not under `flatten` or in a
    /// tagged or untagged enum.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if is_ours() { deserialize_ticket(deserializer) } else { Err(de::Error::custom(ONLY_OURS)) }
    }
}
