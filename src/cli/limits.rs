//! The `--limit` option, which holds for all that a command reads and writes.

use std::sync::OnceLock;

use crate::Limits;

static CHOSEN: OnceLock<Limits> = OnceLock::new();

#[derive(clap::Args)]
pub struct LimitOptions {
    /// Change a limit, as in index_bytes=4GiB; may be repeated. The others are entries, nesting, rank and expansion_bytes
    #[arg(long, global = true, value_name = "NAME=VALUE", value_parser = setting)]
    limit: Vec<(String, usize)>,
}

fn setting(text: &str) -> Result<(String, usize), String> {
    let (name, value) = text.split_once('=').ok_or("write it as in entries=50000000")?;
    let value = parse_size::parse_size(value).map_err(|cause| cause.to_string())? as usize;
    Limits::default().set(name, value).map_err(|error| error.to_string())?;
    Ok((name.into(), value))
}

impl LimitOptions {
    pub fn apply(&self) {
        let mut limits = Limits::default();
        for (name, value) in &self.limit {
            limits.set(name, *value).expect("it was checked as it was parsed");
        }
        CHOSEN.get_or_init(|| limits);
    }
}

pub fn chosen() -> Limits {
    CHOSEN.get().copied().unwrap_or_default()
}
