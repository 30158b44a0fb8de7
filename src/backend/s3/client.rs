//! A blocking way to make requests, from any thread, runtime or forked child.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, mpsc};

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{ClientConfigKey, RetryConfig};
use tokio::runtime::Runtime;

use super::retry::Retries;
use crate::base::error::{Error, ErrorKind, IoContext, Result, ensure, err};
use crate::base::sync::PerProcess;

/// A bucket, and the `AWS_` variables as they were when it was named.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Bucket {
    pub name: String,
    variables: BTreeMap<String, String>,
}

pub(super) struct Client {
    store: Arc<AmazonS3>,
    /// With no read timeout, which would run while a request is still being sent.
    /// It is made on first use, since a client takes a while to load its certificates.
    for_uploads: OnceLock<Arc<AmazonS3>>,
    upload_settings: AmazonS3Builder,
    retries: Retries,
    /// Our own, so that blocking on it is harmless inside the caller's.
    runtime: &'static Runtime,
    pub has_conditional_puts: AtomicBool,
}

/// A request that sends more than this may take long on a slow link.
const SMALL_BODY: usize = 64 << 10;

/// A request that is under way.
pub(super) struct Reply<T>(mpsc::Receiver<object_store::Result<T>>);

impl<T> Reply<T> {
    pub fn wait(self) -> object_store::Result<T> {
        let panicked = |_| {
            Err(object_store::Error::Generic {
                store: "S3",
                source: "the request could not be made".into(),
            })
        };
        self.0.recv().unwrap_or_else(panicked)
    }
}

impl Client {
    fn for_uploads(&self) -> &Arc<AmazonS3> {
        // The same settings have given `store`, so this fails only for a passing reason.
        let build = || self.upload_settings.clone().build();
        self.for_uploads.get_or_init(|| build().map_or_else(|_| self.store.clone(), Arc::new))
    }

    /// Starts a request that is safe to repeat, and that sends about this many bytes.
    pub fn start<T: Send + 'static, F>(
        &'static self,
        sent: usize,
        request: impl Fn(Arc<AmazonS3>) -> F + Send + 'static,
    ) -> Reply<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let (sender, receiver) = mpsc::channel();
        let store = if sent > SMALL_BODY { self.for_uploads() } else { &self.store };
        self.runtime
            .spawn(async move { drop(sender.send(self.retries.run(store, request).await)) });
        Reply(receiver)
    }
}

impl Bucket {
    pub fn new(name: &str) -> Self {
        let text = |(key, value): (std::ffi::OsString, std::ffi::OsString)| {
            key.into_string().ok().zip(value.into_string().ok())
        };
        let variables = std::env::vars_os()
            .filter_map(text)
            .filter(|(key, value)| key.starts_with("AWS_") && !value.is_empty());
        Self { name: name.into(), variables: variables.collect() }
    }

    /// Clients are kept for the life of the process, with their connections. A forked child has
    /// none of its parent's threads, so it makes its own.
    pub fn client(&self) -> Result<&'static Client> {
        type Clients = (&'static Runtime, HashMap<Bucket, &'static Client>);
        static CLIENTS: PerProcess<Option<Clients>> = PerProcess::new();
        let mut all = CLIENTS.lock();
        let (runtime, clients) = match &mut *all {
            Some(started) => started,
            none => {
                let mut builder = tokio::runtime::Builder::new_multi_thread();
                builder
                    .worker_threads(crate::base::parallel::threads_for(0, usize::MAX).min(8))
                    .thread_name("parablob-s3");
                let runtime = builder.enable_all().build().cannot("start threads")?;
                none.insert((Box::leak(runtime.into()), HashMap::new()))
            }
        };
        if let Some(client) = clients.get(self) {
            return Ok(client);
        }
        let (store, upload_settings) = self.connect()?;
        let client = Client {
            store: Arc::new(store),
            for_uploads: OnceLock::new(),
            upload_settings,
            retries: Retries::new(
                self.variable("MAX_ATTEMPTS").and_then(|count| count.parse().ok()),
            ),
            runtime,
            has_conditional_puts: false.into(),
        };
        Ok(clients.entry(self.clone()).or_insert(Box::leak(client.into())))
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(&format!("AWS_{name}")).map(String::as_str)
    }

    /// object_store asks the instance whenever no other source is complete. A job that was given
    /// half of one would then run under the machine's role.
    fn check_credentials(&self) -> Result<()> {
        const PAIRS: [[&str; 2]; 3] = [
            ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"],
            ["CONTAINER_CREDENTIALS_FULL_URI", "CONTAINER_AUTHORIZATION_TOKEN_FILE"],
            ["WEB_IDENTITY_TOKEN_FILE", "ROLE_ARN"],
        ];
        let has = |name: &str| self.variable(name).is_some();
        let is_on = |name| {
            self.variable(name).is_some_and(|value| {
                ["1", "true", "on", "yes", "y"].iter().any(|yes| value.eq_ignore_ascii_case(yes))
            })
        };
        if is_on("SKIP_SIGNATURE")
            || has("CONTAINER_CREDENTIALS_RELATIVE_URI")
            || PAIRS.iter().any(|[first, second]| has(first) && has(second))
        {
            return Ok(());
        }
        for [given, missing] in PAIRS.into_iter().flat_map(|[a, b]| [[a, b], [b, a]]) {
            // Other tools use a role with no token.
            ensure!(
                !has(given) || given == "ROLE_ARN",
                Io,
                "the credentials are incomplete: AWS_{given} is set, and AWS_{missing} is not"
            );
        }
        ensure!(
            !is_on("EC2_METADATA_DISABLED"),
            Io,
            "there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
        Ok(())
    }

    /// The usual client, and the settings of that for uploads.
    fn connect(&self) -> Result<(AmazonS3, AmazonS3Builder)> {
        self.check_credentials()?;
        let is_plain = self
            .variables
            .iter()
            .any(|(key, value)| key.starts_with("AWS_ENDPOINT") && value.starts_with("http://"));
        // The client's own 30 seconds are too few for a large part on a slow link.
        let variables = [("AWS_TIMEOUT", "30m")]
            .into_iter()
            .chain(self.variables.iter().map(|(key, value)| (&key[..], &value[..])))
            .filter(|(key, _)| *key != "AWS_READ_TIMEOUT");
        let mut builder = AmazonS3Builder::new()
            .with_allow_http(is_plain)
            .with_retry(RetryConfig { max_retries: 0, ..Default::default() });
        for (key, value) in variables {
            if let Ok(key) = key.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value);
            }
        }
        let builder = builder.with_bucket_name(&self.name);
        let failed = |error| self.failure("configure S3", error);
        let read_timeout = self.variable("READ_TIMEOUT").unwrap_or("2m");
        let store = builder
            .clone()
            .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::ReadTimeout), read_timeout)
            .build()
            .map_err(failed)?;
        let upload_settings = builder.with_credentials(store.credentials().clone());
        Ok((store, upload_settings))
    }

    pub fn failure(&self, action: &str, error: object_store::Error) -> Error {
        use object_store::Error::*;
        let mut text = error.to_string();
        // A server may echo a request's headers in its complaint.
        let is_secret =
            |key: &str| ["SECRET", "TOKEN", "CUSTOMER_KEY"].iter().any(|word| key.contains(word));
        for (_, secret) in self.variables.iter().filter(|(key, _)| is_secret(key)) {
            text = text.replace(secret, "(hidden)");
        }
        let code = text
            .split_once("<Code>")
            .and_then(|(_, rest)| rest.split_once('<'))
            .map(|(code, _)| code);
        let (kind, cause) = match (&error, code) {
            (_, Some("NoSuchBucket")) => {
                (ErrorKind::NotFound, format!("there is no bucket \"{}\"", self.name))
            }
            (NotFound { .. }, _) => {
                (ErrorKind::NotFound, "there is no such object, or no such bucket".into())
            }
            (AlreadyExists { .. }, _) => (ErrorKind::AlreadyExists, "the name is taken".into()),
            (Precondition { .. }, _) => {
                (ErrorKind::Io, "the object was replaced while it was open".into())
            }
            (PermissionDenied { .. } | Unauthenticated { .. }, _)
            | (_, Some("AccessDenied" | "InvalidAccessKeyId" | "SignatureDoesNotMatch")) => (
                ErrorKind::Io,
                format!("the server refused the credentials ({})", code.unwrap_or("access denied")),
            ),
            (_, Some("NotImplemented")) => (
                ErrorKind::Unsupported,
                "the server lacks something that is needed, such as conditional puts".into(),
            ),
            (_, Some(code)) => (ErrorKind::Io, format!("the server answered {code}")),
            (InvalidPath { .. }, _) => return err!(InvalidInput, "{text}"),
            _ => (ErrorKind::Io, text.clone()),
        };
        Error::new(kind, format!("cannot {action}: {cause}"))
    }
}
