//! The part of a page that tells a run's health.

use super::html::{Text, code, folded};
use crate::base::figures::number;
use crate::tools::{Gain, Health, Jump};

pub(super) fn describe(health: &Health) -> String {
    let has_nans = health.from_the_start.iter().any(|found| found.nans > 0);
    let (is_bad, verdict) = match (&health.explosion, health.first_bad(), health.last_good) {
        (Some(Jump { step, name, .. }), _, Some(good)) => (
            true,
            format!(
                "At <b>step {step}</b> the weights exploded, {} most of all. The last good step is <b>{good}</b>.",
                code(name)
            ),
        ),
        (_, Some(Gain { step, name, .. }), Some(good)) => (
            true,
            format!(
                "At <b>step {step}</b>, {} gained NaN or infinity. The last good step is <b>{good}</b>.",
                code(name)
            ),
        ),
        _ if has_nans => (true, "Some blobs hold NaN from the start.".into()),
        _ if health.steps.len() == 1 && !health.from_the_start.is_empty() => {
            (true, "Some blobs hold infinities, which is right only for a mask.".into())
        }
        _ if health.steps.len() == 1 => (false, "No blob holds NaN or infinity.".into()),
        _ => (false, "No blob gained NaN or infinity.".into()),
    };
    let gain = |Gain { step, name, nans, infinities }: &Gain| {
        vec![code(name), step.to_string(), nans.to_string(), infinities.to_string()]
    };
    let jump = |Jump { step, name, before, after }: &Jump| {
        vec![code(name), step.to_string(), number(*before), number(*after)]
    };
    let counts = ["blob", "step", "NaNs", "infinities"];
    let damage = health
        .damage
        .iter()
        .map(|error| format!(r#"<p class="bad">{}</p>"#, Text(&error.to_string())));
    [
        format!(r#"<p class="{}">{verdict}</p>"#, if is_bad { "bad" } else { "good" }),
        damage.collect(),
        folded(
            "Blobs that gained NaN or infinity",
            &counts,
            health.gains.iter().map(gain).collect(),
        ),
        folded(
            "Blobs that had them from the start",
            &counts,
            health.from_the_start.iter().map(gain).collect(),
        ),
        folded(
            "Jumps in norm",
            &["blob", "step", "before", "after"],
            health.jumps.iter().map(jump).collect(),
        ),
        folded(
            "Blobs that never change",
            &["blob"],
            health.unchanged.iter().map(|name| vec![code(name)]).collect(),
        ),
        folded(
            "Warnings",
            &[""],
            health.warnings.iter().map(|text| vec![Text(text).to_string()]).collect(),
        ),
    ]
    .concat()
}
