//! What the web needs of an `Address`. The `Url`s made here can print their secrets, so none leaves this file.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use reqwest::{Client, Method, RequestBuilder, Url};

use crate::base::address::Address;
use crate::base::error::{Result, err};

/// An address that is known to be a valid `http://` or `https://` one, in its normal form.
#[derive(Clone, PartialEq)]
pub(super) struct Link(Address);

impl Link {
    pub fn new(address: &Address) -> Result<Self> {
        let url = Url::parse(&address.with_secrets())
            .map_err(|cause| err!(InvalidInput, "this is no web address: {cause}"))?;
        Self::of(&url).ok_or_else(|| err!(InvalidInput, "this is no web address"))
    }

    fn of(url: &Url) -> Option<Self> {
        Address::of(url.as_str()).filter(Address::is_http).map(Self)
    }

    fn url(&self) -> Url {
        Url::parse(&self.0.with_secrets()).expect("it was made from a URL")
    }

    /// What to call it in messages.
    pub fn shown(&self) -> PathBuf {
        percent_decode_str(&self.0.to_string()).decode_utf8_lossy().into_owned().into()
    }

    /// With its port, if it has one.
    pub fn host(&self) -> &str {
        self.0.place().split('/').next().unwrap_or_default()
    }

    /// Escaped, and with a slash at its start.
    pub fn path(&self) -> &str {
        &self.0.place()[self.host().len()..]
    }

    pub fn scheme(&self) -> &str {
        self.0.scheme()
    }

    pub fn is_on_the_server_of(&self, other: &Self) -> bool {
        self.scheme() == other.scheme() && self.host() == other.host()
    }

    /// Whether it has no login, and no query but the one that the Hub's download buttons add.
    pub fn is_plain(&self) -> bool {
        let url = self.url();
        url.username().is_empty() && url.query().is_none_or(|query| query == "download=true")
    }

    /// Appends segments to the path, each escaped.
    pub fn with_segments<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Self {
        let mut url = self.url();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments.into_iter().filter(|part| !part.is_empty()));
        }
        Self(self.0.at(format!("{}{}", self.host(), url.path())))
    }

    /// The folder that the path's last segment is in, with the same login and query.
    pub fn parent(&self) -> Self {
        let (folder, _) = self.0.place().rsplit_once('/').unwrap_or_default();
        Self(self.0.at(format!("{folder}/")))
    }

    /// Where a redirect from here leads, if that is on the web.
    pub fn redirected(&self, location: &str) -> Option<Self> {
        Self::of(&self.url().join(location).ok()?)
    }

    pub fn request(&self, client: &Client, method: Method) -> RequestBuilder {
        client.request(method, self.url())
    }
}
