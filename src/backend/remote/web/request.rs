//! One request, with its redirects and its retries, as blocking calls.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{ACCEPT_ENCODING, LOCATION, RANGE};
use reqwest::{Client, Method, Response, redirect};

use super::link::Link;
use crate::backend::remote::retry::{self, IMPATIENCE, PATIENCE, Tries};
use crate::backend::remote::task::Task;
use crate::base::error::{Error, ErrorKind, Result, err};
use crate::base::sync::PerProcess;

const MOST_REDIRECTS: usize = 10;
/// How long a server is tried that answers with failures and has served nothing yet. This is short,
/// since the Hub's cache may be able to stand in for it.
const FIRST_PATIENCE: Duration = Duration::from_secs(13);
pub(super) const USUAL_SILENCE: Duration = Duration::from_secs(60);

pub(super) struct Resource {
    pub url: Link,
    /// The token is sent only to the scheme, host and port of `url`.
    pub token: Option<String>,
    /// What to call it in messages.
    pub shown: PathBuf,
    /// How long the server may say nothing.
    pub silence: Duration,
    has_served: AtomicBool,
}

pub(super) enum Failure {
    /// No connection could be made.
    Unreachable(String),
    /// Worth another try, after the wait that the server has asked for, if any.
    Passing(String, Option<Duration>),
    /// The server has answered, and will not serve this address.
    Refused(Error),
    Final(Error),
}

impl Failure {
    pub fn passing(cause: &str) -> Self {
        Self::Passing(cause.into(), None)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<reqwest::Error> for Failure {
    /// The error's own text has the address, whose query may be secret.
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        let cause = causes.last().expect("it is its own first").to_string();
        if error.is_builder() {
            Self::Final(err!(Io, "cannot read: {cause}"))
        } else if error.is_connect() {
            Self::Unreachable(cause)
        } else {
            Self::Passing(cause, None)
        }
    }
}

fn client() -> Result<Client> {
    static CLIENT: PerProcess<Option<Client>> = PerProcess::new();
    let mut made = CLIENT.lock();
    if let Some(client) = &*made {
        return Ok(client.clone());
    }
    // Several connections are faster than the streams of one.
    let client = Client::builder()
        .http1_only()
        .redirect(redirect::Policy::none())
        .user_agent(concat!("parablob/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(10))
        .build()
        .map_err(|cause| err!(Io, "cannot set up a web client: {cause}"))?;
    Ok(made.insert(client).clone())
}

fn wait<T: Send + 'static>(
    silence: Duration,
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, Failure> {
    let outcome = Task::start(async move { tokio::time::timeout(silence, work).await })?.wait()?;
    outcome.map_err(|_| Failure::passing("the server does not answer"))
}

pub(super) struct Answer {
    /// `None` after a failure.
    response: Option<Response>,
    silence: Duration,
    /// Where the redirects led.
    pub url: Link,
    pub status: u16,
}

/// Where the Hub keeps a file.
pub(super) struct Resolved {
    pub url: Link,
    pub commit: Option<String>,
}

/// What one request has led to.
enum Hop {
    Arrived(Response),
    Redirected(Link),
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        header(self.response.as_ref()?, name)
    }

    /// The next bytes of the body, or `None` at its end.
    pub fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let mut response =
            self.response.take().ok_or_else(|| Failure::passing("the connection was lost"))?;
        let (bytes, response) =
            wait(self.silence, async move { (response.chunk().await, response) })?;
        let bytes = bytes?;
        self.response = Some(response);
        Ok(bytes)
    }
}

impl Resource {
    pub fn new(url: Link, shown: PathBuf) -> Self {
        Self { url, token: None, shown, silence: USUAL_SILENCE, has_served: false.into() }
    }

    /// Repeats `attempt` after failures that may pass. An attempt sets its argument if it got
    /// some bytes before it failed, and the time allowed then starts anew.
    pub fn retrying<T>(
        &self,
        mut attempt: impl FnMut(&mut bool) -> Result<T, Failure>,
    ) -> Result<T> {
        let mut tries = Tries::new();
        loop {
            let mut has_advanced = false;
            let (cause, asked, first_patience) = match attempt(&mut has_advanced) {
                Ok(done) => return Ok(done),
                Err(Failure::Refused(error) | Failure::Final(error)) => {
                    return Err(error.in_file(&self.shown));
                }
                Err(Failure::Passing(_, None)) if has_advanced => {
                    tries = Tries::new();
                    continue;
                }
                Err(Failure::Passing(cause, asked)) => (cause, asked, FIRST_PATIENCE),
                Err(Failure::Unreachable(cause)) => (cause, None, IMPATIENCE),
            };
            let patience = if self.has_served.load(Relaxed) { PATIENCE } else { first_patience };
            let Some(pause) = tries.pause(asked, patience, self.url.host()) else {
                let cause = io::Error::new(io::ErrorKind::HostUnreachable, cause);
                return Err(Error::io("read", cause).in_file(&self.shown));
            };
            Task::start(async move { tokio::time::sleep(pause).await })?.wait()?;
        }
    }

    /// Asks `url`, which is this resource's or one that it has led to. The status is 200, 206 or 416.
    pub fn get(&self, mut url: Link, range: Option<Range<usize>>) -> Result<Answer, Failure> {
        for _ in 0..=MOST_REDIRECTS {
            let response = match hop(self.send(Method::GET, &url, range.clone())?, &url)? {
                Hop::Arrived(response) => response,
                Hop::Redirected(next) => {
                    url = next;
                    continue;
                }
            };
            if header(&response, "content-encoding").is_some_and(|coding| coding != "identity") {
                let error =
                    err!(Unsupported, "the server sends the file only compressed; download it");
                return Err(error.into());
            }
            self.has_served.store(true, Relaxed);
            let status = response.status().as_u16();
            return Ok(Answer { response: Some(response), silence: self.silence, url, status });
        }
        Err(too_many_redirects())
    }

    /// Follows the redirects as far as the first that leaves the server. The requests have no range,
    /// since the Hub would sign the address for that range alone.
    pub fn resolve(&self) -> Result<Resolved, Failure> {
        let mut url = self.url.clone();
        let mut commit = None;
        for _ in 0..=MOST_REDIRECTS {
            let response = self.send(Method::HEAD, &url, None)?;
            commit = commit.or_else(|| header(&response, "x-repo-commit").map(str::to_owned));
            match hop(response, &url)? {
                Hop::Redirected(next) if next.is_on_the_server_of(&self.url) => url = next,
                Hop::Redirected(url) => return Ok(Resolved { url, commit }),
                Hop::Arrived(_) => return Ok(Resolved { url, commit }),
            }
        }
        Err(too_many_redirects())
    }

    fn send(
        &self,
        method: Method,
        url: &Link,
        range: Option<Range<usize>>,
    ) -> Result<Response, Failure> {
        let mut request = url.request(&client()?, method).header(ACCEPT_ENCODING, "identity");
        if let Some(Range { start, end }) = range {
            request = request.header(RANGE, format!("bytes={start}-{}", end - 1));
        }
        if let Some(token) = self.token.as_ref().filter(|_| url.is_on_the_server_of(&self.url)) {
            request = request.bearer_auth(token);
        }
        Ok(wait(self.silence, async move { request.send().await })??)
    }
}

/// What the answer to a request for `url` means.
fn hop(response: Response, url: &Link) -> Result<Hop, Failure> {
    let status = response.status();
    let refusal = |kind, hint: &str| {
        Failure::Refused(Error::new(
            kind,
            format!("cannot open: the server answered {status}{hint}"),
        ))
    };
    match (status.as_u16(), header(&response, LOCATION.as_str())) {
        (200 | 206 | 416, _) => Ok(Hop::Arrived(response)),
        (300..=399, Some(location)) => {
            let next = url
                .redirected(location)
                .ok_or_else(|| refusal(ErrorKind::Io, ", with no valid address"))?;
            if next.scheme() != "https" && next.scheme() != url.scheme() {
                return Err(refusal(ErrorKind::Io, ", with an address that is not https"));
            }
            Ok(Hop::Redirected(next))
        }
        (404 | 410, _) => Err(refusal(ErrorKind::NotFound, "")),
        (401 | 403, _) if header(&response, "x-error-code") == Some("GatedRepo") => Err(refusal(
            ErrorKind::Io,
            "; the model is gated: accept its terms on the Hub, and log in or set HF_TOKEN",
        )),
        (401 | 403, _) => Err(refusal(ErrorKind::Io, "; the file is private, or not there")),
        (code, _) if retry::may_pass(code) => {
            let asked = retry::asked_wait(code, response.headers());
            Err(Failure::Passing(format!("the server answered {status}"), asked))
        }
        _ => Err(refusal(ErrorKind::Io, "")),
    }
}

fn too_many_redirects() -> Failure {
    err!(Io, "cannot open: there are more than {MOST_REDIRECTS} redirects").into()
}
