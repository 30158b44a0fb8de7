//! What the server said to a request that failed.
//!
//! object_store's errors have the status only in their text, and no headers. So its HTTP client is
//! wrapped, and notes each refusal for the task that made the request.

use std::cell::RefCell;
use std::time::Duration;

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use reqwest::Method;

use crate::backend::remote::retry;

#[derive(Clone, Debug)]
pub(super) struct Refusal {
    pub status: u16,
    /// The service's name for the error, such as `NoSuchBucket`.
    pub code: Option<String>,
    pub asked_wait: Option<Duration>,
    /// The bucket's region, which S3 tells a client that has signed for another.
    pub region: Option<String>,
}

impl Refusal {
    pub fn may_pass(&self) -> bool {
        // These codes ask for another try, though their statuses may not: S3 sends the first with a
        // 400 and the second with a 409. The others can come in the body of a 200, or of the 202
        // with which Azure answers a batch of deletions.
        const CODES: [&str; 6] = [
            "RequestTimeout",
            "ConditionalRequestConflict",
            "InternalError",
            "SlowDown",
            "ServerBusy",
            "OperationTimedOut",
        ];
        retry::may_pass(self.status)
            || self.code.as_deref().is_some_and(|code| CODES.contains(&code))
    }
}

/// What is known of the last request that a call of object_store made.
#[derive(Default)]
pub(super) struct Notes {
    /// `None` if the server did not answer, or did not refuse.
    pub refusal: Option<Refusal>,
    /// Whether the request asked for credentials, and so never reached the bucket's server.
    pub is_for_credentials: bool,
}

tokio::task_local! {
    static LAST_REQUEST: RefCell<Notes>;
}

pub(super) async fn with_notes<T>(call: impl Future<Output = T>) -> (T, Notes) {
    let noting = async { (call.await, LAST_REQUEST.with(RefCell::take)) };
    LAST_REQUEST.scope(RefCell::default(), noting).await
}

fn note(notes: Notes) {
    // Outside `with_notes` nobody is listening.
    let _ = LAST_REQUEST.try_with(|last| last.replace(notes));
}

/// Each metadata service demands a header of its own, and OAuth's exchanges are posted as forms.
fn is_for_credentials(request: &HttpRequest) -> bool {
    let has = |name: &str| request.headers().contains_key(name);
    let of_metadata = [
        "metadata",
        "metadata-flavor",
        "x-aws-ec2-metadata-token",
        "x-aws-ec2-metadata-token-ttl-seconds",
    ];
    let content = request.headers().get("content-type");
    of_metadata.into_iter().any(has)
        || content.is_some_and(|content| content == "application/x-www-form-urlencoded")
}

#[derive(Debug)]
pub(super) struct NotingConnector;

impl HttpConnector for NotingConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(NotingClient(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct NotingClient(HttpClient);

#[async_trait]
impl HttpService for NotingClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_for_credentials = is_for_credentials(&request);
        note(Notes { refusal: None, is_for_credentials });
        // S3 answers the end of an upload with 200 at once, and may then put an error in the body.
        let may_fail_late = request.method() == Method::POST;
        let response = self.0.execute(request).await?;
        let is_success = response.status().is_success();
        if is_success && !may_fail_late {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = body.bytes().await?;
        let header = |name| Some(head.headers.get(name)?.to_str().ok()?.to_owned());
        let code =
            error_code(&String::from_utf8_lossy(&body)).or_else(|| header("x-ms-error-code"));
        if !is_success || code.is_some() {
            let status = head.status.as_u16();
            let refusal = Refusal {
                status,
                code: code.filter(|code| is_a_word(code)),
                asked_wait: retry::asked_wait(status, &head.headers),
                region: header("x-amz-bucket-region").filter(|region| is_a_word(region)),
            };
            note(Notes { refusal: Some(refusal), is_for_credentials });
        }
        Ok(HttpResponse::from_parts(head, body.into()))
    }
}

/// All three services name the error in the `Code` element of their XML.
fn error_code(body: &str) -> Option<String> {
    Some(body.split_once("<Code>")?.1.split_once("</Code>")?.0.into())
}

/// Only such text from a server goes into a message, or into the name of a host.
fn is_a_word(text: &str) -> bool {
    (1..64).contains(&text.len()) && text.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-')
}
