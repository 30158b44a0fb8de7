//! `hf://[KIND/]OWNER/NAME[@REVISION][/FOLDER]`. The cache of `huggingface_hub` is read, and never written.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::file::Route;
use super::hub_settings::Settings;
use super::link::Link;
use super::request::Resource;
use super::{ReadOnly, Readable, file};
use crate::backend::{self, Directory, Input};
use crate::base::error::{Error, ErrorKind, Result, ensure, err, print_unheard};

const KINDS: [&str; 4] = ["models", "datasets", "spaces", "kernels"];
const LONGEST_LISTING: usize = 256 << 20;

struct Repository {
    /// As the user wrote it.
    address: String,
    /// One of [`KINDS`].
    kind: &'static str,
    name: String,
    revision: String,
    settings: Settings,
    /// Its own folder in the cache.
    cache: PathBuf,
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
        Self::with_settings(address, Settings::read()?)
    }

    /// The folder of the file that a link copied from the Hub's pages leads to, if `url` is one.
    /// Read as a plain address, such a link would get no token and be resolved for every range.
    pub fn of_link(url: &Link) -> Option<Self> {
        let mut settings = Settings::read().ok()?;
        if !url.is_on_the_server_of(&settings.endpoint) || !url.is_plain() {
            return None;
        }
        let path = url.path().strip_prefix(settings.endpoint.path().trim_end_matches('/'))?;
        let segments: Vec<_> = path.strip_prefix('/')?.split('/').collect();
        let name_segments = if KINDS.contains(segments.first()?) { 3 } else { 2 };
        let (name, ["resolve" | "blob", revision, folders @ .., _]) =
            segments.split_at_checked(name_segments)?
        else {
            return None;
        };
        let mut address = format!("{}@{revision}", name.join("/"));
        for folder in folders {
            address += &format!("/{}", percent_decode_str(folder).decode_utf8_lossy());
        }
        // `HF_HUB_OFFLINE` applies to a model's name, and not to a link to a server.
        settings.is_offline = false;
        Self::with_settings(&address, settings).ok()
    }

    fn with_settings(address: &str, settings: Settings) -> Result<Self> {
        ensure!(
            !address.starts_with("buckets/"),
            Unsupported,
            "the Hub's buckets are not supported; models, datasets, spaces and kernels are"
        );
        let (kind, rest) = KINDS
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

        let repository = Repository {
            address: format!("hf://{}", &address[..address.len() - path.len()]),
            kind,
            name: format!("{owner}/{name}"),
            commit: if is_commit(&revision) { revision.clone().into() } else { OnceLock::new() },
            revision,
            cache: settings.cache.join(format!("{kind}--{owner}--{name}")),
            settings,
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
    /// `ENDPOINT/before/REVISION/after`, with the commit for the revision once that is known.
    fn resource(&self, before: &str, after: &str, shown: PathBuf) -> Resource {
        let revision = self.commit.get().unwrap_or(&self.revision);
        let segments = before.split('/').chain([&revision[..]]).chain(after.split('/'));
        let mut resource = Resource::new(self.settings.endpoint.with_segments(segments), shown);
        resource.token.clone_from(&self.settings.token);
        resource.silence = self.settings.download_timeout;
        resource
    }

    /// A file of the commit, or of the revision while the commit is not known.
    fn file(&self, path: &str, shown: &Path) -> Resource {
        let kind = if self.kind == "models" { "" } else { self.kind };
        self.resource(&format!("{kind}/{}/resolve", self.name), path, shown.into())
    }

    /// Asks the Hub where a file's bytes are, which spends one request of the user's rate limit.
    fn route(&self, path: &str, shown: &Path) -> Result<Route> {
        let mut asked = self.file(path, shown);
        asked.silence = self.settings.metadata_timeout;
        let resolved = asked.retrying(|_| asked.resolve())?;
        self.pin(resolved.commit.as_ref());
        let pinned = self.file(path, shown);
        let Some(commit) = self.commit.get() else { return Ok(Route::new(pinned)) };
        // An address that was not redirected names the branch, which may move.
        let is_of_the_commit =
            resolved.commit.as_ref() == Some(commit) && resolved.url != asked.url;
        let url = if is_of_the_commit { resolved.url } else { pinned.url.clone() };
        Ok(Route::on_the_hub(pinned, url))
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

/// Whether the cache may stand in for the Hub. As for `huggingface_hub`, it may unless the Hub has
/// said that there is no such thing. A gated model that was downloaded once thus needs no token.
fn may_use_the_cache(error: &Error) -> bool {
    error.kind() == ErrorKind::Io
}

impl Readable for Folder {
    fn path_of(&self, name: &Path) -> PathBuf {
        format!("{}/{}{}", self.repository.address, self.prefix, name.display())
            .trim_end_matches('/')
            .into()
    }

    fn open(&self, name: &Path) -> Result<Input> {
        let repository = &self.repository;
        let shown = self.path_of(name);
        let path = format!("{}{}", self.prefix, name.display());
        let inside = backend::confined(&path).map_err(|error| error.in_file(&shown))?;
        if repository.settings.is_offline {
            repository.pin_from_cache();
        }
        if let Some(cached) = repository.cached(inside) {
            return cached;
        } else if repository.settings.is_offline {
            return Err(repository.not_cached().in_file(shown));
        }
        let route = repository.route(&path, &shown);
        match &route {
            Err(error) if may_use_the_cache(error) => repository.fall_back_on_cache(error),
            Err(error) => return Err(error.clone()),
            Ok(_) => {}
        }
        repository.cached(inside).unwrap_or_else(|| file::open(route?))
    }

    fn list(&self) -> Result<Vec<String>> {
        let repository = &self.repository;
        let failure = match (!repository.settings.is_offline).then(|| repository.files()) {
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
            Some(Err(error)) if !may_use_the_cache(&error) => return Err(error),
            Some(Err(error)) => {
                repository.fall_back_on_cache(&error);
                error
            }
            None => {
                repository.pin_from_cache();
                repository.not_cached().in_file(self.path_of("".as_ref()))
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
