//! Numbers for people. The command compiles this file too, so that it need not be public.

pub fn size(bytes: u64) -> String {
    let power = (1..=6).rfind(|&power| bytes as f64 >= 1024f64.powi(power) * 0.99995).unwrap_or(0);
    match power {
        0 => format!("{bytes} B"),
        _ => format!(
            "{:.1} {}iB",
            bytes as f64 / 1024f64.powi(power),
            char::from(b" KMGTPE"[power as usize])
        ),
    }
}

/// About four significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        ..1e9 if value.fract() == 0.0 => format!("{value}"),
        magnitude @ 1e-3..1e6 => {
            format!("{value:.*}", (3.0 - magnitude.log10().floor()).max(0.0) as usize)
        }
        _ => format!("{value:.3e}"),
    }
}
