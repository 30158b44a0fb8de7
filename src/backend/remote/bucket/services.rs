//! How each service's client is made, from that service's own variables.

use std::sync::{Arc, OnceLock};

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::multipart::MultipartStore;
use object_store::{ObjectStore, RetryConfig};

use super::answers::NotingConnector;
use super::client::Bucket;
use super::profile::{Profile, ProfileCredentials};
use crate::backend::remote::is_yes;
use crate::base::error::{Result, ensure};

pub(super) trait Objects: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Objects for T {}

pub(super) type Store = Arc<dyn Objects>;
type Connect = Box<dyn Fn() -> object_store::Result<Store> + Send + Sync>;

/// A request that sends more than this may take long on a slow link.
const SMALL_BODY: usize = 64 << 10;

pub(super) struct Connections {
    usual: Store,
    /// With no read timeout, which would run while a request is still being sent.
    /// It is made on first use, since a client takes a while to load its certificates.
    for_uploads: OnceLock<Store>,
    connect_for_uploads: Connect,
    /// The region that the server has told us, or else empty.
    pub region: String,
    credentials: Option<Arc<ProfileCredentials>>,
}

impl Connections {
    /// The client for a request that sends about this many bytes.
    pub fn for_sending(&self, bytes: usize) -> Store {
        if bytes <= SMALL_BODY {
            return self.usual.clone();
        }
        // The same settings have given `usual`, so this fails only for a passing reason.
        let connect = || (self.connect_for_uploads)().unwrap_or_else(|_| self.usual.clone());
        self.for_uploads.get_or_init(connect).clone()
    }

    pub fn is_waiting_for_credentials(&self) -> bool {
        self.credentials.as_ref().is_some_and(|credentials| credentials.is_renewing())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::backend::remote) enum Service {
    S3,
    Google,
    Azure,
}

impl Service {
    pub fn of(scheme: &str) -> Option<Self> {
        [Self::S3, Self::Google, Self::Azure].into_iter().find(|service| service.scheme() == scheme)
    }

    pub fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
        }
    }

    /// What its variables start with.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::S3 => "AWS_",
            Self::Google => "GOOGLE_",
            Self::Azure => "AZURE_",
        }
    }
}

/// The three builders have the same methods, and no trait.
macro_rules! connect {
    ($bucket:ident, $builder:expr, $settings:ident, $named:ident($name:ident)) => {{
        let mut builder = $builder
            .with_retry(RetryConfig { max_retries: 0, ..Default::default() })
            .with_http_connector(NotingConnector);
        for (key, value) in $settings {
            if let Ok(key) = key.parse() {
                builder = builder.with_config(key, value);
            }
        }
        let builder = builder.$named($name);
        let read_timeout = $bucket.variable("READ_TIMEOUT").unwrap_or("2m");
        let usual = builder.clone().with_config("read_timeout".parse()?, read_timeout).build()?;
        let for_uploads = builder.with_credentials(usual.credentials().clone());
        Ok((Arc::new(usual), Box::new(move || Ok(Arc::new(for_uploads.clone().build()?)))))
    }};
}

/// In object_store's spelling. A later one wins.
type Settings = Vec<(String, String)>;

impl Bucket {
    /// `region` is what the server has said, and overrides the user's settings.
    pub(super) fn connect(&self, region: Option<&str>) -> Result<Connections> {
        let mut settings = Settings::new();
        let mut credentials = None;
        match self.service {
            Service::S3 => credentials = self.apply_aws_profile(&mut settings)?,
            Service::Azure => self.apply_connection_string(&mut settings),
            Service::Google => {}
        }
        self.apply_variables(&mut settings);
        settings.extend(region.map(|region| ("aws_region".into(), region.into())));
        let is_plain = settings.iter().any(|(key, value)| {
            (key.contains("endpoint") || key.ends_with("base_url")) && value.starts_with("http://")
        });
        // The client's own 30 seconds are too few for a large part on a slow link.
        let defaults =
            [("timeout".into(), "30m".into()), ("allow_http".into(), is_plain.to_string())];
        settings.splice(..0, defaults);

        let (usual, connect_for_uploads) = self
            .build(settings, credentials.clone())
            .map_err(|error| self.explain("configure the client", &error.into()))?;
        let region = region.unwrap_or_default().into();
        Ok(Connections {
            usual,
            for_uploads: OnceLock::new(),
            connect_for_uploads,
            region,
            credentials,
        })
    }

    /// Adds the profile's region and endpoint. Returns its credentials, unless the variables have some.
    fn apply_aws_profile(
        &self,
        settings: &mut Settings,
    ) -> Result<Option<Arc<ProfileCredentials>>> {
        let profile = Profile::chosen(self)?;
        if let Some(profile) = &profile {
            for (name, key) in [("region", "aws_default_region"), ("endpoint_url", "aws_endpoint")]
            {
                settings.extend(profile.setting(name).map(|value| (key.into(), value.into())));
            }
        }
        // object_store would let the profile's region stand, being the first default that it sees.
        if self.variable("DEFAULT_REGION").is_some() {
            settings.retain(|(key, _)| key != "aws_default_region");
        }
        let comes_first = ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "WEB_IDENTITY_TOKEN_FILE"];
        let has_others = comes_first.iter().any(|name| self.variable(name).is_some());
        match profile.filter(|profile| profile.gives_credentials() && !has_others) {
            Some(profile) => Ok(Some(Arc::new(ProfileCredentials::new(profile)))),
            None => self.check_aws_variables().map(|()| None),
        }
    }

    /// object_store asks the instance whenever no other source is complete. A job that was given
    /// half of one would then run under the machine's role.
    fn check_aws_variables(&self) -> Result<()> {
        const PAIRS: [[&str; 2]; 3] = [
            ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"],
            ["CONTAINER_CREDENTIALS_FULL_URI", "CONTAINER_AUTHORIZATION_TOKEN_FILE"],
            ["WEB_IDENTITY_TOKEN_FILE", "ROLE_ARN"],
        ];
        let has = |name: &str| self.variable(name).is_some();
        let is_on = |name| self.variable(name).is_some_and(is_yes);
        if is_on("SKIP_SIGNATURE")
            || has("CONTAINER_CREDENTIALS_RELATIVE_URI")
            || PAIRS.iter().any(|[first, second]| has(first) && has(second))
        {
            return Ok(());
        }
        for [given, missing] in PAIRS.into_iter().flat_map(|[a, b]| [[a, b], [b, a]]) {
            // Other tools use a role with no token.
            ensure!(
                !has(given) || given == "ROLE_ARN",
                Io,
                "the credentials are incomplete: AWS_{given} is set, and AWS_{missing} is not"
            );
        }
        ensure!(
            !is_on("EC2_METADATA_DISABLED"),
            Io,
            "there are no credentials: set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
        Ok(())
    }

    /// Azure's own tools take all their settings from this one variable.
    fn apply_connection_string(&self, settings: &mut Settings) {
        let items = self.variable("STORAGE_CONNECTION_STRING").unwrap_or_default().split(';');
        for (name, value) in items.filter_map(|item| item.split_once('=')) {
            let key = match &name.trim().to_ascii_lowercase()[..] {
                "accountname" => "azure_storage_account_name",
                "accountkey" => "azure_storage_account_key",
                "sharedaccesssignature" => "azure_storage_sas_token",
                "blobendpoint" => "azure_storage_endpoint",
                _ => continue,
            };
            settings.push((key.into(), value.trim().into()));
        }
    }

    /// The read timeout is left out, since uploads have none.
    fn apply_variables(&self, settings: &mut Settings) {
        for (key, value) in self.variables.iter().filter(|(key, _)| !key.ends_with("_READ_TIMEOUT"))
        {
            let key = match &key[..] {
                // The names that Azure's own tools use.
                "AZURE_STORAGE_ACCOUNT" => "AZURE_STORAGE_ACCOUNT_NAME",
                "AZURE_STORAGE_KEY" => "AZURE_STORAGE_ACCOUNT_KEY",
                other => other,
            };
            settings.push((key.to_ascii_lowercase(), value.clone()));
        }
    }

    fn build(
        &self,
        settings: Settings,
        credentials: Option<Arc<ProfileCredentials>>,
    ) -> object_store::Result<(Store, Connect)> {
        let name = &self.name;
        match self.service {
            Service::S3 => {
                let mut builder = AmazonS3Builder::new();
                if let Some(credentials) = credentials {
                    builder = builder.with_credentials(credentials);
                }
                connect!(self, builder, settings, with_bucket_name(name))
            }
            Service::Google => {
                connect!(self, GoogleCloudStorageBuilder::new(), settings, with_bucket_name(name))
            }
            Service::Azure => {
                connect!(self, MicrosoftAzureBuilder::new(), settings, with_container_name(name))
            }
        }
    }
}
