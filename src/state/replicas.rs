//! Blobs that several writers of a step hold alike. One of them writes each, and all hash it.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Share, State, Value};
use crate::base::error::{Result, err};
use crate::base::hash::hash;
use crate::flow::{self, LazyBlob};

/// Every writer writes a blob of at most this size, and the commit compares the copies.
const SMALL_BYTES: usize = 64 << 10;

/// One writer's state, in a save in which several writers hold the same large blobs or boxes, as
/// data-parallel ranks do. The writers share the writing, and their copies are compared.
///
/// You carry the messages, which are bytes:
///
/// 1. Each writer sends its [`offer`](Self::offer) to one of them, which calls
///    [`divide`](Self::divide) and sends each its share.
/// 2. Each passes the state that [`trim`](Self::trim) gives to
///    [`Store::save_part`](crate::Store::save_part), and sends its hashes with its receipt.
/// 3. The writer that commits first calls [`compare`](Self::compare).
#[derive(Clone, Debug)]
pub struct Part {
    state: State,
    threads: usize,
}

/// A large blob, or a large box of one. It is the same for each writer that has it.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Replica {
    name: String,
    /// Tells apart values that have one flat name, as the keys `1` and `"1"` do.
    nth: usize,
    origin: Vec<usize>,
    bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Duty {
    /// No other writer has it.
    Write,
    WriteAndHash,
    Hash,
}

type PlacedBlobs = Vec<(Vec<usize>, LazyBlob)>;

fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("it holds only numbers and text")
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    serde_json::from_slice(message)
        .map_err(|cause| err!(InvalidInput, "this is not a message of a writer's part: {cause}"))
}

impl From<State> for Part {
    fn from(state: State) -> Self {
        Self { state, threads: 0 }
    }
}

impl Part {
    /// The most threads that [`trim`](Self::trim) hashes on. The default, 0, is this process's share
    /// of the cores.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Lists this writer's large blobs and boxes. Nothing is read.
    pub fn offer(&self) -> Result<Vec<u8>> {
        let mut found = Vec::new();
        let _unchanged = self.without(|replica, blob| {
            found.push((replica, blob.identity()));
            Ok(false)
        })?;
        let mut uses = HashMap::<_, usize>::new();
        found.iter().for_each(|(_, storage)| *uses.entry(storage).or_default() += 1);
        let is_tied = |storage| uses[storage] > 1;
        let offer = found.iter().map(|(replica, storage)| (replica, is_tied(storage)));
        Ok(encode(&Vec::from_iter(offer)))
    }

    /// Chooses who writes what, so that all write about as much. The offers, and the shares that
    /// it returns, are in the order of the ranks.
    pub fn divide(offers: &[impl AsRef<[u8]>]) -> Result<Vec<Vec<u8>>> {
        let mut duties = Vec::new();
        // Each holder is a rank and a position in its offer.
        let mut replicas = IndexMap::<Replica, (Vec<(usize, usize)>, bool)>::new();
        for (rank, offer) in offers.iter().enumerate() {
            let offer: Vec<(Replica, bool)> = decode(offer.as_ref())?;
            duties.push(vec![Duty::Hash; offer.len()]);
            for (position, (replica, is_tied)) in offer.into_iter().enumerate() {
                let (holders, is_tied_anywhere) = replicas.entry(replica).or_default();
                holders.push((rank, position));
                *is_tied_anywhere |= is_tied;
            }
        }
        // Each replica goes to the holder that has the least to write so far. That balances best if
        // the replicas with the fewest holders go first, and among them the largest.
        replicas.sort_by_cached_key(|replica, (holders, _)| (holders.len(), !replica.bytes));
        let mut loads = vec![0; offers.len()];
        for (replica, (holders, is_tied)) in replicas {
            // A tied blob goes to its first holder. The commit learns of a tie only from the first
            // part that has both names, so that part must be the one with the values.
            let choices = if is_tied { &holders[..1] } else { &holders[..] };
            let &(rank, position) =
                choices.iter().min_by_key(|(rank, _)| loads[*rank]).expect("it has a holder");
            loads[rank] = replica.bytes.saturating_add(loads[rank]);
            duties[rank][position] =
                if holders.len() == 1 { Duty::Write } else { Duty::WriteAndHash };
        }
        Ok(duties.iter().map(encode).collect())
    }

    /// Returns the state without the blobs that other writers will write, and the hashes of all the
    /// blobs that others hold too. It fails as [reading](crate::ErrorKind#reading) does.
    pub fn trim(&self, share: &[u8]) -> Result<(State, Vec<u8>)> {
        let mut duties = decode::<Vec<Duty>>(share)?.into_iter();
        let mut shared = Vec::new();
        let state = self.without(|replica, blob| {
            let duty =
                duties.next().ok_or_else(|| err!(Mismatch, "the share is another part's"))?;
            if duty != Duty::Write {
                shared.push((replica, blob.clone()));
            }
            Ok(duty == Duty::Hash)
        })?;
        let named =
            Vec::from_iter(shared.iter().map(|(replica, blob)| (replica.name.clone(), blob)));
        let mut digests = vec![0; shared.len()];
        flow::stream_hashes(&named, self.threads, |span, chunk| {
            digests[span.blob] = hash(bytemuck::bytes_of(&[digests[span.blob], chunk]));
            Ok(())
        })?;
        let replicas = shared.iter().map(|(replica, _)| replica);
        Ok((state, encode(&Vec::from_iter(replicas.zip(digests)))))
    }

    /// Fails with [`Mismatch`](crate::ErrorKind::Mismatch) if two writers' copies of a blob differ.
    /// The hashes are in the order of the ranks.
    pub fn compare(hashes: &[impl AsRef<[u8]>]) -> Result<()> {
        let mut first = HashMap::new();
        for (rank, message) in hashes.iter().enumerate() {
            for (replica, digest) in decode::<Vec<(Replica, u128)>>(message.as_ref())? {
                let name = replica.name.clone();
                if *first.entry(replica).or_insert(digest) != digest {
                    let advice = "mark it as a value per rank";
                    let error = err!(Mismatch, "rank {rank} has other values here; {advice}");
                    return Err(error.in_blob(&name));
                }
            }
        }
        Ok(())
    }

    /// The state with each large blob as a list of boxes, leaving out the boxes for which `is_left`
    /// is true.
    fn without(
        &self,
        mut is_left: impl FnMut(Replica, &LazyBlob) -> Result<bool>,
    ) -> Result<State> {
        let mut state = self.state.clone();
        let mut seen = HashMap::<String, usize>::new();
        rewrite(state.root_mut(), "", &mut |name, boxes| {
            let nth = *seen.entry(name.to_owned()).and_modify(|nth| *nth += 1).or_default();
            let mut kept = Vec::new();
            for (origin, blob) in boxes {
                let bytes = blob.size();
                let replica = Replica { name: name.to_owned(), nth, origin: origin.clone(), bytes };
                if bytes <= SMALL_BYTES || !is_left(replica, &blob)? {
                    kept.push((origin, blob));
                }
            }
            Ok(kept)
        })?;
        Ok(state)
    }
}

/// Gives each large blob, and each list of boxes, to `choose`, and puts back the boxes it keeps.
fn rewrite(
    value: &mut Value,
    name: &str,
    choose: &mut impl FnMut(&str, PlacedBlobs) -> Result<PlacedBlobs>,
) -> Result<()> {
    let child = |part: &dyn std::fmt::Display| {
        if name.is_empty() { part.to_string() } else { format!("{name}.{part}") }
    };
    let (form, boxes) = match (Share::of(value)?, &*value) {
        (Some(Share::Own(_)), _) => return Ok(()),
        (Some(Share::Boxes(form, boxes)), _) => {
            let boxes = boxes.into_iter().map(|(part, blob)| (part.origin.to_vec(), blob.clone()));
            (form, boxes.collect())
        }
        // PlacedBlobs are cut between bytes, so every writer writes a blob of narrower elements whole.
        (None, Value::Blob(blob)) if blob.size() > SMALL_BYTES && blob.dtype().bits() >= 8 => {
            (blob.form.clone(), vec![(vec![0; blob.shape().len()], blob.clone())])
        }
        _ => {
            return match value {
                Value::Tagged(_, inner) => rewrite(inner, name, choose),
                Value::List(items) | Value::PerRank(items) => (items.iter_mut().enumerate())
                    .try_for_each(|(at, item)| rewrite(item, &child(&at), choose)),
                Value::Map(map) => (map.entries.iter_mut())
                    .try_for_each(|(key, item)| rewrite(item, &child(key), choose)),
                _ => Ok(()),
            };
        }
    };
    let mut kept = choose(name, boxes)?;
    if kept.is_empty() {
        // A writer that has no values of a blob still says its type and its shape.
        let zeros = vec![0; form.dims.len()];
        kept.push((zeros.clone(), LazyBlob::from_bytes_fn(form.dtype, zeros, |_, _| Ok(()))?));
    }
    *value = Value::boxes(&form.dims, kept)?;
    Ok(())
}
