//! When a request is tried again, and for how long.

use std::pin::pin;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use object_store::ObjectStoreExt;
use object_store::client::HttpError;
use tokio::time::{sleep, timeout};

use super::services::Store;
use crate::base::hash::random_id;
use crate::base::sync::lock;

/// How long a server that has answered may be out.
const PATIENCE: Duration = Duration::from_secs(120);
/// One that never has is most likely a mistake in the settings.
const IMPATIENCE: Duration = Duration::from_secs(3);
/// How long such a server may keep a request, and then a trivial one, waiting.
const SILENCE: Duration = Duration::from_secs(5);
/// The requests that clean up after a failure do not wait out the same outage again.
const AFTERMATH: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// One endpoint's record. object_store's own retries are off: they give up after a count, know
/// nothing of earlier requests, and pass over a 400 that asks for another try.
pub(super) struct Retries {
    /// The user's choice, which takes the place of ours.
    attempts: Option<usize>,
    has_answered: AtomicBool,
    gave_up: Mutex<Option<Instant>>,
}

impl Retries {
    pub fn new(attempts: Option<usize>) -> Self {
        Self { attempts, has_answered: false.into(), gave_up: Mutex::default() }
    }

    /// Makes a request that is safe to repeat.
    pub async fn run<T, F>(
        &self,
        store: &Store,
        request: impl Fn(Store) -> F,
    ) -> object_store::Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let mut first_failure = None;
        let mut pause = FIRST_PAUSE;
        let mut tries = 0;
        loop {
            let error = match self.attempt(store, request(store.clone())).await {
                Err(error) if may_pass(&error) => error,
                outcome => return outcome,
            };
            tries += 1;
            let waited = first_failure.get_or_insert_with(Instant::now).elapsed();
            if self.attempts.map_or_else(|| self.has_had_enough(waited), |most| tries >= most) {
                return Err(error);
            }
            // At random, so that the ranks of a job do not all come back at once.
            sleep(pause / 2 + pause / 128 * (random_id() % 64) as u32).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn has_had_enough(&self, waited: Duration) -> bool {
        let mut gave_up = lock(&self.gave_up);
        if !self.has_answered.load(Relaxed) || gave_up.is_some_and(|at| at.elapsed() < AFTERMATH) {
            return waited >= IMPATIENCE;
        }
        if waited >= PATIENCE {
            *gave_up = Some(Instant::now());
        }
        waited >= PATIENCE
    }

    async fn attempt<T>(
        &self,
        store: &Store,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> object_store::Result<T> {
        let mut request = pin!(request);
        if !self.has_answered.load(Relaxed) {
            if let Ok(outcome) = timeout(SILENCE, &mut request).await {
                return self.heard(outcome);
            }
            // The request may only be long, as an upload or a listing can be.
            let probe = timeout(SILENCE, store.head(&"parablob-probe".into())).await;
            if probe.map(|outcome| drop(self.heard(outcome))).is_err() {
                // It was not polled meanwhile, and may have finished.
                let silent = |_| object_store::Error::Generic {
                    store: "bucket",
                    source: "the server does not answer".into(),
                };
                return self.heard(timeout(FIRST_PAUSE, request).await.map_err(silent)?);
            }
        }
        self.heard(request.await)
    }

    fn heard<T>(&self, outcome: object_store::Result<T>) -> object_store::Result<T> {
        if outcome.as_ref().err().is_none_or(|error| status(&error.to_string()).is_some()) {
            self.has_answered.store(true, Relaxed);
        }
        outcome
    }
}

/// object_store keeps its error's type private, so the status is read from the message.
fn status(message: &str) -> Option<u16> {
    message.split_once("non-2xx status code: ")?.1.get(..3)?.parse().ok()
}

fn may_pass(error: &object_store::Error) -> bool {
    // The first comes with a 400 and the second with a 409. The others may come with a 200.
    const CODES: [&str; 4] =
        ["RequestTimeout", "ConditionalRequestConflict", "InternalError", "SlowDown"];
    let message = error.to_string();
    let mut causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    matches!(status(&message), Some(408 | 429 | 500 | 502..))
        || CODES.iter().any(|code| message.contains(&format!("<Code>{code}</Code>")))
        || causes.any(|cause| cause.is::<HttpError>())
}
