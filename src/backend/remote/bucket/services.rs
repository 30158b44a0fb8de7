//! Making a service's client from its settings. `aws.rs`, `google.rs` and `azure.rs` find those.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::multipart::MultipartStore;
use object_store::{ObjectStore, RetryConfig};

use super::answers::NotingConnector;
use super::client::Bucket;
use super::credentials::IsRenewing;
use super::{aws, azure, google};
use crate::base::error::{Result, ensure, err};

pub(super) trait Objects: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Objects for T {}

pub(super) type Store = Arc<dyn Objects>;
type Connect = Box<dyn Fn() -> object_store::Result<Store> + Send + Sync>;

/// A request that sends more than this may take long on a slow link.
const SMALL_BODY: usize = 64 << 10;

pub(super) struct Connections {
    usual: Store,
    /// A client with no read timeout, since that timer would run while a request is still being
    /// sent. It is made on first use, because loading the certificates takes a while.
    for_uploads: OnceLock<Store>,
    connect_for_uploads: Connect,
    /// The region that the server has told us, or else empty.
    pub region: String,
    is_renewing: IsRenewing,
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
        self.is_renewing.load(Relaxed)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::backend::remote) enum Service {
    S3,
    Google,
    Azure,
}

impl Service {
    /// The longer schemes are those of fsspec and Hadoop.
    pub fn of(scheme: &str) -> Option<Self> {
        match scheme {
            "s3" => Some(Self::S3),
            "gs" | "gcs" => Some(Self::Google),
            "az" | "abfs" | "abfss" => Some(Self::Azure),
            _ => None,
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

    pub fn reads_variable(self, name: &str) -> bool {
        let others: &[&str] = match self {
            Self::S3 => &[],
            Self::Google => &google::OTHER_VARIABLES,
            Self::Azure => &azure::OTHER_VARIABLES,
        };
        name.starts_with(self.prefix()) || others.contains(&name)
    }

    pub fn how_to_log_in(self) -> &'static str {
        match self {
            Self::S3 => "set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            Self::Google => {
                "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
            }
            Self::Azure => "run `az login`, or set AZURE_STORAGE_CONNECTION_STRING",
        }
    }
}

/// object_store's settings, by its names for them. They hold keys, so they cannot be printed.
#[derive(Clone, Default)]
pub(super) struct Settings(BTreeMap<String, String>);

impl Settings {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn set(&mut self, name: &str, value: impl Into<String>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn set_default(&mut self, name: &str, value: impl Into<String>) {
        self.0.entry(name.into()).or_insert(value.into());
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// object_store's names are those of the variables, in lower case. Where a setting that we look
    /// at has several, it is kept under one.
    pub fn add_variables(&mut self, bucket: &Bucket) {
        let own =
            bucket.variables.iter().filter(|(name, _)| name.starts_with(bucket.service.prefix()));
        for (name, value) in own {
            let name = match &name[..] {
                "AWS_ENDPOINT_URL" => "AWS_ENDPOINT",
                "AZURE_STORAGE_ACCOUNT" => "AZURE_STORAGE_ACCOUNT_NAME",
                "AZURE_STORAGE_KEY" | "AZURE_STORAGE_ACCESS_KEY" | "AZURE_STORAGE_MASTER_KEY" => {
                    "AZURE_STORAGE_ACCOUNT_KEY"
                }
                "AZURE_STORAGE_SAS_KEY" => "AZURE_STORAGE_SAS_TOKEN",
                "AZURE_ENDPOINT" => "AZURE_STORAGE_ENDPOINT",
                "AZURE_IDENTITY_ENDPOINT" => "AZURE_MSI_ENDPOINT",
                "AZURE_STORAGE_CLIENT_ID" => "AZURE_CLIENT_ID",
                "AZURE_STORAGE_CLIENT_SECRET" => "AZURE_CLIENT_SECRET",
                "AZURE_STORAGE_TENANT_ID" | "AZURE_STORAGE_AUTHORITY_ID" | "AZURE_AUTHORITY_ID" => {
                    "AZURE_TENANT_ID"
                }
                // The address names the bucket, whatever these say.
                "AWS_BUCKET"
                | "AWS_BUCKET_NAME"
                | "GOOGLE_BUCKET"
                | "GOOGLE_BUCKET_NAME"
                | "AZURE_CONTAINER_NAME" => continue,
                other => other,
            };
            self.set(&name.to_ascii_lowercase(), value);
        }
    }

    /// Checks the addresses of servers, and allows plain HTTP if the user has named such a server.
    fn check_endpoints(&mut self) -> Result<()> {
        let names =
            ["aws_endpoint", "aws_endpoint_url_s3", "google_base_url", "azure_storage_endpoint"];
        let mut is_plain = false;
        for (name, value) in self.0.iter().filter(|(name, _)| names.contains(&&name[..])) {
            let url = reqwest::Url::parse(value).ok();
            let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
            ensure!(
                url.is_some_and(|url| url.query().is_none())
                    && !value.contains(char::is_whitespace),
                Io,
                "the setting {} must be an address such as https://HOST, with no query",
                name.to_ascii_uppercase()
            );
            is_plain |= value.starts_with("http://");
        }
        // This name sorts before the services' own, so that a user's `AWS_ALLOW_HTTP` wins.
        self.set("allow_http", is_plain.to_string());
        Ok(())
    }

    /// Makes a client. object_store's complaints about a setting may quote its value, so the one at
    /// fault is found by leaving each out in turn, and only its name is given.
    fn build<T>(&self, build: impl Fn(&Self) -> object_store::Result<T>) -> Result<T> {
        build(self).map_err(|_| {
            let is_at_fault = |name: &&String| {
                let mut others = self.clone();
                others.remove(name);
                build(&others).is_ok()
            };
            match self.0.keys().find(is_at_fault).map(|name| name.to_ascii_uppercase()) {
                Some(name) => {
                    err!(Io, "the setting {name}, or the file that it names, is not valid")
                }
                None => {
                    err!(Io, "the service's variables are incomplete, or several are not valid")
                }
            }
        })
    }
}

/// A builder with the settings, but for the read timeout. object_store's three builders have the
/// same methods and no common trait, hence the macros.
macro_rules! configured {
    ($builder:expr, $settings:expr) => {{
        let mut builder = $builder
            .with_retry(RetryConfig { max_retries: 0, ..Default::default() })
            .with_http_connector(NotingConnector)
            // The client's own 30 seconds are too few for a large part on a slow link.
            .with_config("timeout".parse()?, "30m");
        for (name, value) in $settings.0.iter().filter(|(name, _)| !name.ends_with("_read_timeout"))
        {
            if let Ok(key) = name.parse() {
                builder = builder.with_config(key, value);
            }
        }
        builder
    }};
}

/// The usual client, and the way to make the one for uploads.
macro_rules! clients {
    ($builder:expr, $settings:ident, $credentials:ident) => {{
        $settings.check_endpoints()?;
        $settings.build(|settings| {
            let mut builder = configured!($builder, settings);
            if let Some(credentials) = &$credentials {
                builder = builder.with_credentials(credentials.clone());
            }
            let timeout = settings.0.iter().find(|(name, _)| name.ends_with("_read_timeout"));
            let timeout = timeout.map_or("2m", |(_, value)| value);
            let usual = builder.clone().with_config("read_timeout".parse()?, timeout).build()?;
            let builder = builder.with_credentials(usual.credentials().clone());
            let for_uploads: Connect = Box::new(move || Ok(Arc::new(builder.clone().build()?)));
            Ok((Arc::new(usual) as Store, for_uploads))
        })?
    }};
}

impl Bucket {
    /// `region` is what the server has said, and overrides the user's settings.
    pub(super) fn connect(&self, region: Option<&str>) -> Result<Connections> {
        let mut settings = Settings::default();
        let is_renewing = IsRenewing::default();
        let name = &self.name;
        let (usual, connect_for_uploads) = match self.service {
            Service::S3 => {
                let credentials = aws::configure(self, &mut settings, &is_renewing)?;
                if let Some(region) = region {
                    settings.set("aws_region", region);
                }
                clients!(AmazonS3Builder::new().with_bucket_name(name), settings, credentials)
            }
            Service::Google => {
                let credentials = google::configure(self, &mut settings, &is_renewing)?;
                clients!(
                    GoogleCloudStorageBuilder::new().with_bucket_name(name),
                    settings,
                    credentials
                )
            }
            Service::Azure => {
                azure::add_settings(self, &mut settings)?;
                let builder = || MicrosoftAzureBuilder::new().with_container_name(name);
                let credentials = azure::credentials(self, &settings, &is_renewing, || {
                    settings.build(|settings| {
                        Ok(configured!(builder(), settings).build()?.credentials().clone())
                    })
                })?;
                clients!(builder(), settings, credentials)
            }
        };
        let region = region.unwrap_or_default().into();
        Ok(Connections {
            usual,
            for_uploads: OnceLock::new(),
            connect_for_uploads,
            region,
            is_renewing,
        })
    }
}
