//! Small charts, as inline SVG.

use super::html::{Text, tail};
use crate::base::figures::number;

const INK: &str = "#2563a8";
pub(super) const ALARM: &str = "#c8253c";

/// A metric over the steps. A mark stands where it is not finite, and a vertical line at the step
/// `bad`.
pub(super) fn line(
    title: &str,
    points: &[(u64, f64)],
    bad: Option<u64>,
    label: impl Fn(f64) -> String,
) -> String {
    const LEFT: f64 = 62.0;
    const RIGHT: f64 = 318.0;
    const TOP: f64 = 26.0;
    const BOTTOM: f64 = 126.0;
    let steps = || points.iter().map(|(step, _)| *step);
    let first = steps().min().unwrap_or(0);
    let last = steps().max().unwrap_or(0);
    let finite = || points.iter().map(|(_, value)| *value).filter(|value| value.is_finite());
    let low = finite().reduce(f64::min).unwrap_or(f64::NAN);
    let high = finite().reduce(f64::max).unwrap_or(f64::NAN);
    // A wide range gets a logarithmic axis, since one spike would otherwise flatten all the rest.
    let is_logarithmic = low > 0.0 && high > 100.0 * low;
    let scaled = |value: f64| if is_logarithmic { value.ln() } else { value / 2.0 };
    let x =
        |step: u64| LEFT + (RIGHT - LEFT) * (step - first) as f64 / (last - first).max(1) as f64;
    let y = |value: f64| match scaled(high) - scaled(low) {
        0.0 => (TOP + BOTTOM) / 2.0,
        range => BOTTOM - (BOTTOM - TOP) * ((scaled(value) - scaled(low)) / range),
    };
    let mut curve = String::new();
    let mut marks = String::new();
    for run in points.chunk_by(|a, b| a.1.is_finite() && b.1.is_finite()) {
        if run[0].1.is_finite() {
            let corners =
                run.iter().map(|&(step, value)| format!("{:.1} {:.1}", x(step), y(value)));
            // A line of no length still shows a lone point.
            curve += &format!("M{}h0", corners.collect::<Vec<_>>().join(" "));
        } else {
            marks += &format!("M{:.1} {}v5", x(run[0].0), TOP - 6.0);
        }
    }
    if let Some(step) = bad.filter(|step| (first..=last).contains(step)) {
        marks += &format!("M{:.1} {TOP}V{BOTTOM}", x(step));
    }
    format!(
        r##"<svg width="330" height="148" viewBox="0 0 330 148" role="img"><title>{whole}</title>
<text x="{LEFT}" y="13" class="heading">{short}{scale}</text>
<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="#c5ccd6"/><path d="{marks}" stroke="{ALARM}"/>
<path d="{curve}" fill="none" stroke="{INK}" stroke-width="1.6" stroke-linecap="round" stroke-linejoin="round"/>
<text x="57" y="32" text-anchor="end">{high}</text><text x="57" y="{BOTTOM}" text-anchor="end">{low}</text>
<text x="{LEFT}" y="140">{first}</text><text x="{RIGHT}" y="140" text-anchor="end">{last}</text></svg>"##,
        whole = Text(title),
        short = Text(&tail(title, 32)),
        scale = if is_logarithmic { " (log)" } else { "" },
        high = label(high),
        low = label(low),
    )
}

/// A bar for a share of the whole.
pub(super) fn bar(share: f64) -> String {
    let width = (share * 240.0).max(1.0);
    format!(
        r#"<svg width="240" height="10"><rect width="{width:.1}" height="10" fill="{INK}"/></svg>"#
    )
}

pub(super) fn histogram(counts: &[u64], low: f64, high: f64) -> String {
    let most = counts.iter().copied().max().unwrap_or(0).max(1) as f64;
    let filled = counts.iter().enumerate().filter(|(_, count)| **count > 0);
    let bars = filled.map(|(at, &count)| {
        format!("M{} 20v-{:.0}", 3 + 6 * at, (count as f64 / most * 18.0).max(1.0))
    });
    format!(
        r#"<svg width="{}" height="21"><title>{} to {}</title><path d="{}" stroke="{INK}" stroke-width="5"/></svg>"#,
        6 * counts.len(),
        number(low),
        number(high),
        bars.collect::<String>()
    )
}
