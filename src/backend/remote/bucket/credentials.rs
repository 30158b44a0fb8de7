//! Credentials that come from a program or a file, and are renewed during a long run.

use std::fmt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use object_store::CredentialProvider;

use crate::base::error::{Result, ensure, err};
use crate::base::sync::OnDrop;

/// Credentials are renewed this long before they expire.
pub(super) const MARGIN: Duration = Duration::from_secs(5 * 60);
/// How long credentials are taken to hold if their source gives no expiry.
pub(super) const UNSTATED_LIFE: Duration = Duration::from_secs(20 * 60);

pub(super) type Provider<C> = Arc<dyn CredentialProvider<Credential = C>>;
/// A blocking call that gives credentials, and for how long they hold.
type Fetch<C> = Arc<dyn Fn() -> Result<(C, Duration)> + Send + Sync>;

/// Set while a bucket's credentials are being fetched, when a silence is not its server's.
pub(super) type IsRenewing = Arc<AtomicBool>;

/// A service's own command. On Windows those of Google and Azure are scripts, which only the shell finds.
pub(super) fn command(line: &str) -> Command {
    let mut words = if cfg!(windows) { vec!["cmd", "/C"] } else { Vec::new() };
    words.extend(line.split(' '));
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    command
}

/// Runs a program that prints credentials. Nothing that it prints goes into an error, and its
/// standard error is the user's, as it may ask for a login there.
pub(super) fn output_of(mut command: Command, what: &str) -> Result<Vec<u8>> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.map_err(|cause| err!(Io, "{what} cannot be started: {cause}"))?;
    ensure!(output.status.success(), Io, "{what} failed ({})", output.status);
    Ok(output.stdout)
}

struct Held<C> {
    credential: Arc<C>,
    renew_at: Instant,
    expires_at: Instant,
}

pub(super) struct Renewed<C> {
    fetch: Fetch<C>,
    /// Locked during a renewal, so that many requests start one program.
    held: tokio::sync::Mutex<Option<Held<C>>>,
    is_renewing: IsRenewing,
}

impl<C: Send + Sync + 'static> Renewed<C> {
    pub fn provider(
        is_renewing: &IsRenewing,
        fetch: impl Fn() -> Result<(C, Duration)> + Send + Sync + 'static,
    ) -> Provider<C> {
        let is_renewing = is_renewing.clone();
        Arc::new(Self { fetch: Arc::new(fetch), held: Default::default(), is_renewing })
    }

    async fn current(&self) -> Result<Arc<C>> {
        let mut held = self.held.lock().await;
        if let Some(fresh) = held.as_ref().filter(|held| Instant::now() < held.renew_at) {
            return Ok(fresh.credential.clone());
        }
        self.is_renewing.store(true, Relaxed);
        let _renewed = OnDrop(|| self.is_renewing.store(false, Relaxed));
        let fetch = self.fetch.clone();
        let fetched = tokio::task::spawn_blocking(move || fetch()).await;
        let fetched =
            fetched.map_err(|_| err!(Io, "the renewal of the credentials was stopped"))?;
        let now = Instant::now();
        let (credential, life) = match (fetched, held.take()) {
            (Ok((credential, life)), _) => (Arc::new(credential), life),
            // The failure may pass before the old credentials expire.
            (Err(_), Some(old)) if now < old.expires_at => (old.credential, old.expires_at - now),
            (Err(error), _) => return Err(error),
        };
        let renew_at = now + life - MARGIN.min(life / 2);
        *held = Some(Held { credential: credential.clone(), renew_at, expires_at: now + life });
        Ok(credential)
    }
}

#[async_trait]
impl<C: Send + Sync + 'static> CredentialProvider for Renewed<C> {
    type Credential = C;

    async fn get_credential(&self) -> object_store::Result<Arc<C>> {
        let generic =
            |error| object_store::Error::Generic { store: "bucket", source: Box::new(error) };
        self.current().await.map_err(generic)
    }
}

impl<C> fmt::Debug for Renewed<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("renewed credentials")
    }
}

/// Two sources of credentials, in order. Whichever answers first is used from then on, so that an
/// outage never makes a run change its identity.
#[derive(Debug)]
pub(super) struct FirstOf<C> {
    sources: [Provider<C>; 2],
    chosen: std::sync::OnceLock<Provider<C>>,
}

impl<C: fmt::Debug + Send + Sync + 'static> FirstOf<C> {
    pub fn provider(sources: [Provider<C>; 2]) -> Provider<C> {
        Arc::new(Self { sources, chosen: Default::default() })
    }
}

#[async_trait]
impl<C: fmt::Debug + Send + Sync + 'static> CredentialProvider for FirstOf<C> {
    type Credential = C;

    async fn get_credential(&self) -> object_store::Result<Arc<C>> {
        if let Some(chosen) = self.chosen.get() {
            return chosen.get_credential().await;
        }
        let [first, second] = &self.sources;
        let (source, credential) = match first.get_credential().await {
            Ok(credential) => (first, credential),
            Err(_) => (second, second.get_credential().await?),
        };
        self.chosen.get_or_init(|| source.clone());
        Ok(credential)
    }
}
