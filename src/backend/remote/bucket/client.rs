//! A blocking way to make requests, from any thread, runtime or forked child.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{OnceLock, mpsc};

use tokio::runtime::Runtime;

use super::retry::Retries;
use super::services::{Connect, Service, Store};
use crate::backend::remote::{runtime, variables};
use crate::base::error::{Error, ErrorKind, Result, err};
use crate::base::sync::PerProcess;

/// A bucket, and its service's variables as they were when it was named.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Bucket {
    pub service: Service,
    pub name: String,
    pub variables: BTreeMap<String, String>,
}

pub(super) struct Client {
    store: Store,
    /// With no read timeout, which would run while a request is still being sent.
    /// It is made on first use, since a client takes a while to load its certificates.
    for_uploads: OnceLock<Store>,
    connect_for_uploads: Connect,
    retries: Retries,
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
                store: "bucket",
                source: "the request could not be made".into(),
            })
        };
        self.0.recv().unwrap_or_else(panicked)
    }
}

impl Client {
    fn for_uploads(&self) -> &Store {
        // The same settings have given `store`, so this fails only for a passing reason.
        self.for_uploads
            .get_or_init(|| (self.connect_for_uploads)().unwrap_or_else(|_| self.store.clone()))
    }

    /// Starts a request that is safe to repeat, and that sends about this many bytes.
    pub fn start<T: Send + 'static, F>(
        &'static self,
        sent: usize,
        request: impl Fn(Store) -> F + Send + 'static,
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
    pub fn new(service: Service, name: &str) -> Self {
        let variables = variables().filter(|(key, _)| key.starts_with(service.prefix()));
        Self { service, name: name.into(), variables: variables.collect() }
    }

    /// Clients are kept for the life of the process, with their connections. A forked child has
    /// none of its parent's threads, so it makes its own.
    pub fn client(&self) -> Result<&'static Client> {
        static CLIENTS: PerProcess<HashMap<Bucket, &'static Client>> = PerProcess::new();
        let mut clients = CLIENTS.lock();
        if let Some(client) = clients.get(self) {
            return Ok(client);
        }
        let (store, connect_for_uploads) = self.connect()?;
        let client = Client {
            store,
            for_uploads: OnceLock::new(),
            connect_for_uploads,
            retries: Retries::new(
                self.variable("MAX_ATTEMPTS").and_then(|count| count.parse().ok()),
            ),
            runtime: runtime()?,
            has_conditional_puts: false.into(),
        };
        Ok(clients.entry(self.clone()).or_insert(Box::leak(client.into())))
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(&format!("{}{name}", self.service.prefix())).map(String::as_str)
    }

    pub fn failure(&self, action: &str, error: object_store::Error) -> Error {
        use object_store::Error::*;
        let mut text = error.to_string();
        // A server may echo a request's headers in its complaint.
        let is_secret = |key: &str| {
            ["SECRET", "TOKEN", "_KEY"].iter().any(|word| key.contains(word))
                && !key.ends_with("_ID")
        };
        for (_, secret) in self.variables.iter().filter(|(key, _)| is_secret(key)) {
            text = text.replace(secret, "(hidden)");
        }
        // Azure's shared signature is in the address, in another spelling.
        if let Some((before, signature)) = text.split_once("sig=") {
            text = format!("{before}sig=(hidden){}", signature.trim_start_matches(|c| c != ' '));
        }
        let code = text
            .split_once("<Code>")
            .and_then(|(_, rest)| rest.split_once('<'))
            .map(|(code, _)| code);
        let (kind, cause) = match (&error, code) {
            (_, Some("NoSuchBucket" | "ContainerNotFound")) => {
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
