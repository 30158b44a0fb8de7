//! Google's settings and credentials, found where its own client libraries look for them.

use std::path::PathBuf;
use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::gcp::GcpCredential;
use serde::Deserialize;

use super::client::Bucket;
use super::credentials::{self, IsRenewing, Provider, Renewed, UNSTATED_LIFE};
use super::services::Settings;
use crate::backend::remote::is_yes;
use crate::base::error::{Result, ensure, err};

/// The variables of Google's libraries that do not start with `GOOGLE_`.
pub(super) const OTHER_VARIABLES: [&str; 3] =
    ["STORAGE_EMULATOR_HOST", "CLOUDSDK_CONFIG", "NO_GCE_CHECK"];
const PRINT_A_TOKEN: &str = "gcloud auth application-default print-access-token";

#[derive(Deserialize)]
struct CredentialsFile {
    r#type: String,
}

/// Adds to the settings. Returns the credentials, unless object_store is to find them by those.
pub(super) fn configure(
    bucket: &Bucket,
    settings: &mut Settings,
    is_renewing: &IsRenewing,
) -> Result<Option<Provider<GcpCredential>>> {
    let emulator = bucket.variables.get("STORAGE_EMULATOR_HOST");
    if let Some(host) = emulator {
        let scheme = if host.contains("://") { "" } else { "http://" };
        settings.set("google_base_url", format!("{scheme}{}", host.trim_end_matches('/')));
    } else if let Some(domain) = bucket.variable("CLOUD_UNIVERSE_DOMAIN") {
        settings.set("google_base_url", format!("https://storage.{domain}"));
    }
    settings.add_variables(bucket);

    let explicit =
        ["BEARER_TOKEN", "SERVICE_ACCOUNT", "SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT_KEY"];
    if explicit.iter().any(|name| bucket.variable(name).is_some()) {
        return Ok(None);
    }
    // As in Google's libraries, an emulator is never sent the user's real credentials.
    if emulator.is_some() || bucket.variable("SKIP_SIGNATURE").is_some_and(is_yes) {
        settings.set("google_skip_signature", "true");
        let none = GcpCredential { bearer: String::new() };
        return Ok(Some(Arc::new(StaticCredentialProvider::new(none))));
    }
    let Some(file) = default_credentials(bucket) else {
        ensure!(
            !bucket.variables.get("NO_GCE_CHECK").is_some_and(|value| is_yes(value)),
            Io,
            "there are no credentials: {}",
            bucket.service.how_to_log_in()
        );
        return Ok(None);
    };
    // Neither the path nor the parser's message is quoted. People put the key itself in the variable.
    let name = "the file of GOOGLE_APPLICATION_CREDENTIALS, or of gcloud's login,";
    let json = std::fs::read(&file).map_err(|cause| err!(Io, "{name} cannot be read: {cause}"))?;
    let CredentialsFile { r#type } =
        serde_json::from_slice(&json).map_err(|_| err!(Io, "{name} holds no credentials"))?;
    if matches!(&r#type[..], "service_account" | "authorized_user") {
        settings.set("google_application_credentials", file.to_string_lossy());
        return Ok(None);
    }
    // Federated and impersonated identities take exchanges of tokens that object_store lacks.
    Ok(Some(Renewed::provider(is_renewing, move || {
        let mut command = credentials::command(PRINT_A_TOKEN);
        command.env("GOOGLE_APPLICATION_CREDENTIALS", &file);
        let what = format!("`{PRINT_A_TOKEN}`, which these credentials need,");
        let printed = credentials::output_of(command, &what)?;
        let bearer = String::from_utf8_lossy(&printed).trim().to_owned();
        let is_token = !bearer.is_empty() && bearer.bytes().all(|c| c.is_ascii_graphic());
        ensure!(is_token, Io, "{what} did not print a token");
        Ok((GcpCredential { bearer }, UNSTATED_LIFE))
    })))
}

/// The file that a variable names, or else the one that `gcloud auth application-default login` wrote.
fn default_credentials(bucket: &Bucket) -> Option<PathBuf> {
    if let Some(file) = bucket.variable("APPLICATION_CREDENTIALS") {
        return Some(file.into());
    }
    let folder = match bucket.variables.get("CLOUDSDK_CONFIG") {
        Some(folder) => PathBuf::from(folder),
        None if cfg!(windows) => PathBuf::from(std::env::var_os("APPDATA")?).join("gcloud"),
        None => std::env::home_dir()?.join(".config/gcloud"),
    };
    Some(folder.join("application_default_credentials.json")).filter(|file| file.is_file())
}
