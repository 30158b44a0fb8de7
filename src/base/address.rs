//! The address of something on a server, in a type that cannot show its secrets.

use std::fmt;
use std::path::{Path, PathBuf};

/// The schemes whose addresses name a bucket. A `?` may be part of a name there.
const BUCKET_SCHEMES: [&str; 6] = ["s3", "gs", "gcs", "az", "abfs", "abfss"];
const OTHER_SCHEMES: [&str; 3] = ["hf", "http", "https"];
/// The parameters by which a query after a bucket's or the Hub's address is known to be a grant.
const GRANTS: [&str; 7] = [
    "sig",
    "signature",
    "x-amz-signature",
    "x-amz-security-token",
    "x-goog-signature",
    "token",
    "access_token",
];

/// `SCHEME://LOGIN@HOST/PATH?QUERY`. The login and the query may be what grants access, so `Display`
/// and `Debug` leave them out, and the type cannot be serialised. Only
/// [`with_secrets`](Self::with_secrets) gives them, for making a request.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Address {
    scheme: String,
    /// Whether a path library has folded the two slashes after the scheme into one.
    is_folded: bool,
    /// Empty, or with its `@`. Where a password's end cannot be told, this is all of the address.
    login: String,
    /// The host or the bucket, and the path.
    place: String,
    /// Empty, or with its `?` or `#`.
    query: String,
}

impl Address {
    /// `None` for a local path. Text that only resembles an address counts as one, since a slip in
    /// typing makes a password no less secret; see [`is_well_formed`](Self::is_well_formed).
    pub fn of(path: impl AsRef<Path>) -> Option<Self> {
        let text = path.as_ref().to_string_lossy();
        let (scheme, rest) = text.split_once(":/").or_else(|| text.split_once(":\\"))?;
        let is_folded = !text[scheme.len()..].starts_with("://");
        let mut known = BUCKET_SCHEMES.iter().chain(&OTHER_SCHEMES);
        let is_known = known.any(|known| known.eq_ignore_ascii_case(scheme));
        if scheme.contains('/') || is_folded && !is_known {
            return None;
        }
        let rest = if is_folded { rest } else { &rest[1..] };
        let (login, rest) = rest.split_at(login_len(scheme, rest));
        let (place, query) = rest.split_at(query_start(scheme, rest).unwrap_or(rest.len()));
        let [scheme, login, place, query] = [scheme, login, place, query].map(String::from);
        Some(Self { scheme, is_folded, login, place, query })
    }

    pub fn is_folded(&self) -> bool {
        self.is_folded
    }

    /// A single letter is a drive of Windows, and not a scheme.
    pub fn is_well_formed(&self) -> bool {
        !self.is_folded
            && self.scheme.len() > 1
            && self.scheme.bytes().all(|c| c.is_ascii_alphanumeric())
    }

    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// The host or the bucket, and the path.
    pub fn place(&self) -> &str {
        &self.place
    }

    pub fn is_http(&self) -> bool {
        matches!(self.scheme(), "http" | "https")
    }

    /// The same address and secrets, for another host and path.
    pub fn at(&self, place: impl Into<String>) -> Self {
        Self { place: place.into(), ..self.clone() }
    }

    /// The whole text. It must go to a server or to `Address::of`, and never into a message.
    pub fn with_secrets(&self) -> String {
        let Self { scheme, login, place, query, .. } = self;
        format!("{scheme}{}{login}{place}{query}", self.separator())
    }

    pub fn has_secrets(&self) -> bool {
        !self.login.is_empty() || !self.query.is_empty()
    }

    fn separator(&self) -> &'static str {
        if self.is_folded { ":/" } else { "://" }
    }
}

fn login_len(scheme: &str, rest: &str) -> usize {
    let authority = &rest[..rest.find(['/', '?', '#']).unwrap_or(rest.len())];
    // In a bucket's address an `@` comes before a step, or before Azure's account.
    if BUCKET_SCHEMES.contains(&scheme) {
        let name = authority.split("@best:").next().unwrap_or(authority);
        return if name.contains(':') && rest.contains('@') { rest.len() } else { 0 };
    }
    let len = authority.rfind('@').map_or(0, |at| at + 1);
    let after_ipv6 = authority[len..].rsplit(']').next().unwrap_or_default();
    let port = after_ipv6.split_once(':').map_or("", |(_, port)| port);
    // What is no port is the start of a password that has a slash in it.
    let is_port = port.bytes().all(|c| c.is_ascii_digit());
    if !is_port && rest.contains('@') { rest.len() } else { len }
}

fn query_start(scheme: &str, rest: &str) -> Option<usize> {
    if scheme != "hf" && !BUCKET_SCHEMES.contains(&scheme) {
        return rest.find(['?', '#']);
    }
    let start = rest.find('?')?;
    let mut names = rest[start + 1..].split('&').filter_map(|item| Some(item.split_once('=')?.0));
    names.any(|name| GRANTS.contains(&&*name.to_ascii_lowercase())).then_some(start)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_all_secret = self.place.is_empty() && self.has_secrets();
        let place = if is_all_secret { "(hidden)" } else { &self.place };
        write!(f, "{}{}{place}", self.scheme, self.separator())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What to call a path that a user gave, in a message, a report or a file.
pub(crate) fn shown(path: &Path) -> PathBuf {
    match Address::of(path) {
        Some(address) if address.has_secrets() => address.to_string().into(),
        _ => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_way_of_printing_an_address_has_its_secrets() {
        for (text, public) in [
            ("https://me:hush@host:8/a/b.pt?x=1&y=hush/c@d", "https://host:8/a/b.pt"),
            ("https://hush@[::1]:8/a#hush", "https://[::1]:8/a"),
            ("https://me:hu@sh@host/a", "https://host/a"),
            ("https://me:hush/hush?@host/a?b=@hush", "https://(hidden)"),
            ("https:/me:hush@host/a?hush", "https:/host/a"),
            (" HTTPS://host?hush", " HTTPS://host"),
            ("git+ssh://me:hush@host/a", "git+ssh://host/a"),
            ("s3://key:hush/hush@bucket/a", "s3://(hidden)"),
            ("s3://bucket/a?X-Amz-Date=1&X-Amz-Signature=hush", "s3://bucket/a"),
            ("az://box/a?sv=1&sig=hush@5", "az://box/a"),
            ("hf://hush@team/model@main/a?token=hush", "hf://team/model@main/a"),
        ] {
            let address = Address::of(text).unwrap();
            assert_eq!([format!("{address}"), format!("{address:#?}")], [public; 2]);
            assert_eq!(shown(text.as_ref()).as_os_str(), public);
            assert_eq!(address.with_secrets(), text);
        }
    }

    #[test]
    fn a_name_with_no_secret_is_shown_whole() {
        for text in [
            "runs/what?.pblob",
            "runs/a://b?c",
            "C:/me@work/a?b",
            "s3://bucket/why?lr=3#1@best:loss:min",
            "s3://bucket@best:recall@5:max",
            "abfss://box@account.dfs.core.windows.net/run@5",
            "hf://team/model@refs/pr/1/a",
            "https://host:8/a@b",
        ] {
            assert_eq!(shown(text.as_ref()).as_os_str(), text);
        }
    }
}
