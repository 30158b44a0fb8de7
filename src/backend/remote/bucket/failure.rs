//! A request that failed, and what the user is told of it.

use std::error::Error as _;

use object_store::client::HttpError;

use super::Service;
use super::answers::{Notes, Refusal};
use super::client::Bucket;
use crate::base::error::{Error, ErrorKind};

pub(super) struct Failure {
    pub error: object_store::Error,
    pub notes: Box<Notes>,
}

impl Failure {
    pub fn silence() -> Self {
        let source = "the server does not answer".into();
        Self {
            error: object_store::Error::Generic { store: "bucket", source },
            notes: Box::default(),
        }
    }

    fn causes(&self) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
        std::iter::successors(self.error.source(), |&error| error.source())
    }

    fn is_in_transport(&self) -> bool {
        self.causes().any(|cause| cause.is::<HttpError>())
    }

    pub fn status(&self) -> Option<u16> {
        self.notes.refusal.as_ref().map(|refusal| refusal.status)
    }

    /// Our own words, if the failure is that of a source of credentials that we run.
    fn own_error(&self) -> Option<&Error> {
        self.causes().find_map(|cause| cause.downcast_ref())
    }

    pub fn may_pass(&self) -> bool {
        if self.own_error().is_some() {
            return false;
        }
        self.notes.refusal.as_ref().map_or_else(|| self.is_in_transport(), Refusal::may_pass)
    }

    /// The region that the server says the bucket is in, if that is why it refused.
    pub fn right_region(&self) -> Option<&str> {
        let refusal =
            self.notes.refusal.as_ref().filter(|refusal| matches!(refusal.status, 301 | 307 | 400));
        refusal?.region.as_deref()
    }
}

impl Bucket {
    /// Neither the request's address nor the server's own words go into the message: the first may
    /// hold a signature, and the second may echo the request's headers.
    pub fn explain(&self, action: &str, failure: &Failure) -> Error {
        use object_store::Error::*;
        let code = failure.notes.refusal.as_ref().and_then(|refusal| refusal.code.as_deref());
        let (kind, cause) = match (&failure.error, code) {
            _ if failure.own_error().is_some() => (ErrorKind::Io, self.cause_of(failure)),
            _ if failure.notes.is_for_credentials => {
                let advice = self.service.how_to_log_in();
                let cause = self.cause_of(failure);
                (ErrorKind::Io, format!("the request for credentials failed ({cause}); {advice}"))
            }
            (_, Some("NoSuchBucket" | "ContainerNotFound")) => {
                (ErrorKind::NotFound, format!("there is no bucket \"{}\"", self.name))
            }
            (NotFound { .. }, _) | (_, Some("BlobNotFound")) => {
                (ErrorKind::NotFound, "there is no such object, or no such bucket".into())
            }
            // Azure gives the same statuses for a lease, an archived blob and an immutable one.
            (AlreadyExists { .. } | Precondition { .. }, Some(code))
                if self.service == Service::Azure
                    && !matches!(code, "BlobAlreadyExists" | "ConditionNotMet") =>
            {
                (ErrorKind::Io, format!("the server answered {code}"))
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
        if let Some(error) = failure.own_error() {
            return error.to_string();
        }
        if let Some(region) = failure.right_region() {
            return format!(
                "the bucket is in the region {region}; set AWS_REGION and the endpoint for it"
            );
        }
        if let Some(status) = failure.status() {
            return format!("the server answered {status}");
        }
        // The outer errors name the request's address. The innermost is the system's or a parser's,
        // and a parser may quote what it read, which must not be a token.
        let may_be_quoted = failure.is_in_transport() || !failure.notes.is_for_credentials;
        match failure.causes().last() {
            Some(innermost) if may_be_quoted => innermost.to_string(),
            _ => "the server's answer is not understood".into(),
        }
    }
}
