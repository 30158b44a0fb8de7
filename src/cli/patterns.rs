//! Choosing and renaming blobs by patterns, in which `*` is any text and `?` one character.

use regex_lite::Regex;

use crate::{Error, ErrorKind, Result, State};

#[derive(clap::Args)]
pub struct Patterns {
    /// Keep only the names that match, where * is any text and ? one character; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = pattern)]
    include: Vec<Pattern>,
    /// Leave out the names that match; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = pattern)]
    exclude: Vec<Pattern>,
    /// Rename what matches, as in 'module.*=*': each * in NEW is the text of the next * in OLD. The first that matches is used, and the tree becomes flat
    #[arg(long, value_name = "OLD=NEW", value_parser = renaming)]
    rename: Vec<(Pattern, String)>,
}

#[derive(Clone)]
struct Pattern {
    text: String,
    regex: Regex,
}

fn pattern(text: &str) -> Result<Pattern, String> {
    let translated = |c: char| match c {
        '*' => "(.*)".into(),
        '?' => ".".into(),
        _ => regex_lite::escape(&c.to_string()),
    };
    let regex = Regex::new(&format!("(?s)^{}$", text.chars().map(translated).collect::<String>()));
    Ok(Pattern { text: text.into(), regex: regex.map_err(|cause| cause.to_string())? })
}

fn renaming(text: &str) -> Result<(Pattern, String), String> {
    match text.split_once('=') {
        Some((old, new)) if new.matches('*').count() <= old.matches('*').count() => {
            Ok((pattern(old)?, new.into()))
        }
        _ => Err("write it as in 'module.*=*', with no more * after the = than before".into()),
    }
}

/// Fails on a pattern that matches no name, since it is most likely misspelt.
fn expect_matches<'a>(
    state: &State,
    mut patterns: impl Iterator<Item = &'a Pattern>,
) -> Result<()> {
    let blobs = state.blobs().into_iter().map(|(name, _)| name);
    let names: Vec<_> =
        blobs.chain(state.plain_values().into_iter().map(|(name, _)| name)).collect();
    match patterns.find(|pattern| !names.iter().any(|name| pattern.regex.is_match(name))) {
        Some(pattern) => {
            Err(Error::new(ErrorKind::Missing, format!("no name matches \"{}\"", pattern.text)))
        }
        None => Ok(()),
    }
}

impl Patterns {
    pub fn is_empty(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty() && self.rename.is_empty()
    }

    pub fn apply(&self, mut state: State) -> Result<State> {
        if !self.include.is_empty() || !self.exclude.is_empty() {
            expect_matches(&state, self.include.iter().chain(&self.exclude))?;
            let any = |patterns: &[Pattern], name: &str| {
                patterns.iter().any(|pattern| pattern.regex.is_match(name))
            };
            state = state.select(|name, _| {
                (self.include.is_empty() || any(&self.include, name)) && !any(&self.exclude, name)
            });
        }
        if self.rename.is_empty() {
            return Ok(state);
        }
        expect_matches(&state, self.rename.iter().map(|(old, _)| old))?;
        state.rename(|name| {
            match self.rename.iter().find_map(|(old, new)| Some((old.regex.captures(name)?, new))) {
                Some((found, new)) => new
                    .split('*')
                    .enumerate()
                    .flat_map(|(at, part)| [if at == 0 { "" } else { &found[at] }, part])
                    .collect(),
                None => name.into(),
            }
        })
    }
}
