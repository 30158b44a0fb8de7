//! A text as a sequence of small numbers.

use std::error::Error;
use std::path::Path;

pub struct Text {
    /// The distinct characters, in order.
    pub alphabet: Vec<char>,
    /// Each character's position in the alphabet.
    pub tokens: Vec<u32>,
}

impl Text {
    pub fn read(path: Option<&Path>) -> Result<Self, Box<dyn Error>> {
        let Some(path) = path else { return Ok(Self::new(include_str!("../../LICENSE-APACHE"))) };
        let bytes = std::fs::read(path).map_err(|cause| format!("{}: {cause}", path.display()))?;
        Ok(Self::new(&String::from_utf8_lossy(&bytes)))
    }

    /// Line ends and indentation are not worth learning, so any white space becomes one space.
    pub fn new(text: &str) -> Self {
        let text =
            text.trim_start_matches('\u{feff}').split_whitespace().collect::<Vec<_>>().join(" ");
        let alphabet = Vec::from_iter(std::collections::BTreeSet::from_iter(text.chars()));
        let tokens =
            text.chars().map(|c| alphabet.partition_point(|&other| other < c) as u32).collect();
        Self { alphabet, tokens }
    }

    /// The loss, in nats, of the best guess that ignores context.
    pub fn entropy(&self) -> f64 {
        let mut shares = vec![0.0; self.alphabet.len()];
        self.tokens
            .iter()
            .for_each(|&token| shares[token as usize] += 1.0 / self.tokens.len() as f64);
        shares.iter().map(|share| -share * share.ln()).sum()
    }

    /// Enough to notice that a run is being resumed on another text.
    pub fn fingerprint(&self) -> u64 {
        self.tokens.iter().fold(0, |sum, &token| {
            sum.wrapping_mul(1_000_003) ^ self.alphabet[token as usize] as u64
        })
    }
}
