//! What a cast has done to the values, beyond rounding them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::base::listing::some_of;
use crate::base::sync::lock;
use crate::base::warning::{Warning, warning};

/// The values that were too large for a [`State::cast`](crate::State::cast), and its other
/// losses, counted as its blobs are read.
#[derive(Clone, Debug, Default)]
pub struct Overflows {
    blobs: Arc<Mutex<BTreeMap<String, Losses>>>,
    /// What was known before any value was read.
    pub(crate) foreseen: Vec<Warning>,
}

#[derive(Debug, Default)]
struct Losses {
    /// By offset, so that reading twice does not count twice.
    counts: BTreeMap<usize, Counts>,
    caveat: Option<Caveat>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub overflows: u64,
    pub nonzero: u64,
    /// Those of the values that were not zero, and now are.
    pub vanished: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Caveat {
    RoundedWholeNumber,
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |total, part| Self {
            overflows: total.overflows + part.overflows,
            nonzero: total.nonzero + part.nonzero,
            vanished: total.vanished + part.vanished,
        })
    }
}

impl Losses {
    fn total(&self) -> Counts {
        self.counts.values().copied().sum()
    }
}

impl Overflows {
    /// For each blob that has had any, by its flat name, how many.
    pub fn counts(&self) -> BTreeMap<String, u64> {
        let blobs = lock(&self.blobs);
        let counts = blobs.iter().map(|(name, losses)| (name.clone(), losses.total().overflows));
        counts.filter(|(_, count)| *count > 0).collect()
    }

    /// A sentence for each kind of loss so far, which names its blobs: overflows, 1% or more of
    /// the non-zero values turned to zero, a whole-number scalar that was rounded, and floats
    /// whose type the cast left alone.
    pub fn warnings(&self) -> Vec<Warning> {
        let overflowed = self.counts().into_iter().map(|(name, count)| format!("{name} ({count})"));
        let blobs = lock(&self.blobs);
        let vanished = blobs.iter().filter_map(|(name, losses)| {
            let Counts { nonzero, vanished, .. } = losses.total();
            (vanished > 0 && vanished >= nonzero.div_ceil(100))
                .then(|| format!("{name} ({vanished} of {nonzero})"))
        });
        let with = |caveat| -> Vec<_> {
            let found = blobs.iter().filter(|(_, losses)| losses.caveat == Some(caveat));
            found.map(|(name, _)| name.clone()).collect()
        };
        let kinds = [
            (
                "values overflow in the cast, and became infinite or the largest",
                overflowed.collect(),
            ),
            ("values are too small for the cast, and became zero", vanished.collect()),
            ("the cast rounded these whole numbers", with(Caveat::RoundedWholeNumber)),
        ];
        let found = kinds.iter().filter(|(_, names)| !names.is_empty());
        let found = found.map(|(heading, names)| warning!(Cast, "{heading}: {}", some_of(names)));
        found.chain(self.foreseen.iter().cloned()).collect()
    }

    pub(super) fn note(&self, name: &str, offset: usize, counts: Counts, caveat: Option<Caveat>) {
        let mut blobs = lock(&self.blobs);
        let losses = blobs.entry(name.to_owned()).or_default();
        losses.counts.insert(offset, counts);
        losses.caveat = caveat;
    }
}
