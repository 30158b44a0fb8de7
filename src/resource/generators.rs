//! Where every generator has got to.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use crate::base::error::{Result, err};
use crate::base::hash::hash;
use crate::base::sync::lock;
use crate::blob::Blob;
use crate::device::{Context, Stream};
use crate::memory::{Intent, Writes};
use crate::philox::{self, Address, Distribution};
use crate::state::{FromValue, Key, Map, Value};
use crate::types::element::Contents;

/// Generators that were seeded together: the seed, and the blocks that each has used.
#[derive(Default)]
struct Family {
    seed: u64,
    positions: BTreeMap<String, u64>,
}

pub(super) struct Generators {
    pub rank: u64,
    common: Family,
    by_context: BTreeMap<Context, Family>,
    /// How often each context, or all of them, has been seeded or restored.
    seedings: BTreeMap<Option<Context>, u64>,
}

impl Generators {
    pub fn new(seed: u64) -> Self {
        Self {
            rank: 0,
            common: Family { seed, ..Default::default() },
            by_context: BTreeMap::new(),
            seedings: BTreeMap::new(),
        }
    }

    pub fn seed(&mut self, context: Option<Context>, seed: u64) {
        let family = Family { seed, ..Default::default() };
        match context {
            Some(context) => drop(self.by_context.insert(context, family)),
            None => (self.common, self.by_context) = (family, BTreeMap::new()),
        }
        *self.seedings.entry(context).or_default() += 1;
    }

    pub fn to_value(&self) -> Value {
        let families =
            self.by_context.iter().map(|(context, family)| (context.to_string(), family));
        map([("all".to_owned(), &self.common)].into_iter().chain(families).map(|(name, family)| {
            let positions = map(family
                .positions
                .iter()
                .map(|(name, &position)| (name.clone(), position.into())));
            (name, map([("seed".into(), family.seed.into()), ("positions".into(), positions)]))
        }))
    }

    /// Changes nothing unless all of the state is valid.
    pub fn restore(&mut self, state: &Value) -> Result<()> {
        let mut families = entries(state)?;
        let common = family(take(&mut families, "all")?)?;
        let own_family = |(name, value): (&str, _)| Ok((name.parse()?, family(value)?));
        self.by_context = families.into_iter().map(own_family).collect::<Result<_>>()?;
        self.common = common;
        *self.seedings.entry(None).or_default() += 1;
        Ok(())
    }
}

fn map(entries: impl IntoIterator<Item = (String, Value)>) -> Value {
    let mut map = Map::new();
    entries.into_iter().for_each(|(key, value)| map.insert(key, value).expect("the names differ"));
    map.into()
}

fn entries(value: &Value) -> Result<BTreeMap<&str, &Value>> {
    let Value::Map(map) = value.untagged() else {
        return Err(err!(Mismatch, "expected a map, found {}", value.description()));
    };
    let named = map.iter().map(|(key, value)| match key {
        Key::Str(name) => Ok((&name[..], value)),
        other => Err(err!(Mismatch, "{other} is not a name")),
    });
    named.collect()
}

fn take<'a>(entries: &mut BTreeMap<&str, &'a Value>, name: &str) -> Result<&'a Value> {
    entries.remove(name).ok_or_else(|| err!(Mismatch, "it has no \"{name}\""))
}

fn family(value: &Value) -> Result<Family> {
    let mut fields = entries(value)?;
    let positions = entries(take(&mut fields, "positions")?)?.into_iter();
    let positions =
        positions.map(|(name, position)| Ok((name.to_owned(), u64::from_value(position)?)));
    Ok(Family {
        seed: u64::from_value(take(&mut fields, "seed")?)?,
        positions: positions.collect::<Result<_>>()?,
    })
}

/// A handle to one generator. Each draw takes a range of blocks for itself, so it needs no guard.
#[derive(Clone)]
pub(super) struct Generator {
    generators: Arc<Mutex<Generators>>,
    pub context: Context,
    pub stream: Option<Stream>,
    name: Arc<str>,
    name_hash: u128,
}

impl Generator {
    pub fn new(
        generators: Arc<Mutex<Generators>>,
        context: Context,
        stream: Option<Stream>,
        name: String,
    ) -> Self {
        Self { generators, context, stream, name_hash: hash(name.as_bytes()), name: name.into() }
    }

    /// The Philox stream. The odd multiplier gives each rank of one name another.
    fn stream_for(&self, rank: u64) -> u64 {
        (self.name_hash as u64).wrapping_add(rank.wrapping_mul((self.name_hash >> 64) as u64 | 1))
    }

    pub fn id(&self) -> u64 {
        self.stream_for(lock(&self.generators).rank)
    }

    /// A number that changes whenever this generator is seeded or restored.
    #[cfg(feature = "cudnn")]
    pub fn seedings(&self) -> u64 {
        let seedings = &lock(&self.generators).seedings;
        [None, Some(self.context)].iter().filter_map(|scope| seedings.get(scope)).sum()
    }

    /// Takes the next `blocks` blocks, and returns the first.
    pub fn reserve(&self, blocks: usize) -> Address {
        let Generators { rank, common, by_context, .. } = &mut *lock(&self.generators);
        let family = by_context.get_mut(&self.context).unwrap_or(common);
        if !family.positions.contains_key(&*self.name) {
            family.positions.insert(self.name.to_string(), 0);
        }
        let position = family.positions.get_mut(&*self.name).expect("it was just made");
        let block = std::mem::replace(position, position.wrapping_add(blocks as u64));
        Address { key: family.seed, stream: self.stream_for(*rank), block }
    }

    /// Fills a blob in this generator's context. A fill that cannot start draws nothing.
    pub fn fill<T: Contents>(&self, blob: &mut Blob<T>, distribution: Distribution) -> Result<()> {
        blob.raw.memory.edit(|memory| self.draw(blob, memory, distribution))
    }

    fn draw<T: Contents>(
        &self,
        blob: &Blob<T>,
        memory: Writes<'_>,
        distribution: Distribution,
    ) -> Result<()> {
        let blocks = blob.count().div_ceil(4);
        let Some(shared) = &self.stream else {
            let mut bytes = memory.write_host(blob.size(), Intent::Overwrite)?;
            philox::fill(distribution, self.reserve(blocks), blob.dtype(), &mut bytes, 0);
            return Ok(());
        };
        let stream = blob
            .raw
            .memory
            .chosen_stream()
            .filter(|own| own.context() == self.context)
            .unwrap_or_else(|| shared.clone());
        memory.overwrite_device(blob.size(), &stream, |address| {
            // SAFETY: we are given the right to write these elements on the stream.
            unsafe { stream.random(blob.elements(address), distribution, self.reserve(blocks)) }
        })
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {}", self.name, self.context)
    }
}
