//! Azure's addresses, settings and credentials, as its own command and client libraries take them.

use std::collections::HashMap;
use std::time::Duration;

use object_store::azure::AzureCredential;
use serde::Deserialize;

use super::client::Bucket;
use super::credentials::{self, FirstOf, IsRenewing, MARGIN, Provider, Renewed};
use super::services::Settings;
use crate::backend::remote::is_yes;
use crate::backend::remote::retry::time_until;
use crate::backend::remote::task::Task;
use crate::base::error::{Result, ensure, err};

/// The variables of Azure's libraries that do not start with `AZURE_`.
pub(super) const OTHER_VARIABLES: [&str; 4] =
    ["IDENTITY_ENDPOINT", "MSI_ENDPOINT", "MSI_SECRET", "DEFAULT_IDENTITY_CLIENT_ID"];
/// An address chooses where the user's token is sent, so it may name only Azure's own hosts.
const CLOUDS: [&str; 3] = ["core.windows.net", "core.chinacloudapi.cn", "core.usgovcloudapi.net"];
const RESOURCE: &str = "https://storage.azure.com/";

const ACCOUNT: &str = "azure_storage_account_name";
const KEY: &str = "azure_storage_account_key";
const SIGNATURE: &str = "azure_storage_sas_token";
const ENDPOINT: &str = "azure_storage_endpoint";
const EMULATOR: &str = "azure_storage_use_emulator";

/// The account in `CONTAINER@ACCOUNT.dfs.core.windows.net`, and its cloud.
fn split_host(host: &str) -> Option<(&str, &str)> {
    let (account, rest) = host.split_once('.')?;
    let cloud = rest.strip_prefix("dfs.").or(rest.strip_prefix("blob."))?;
    let is_account = !account.is_empty() && account.bytes().all(|c| c.is_ascii_alphanumeric());
    (is_account && CLOUDS.contains(&cloud)).then_some((account, cloud))
}

pub(super) fn is_account_host(host: &str) -> bool {
    split_host(host).is_some()
}

/// Adds the account, its endpoint and its keys. No key is taken that was given for another account.
pub(super) fn add_settings(bucket: &Bucket, settings: &mut Settings) -> Result<()> {
    settings.add_variables(bucket);
    let addressed = bucket.account_host.as_deref().and_then(split_host);
    if let Some((account, _)) = addressed {
        if settings.get(ACCOUNT).is_some_and(|other| other != account) {
            [KEY, SIGNATURE, ENDPOINT].iter().for_each(|name| settings.remove(name));
        }
        settings.set(ACCOUNT, account);
    }
    if let Some(text) = bucket.variable("STORAGE_CONNECTION_STRING") {
        add_connection_string(text, addressed.is_some(), settings)?;
    }
    if let Some((account, cloud)) = addressed {
        settings.set_default(ENDPOINT, format!("https://{account}.blob.{cloud}"));
    }
    if let Some(endpoint) = bucket.variables.get("IDENTITY_ENDPOINT") {
        settings.set_default("azure_msi_endpoint", endpoint);
    }
    if bucket.variable("STORAGE_ANON").is_some_and(is_yes) {
        settings.set("azure_skip_signature", "true");
    }
    // Only a key's signature uses the name, and a connection string with a shared signature has none.
    let is_emulator = settings.get(EMULATOR).is_some_and(is_yes);
    if settings.get(ENDPOINT).is_some() && settings.get(KEY).is_none() && !is_emulator {
        settings.set_default(ACCOUNT, "unnamed");
    }
    ensure!(
        settings.get(ACCOUNT).is_some() || is_emulator,
        Io,
        "no storage account is named: set AZURE_STORAGE_ACCOUNT, or write az://CONTAINER@ACCOUNT.blob.core.windows.net"
    );
    Ok(())
}

fn add_connection_string(text: &str, is_addressed: bool, settings: &mut Settings) -> Result<()> {
    let items = text.split(';').filter(|item| !item.trim().is_empty()).map(|item| {
        let (name, value) = item.split_once('=')?;
        Some((name.trim().to_ascii_lowercase(), value.trim()))
    });
    let items: HashMap<_, _> = items.collect::<Option<_>>().ok_or_else(|| {
        err!(Io, "AZURE_STORAGE_CONNECTION_STRING is not a list of NAME=VALUE with semicolons")
    })?;
    let item = |name: &str| items.get(name).copied();
    let is_emulator = item("usedevelopmentstorage").is_some_and(is_yes);
    let account = match item("blobendpoint").and_then(|url| url.split('/').nth(2)) {
        _ if is_emulator => Some("devstoreaccount1"),
        host => item("accountname").or(host.and_then(split_host).map(|(account, _)| account)),
    };
    // An endpoint on a domain of its own does not say whose it is, and may not be the address's.
    let may_be_anothers = is_addressed && account.is_none() && item("blobendpoint").is_some();
    if may_be_anothers
        || account.zip(settings.get(ACCOUNT)).is_some_and(|(ours, wanted)| ours != wanted)
    {
        return Ok(());
    }
    let endpoint = item("blobendpoint").map(String::from).or_else(|| {
        let scheme = item("defaultendpointsprotocol").unwrap_or("https");
        Some(format!("{scheme}://{}.blob.{}", account?, item("endpointsuffix")?))
    });
    let found = [
        (ACCOUNT, account),
        (KEY, item("accountkey")),
        (SIGNATURE, item("sharedaccesssignature")),
        (ENDPOINT, endpoint.as_deref()),
        (EMULATOR, is_emulator.then_some("true")),
    ];
    for (name, value) in found {
        if let Some(value) = value {
            settings.set_default(name, value);
        }
    }
    Ok(())
}

/// The credentials, unless object_store is to take them from the settings. `of_the_instance` gives
/// object_store's way to the machine's managed identity.
pub(super) fn credentials(
    bucket: &Bucket,
    settings: &Settings,
    is_renewing: &IsRenewing,
    of_the_instance: impl FnOnce() -> Result<Provider<AzureCredential>>,
) -> Result<Option<Provider<AzureCredential>>> {
    let has = |name: &str| settings.get(name).is_some();
    let is_on = |name: &str| settings.get(name).is_some_and(is_yes);
    let explicit = [KEY, SIGNATURE, "azure_storage_token", "azure_fabric_session_token"];
    if explicit.into_iter().any(has)
        || has("azure_credential_type")
        || is_on(EMULATOR)
        || is_on("azure_skip_signature")
    {
        return Ok(None);
    }
    // With half of an application's credentials, object_store would use the machine's identity.
    if has("azure_client_secret") || has("azure_federated_token_file") {
        ensure!(
            has("azure_client_id") && has("azure_tenant_id"),
            Io,
            "the credentials are incomplete: set both AZURE_CLIENT_ID and AZURE_TENANT_ID"
        );
        return Ok(None);
    }
    let of_the_command = Renewed::provider(is_renewing, token_of_the_command);
    let choice = bucket.variable("TOKEN_CREDENTIALS").unwrap_or_default().to_ascii_lowercase();
    if is_on("azure_use_azure_cli") || matches!(&choice[..], "dev" | "azureclicredential") {
        return Ok(Some(of_the_command));
    }
    ensure!(
        !has("azure_client_certificate_path"),
        Unsupported,
        "a client certificate is not supported: use it with `az login`, and set AZURE_TOKEN_CREDENTIALS=dev"
    );
    let of_the_machine = match MachineLearningIdentity::of(bucket) {
        Some(identity) => Renewed::provider(is_renewing, move || identity.token()),
        None => of_the_instance()?,
    };
    if matches!(&choice[..], "prod" | "managedidentitycredential") || !has_logged_in(bucket) {
        return Ok(Some(of_the_machine));
    }
    Ok(Some(FirstOf::provider([of_the_machine, of_the_command])))
}

/// Whether `az` has been used by this user.
fn has_logged_in(bucket: &Bucket) -> bool {
    let usual = || Some(std::env::home_dir()?.join(".azure"));
    let folder = bucket.variable("CONFIG_DIR").map(Into::into).or_else(usual);
    folder.is_some_and(|folder| folder.join("azureProfile.json").is_file())
}

#[derive(Deserialize)]
struct Token {
    #[serde(alias = "accessToken")]
    access_token: String,
    /// Seconds since 1970, as a number or as text. Older sources give a date, or nothing.
    #[serde(default)]
    expires_on: serde_json::Value,
}

fn parse_token(json: &[u8], what: &str) -> Result<(AzureCredential, Duration)> {
    let Token { access_token, expires_on } = serde_json::from_slice(json)
        .map_err(|_| err!(Io, "{what} did not give a token as JSON"))?;
    let expiry = expires_on.as_i64().or_else(|| expires_on.as_str()?.parse().ok());
    // Both sources hand out a cached token until its last five minutes.
    Ok((AzureCredential::BearerToken(access_token), expiry.map_or(MARGIN, time_until)))
}

fn token_of_the_command() -> Result<(AzureCredential, Duration)> {
    let what = "`az account get-access-token`";
    let line = format!("az account get-access-token --output json --resource {RESOURCE}");
    parse_token(&credentials::output_of(credentials::command(&line), what)?, what)
}

/// The managed identity of a job on Azure Machine Learning, which has an endpoint of its own kind.
struct MachineLearningIdentity {
    endpoint: String,
    secret: String,
    client: Option<String>,
}

impl MachineLearningIdentity {
    fn of(bucket: &Bucket) -> Option<Self> {
        let variable = |name: &str| bucket.variables.get(name).cloned();
        if variable("IDENTITY_ENDPOINT").is_some() {
            return None;
        }
        let client = variable("AZURE_CLIENT_ID").or(variable("DEFAULT_IDENTITY_CLIENT_ID"));
        Some(Self { endpoint: variable("MSI_ENDPOINT")?, secret: variable("MSI_SECRET")?, client })
    }

    fn token(&self) -> Result<(AzureCredential, Duration)> {
        let what = "the managed identity at MSI_ENDPOINT";
        let failed = |error: reqwest::Error| err!(Io, "{what} failed: {}", error.without_url());
        let mut url = reqwest::Url::parse(&self.endpoint)
            .map_err(|cause| err!(Io, "MSI_ENDPOINT is no address: {cause}"))?;
        url.query_pairs_mut()
            .extend_pairs([("api-version", "2017-09-01"), ("resource", RESOURCE)])
            .extend_pairs(self.client.iter().map(|client| ("clientid", client)));
        let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(30));
        let request = client.build().map_err(failed)?.get(url).header("secret", &self.secret);
        let reply = async move { request.send().await?.error_for_status()?.bytes().await };
        parse_token(&Task::start(reply)?.wait()?.map_err(failed)?, what)
    }
}

#[cfg(test)]
#[test]
fn an_account_gets_its_own_endpoint_and_no_other_accounts_key() {
    let china = "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=k==;EndpointSuffix=core.chinacloudapi.cn";
    let signed = "BlobEndpoint=https://a.blob.core.windows.net/;SharedAccessSignature=sv=1&sig=s;";
    let found = |host: Option<&str>, variables: &[(&str, &str)]| {
        let variables = variables
            .iter()
            .map(|(name, value)| (format!("AZURE_STORAGE_{name}"), (*value).into()));
        let bucket = Bucket {
            service: super::Service::Azure,
            name: "box".into(),
            account_host: host.map(String::from),
            variables: variables.collect(),
        };
        let mut settings = Settings::default();
        add_settings(&bucket, &mut settings).unwrap();
        [ACCOUNT, KEY, SIGNATURE, ENDPOINT].map(|name| settings.get(name).unwrap_or("-")).join(" ")
    };
    let string = "CONNECTION_STRING";
    let other = Some("b.dfs.core.windows.net");
    assert_eq!(found(None, &[(string, china)]), "a k== - https://a.blob.core.chinacloudapi.cn");
    assert_eq!(found(None, &[(string, signed)]), "a - sv=1&sig=s https://a.blob.core.windows.net/");
    assert_eq!(found(None, &[(string, china), ("ACCOUNT", "b")]), "b - - -");
    assert_eq!(found(None, &[(string, "UseDevelopmentStorage=true")]), "devstoreaccount1 - - -");
    assert_eq!(found(other, &[(string, signed)]), "b - - https://b.blob.core.windows.net");
    assert_eq!(
        found(other, &[("ACCOUNT", "a"), ("KEY", "k")]),
        "b - - https://b.blob.core.windows.net"
    );
    assert_eq!(
        found(other, &[("ACCOUNT", "b"), ("KEY", "k")]),
        "b k - https://b.blob.core.windows.net"
    );
    assert!(!is_account_host("b.blob.core.windows.net.example"));
}
