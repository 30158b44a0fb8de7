//! Directories that are reached over a network.

mod bucket;
mod read_ahead;
mod retry;
mod streaks;
mod task;
mod web;

use std::sync::Arc;

use super::Directory;
use crate::base::address::Address;
use crate::base::error::{Result, ensure};
use bucket::{Prefix, Service};
pub(super) use web::site;

pub(super) fn directory(address: &Address) -> Result<Arc<dyn Directory>> {
    if address.is_http() {
        return Ok(site(address)?.0);
    }
    let scheme = address.scheme();
    let service = Service::of(scheme);
    ensure!(
        service.is_some() || scheme == "hf",
        Unsupported,
        "{scheme}:// is not supported; local paths, s3://, gs://, az://, hf:// and https:// are"
    );
    // A signature would otherwise become part of an object's name.
    ensure!(
        !address.has_secrets(),
        InvalidInput,
        "write this address with no credentials in it, and put them in the service's variables"
    );
    match service {
        Some(service) => Ok(Arc::new(Prefix::new(service, address)?)),
        None => web::hub_folder(address.place()),
    }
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
