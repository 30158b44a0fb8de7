//! The variables and files that `huggingface_hub` takes its settings from.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use super::link::Link;
use super::request::USUAL_SILENCE;
use crate::backend::remote::{is_yes, variables};
use crate::base::address::Address;
use crate::base::error::{Result, err};

pub(super) struct Settings {
    pub endpoint: Link,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub is_offline: bool,
    /// How long the Hub may take to say where a file is.
    pub metadata_timeout: Duration,
    /// How long a server may be silent during a download.
    pub download_timeout: Duration,
}

impl Settings {
    pub fn read() -> Result<Self> {
        let set: HashMap<_, _> = variables().collect();
        let user = std::env::home_dir().unwrap_or_default();
        let path = |key: &str| {
            let path = set.get(key)?;
            Some(path.strip_prefix("~/").map_or(path.into(), |rest| user.join(rest)))
        };
        let is_on = |key: &str| set.get(key).is_some_and(|value| is_yes(value));
        let seconds = |key: &str| {
            set.get(key)?
                .parse()
                .ok()
                .filter(|&seconds: &u32| seconds > 0)
                .map(u64::from)
                .map(Duration::from_secs)
        };

        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user.join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = set.get("HF_TOKEN").or(set.get("HUGGING_FACE_HUB_TOKEN")).cloned();
        let token = token.or_else(|| std::fs::read_to_string(token_file).ok());
        let endpoint = set.get("HF_ENDPOINT").map_or("https://huggingface.co", String::as_str);
        Ok(Self {
            endpoint: Address::of(endpoint)
                .and_then(|address| Link::new(&address).ok())
                .ok_or_else(|| {
                    err!(InvalidInput, "HF_ENDPOINT is no address such as https://HOST")
                })?,
            token: token
                .map(|token| token.replace(['\r', '\n'], "").trim().to_owned())
                .filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            cache: (path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")))
                .unwrap_or_else(|| home.join("hub")),
            is_offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(Duration::from_secs(10)),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(USUAL_SILENCE),
        })
    }
}
