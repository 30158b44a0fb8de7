//! Telling a run that has blown up with no NaN from one whose blobs only move.
//!
//! One blob's jump proves little: a bias grows from zero, and an optimizer's moments swing. A loss
//! alone is noisy too. So a verdict needs the weights as a whole, or a weight and the loss together.

use super::health::{JUMP, Jump};

/// One weight at one step.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    pub squares: f64,
    pub count: usize,
    /// A hash of the values, which tells a frozen weight from one that changed.
    pub digest: u128,
}

/// One step's weights, by their positions among the run's blobs, and its loss.
#[derive(Clone, Default)]
pub(super) struct StepNorms {
    pub step: u64,
    pub norms: Vec<Option<Norm>>,
    pub loss: Option<f64>,
}

/// Whether a blob is part of the model, as far as its name tells.
pub(super) fn is_weight(name: &str) -> bool {
    const OF_AN_OPTIMIZER: [&str; 7] =
        ["optim", "opt_state", "adam", "exp_avg", "momentum", "square_avg", "running_"];
    let name = name.to_ascii_lowercase();
    !OF_AN_OPTIMIZER.iter().any(|word| name.contains(word))
}

/// How one step differs from an earlier one.
struct Growth {
    /// Whether the norm of all the weights that changed is five times what it was. Frozen ones
    /// would hide an adapter's growth.
    of_all_weights: bool,
    /// The weight whose norm grew most, if that was fivefold: its position, and the two norms.
    of_one_weight: Option<(usize, f64, f64)>,
    /// The later loss over the earlier, if both are recorded and the earlier is positive.
    loss_ratio: Option<f64>,
}

impl Growth {
    fn between(earlier: &StepNorms, later: &StepNorms) -> Self {
        let pairs = earlier.norms.iter().zip(&later.norms).enumerate();
        let changed = pairs.filter_map(|(position, (before, after))| {
            let (before, after) = before.zip(*after)?;
            let is_comparable = before.count == after.count && before.digest != after.digest;
            is_comparable.then_some((position, before.squares.sqrt(), after.squares.sqrt()))
        });
        let has_grown = |before: f64, after: f64| before.is_normal() && after >= JUMP * before;
        let (before, after) = changed.clone().fold((0f64, 0f64), |sums, (_, before, after)| {
            (sums.0.hypot(before), sums.1.hypot(after))
        });
        let grown = changed.filter(|&(_, before, after)| has_grown(before, after));
        let losses = earlier.loss.filter(|loss| *loss > 0.0).zip(later.loss);
        Self {
            of_all_weights: has_grown(before, after),
            of_one_weight: grown.max_by(|a, b| (a.2 - a.1).total_cmp(&(b.2 - b.1))),
            loss_ratio: losses
                .map(|(before, after)| if after.is_nan() { f64::INFINITY } else { after / before }),
        }
    }

    fn has_loss_jumped(&self) -> bool {
        self.loss_ratio.is_some_and(|ratio| ratio >= JUMP)
    }

    fn is_explosion(&self) -> bool {
        self.of_all_weights && self.loss_ratio.is_none_or(|ratio| ratio >= 1.0)
            || self.of_one_weight.is_some() && self.has_loss_jumped()
    }
}

/// A step that looked like an explosion.
struct Suspect {
    step: u64,
    step_before: u64,
    /// The step that it was compared with.
    calm: StepNorms,
    weight: (usize, f64, f64),
}

#[derive(Default)]
pub(super) struct ExplosionWatch {
    first: Option<StepNorms>,
    last: Option<StepNorms>,
    suspect: Option<Suspect>,
}

impl ExplosionWatch {
    pub fn note(&mut self, now: StepNorms) {
        // If the run has come back down, the suspect step was only a spike.
        self.suspect.take_if(|suspect| !Growth::between(&suspect.calm, &now).is_explosion());
        if let (None, Some(first), Some(last)) = (&self.suspect, &self.first, &self.last) {
            let sudden = Growth::between(last, &now);
            let gradual = Growth::between(first, &now);
            let found = if sudden.is_explosion() {
                sudden.of_one_weight.map(|weight| (last, weight))
            } else if gradual.of_all_weights && gradual.has_loss_jumped() {
                gradual.of_one_weight.map(|weight| (first, weight))
            } else {
                None
            };
            self.suspect = found.map(|(calm, weight)| Suspect {
                step: now.step,
                step_before: last.step,
                calm: calm.clone(),
                weight,
            });
        }
        self.first.get_or_insert_with(|| now.clone());
        self.last = Some(now);
    }

    /// The explosion that the run has not recovered from, and the step before it.
    pub fn verdict(self, name_of: impl Fn(usize) -> String) -> Option<(Jump, u64)> {
        let Suspect { step, step_before, weight: (position, before, after), .. } = self.suspect?;
        Some((Jump { step, name: name_of(position), before, after }, step_before))
    }
}
