//! A blocking way to make requests, from any thread, runtime or forked child.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};

use object_store::RetryConfig;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use tokio::runtime::Runtime;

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
    /// Our own, so that blocking on it is harmless inside the caller's.
    runtime: &'static Runtime,
    pub has_conditional_puts: AtomicBool,
}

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
    pub fn start<T: Send + 'static, F>(&self, request: impl FnOnce(Arc<AmazonS3>) -> F) -> Reply<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let (sender, receiver) = mpsc::channel();
        let future = request(self.store.clone());
        self.runtime.spawn(async move { drop(sender.send(future.await)) });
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
        let client = Client {
            store: Arc::new(self.connect()?),
            runtime,
            has_conditional_puts: false.into(),
        };
        Ok(clients.entry(self.clone()).or_insert(Box::leak(client.into())))
    }

    fn connect(&self) -> Result<AmazonS3> {
        let variable = |name: &str| self.variables.get(name).map(String::as_str);
        let sources = [
            "ACCESS_KEY_ID",
            "WEB_IDENTITY_TOKEN_FILE",
            "CONTAINER_CREDENTIALS_RELATIVE_URI",
            "CONTAINER_CREDENTIALS_FULL_URI",
            "SKIP_SIGNATURE",
        ];
        let has_credentials = sources.iter().any(|name| variable(&format!("AWS_{name}")).is_some());
        let may_ask_instance = !variable("AWS_EC2_METADATA_DISABLED")
            .is_some_and(|value| value.eq_ignore_ascii_case("true"));
        ensure!(
            has_credentials || may_ask_instance,
            Io,
            "there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
        let is_plain = self
            .variables
            .iter()
            .any(|(key, value)| key.starts_with("AWS_ENDPOINT") && value.starts_with("http://"));
        let attempts = variable("AWS_MAX_ATTEMPTS").and_then(|count| count.parse::<usize>().ok());
        let retries = RetryConfig {
            max_retries: attempts.unwrap_or(11).saturating_sub(1),
            ..Default::default()
        };
        let mut builder = AmazonS3Builder::new().with_allow_http(is_plain).with_retry(retries);
        // The client's own 30 seconds are too few for a large part on a slow link.
        let variables = [("AWS_TIMEOUT", "10m"), ("AWS_READ_TIMEOUT", "2m")]
            .into_iter()
            .chain(self.variables.iter().map(|(key, value)| (&key[..], &value[..])));
        for (key, value) in variables {
            if let Ok(key) = key.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value);
            }
        }
        builder
            .with_bucket_name(&self.name)
            .build()
            .map_err(|error| self.failure("configure S3", error))
    }

    /// Makes a request that is safe to repeat. The client retries by itself when the server
    /// says so; this adds tries for connections that were cut, whose outcome it cannot know.
    pub fn request<T: Send + 'static, F>(
        &self,
        action: &str,
        request: impl Fn(Arc<AmazonS3>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let client = self.client()?;
        let mut tries = 1;
        loop {
            match client.start(&request).wait() {
                Err(error) if tries < 8 && was_cut(&error) => tries += 1,
                outcome => return outcome.map_err(|error| self.failure(action, error)),
            }
        }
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

fn was_cut(error: &object_store::Error) -> bool {
    use object_store::client::{HttpError, HttpErrorKind};
    let mut causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.any(|cause| {
        cause.downcast_ref::<HttpError>().is_some_and(|cause| {
            !matches!(cause.kind(), HttpErrorKind::Connect | HttpErrorKind::Timeout)
        })
    })
}
