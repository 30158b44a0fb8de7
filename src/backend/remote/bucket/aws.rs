//! S3's settings and credentials, from Amazon's variables and profiles.

use object_store::aws::AwsCredential;

use super::client::Bucket;
use super::credentials::{IsRenewing, Provider, Renewed};
use super::profile::Profile;
use super::services::Settings;
use crate::backend::remote::is_yes;
use crate::base::error::{Result, ensure};

/// Adds to the settings. Returns the profile's credentials, unless the variables have some.
pub(super) fn configure(
    bucket: &Bucket,
    settings: &mut Settings,
    is_renewing: &IsRenewing,
) -> Result<Option<Provider<AwsCredential>>> {
    let profile = Profile::chosen(bucket)?;
    settings.add_variables(bucket);
    for (ours, theirs) in [("aws_default_region", "region"), ("aws_endpoint", "endpoint_url")] {
        if let Some(value) = profile.as_ref().and_then(|profile| profile.setting(theirs)) {
            settings.set_default(ours, value);
        }
    }
    let comes_first = ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "WEB_IDENTITY_TOKEN_FILE"];
    let has_others = comes_first.iter().any(|name| bucket.variable(name).is_some());
    match profile.filter(|profile| profile.gives_credentials() && !has_others) {
        Some(profile) => Ok(Some(Renewed::provider(is_renewing, move || profile.credentials()))),
        None => check_variables(bucket).map(|()| None),
    }
}

/// object_store asks the instance for credentials whenever no other source is complete. A job that
/// was given half of a pair of variables would then run under the machine's role.
fn check_variables(bucket: &Bucket) -> Result<()> {
    const PAIRS: [[&str; 2]; 3] = [
        ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"],
        ["CONTAINER_CREDENTIALS_FULL_URI", "CONTAINER_AUTHORIZATION_TOKEN_FILE"],
        ["WEB_IDENTITY_TOKEN_FILE", "ROLE_ARN"],
    ];
    let has = |name: &str| bucket.variable(name).is_some();
    let is_on = |name| bucket.variable(name).is_some_and(is_yes);
    if is_on("SKIP_SIGNATURE")
        || has("CONTAINER_CREDENTIALS_RELATIVE_URI")
        || PAIRS.iter().any(|[first, second]| has(first) && has(second))
    {
        return Ok(());
    }
    for [given, missing] in PAIRS.into_iter().flat_map(|[a, b]| [[a, b], [b, a]]) {
        // Other tools set a role with no token, so a role alone is no mistake.
        ensure!(
            !has(given) || given == "ROLE_ARN",
            Io,
            "the credentials are incomplete: AWS_{given} is set, and AWS_{missing} is not"
        );
    }
    ensure!(
        !is_on("EC2_METADATA_DISABLED"),
        Io,
        "there are no credentials: {}",
        bucket.service.how_to_log_in()
    );
    Ok(())
}
