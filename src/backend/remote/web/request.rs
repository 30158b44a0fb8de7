//! One GET, with its redirects and its retries, as blocking calls.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{ACCEPT_ENCODING, LOCATION, RANGE};
use reqwest::{Client, Response, Url, redirect};

use crate::backend::remote::runtime;
use crate::base::error::{Error, ErrorKind, Result, err};
use crate::base::sync::PerProcess;

const MOST_REDIRECTS: usize = 10;
/// With pauses that double from the first, this is about 13 seconds.
const MOST_RETRIES: u32 = 8;
/// A server that cannot be reached at all is most likely a mistake in the address.
const MOST_RECONNECTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Resource {
    pub url: Url,
    /// It goes only to the scheme, host and port of `url`.
    pub token: Option<String>,
    /// What to call it in messages.
    pub shown: PathBuf,
}

pub(super) enum Failure {
    /// Worth so many more tries.
    Passing(String, u32),
    Final(Error),
}

impl Failure {
    pub fn passing(cause: &str) -> Self {
        Self::Passing(cause.into(), MOST_RETRIES)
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
        let retries = match error.is_connect() {
            _ if error.is_builder() => 0,
            _ if error.is_timeout() => 1,
            true => MOST_RECONNECTS,
            false => MOST_RETRIES,
        };
        let error = error.without_url();
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        Self::Passing(causes.last().expect("it is its own first").to_string(), retries)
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
        .read_timeout(Duration::from_secs(60))
        .build()
        .map_err(|cause| err!(Io, "cannot set up a web client: {cause}"))?;
    Ok(made.insert(client).clone())
}

fn wait<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    runtime()?.spawn(async move { drop(sender.send(work.await)) });
    receiver.recv().map_err(|_| err!(Io, "the request could not be made"))
}

pub(super) struct Answer {
    /// `None` after a failure.
    response: Option<Response>,
    /// Where the redirects led.
    pub url: Url,
    pub status: u16,
    /// The Hub's commit, which only the first of its redirects tells.
    pub commit: Option<String>,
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
        let (bytes, response) = wait(async move { (response.chunk().await, response) })?;
        let bytes = bytes?;
        self.response = Some(response);
        Ok(bytes)
    }
}

impl Resource {
    /// Repeats `attempt` after failures that may pass. One that made progress starts the count anew.
    pub fn retrying<T>(
        &self,
        mut attempt: impl FnMut(&mut bool) -> Result<T, Failure>,
    ) -> Result<T> {
        let mut retries = 0;
        loop {
            let mut has_advanced = false;
            let error = match attempt(&mut has_advanced) {
                Ok(done) => return Ok(done),
                Err(Failure::Passing(..)) if has_advanced => {
                    retries = 0;
                    continue;
                }
                Err(Failure::Passing(_, most)) if retries < most => {
                    std::thread::sleep(FIRST_PAUSE * (1 << retries));
                    retries += 1;
                    continue;
                }
                Err(Failure::Passing(cause, _)) => {
                    Error::io("read", io::Error::new(io::ErrorKind::HostUnreachable, cause))
                }
                Err(Failure::Final(error)) => error,
            };
            return Err(error.in_file(&self.shown));
        }
    }

    /// Asks `url`, which is this resource's or one that it has led to. The status is 200, 206 or 416.
    pub fn get(&self, mut url: Url, range: Option<Range<usize>>) -> Result<Answer, Failure> {
        let mut commit = None;
        for _ in 0..=MOST_REDIRECTS {
            let mut request = client()?.get(url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(Range { start, end }) = range {
                request = request.header(RANGE, format!("bytes={start}-{}", end - 1));
            }
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.url.origin()) {
                request = request.bearer_auth(token);
            }
            let response = wait(async move { request.send().await })??;
            commit = commit.or_else(|| header(&response, "x-repo-commit").map(str::to_owned));
            let status = response.status();
            let refusal = |kind, hint: &str| {
                Error::new(kind, format!("cannot open: the server answered {status}{hint}"))
            };
            match (status.as_u16(), header(&response, LOCATION.as_str())) {
                (status @ (200 | 206 | 416), _) => {
                    if header(&response, "content-encoding")
                        .is_some_and(|coding| coding != "identity")
                    {
                        return Err(err!(
                            Unsupported,
                            "the server sends the file only compressed; download it"
                        )
                        .into());
                    }
                    return Ok(Answer { response: Some(response), url, status, commit });
                }
                (300..=399, Some(location)) => {
                    let next = url
                        .join(location)
                        .map_err(|_| refusal(ErrorKind::Io, ", with no valid address"))?;
                    if next.scheme() != "https" && next.scheme() != url.scheme() {
                        return Err(
                            refusal(ErrorKind::Io, ", with an address that is not https").into()
                        );
                    }
                    url = next;
                }
                (404 | 410, _) => return Err(refusal(ErrorKind::NotFound, "").into()),
                (401 | 403, _) => {
                    return Err(
                        refusal(ErrorKind::Io, "; the file is private, or not there").into()
                    );
                }
                (408 | 429 | 500 | 502.., _) => {
                    return Err(Failure::passing(&format!("the server answered {status}")));
                }
                _ => return Err(refusal(ErrorKind::Io, "").into()),
            }
        }
        Err(err!(Io, "cannot open: there are more than {MOST_REDIRECTS} redirects").into())
    }
}
