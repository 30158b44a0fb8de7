//! Making a request to a bucket, through outages and into the right region.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use object_store::ObjectStoreExt;
use tokio::time::{sleep, timeout};

use super::answers::with_notes;
use super::azure;
use super::failure::Failure;
use super::services::{Connections, Service, Store};
use crate::backend::remote::retry::{IMPATIENCE, PATIENCE, Tries};
use crate::backend::remote::task::Task;
use crate::backend::remote::variables;
use crate::base::error::Result;
use crate::base::sync::{PerProcess, lock};

/// A server that has never answered gets this long for a request, and as long again for a trivial
/// one. If it answers neither, it is taken to be absent.
const SILENCE: Duration = Duration::from_secs(5);
/// For this long after giving up on an outage, requests give up quickly. Those that clean up after
/// the failure would otherwise each wait out the same outage.
const HASTE_AFTER_AN_OUTAGE: Duration = Duration::from_secs(20);

/// A bucket, and its service's variables as they were when it was named.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Bucket {
    pub service: Service,
    pub name: String,
    /// On Azure, the host that follows an `@` in the address.
    pub account_host: Option<String>,
    pub variables: BTreeMap<String, String>,
}

/// Makes one bucket's requests, and retries them. object_store's own retries are off: they give up after a count, know nothing of earlier
/// requests, and pass over a 400 that asks for another try.
pub(super) struct Client {
    bucket: Bucket,
    /// Replaced if the bucket turns out to be in another region.
    connections: Mutex<Arc<Connections>>,
    /// The number of tries that the user has set, in the place of our limits on time.
    attempts: Option<usize>,
    has_answered: AtomicBool,
    /// When a request last gave up on an outage.
    gave_up: Mutex<Option<Instant>>,
    pub has_conditional_puts: AtomicBool,
}

/// A request that is under way.
pub(super) type Reply<T> = Task<Result<T, Failure>>;

impl Client {
    /// Starts a request that is safe to repeat, and that sends about this many bytes.
    pub fn start<T: Send + 'static, F>(
        &'static self,
        sent: usize,
        request: impl Fn(Store) -> F + Send + 'static,
    ) -> Result<Reply<T>>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        Task::start(async move {
            let mut tries = Tries::new();
            let mut has_moved = false;
            loop {
                let connections = lock(&self.connections).clone();
                let store = connections.for_sending(sent);
                let failure = match self.attempt(&store, request(store.clone())).await {
                    Ok(done) => return Ok(done),
                    Err(failure) => failure,
                };
                if !has_moved && self.follow_region(&failure, &connections) {
                    has_moved = true;
                    continue;
                }
                match self.pause_after(&failure, &mut tries) {
                    Some(pause) => sleep(pause).await,
                    None => return Err(failure),
                }
            }
        })
    }

    /// If the server has named the bucket's real region, connects to that one and returns true.
    fn follow_region(&self, failure: &Failure, used: &Connections) -> bool {
        let Some(region) = failure.right_region().filter(|region| *region != used.region) else {
            return false;
        };
        let mut current = lock(&self.connections);
        if current.region != region {
            let Ok(moved) = self.bucket.connect(Some(region)) else { return false };
            *current = Arc::new(moved);
        }
        true
    }

    fn pause_after(&self, failure: &Failure, tries: &mut Tries) -> Option<Duration> {
        if !failure.may_pass() || self.attempts.is_some_and(|most| tries.failures() + 1 >= most) {
            return None;
        }
        let mut gave_up = lock(&self.gave_up);
        let follows_an_outage = gave_up.is_some_and(|at| at.elapsed() < HASTE_AFTER_AN_OUTAGE);
        let patience = match self.attempts {
            Some(_) => Duration::MAX,
            None if self.has_answered.load(Relaxed) && !follows_an_outage => PATIENCE,
            None => IMPATIENCE,
        };
        let asked = failure.notes.refusal.as_ref().and_then(|refusal| refusal.asked_wait);
        let pause = tries.pause(asked, patience, &format!("the bucket {}", self.bucket.name));
        if pause.is_none() && patience == PATIENCE {
            *gave_up = Some(Instant::now());
        }
        pause
    }

    async fn attempt<T>(
        &self,
        store: &Store,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, Failure> {
        let mut request = pin!(self.noting_an_answer(request));
        if self.has_answered.load(Relaxed) {
            return request.await;
        }
        if let Ok(outcome) = timeout(SILENCE, &mut request).await {
            return outcome;
        }
        // An upload or a listing may simply be slow. A trivial request shows whether the server is there.
        let name = "parablob-probe".into();
        let probe = timeout(SILENCE, self.noting_an_answer(store.head(&name)));
        // A program that gives credentials may be slow too, and the server has not been asked then.
        if probe.await.is_ok() || lock(&self.connections).is_waiting_for_credentials() {
            return request.await;
        }
        // The request was not polled meanwhile, and may have finished.
        timeout(Duration::from_millis(50), request)
            .await
            .unwrap_or_else(|_| Err(Failure::silence()))
    }

    async fn noting_an_answer<T>(
        &self,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, Failure> {
        let (outcome, notes) = with_notes(request).await;
        if outcome.is_ok() || notes.refusal.is_some() && !notes.is_for_credentials {
            self.has_answered.store(true, Relaxed);
        }
        outcome.map_err(|error| Failure { error, notes: notes.into() })
    }
}

impl Bucket {
    /// `authority` is what lies between an address's `://` and its next slash. `None` if it names no bucket.
    pub fn new(service: Service, authority: &str) -> Option<Self> {
        let (name, account_host) = match authority.split_once('@') {
            Some((name, host)) if service == Service::Azure && azure::is_account_host(host) => {
                (name, Some(host.into()))
            }
            _ => (authority, None),
        };
        let is_name = !name.is_empty()
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let variables = variables().filter(|(key, _)| service.reads_variable(key)).collect();
        is_name.then(|| Self { service, name: name.into(), account_host, variables })
    }

    /// Clients are kept for the life of the process, with their connections. A forked child has
    /// none of its parent's threads, so it makes its own.
    pub fn client(&self) -> Result<&'static Client> {
        static CLIENTS: PerProcess<HashMap<Bucket, &'static Client>> = PerProcess::new();
        let mut clients = CLIENTS.lock();
        if let Some(client) = clients.get(self) {
            return Ok(client);
        }
        let client = Client {
            bucket: self.clone(),
            connections: Mutex::new(self.connect(None)?.into()),
            attempts: self.variable("MAX_ATTEMPTS").and_then(|count| count.parse().ok()),
            has_answered: false.into(),
            gave_up: Mutex::default(),
            has_conditional_puts: false.into(),
        };
        Ok(clients.entry(self.clone()).or_insert(Box::leak(client.into())))
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(&format!("{}{name}", self.service.prefix())).map(String::as_str)
    }
}
