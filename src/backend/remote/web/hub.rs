//! `hf://OWNER/NAME[@REVISION][/FOLDER]`, with the settings of the `huggingface_hub` package.
//! Its cache is read, and never written.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde::Deserialize;

use super::request::Resource;
use super::{ReadOnly, Readable, extended, file};
use crate::backend::remote::{is_yes, variables};
use crate::backend::{self, Directory, Input};
use crate::base::error::{Error, Result, ensure, err, print_unheard};

const LONGEST_LISTING: usize = 256 << 20;

struct Repository {
    /// As the user wrote it.
    address: String,
    /// `models`, `datasets` or `spaces`.
    kind: &'static str,
    name: String,
    revision: String,
    endpoint: Url,
    token: Option<String>,
    cache: PathBuf,
    is_offline: bool,
    /// Once it is known, every file is of this commit, however the branch moves.
    commit: OnceLock<String>,
    files: OnceLock<Vec<String>>,
}

pub(super) struct Folder {
    repository: Arc<Repository>,
    /// Empty, or with a slash at its end.
    prefix: String,
}

#[derive(Deserialize)]
struct Listing {
    sha: Option<String>,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|c| c.is_ascii_hexdigit())
}

/// The revision and the path after it. Only the Hub's own kinds of reference keep their slashes.
fn split_revision(text: &str) -> (String, &str) {
    let parts =
        if text.starts_with("refs/pr/") || text.starts_with("refs/convert/") { 3 } else { 1 };
    let end = text.match_indices('/').nth(parts - 1).map_or(text.len(), |(at, _)| at);
    (percent_decode_str(&text[..end]).decode_utf8_lossy().into(), &text[end..])
}

impl Folder {
    pub fn new(address: &str) -> Result<Self> {
        let (kind, rest) = ["datasets", "spaces"]
            .into_iter()
            .find_map(|kind| Some((kind, address.strip_prefix(kind)?.strip_prefix('/')?)))
            .unwrap_or(("models", address));
        let (owner, rest) = rest.split_once('/').unwrap_or((rest, ""));
        let (name, rest) = rest.split_at(rest.find(['/', '@']).unwrap_or(rest.len()));
        let (revision, path) = rest.strip_prefix('@').map_or(("main".into(), rest), split_revision);
        let is_word =
            |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let is_name = |word: &str| is_word(word) && !word.trim_matches('.').is_empty();
        ensure!(
            is_name(owner) && is_name(name) && backend::confined(&revision).is_ok(),
            InvalidInput,
            "an address on the Hub is hf://OWNER/NAME[@REVISION][/FILE]"
        );

        let set: HashMap<_, _> = variables().collect();
        let user = std::env::home_dir().unwrap_or_default();
        let folder = |key: &str| {
            set.get(key)
                .map(|path| path.strip_prefix("~/").map_or(path.into(), |rest| user.join(rest)))
        };
        let is_on = |key: &str| set.get(key).is_some_and(|value| is_yes(value));
        let caches = folder("XDG_CACHE_HOME").unwrap_or_else(|| user.join(".cache"));
        let home = folder("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let cache = folder("HF_HUB_CACHE")
            .or(folder("HUGGINGFACE_HUB_CACHE"))
            .unwrap_or_else(|| home.join("hub"));
        let saved_token = || {
            std::fs::read_to_string(folder("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token")))
                .ok()
        };
        let token =
            set.get("HF_TOKEN").or(set.get("HUGGING_FACE_HUB_TOKEN")).cloned().or_else(saved_token);
        let endpoint = set.get("HF_ENDPOINT").map_or("https://huggingface.co", |endpoint| endpoint);
        let repository = Repository {
            address: format!("hf://{}", &address[..address.len() - path.len()]),
            kind,
            name: format!("{owner}/{name}"),
            commit: if is_commit(&revision) { revision.clone().into() } else { OnceLock::new() },
            revision,
            endpoint: Url::parse(endpoint)
                .map_err(|cause| err!(InvalidInput, "HF_ENDPOINT is no address: {cause}"))?,
            token: token
                .map(|token| token.trim().to_owned())
                .filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            cache: cache.join(format!("{kind}--{owner}--{name}")),
            is_offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            files: OnceLock::new(),
        };
        let prefix = path
            .split('/')
            .filter(|part| !part.is_empty())
            .map(|part| format!("{part}/"))
            .collect();
        Ok(Self { repository: repository.into(), prefix })
    }
}

impl Repository {
    fn resource(&self, before: &str, after: &str, shown: PathBuf) -> Resource {
        let mut url = extended(self.endpoint.clone(), before);
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.push(self.commit.get().unwrap_or(&self.revision));
        }
        Resource { url: extended(url, after), token: self.token.clone(), shown }
    }

    fn pin(&self, commit: Option<&String>) {
        if let Some(commit) = commit.filter(|commit| is_commit(commit)) {
            self.commit.get_or_init(|| commit.clone());
        }
    }

    fn snapshot(&self) -> Option<PathBuf> {
        Some(self.cache.join("snapshots").join(self.commit.get()?))
    }

    /// Takes the commit that the revision had when it was last downloaded.
    fn pin_from_cache(&self) {
        let commit = std::fs::read_to_string(self.cache.join("refs").join(&self.revision));
        self.pin(commit.ok().map(|commit| commit.trim().to_owned()).as_ref());
    }

    fn fall_back_on_cache(&self, cause: &Error) {
        if self.commit.get().is_none() {
            self.pin_from_cache();
            if let Some(commit) = self.commit.get() {
                print_unheard(format_args!("warning: {cause}; using the cached commit {commit}"));
            }
        }
    }

    fn cached(&self, path: &Path) -> Option<Result<Input>> {
        let snapshot = self.snapshot().filter(|snapshot| snapshot.join(path).is_file())?;
        Some(backend::directory(&snapshot).and_then(|folder| folder.open(path)))
    }

    fn not_cached(&self) -> Error {
        err!(NotFound, "the Hub is set to offline, and this is not in its cache")
    }

    fn files(&self) -> Result<&[String]> {
        if self.files.get().is_none() {
            let resource = self.resource(
                &format!("api/{}/{}/revision", self.kind, self.name),
                "",
                (&self.address).into(),
            );
            let json = resource.retrying(|_| {
                let mut answer = resource.get(resource.url.clone(), None)?;
                let mut json = Vec::new();
                while json.len() < LONGEST_LISTING
                    && let Some(bytes) = answer.next()?
                {
                    json.extend(bytes);
                }
                Ok(json)
            })?;
            let Listing { sha, siblings } = serde_json::from_slice(&json).map_err(|cause| {
                err!(Io, "the Hub's list of files is not valid: {cause}").in_file(&self.address)
            })?;
            self.pin(sha.as_ref());
            self.files
                .get_or_init(|| siblings.into_iter().map(|sibling| sibling.rfilename).collect());
        }
        Ok(self.files.get().expect("it was set"))
    }
}

/// A server that refused is an answer. One that cannot be reached leaves the cache.
fn is_unreachable(error: &Error) -> bool {
    error.io_error().is_some_and(|cause| cause.kind() == std::io::ErrorKind::HostUnreachable)
}

impl Readable for Folder {
    fn locate(&self, name: &Path) -> PathBuf {
        format!("{}/{}{}", self.repository.address, self.prefix, name.display())
            .trim_end_matches('/')
            .into()
    }

    fn open(&self, name: &Path) -> Result<Input> {
        let repository = &self.repository;
        let shown = self.locate(name);
        let path = format!("{}{}", self.prefix, name.display());
        let inside = backend::confined(&path).map_err(|error| error.in_file(&shown))?;
        if repository.is_offline {
            repository.pin_from_cache();
        }
        if let Some(cached) = repository.cached(inside) {
            return cached;
        } else if repository.is_offline {
            return Err(repository.not_cached().in_file(shown));
        }
        let kind = if repository.kind == "models" { "" } else { repository.kind };
        let resource =
            repository.resource(&format!("{kind}/{}/resolve", repository.name), &path, shown);
        let remote = file::open(resource, |answer| repository.pin(answer.commit.as_ref()));
        match &remote {
            Err(error) if is_unreachable(error) => repository.fall_back_on_cache(error),
            Err(_) => return remote,
            Ok(_) => {}
        }
        repository.cached(inside).unwrap_or(remote)
    }

    fn list(&self) -> Result<Vec<String>> {
        let repository = &self.repository;
        let failure = match (!repository.is_offline).then(|| repository.files()) {
            Some(Ok(files)) => {
                let inside = files
                    .iter()
                    .filter_map(|file| file.strip_prefix(&self.prefix)?.split('/').next());
                return Ok(inside
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .map(str::to_owned)
                    .collect());
            }
            Some(Err(error)) if !is_unreachable(&error) => return Err(error),
            Some(Err(error)) => {
                repository.fall_back_on_cache(&error);
                error
            }
            None => {
                repository.pin_from_cache();
                repository.not_cached().in_file(self.locate("".as_ref()))
            }
        };
        let folder = repository.snapshot().map(|snapshot| snapshot.join(&self.prefix));
        folder
            .and_then(|folder| backend::directory(&folder).and_then(|folder| folder.list()).ok())
            .ok_or(failure)
    }

    fn subfolder(&self, name: &str) -> Arc<dyn Directory> {
        Arc::new(ReadOnly(Self {
            repository: self.repository.clone(),
            prefix: format!("{}{name}/", self.prefix),
        }))
    }
}
