//! A request that failed, and what the user is told of it.

use std::error::Error as _;

use object_store::client::HttpError;

use super::answers::Refusal;
use super::client::Bucket;
use crate::base::error::{Error, ErrorKind};

pub(super) struct Failure {
    pub error: object_store::Error,
    /// `None` if the server did not answer, or if the fault is not in its answer.
    pub refusal: Option<Box<Refusal>>,
}

impl From<object_store::Error> for Failure {
    fn from(error: object_store::Error) -> Self {
        Self { error, refusal: None }
    }
}

impl Failure {
    pub fn silence() -> Self {
        object_store::Error::Generic {
            store: "bucket",
            source: "the server does not answer".into(),
        }
        .into()
    }

    fn causes(&self) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
        std::iter::successors(self.error.source(), |&error| error.source())
    }

    fn is_in_transport(&self) -> bool {
        self.causes().any(|cause| cause.is::<HttpError>())
    }

    pub fn may_pass(&self) -> bool {
        self.refusal.as_deref().map_or_else(|| self.is_in_transport(), Refusal::may_pass)
    }

    /// The region that the server says the bucket is in, if that is why it refused.
    pub fn right_region(&self) -> Option<&str> {
        let refusal =
            self.refusal.as_ref().filter(|refusal| matches!(refusal.status, 301 | 307 | 400));
        refusal?.region.as_deref()
    }
}

impl Bucket {
    /// Neither the request's address nor the server's own words go into the message: the first may
    /// hold a signature, and the second may echo the request's headers.
    pub fn explain(&self, action: &str, failure: &Failure) -> Error {
        use object_store::Error::*;
        let code = failure.refusal.as_ref().and_then(|refusal| refusal.code.as_deref());
        let (kind, cause) = match (&failure.error, code) {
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
            (InvalidPath { .. }, _) => (ErrorKind::InvalidInput, failure.error.to_string()),
            _ => (ErrorKind::Io, self.cause_of(failure)),
        };
        Error::new(kind, format!("cannot {action}: {cause}"))
    }

    fn cause_of(&self, failure: &Failure) -> String {
        if let Some(region) = failure.right_region() {
            return format!(
                "the bucket is in the region {region}; set AWS_REGION and the endpoint for it"
            );
        }
        if let Some(refusal) = &failure.refusal {
            return format!("the server answered {}", refusal.status);
        }
        let mut text = match failure.causes().last() {
            Some(deepest) if failure.is_in_transport() || deepest.is::<Error>() => {
                deepest.to_string()
            }
            _ => failure.error.to_string(),
        };
        // A complaint about a setting may quote it.
        let is_secret = |key: &str| {
            ["SECRET", "TOKEN", "_KEY", "CONNECTION_STRING"].iter().any(|word| key.contains(word))
                && !key.ends_with("_ID")
                && !key.ends_with("_FILE")
        };
        for (_, secret) in self.variables.iter().filter(|(key, _)| is_secret(key)) {
            text = text.replace(secret, "(hidden)");
        }
        // Azure's shared signature is in the address, in another spelling.
        if let Some((before, signature)) = text.split_once("sig=") {
            text = format!("{before}sig=(hidden){}", signature.trim_start_matches(|c| c != ' '));
        }
        text
    }
}
