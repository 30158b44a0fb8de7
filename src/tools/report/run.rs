//! What a page says of a run's steps.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::heat::{self, Cell, DIVERGING, RISING, Row, Scale};
use super::html::{code, folded, table};
use super::{charts, findings, layers};
use crate::base::figures::{number, size};
use crate::flow::{NonFinite, is_inexact};
use crate::tools::Health;
use crate::tools::cast::is_count;
use crate::tools::health::Visit;
use crate::tools::series::Member;

const MOST_ROWS: usize = 64;

#[derive(Default)]
pub(super) struct RunHistory {
    steps: Vec<u64>,
    metrics: BTreeMap<String, Vec<(u64, f64)>>,
    /// The size of the files that each step's save wrote, and that of its values.
    sizes: Vec<(u64, u64, u64)>,
    tracks: IndexMap<String, BlobHistory>,
    /// The last step's storages: name, type and size.
    parts: Vec<(String, &'static str, usize)>,
}

/// One float blob, at each step.
struct BlobHistory {
    at_first: NonFinite,
    samples: Vec<Option<Sample>>,
}

#[derive(Clone, Copy)]
struct Sample {
    norm: f32,
    moved: f32,
    has_gained: bool,
}

/// Several blobs as one.
fn joined(samples: impl Iterator<Item = Sample>) -> Option<Sample> {
    samples.reduce(|a, b| Sample {
        norm: a.norm.hypot(b.norm),
        moved: a.moved.hypot(b.moved),
        has_gained: a.has_gained || b.has_gained,
    })
}

/// The move that led to a step, as a share of the norm that it started from.
fn rate(samples: &[Option<Sample>], at: usize) -> Option<f64> {
    let before = samples[at.checked_sub(1)?]?;
    Some(f64::from(samples[at]?.moved) / f64::from(before.norm)).filter(|rate| rate.is_finite())
}

fn cells(samples: &[Option<Sample>], level: impl Fn(usize, Sample) -> Option<f64>) -> Vec<Cell> {
    let cell = |(at, sample): (usize, &Option<Sample>)| match *sample {
        Some(Sample { has_gained: true, .. }) => Cell::NotFinite,
        sample => sample.and_then(|sample| level(at, sample)).map_or(Cell::Empty, Cell::Level),
    };
    samples.iter().enumerate().map(cell).collect()
}

/// The value that a share of the others lie below.
fn quantile(mut values: Vec<f64>, share: f64) -> Option<f64> {
    let at = (values.len().checked_sub(1)? as f64 * share).round() as usize;
    Some(*values.select_nth_unstable_by(at, f64::total_cmp).1)
}

type Layer = (String, Vec<Option<Sample>>);

impl RunHistory {
    pub fn add(&mut self, visit: &Visit<'_>) {
        let position = self.steps.len();
        self.steps.push(visit.number);
        if let Member::Step(listed) = visit.member {
            let step = listed.step();
            self.sizes.push((step.step, step.added_bytes, step.bytes));
        }
        for (name, &value) in visit.member.metrics().into_iter().flatten() {
            self.metrics.entry(name.clone()).or_default().push((visit.number, value));
        }
        let blobs = visit.blobs.iter();
        self.parts = blobs
            .clone()
            .map(|(name, blob)| (name.clone(), blob.dtype().name(), blob.size()))
            .collect();
        for ((name, blob), measure) in blobs.zip(visit.measures) {
            if is_inexact(blob.dtype()) && !is_count(name, blob) {
                let new = || BlobHistory { at_first: measure.non_finite, samples: Vec::new() };
                let track = self.tracks.entry(name.clone()).or_insert_with(new);
                let has_gained = measure.non_finite.exceeds(track.at_first);
                // The sums leave out the values that are not finite. That is right for a mask, but
                // would make a blob that has diverged look healthy, so such a blob is shown as NaN.
                let root = |squares: f64| if has_gained { f32::NAN } else { squares.sqrt() as f32 };
                let sample = Sample {
                    norm: root(measure.squares),
                    moved: root(measure.moved_squares),
                    has_gained,
                };
                track.samples.resize(position + 1, None);
                track.samples[position] =
                    joined(track.samples[position].into_iter().chain([sample]));
            }
        }
        self.tracks.values_mut().for_each(|track| track.samples.resize(position + 1, None));
    }

    fn last_size(&self) -> u64 {
        self.parts.iter().map(|(.., bytes)| *bytes as u64).sum()
    }

    pub fn summary(&self) -> String {
        let blobs = format!("{} blobs of {} in all", self.parts.len(), size(self.last_size()));
        match self.steps[..] {
            [first, .., last] => {
                format!("{} steps, from {first} to {last}. The last has {blobs}.", self.steps.len())
            }
            _ => blobs + ".",
        }
    }

    pub fn describe(&self, health: &Health) -> String {
        let bad = health.first_bad().map(|gain| gain.step);
        let mut page = findings::describe(health);
        if !self.metrics.is_empty() {
            page += "<h2>Metrics</h2>";
            page.extend(
                self.metrics.iter().map(|(name, points)| charts::line(name, points, bad, number)),
            );
        }
        let layers = self.layers();
        if !layers.is_empty() {
            page += r#"<h2>Norm of each layer</h2><p class="quiet">Against its own median. The last norm is on the right.</p>"#;
            page += &self.norms(&layers);
            page += r#"<h2>Rate of change</h2><p class="quiet">How far a layer moved since the step before, as a share of its norm. A blank did not move.</p>"#;
            page += &self.rates(&layers);
            page += &self.each_blob();
        }
        page + &self.bytes_by_part() + &self.bytes_by_step()
    }

    fn layers(&self) -> Vec<Layer> {
        let names: Vec<_> = self.tracks.keys().map(String::as_str).collect();
        let order = layers::reading_order(&names);
        let names: Vec<_> = order.iter().map(|&at| names[at]).collect();
        let layer = |(name, members): (String, Vec<usize>)| {
            let at = |step: usize| {
                joined(members.iter().filter_map(|&blob| self.tracks[order[blob]].samples[step]))
            };
            (name, (0..self.steps.len()).map(at).collect())
        };
        layers::group(&names, MOST_ROWS).into_iter().map(layer).collect()
    }

    fn norms(&self, layers: &[Layer]) -> String {
        let against_median = |(_, samples): &Layer| -> Vec<Option<f64>> {
            let norm = |sample: &Option<Sample>| sample.map(|sample| f64::from(sample.norm));
            let usual = samples.iter().filter_map(norm).filter(|norm| norm.is_normal());
            let median = quantile(usual.collect(), 0.5);
            let ratio =
                |sample| Some((norm(sample)? / median?).log2()).filter(|ratio| !ratio.is_nan());
            samples.iter().map(ratio).collect()
        };
        let ratios: Vec<_> = layers.iter().map(against_median).collect();
        let sizes = ratios.iter().flatten().flatten().map(|ratio| ratio.abs());
        let reach = quantile(sizes.collect(), 0.98).unwrap_or(0.0).clamp(0.015, 2.0);
        let row = |((name, samples), ratios): (&Layer, &Vec<Option<f64>>)| Row {
            name: name.clone(),
            cells: cells(samples, |at, _| Some((0.5 + ratios[at]? / reach / 2.0).clamp(0.0, 1.0))),
            figure: samples
                .last()
                .copied()
                .flatten()
                .map_or_else(String::new, |last| number(last.norm.into())),
        };
        let ends = [-reach, reach].map(|end| format!("×{:.2}", end.exp2()));
        let rows: Vec<_> = layers.iter().zip(&ratios).map(row).collect();
        heat::draw(&self.steps, &rows, &Scale { colours: DIVERGING, ends, calm: 0.5 })
    }

    fn rates(&self, layers: &[Layer]) -> String {
        let moved = |samples: &[Option<Sample>], at| {
            rate(samples, at).filter(|rate| *rate > 0.0).map(f64::log10)
        };
        let all = layers
            .iter()
            .flat_map(|(_, samples)| (0..samples.len()).filter_map(|at| moved(samples, at)));
        let all: Vec<_> = all.collect();
        let low = quantile(all.clone(), 0.02).unwrap_or(-3.0).floor();
        let high = quantile(all, 0.995).unwrap_or(0.0).ceil().max(low + 1.0);
        let row = |(name, samples): &Layer| Row {
            name: name.clone(),
            cells: cells(samples, |at, _| {
                Some(((moved(samples, at)? - low) / (high - low)).clamp(0.0, 1.0))
            }),
            figure: rate(samples, samples.len() - 1).map_or_else(String::new, number),
        };
        let ends = [low, high].map(|end| format!("1e{}", end as i32));
        let rows: Vec<_> = layers.iter().map(row).collect();
        heat::draw(&self.steps, &rows, &Scale { colours: RISING, ends, calm: 0.0 })
    }

    fn each_blob(&self) -> String {
        let row = |(name, BlobHistory { samples, .. }): (&String, &BlobHistory)| {
            let mut norms = samples.iter().flatten().map(|sample| f64::from(sample.norm));
            let first = norms.next();
            let last = norms.next_back().or(first);
            let figures = [first, last, rate(samples, samples.len() - 1)];
            let figures = figures.map(|figure| figure.map_or_else(String::new, number));
            [code(name)].into_iter().chain(figures).collect()
        };
        let headings = ["blob", "first norm", "last norm", "last rate"];
        folded("Each float blob", &headings, self.tracks.iter().map(row).collect())
    }

    pub fn bytes_by_part(&self) -> String {
        const MOST_PARTS: usize = 12;
        let mut parts = IndexMap::<(&str, &str), u64>::new();
        // If every name starts with the same part, the table would have one row. It is then divided
        // by the next part of the names.
        let first = self.parts.first().and_then(|(name, ..)| name.split_inclusive('.').next());
        let shared = first.filter(|top| self.parts.iter().all(|(name, ..)| name.starts_with(top)));
        let shared = shared.map_or(0, str::len);
        for (name, dtype, bytes) in &self.parts {
            let top = name[shared..].find('.').map_or(&name[..], |end| &name[..shared + end]);
            *parts.entry((top, dtype)).or_default() += *bytes as u64;
        }
        parts.sort_by(|_, a, _, b| b.cmp(a));
        let row = |name: String, dtype: &str, bytes: u64| {
            vec![
                name,
                dtype.into(),
                size(bytes),
                charts::bar(bytes as f64 / self.last_size().max(1) as f64),
            ]
        };
        let shown = parts
            .iter()
            .take(MOST_PARTS)
            .map(|((name, dtype), bytes)| row(code(name), dtype, *bytes));
        let rest = (parts.len() > MOST_PARTS).then(|| {
            row(
                format!("{} more", parts.len() - MOST_PARTS),
                "",
                parts.values().skip(MOST_PARTS).sum(),
            )
        });
        format!(
            "<h2>Where the bytes went</h2>{}",
            table(&["part", "type", "size", ""], shown.chain(rest))
        )
    }

    fn bytes_by_step(&self) -> String {
        if self.sizes.is_empty() {
            return String::new();
        }
        let points: Vec<_> =
            self.sizes.iter().map(|&(step, added, _)| (step, added as f64)).collect();
        let written = self.sizes.iter().fold(0u64, |sum, (_, added, _)| sum.saturating_add(*added));
        let values = self.sizes.iter().fold(0u64, |sum, (.., bytes)| sum.saturating_add(*bytes));
        format!(
            "<p>These steps hold {} of values, for which their saves wrote {}.</p>{}",
            size(values),
            size(written),
            charts::line("written by each save", &points, None, |bytes| size(bytes as u64))
        )
    }
}
