//! The profiles of `~/.aws`, and the credentials that they give.
//!
//! Only keys and `credential_process` are handled here. For roles, single sign-on and whatever else
//! a profile may hold, Amazon's own command is asked.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use object_store::aws::AwsCredential;
use serde::Deserialize;

use super::client::Bucket;
use super::credentials::{MARGIN, UNSTATED_LIFE, output_of};
use crate::backend::remote::retry::time_until;
use crate::base::error::{Result, ensure, err};

/// Keys in a file have no expiry, but a login tool may replace them at any time.
const FILE_LIFE: Duration = Duration::from_secs(60);

/// Settings by name. One that is nested under `s3 =` is `s3.NAME`.
type Section = HashMap<String, String>;

#[derive(Clone)]
pub(super) struct Profile {
    name: String,
    config_file: PathBuf,
    credentials_file: PathBuf,
    settings: Section,
}

impl Profile {
    /// The profile that the variables choose, or `None` if they choose none and there is no default.
    pub fn chosen(bucket: &Bucket) -> Result<Option<Self>> {
        let home = std::env::home_dir().unwrap_or_default();
        let file = |variable, usual| match bucket.variable(variable) {
            Some(path) => path.strip_prefix("~/").map_or(path.into(), |rest| home.join(rest)),
            None => home.join(".aws").join(usual),
        };
        let named = bucket.variable("PROFILE").or(bucket.variable("DEFAULT_PROFILE"));
        let mut profile = Self {
            name: named.unwrap_or("default").into(),
            config_file: file("CONFIG_FILE", "config"),
            credentials_file: file("SHARED_CREDENTIALS_FILE", "credentials"),
            settings: Section::new(),
        };
        profile.read();
        if profile.settings.is_empty() {
            ensure!(
                named.is_none_or(|name| name == "default"),
                Io,
                "AWS_PROFILE is \"{}\", and {} has no such profile",
                profile.name,
                profile.config_file.display()
            );
            return Ok(None);
        }
        Ok(Some(profile))
    }

    /// A file that cannot be read holds no profile, as for Amazon's tools.
    fn read(&mut self) {
        let config = std::fs::read_to_string(&self.config_file).unwrap_or_default();
        let credentials = std::fs::read_to_string(&self.credentials_file).unwrap_or_default();
        self.settings = section(&config, &["profile", &self.name]);
        if self.name == "default" {
            self.settings.extend(section(&config, &["default"]));
        }
        self.settings.extend(section(&credentials, &Vec::from_iter(self.name.split_whitespace())));
        if let Some(services) = self.setting("services")
            && let Some(url) = section(&config, &["services", services]).remove("s3.endpoint_url")
        {
            self.settings.insert("endpoint_url".into(), url);
        }
    }

    pub fn setting(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str)
    }

    fn needs_the_command(&self) -> bool {
        let names = ["role_arn", "sso_session", "sso_start_url", "login_session"];
        names.iter().any(|name| self.setting(name).is_some())
    }

    pub fn gives_credentials(&self) -> bool {
        let names = ["aws_access_key_id", "credential_process"];
        self.needs_the_command() || names.iter().any(|name| self.setting(name).is_some())
    }

    /// The credentials, and for how long they hold.
    pub fn credentials(&self) -> Result<(AwsCredential, Duration)> {
        let context = format!("the profile \"{}\" gives no credentials", self.name);
        self.clone().fetch().map_err(|error| error.context(context))
    }

    /// The files are read again, since a login tool may have rewritten them.
    fn fetch(mut self) -> Result<(AwsCredential, Duration)> {
        self.read();
        let setting = |name| self.setting(name).map(String::from);
        if self.needs_the_command() {
            let mut command = Command::new("aws");
            command.args(["configure", "export-credentials", "--format", "process", "--profile"]);
            command.arg(&self.name).env("AWS_CONFIG_FILE", &self.config_file);
            command.env("AWS_SHARED_CREDENTIALS_FILE", &self.credentials_file);
            return run(
                command,
                "`aws configure export-credentials`, of version 2 of the AWS CLI,",
            );
        }
        if let Some((key_id, secret_key)) =
            setting("aws_access_key_id").zip(setting("aws_secret_access_key"))
        {
            let token = setting("aws_session_token").or(setting("aws_security_token"));
            return Ok((AwsCredential { key_id, secret_key, token }, MARGIN + FILE_LIFE));
        }
        let line =
            setting("credential_process").ok_or_else(|| err!(Io, "its keys are incomplete"))?;
        let [shell, option] = if cfg!(windows) { ["cmd", "/C"] } else { ["sh", "-c"] };
        let mut command = Command::new(shell);
        command.args([option, &line]);
        run(command, "its credential_process")
    }
}

/// The settings under the heading that has these words.
fn section(text: &str, heading: &[&str]) -> Section {
    let mut settings = Section::new();
    let mut is_inside = false;
    let mut parent = None;
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        if let Some((words, _)) =
            line.trim().strip_prefix('[').and_then(|rest| rest.split_once(']'))
        {
            is_inside = words.split_whitespace().eq(heading.iter().copied());
            parent = None;
            continue;
        }
        let Some((name, value)) = line.split_once('=').filter(|_| is_inside) else { continue };
        let name = name.trim().to_ascii_lowercase();
        let value = value.trim().to_owned();
        match &parent {
            Some(parent) if line.starts_with([' ', '\t']) => {
                settings.insert(format!("{parent}.{name}"), value);
            }
            _ if value.is_empty() => parent = Some(name),
            _ => {
                parent = None;
                settings.insert(name, value);
            }
        }
    }
    settings
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Exported {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

/// Runs a program that prints credentials in the JSON of `credential_process`.
fn run(command: Command, what: &str) -> Result<(AwsCredential, Duration)> {
    let exported: Exported = serde_json::from_slice(&output_of(command, what)?)
        .map_err(|_| err!(Io, "{what} did not print credentials as JSON"))?;
    let life = match exported.expiration.as_deref().map(chrono::DateTime::parse_from_rfc3339) {
        None => UNSTATED_LIFE,
        Some(Ok(expiry)) => time_until(expiry.timestamp()),
        Some(Err(_)) => return Err(err!(Io, "{what} printed an expiration that is no time")),
    };
    let Exported {
        access_key_id: key_id, secret_access_key: secret_key, session_token: token, ..
    } = exported;
    Ok((AwsCredential { key_id, secret_key, token }, life))
}
