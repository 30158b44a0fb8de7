//! Directories that are reached over a network.

mod bucket;
mod retry;
mod task;
mod web;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Directory;
use crate::base::error::{Result, err};
use bucket::{Prefix, Service};

pub(super) fn directory(scheme: &str, rest: &str) -> Result<Arc<dyn Directory>> {
    match (scheme, Service::of(scheme)) {
        (_, Some(service)) => Ok(Arc::new(Prefix::new(service, rest)?)),
        ("hf", _) => web::hub_folder(rest),
        ("http" | "https", _) => Ok(web::site(&format!("{scheme}://{rest}"))?.0),
        _ => Err(err!(
            Unsupported,
            "{scheme}:// is not supported; local paths, s3://, gs://, az://, hf:// and https:// are"
        )),
    }
}

/// As `backend::resolve`, for an address whose query may hold slashes.
pub(super) fn on_the_web(address: &Path) -> Result<(Arc<dyn Directory>, PathBuf)> {
    web::site(&address.to_string_lossy())
}

/// The variables that are set and not empty.
fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(key, value)| key.into_string().ok().zip(value.into_string().ok()))
        .filter(|(_, value)| !value.is_empty())
}

fn is_yes(value: &str) -> bool {
    ["1", "true", "on", "yes", "y"].iter().any(|yes| value.eq_ignore_ascii_case(yes))
}
