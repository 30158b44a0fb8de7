//! How each service's client is made, from that service's own variables.

use std::sync::Arc;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::multipart::MultipartStore;
use object_store::{ObjectStore, RetryConfig};

use super::client::Bucket;
use crate::backend::remote::is_yes;
use crate::base::error::{Result, ensure};

pub(super) trait Objects: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Objects for T {}

pub(super) type Store = Arc<dyn Objects>;
pub(super) type Connect = Box<dyn Fn() -> object_store::Result<Store> + Send + Sync>;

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
    ($bucket:ident, $builder:ty, $named:ident) => {{
        let mut builder =
            <$builder>::new().with_retry(RetryConfig { max_retries: 0, ..Default::default() });
        for (key, value) in $bucket.settings() {
            if let Ok(key) = key.parse() {
                builder = builder.with_config(key, value);
            }
        }
        let builder = builder.$named(&$bucket.name);
        let read_timeout = $bucket.variable("READ_TIMEOUT").unwrap_or("2m");
        let usual = builder.clone().with_config("read_timeout".parse()?, read_timeout).build()?;
        let for_uploads = builder.with_credentials(usual.credentials().clone());
        Ok((Arc::new(usual), Box::new(move || Ok(Arc::new(for_uploads.clone().build()?)))))
    }};
}

impl Bucket {
    /// object_store asks the instance whenever no other source is complete. A job that was given
    /// half of one would then run under the machine's role.
    fn check_aws_credentials(&self) -> Result<()> {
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
            "there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
        Ok(())
    }

    /// In object_store's spelling, and without the read timeout. A later one wins.
    fn settings(&self) -> Vec<(String, &str)> {
        let is_plain = self.variables.iter().any(|(key, value)| {
            (key.contains("ENDPOINT") || key.ends_with("BASE_URL")) && value.starts_with("http://")
        });
        // The client's own 30 seconds are too few for a large part on a slow link.
        let mut settings = vec![
            ("timeout".into(), "30m"),
            ("allow_http".into(), if is_plain { "true" } else { "false" }),
        ];
        for (key, value) in self.variables.iter().filter(|(key, _)| !key.ends_with("_READ_TIMEOUT"))
        {
            let key = match &key[..] {
                // The names that Azure's own tools use.
                "AZURE_STORAGE_ACCOUNT" => "AZURE_STORAGE_ACCOUNT_NAME",
                "AZURE_STORAGE_KEY" => "AZURE_STORAGE_ACCOUNT_KEY",
                other => other,
            };
            settings.push((key.to_ascii_lowercase(), value));
        }
        settings
    }

    fn build(&self) -> object_store::Result<(Store, Connect)> {
        match self.service {
            Service::S3 => connect!(self, AmazonS3Builder, with_bucket_name),
            Service::Google => connect!(self, GoogleCloudStorageBuilder, with_bucket_name),
            Service::Azure => connect!(self, MicrosoftAzureBuilder, with_container_name),
        }
    }

    /// The usual client, and a way to make that for uploads.
    pub(super) fn connect(&self) -> Result<(Store, Connect)> {
        if self.service == Service::S3 {
            self.check_aws_credentials()?;
        }
        self.build().map_err(|error| self.failure("configure the client", error))
    }
}
