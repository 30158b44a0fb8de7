//! Temp space and random numbers, shared between a trainer's operators.

#[cfg(feature = "cudnn")]
mod cudnn;
mod dropout;
mod generators;
mod random;
mod streams;
mod temp;
#[cfg(test)]
mod tests;
mod truncated;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex};

#[cfg(feature = "cudnn")]
pub use cudnn::CudnnDropout;
pub use dropout::Dropout;
pub use random::Random;
pub use streams::{ParallelRandom, Philox, RandomStreams};
pub use temp::{CpuSpace, GpuSpace, TempSpace, TempStats};

use crate::base::error::{Error, Result, ensure, err};
use crate::base::sync::lock;
use crate::device::{Context, Stream};
use crate::state::Value;
use generators::{Generator, Generators};
use temp::TempPool;

/// Hands out temp space and random generators. Clones are the same manager.
///
/// A generator is found by its name, and what it gives depends only on the seed, the rank, the
/// name and what it has given before: not on the order of requests, the number of threads or the
/// device. Contexts share their generators, unless one is [seeded alone](Self::seed_context).
///
/// ```
/// use parablob::{Blob, Context, ResourceManager};
///
/// let resources = ResourceManager::new(42);
/// let random = resources.random(Context::Cpu, "init")?;
/// let (mut first, mut again) = (Blob::<f32>::zeros([5])?, Blob::<f32>::zeros([5])?);
///
/// let saved = resources.state(); // put this in your checkpoint
/// random.normal(&mut first, 0.0, 1.0)?;
/// resources.restore(&saved)?;
/// random.normal(&mut again, 0.0, 1.0)?;
/// assert_eq!(first.to_vec()?, again.to_vec()?);
/// # Ok::<(), parablob::Error>(())
/// ```
#[derive(Clone)]
pub struct ResourceManager(Arc<Shared>);

struct Shared {
    generators: Arc<Mutex<Generators>>,
    temp: Mutex<BTreeMap<Context, TempPool>>,
    /// Dropout has state on the device, which the handles of one name share.
    dropouts: Mutex<BTreeMap<(Context, String), Dropout>>,
}

/// What an operator asks for. A generator's name should be the same in every run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Request {
    /// [`TempSpace`].
    TempSpace,
    /// [`Random`].
    Random(String),
    /// [`ParallelRandom`].
    ParallelRandom(String),
    /// [`Dropout`].
    Dropout(String),
}

/// The answer to a [`Request`].
#[derive(Clone, Debug)]
pub struct Resource {
    request: Request,
    context: Context,
    id: u64,
    handle: Handle,
}

#[derive(Clone, Debug)]
enum Handle {
    TempSpace(TempSpace),
    Random(Random),
    ParallelRandom(ParallelRandom),
    Dropout(Dropout),
}

/// The context's shared stream, if it is a GPU. A missing device is an error.
pub(crate) fn stream_of(context: Context) -> Result<Option<Stream>> {
    match context {
        Context::Cpu => Ok(None),
        Context::Gpu(ordinal) => Stream::shared(ordinal).map(Some),
    }
}

impl ResourceManager {
    /// A private manager.
    pub fn new(seed: u64) -> Self {
        let generators = Arc::new(Mutex::new(Generators::new(seed)));
        Self(Arc::new(Shared { generators, temp: Mutex::default(), dropouts: Mutex::default() }))
    }

    /// The process-wide manager, whose seed starts at 0.
    pub fn global() -> &'static Self {
        static GLOBAL: LazyLock<ResourceManager> = LazyLock::new(|| ResourceManager::new(0));
        &GLOBAL
    }

    /// Gets a resource of any kind.
    pub fn request(&self, context: Context, request: Request) -> Result<Resource> {
        self.request_beside(context, request, &[])
    }

    /// Gets a resource that can be held at the same time as `others`.
    pub(crate) fn request_beside(
        &self,
        context: Context,
        request: Request,
        others: &[Resource],
    ) -> Result<Resource> {
        let is_taken =
            |copy| others.iter().any(|other| other.request == request && other.id == copy as u64);
        let (id, handle) = match &request {
            Request::TempSpace => self
                .with_pool(context, |pool| pool.next(is_taken))
                .map(|space| (space.copy() as u64, Handle::TempSpace(space))),
            Request::Random(name) => {
                self.random(context, name).map(|random| (random.0.id(), Handle::Random(random)))
            }
            Request::ParallelRandom(name) => self
                .parallel_random(context, name)
                .map(|random| (random.0.id(), Handle::ParallelRandom(random))),
            Request::Dropout(name) => self
                .dropout(context, name)
                .map(|dropout| (dropout.generator.id(), Handle::Dropout(dropout))),
        }?;
        Ok(Resource { request, context, id, handle })
    }

    /// The next of the context's copies of temp space, in rotation.
    pub fn temp_space(&self, context: Context) -> Result<TempSpace> {
        self.with_pool(context, |pool| pool.next(|_| false))
    }

    /// The generator of this name, which fills blobs in this context.
    pub fn random(&self, context: Context, name: &str) -> Result<Random> {
        self.generator(context, "random", name).map(Random)
    }

    /// The generator of this name, for your own threads and kernels.
    pub fn parallel_random(&self, context: Context, name: &str) -> Result<ParallelRandom> {
        self.generator(context, "parallel", name).map(ParallelRandom)
    }

    /// The dropout state of this name.
    pub fn dropout(&self, context: Context, name: &str) -> Result<Dropout> {
        let generator = self.generator(context, "dropout", name)?;
        Ok(lock(&self.0.dropouts)
            .entry((context, name.into()))
            .or_insert_with(|| Dropout::new(generator))
            .clone())
    }

    fn generator(&self, context: Context, kind: &str, name: &str) -> Result<Generator> {
        Ok(Generator::new(
            self.0.generators.clone(),
            context,
            stream_of(context)?,
            format!("{kind}/{name}"),
        ))
    }

    fn with_pool<R>(&self, context: Context, work: impl FnOnce(&mut TempPool) -> R) -> Result<R> {
        let stream = stream_of(context)?;
        Ok(work(lock(&self.0.temp).entry(context).or_insert_with(|| TempPool::new(stream))))
    }

    /// Restarts every generator of every context from this seed.
    pub fn seed(&self, seed: u64) {
        lock(&self.0.generators).seed(None, seed);
    }

    /// Gives one context generators of its own, started from this seed. The others go on as
    /// they were. [`seed`](Self::seed) undoes this.
    pub fn seed_context(&self, context: Context, seed: u64) {
        lock(&self.0.generators).seed(Some(context), seed);
    }

    /// Sets this process's rank, which is 0 at first. Ranks with one seed share no numbers.
    /// The rank is not part of the [`state`](Self::state).
    pub fn set_rank(&self, rank: u64) {
        lock(&self.0.generators).rank = rank;
    }

    /// The seeds and the position of every generator: a few integers, for a checkpoint.
    pub fn state(&self) -> Value {
        lock(&self.0.generators).to_value()
    }

    /// Goes back to a [`state`](Self::state), for handles that are already out too.
    pub fn restore(&self, state: &Value) -> Result<()> {
        lock(&self.0.generators)
            .restore(state)
            .map_err(|error| error.context("this is not a resource manager's state"))
    }

    /// Sets the number of copies that later requests rotate through: 4 on the CPU and 1 on a GPU
    /// at first. More copies let more threads hold temp space at once.
    pub fn set_temp_copies(&self, context: Context, copies: usize) -> Result<()> {
        ensure!(copies > 0, InvalidInput, "temp space needs at least one copy");
        self.with_pool(context, |pool| pool.copies = copies)
    }

    /// What the context's temp space holds.
    pub fn temp_stats(&self, context: Context) -> TempStats {
        lock(&self.0.temp).get(&context).map(TempPool::stats).unwrap_or_default()
    }

    /// Frees the context's temp space, apart from what is held now. It grows again on demand.
    pub fn release_temp_space(&self, context: Context) {
        if let Some(pool) = lock(&self.0.temp).get(&context) {
            pool.release();
        }
    }
}

impl fmt::Debug for ResourceManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ResourceManager").field(&self.state()).finish()
    }
}

macro_rules! accessors {
    ($($name:ident: $kind:ident),+) => {$(
        #[doc = concat!("The [`", stringify!($kind), "`], if that is what was asked for.")]
        pub fn $name(&self) -> Result<&$kind> {
            match &self.handle {
                Handle::$kind(handle) => Ok(handle),
                _ => Err(self.wrong_kind(stringify!($kind))),
            }
        }
    )+};
}

impl Resource {
    /// What was asked for.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Where it was asked for.
    pub fn context(&self) -> Context {
        self.context
    }

    /// For temp space the number of its copy, and for a generator that of its Philox stream.
    pub fn id(&self) -> u64 {
        self.id
    }

    accessors!(temp_space: TempSpace, random: Random, parallel_random: ParallelRandom, dropout: Dropout);

    fn wrong_kind(&self, wanted: &str) -> Error {
        err!(Mismatch, "expected a resource of the kind {wanted}, found {:?}", self.request)
    }
}
