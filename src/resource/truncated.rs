//! A standard normal between two bounds, by rejection from whichever proposal suits them
//! (C. P. Robert, "Simulation of truncated normal variables", 1995).

use super::Philox;
use crate::philox::{ln, open_unit};

pub(super) struct Truncated {
    /// -1 if the interval was mirrored, so that `high` is the end further from zero.
    sign: f64,
    low: f64,
    high: f64,
}

impl Truncated {
    pub fn new(low: f64, high: f64) -> Self {
        if -low > high {
            Self { sign: -1.0, low: -high, high: -low }
        } else {
            Self { sign: 1.0, low, high }
        }
    }

    /// Each proposal is accepted at least a quarter of the time.
    pub fn draw(&self, bits: &mut Philox) -> f64 {
        let Self { sign, low, high } = *self;
        let nearest = low.max(0.0);
        let exponential = |bits: &mut Philox| -f64::from(ln(open_unit(bits.next_u32())));
        loop {
            // A value, and minus the logarithm of the chance of accepting it.
            let (value, cost) = if (high - low) * nearest.max(1.0) <= 1.0 {
                let value = low + (high - low) * f64::from(bits.uniform());
                (value, (value - nearest) * (value + nearest) / 2.0)
            } else if low < 0.0 {
                (f64::from(bits.normal()), 0.0)
            } else {
                // The best rate, less `low`, in a form that keeps its precision far out.
                let excess = 2.0 / (low + (low * low + 4.0).sqrt());
                let step = exponential(bits) / (low + excess);
                (low + step, (step - excess) * (step - excess) / 2.0)
            };
            if (low..=high).contains(&value) && (cost == 0.0 || exponential(bits) >= cost) {
                return sign * value;
            }
        }
    }
}
