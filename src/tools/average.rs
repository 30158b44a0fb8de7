//! Averaging checkpoints as they are read.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexSet;

use super::Series;
use super::cast::is_count;
use super::series::Member;
use crate::base::error::{Result, ensure, err};
use crate::base::listing::some_of;
use crate::base::warning::{Warning, print_warnings, warning};
use crate::flow::{LazyBlob, Named, Origin, Reader, Rounding, Scales, Scratch, Source, is_inexact};
use crate::interop::Format;
use crate::locate::{ExportReport, SaveOptions, Spared};
use crate::state::{State, Value};
use crate::types::dtype::DType;
use crate::types::numbers::{BLOCK_BYTES, widen};

/// How [`Series::average`] weighs its checkpoints.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Averaging {
    /// All alike.
    Mean,
    /// By one weight for each, from the oldest. They are divided by their sum, which must be positive.
    Weighted(Vec<f64>),
    /// An exponential moving average with this decay, from 0 to 1. It starts as the oldest, and each
    /// later one makes it `decay * average + (1 - decay) * values`.
    Ema(f64),
}

/// How an average is computed. Each source in turn changes the sum to `kept * sum + weight *
/// value`, and the final sum is divided by `divisor`.
struct Recipe {
    terms: Vec<Term>,
    divisor: f64,
}

#[derive(Clone, Copy)]
struct Term {
    kept: f64,
    weight: f64,
}

impl Averaging {
    fn recipe(&self, count: usize) -> Result<Recipe> {
        match self {
            Self::Mean => Self::Weighted(vec![1.0; count]).recipe(count),
            Self::Weighted(weights) => {
                let given = weights.len();
                ensure!(
                    given == count,
                    InvalidInput,
                    "there are {given} weights for {count} checkpoints"
                );
                let divisor: f64 = weights.iter().sum();
                ensure!(
                    divisor.is_finite() && divisor > 0.0,
                    InvalidInput,
                    "the weights must have a positive sum, not {divisor}"
                );
                let terms = weights.iter().map(|&weight| Term { kept: 1.0, weight }).collect();
                Ok(Recipe { terms, divisor })
            }
            &Self::Ema(decay) => {
                ensure!(
                    (0.0..=1.0).contains(&decay),
                    InvalidInput,
                    "a decay is from 0 to 1, not {decay}"
                );
                let mut terms = vec![Term { kept: decay, weight: 1.0 - decay }; count];
                terms[0].weight = 1.0;
                Ok(Recipe { terms, divisor: 1.0 })
            }
        }
    }
}

impl Series {
    /// The newest checkpoint, in which each float blob is the average of that blob in all of them.
    /// Values are read when they are asked for, so [saving](crate::save) it takes little memory.
    ///
    /// Sums are in `f64`, and are rounded once. Integers, plain values, metadata and a scalar named
    /// `step` are the newest's. Blobs that are tied in every checkpoint stay tied. The
    /// checkpoints' [warnings](crate::Checkpoint::warnings) go to standard error.
    ///
    /// # Errors
    /// [`Mismatch`](crate::ErrorKind::Mismatch) names a blob that some lack, or have under another
    /// type or shape. Quantized blobs cannot be averaged: reading one that is not the same in all is
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn average(&self, averaging: &Averaging) -> Result<State> {
        let (state, warnings) = self.average_with_warnings(averaging)?;
        print_warnings(warnings);
        Ok(state)
    }

    /// As [`average`](Self::average), but returns the warnings instead of printing them.
    ///
    /// # Errors
    /// Those of [`average`](Self::average).
    pub fn average_with_warnings(&self, averaging: &Averaging) -> Result<(State, Vec<Warning>)> {
        self.averaged(averaging).map(|Averaged { state, warnings, .. }| (state, warnings))
    }

    /// Writes the [average](Self::average) in bounded memory, in the format that
    /// [the name asks for](Format::for_output).
    /// The report's warnings start with those of the checkpoints.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if one of the checkpoints reads `path`.
    /// Otherwise those of [`average`](Self::average) and of [`SaveOptions::export`].
    pub fn export_average(
        &self,
        averaging: &Averaging,
        path: impl AsRef<Path>,
        options: &SaveOptions,
    ) -> Result<ExportReport> {
        let format = Format::for_output(&path)?;
        self.averaged(averaging)?.export(path.as_ref(), format, options)
    }

    /// Reorders the user's weights as the checkpoints were reordered, so that each weight stays
    /// with the checkpoint that it was given for.
    fn in_order(&self, averaging: &Averaging, warnings: &mut IndexSet<Warning>) -> Averaging {
        let (Averaging::Weighted(weights), Some(positions)) = (averaging, &self.given_positions)
        else {
            return averaging.clone();
        };
        if weights.len() != positions.len() || positions.is_sorted() {
            return averaging.clone();
        }
        let mut as_given = positions.clone();
        as_given.sort_unstable();
        let weight_of = |position: &usize| weights[as_given.partition_point(|at| at < position)];
        let weights = Vec::from_iter(positions.iter().map(weight_of));
        let pairs = self.members.iter().zip(&weights);
        let pairs =
            pairs.map(|(member, weight)| format!("{} by {weight}", member.name().display()));
        warnings.insert(warning!(
            Unlisted,
            "the checkpoints were not given from the oldest, and the weights are paired with them as given: {}",
            some_of(&Vec::from_iter(pairs))
        ));
        Averaging::Weighted(weights)
    }

    pub(crate) fn averaged(&self, averaging: &Averaging) -> Result<Averaged> {
        let mut warnings = IndexSet::from_iter(self.warnings.iter().cloned());
        let recipe = Arc::new(self.in_order(averaging, &mut warnings).recipe(self.members.len())?);
        let mut states = Vec::new();
        let mut files = Vec::new();
        for member in &self.members {
            let opened = self.open_member(member)?;
            warnings.extend(opened.warnings);
            files.extend(opened.files);
            states.push(opened.state);
        }
        let newest = &states[states.len() - 1];
        let blobs = newest.blobs();
        let mut columns = vec![Vec::new(); blobs.len()];
        for (member, state) in self.members.iter().zip(&states) {
            let matched = counterparts(&blobs, state, &self.members[states.len() - 1]);
            let matched = matched.map_err(|error| error.in_file(member.name()))?;
            columns.iter_mut().zip(matched).for_each(|(column, blob)| column.push(blob.clone()));
        }

        let scales = Scales::among(&blobs);
        let is_gguf =
            |value: &Value| matches!(value, Value::Tagged(tag, _) if tag.starts_with("gguf."));
        let tagged = newest.tagged_blobs().into_iter();
        let gguf: HashSet<_> =
            tagged.filter(|(_, value)| is_gguf(value)).map(|(name, _)| name).collect();
        let settings = blobs.first().map(|(_, blob)| blob.settings().clone()).unwrap_or_default();
        let origin = Arc::new(Origin { path: None, settings });
        let mut storages = HashMap::new();
        let average = |((name, blob), inputs): (&Named<'_>, Vec<LazyBlob>)| {
            let is_quantized = gguf.contains(name) || scales.is_quantized(name, blob);
            if !is_quantized && (!is_inexact(blob.dtype()) || is_count(name, blob)) {
                return (*blob).clone();
            }
            let part = part_type(blob.dtype()).filter(|_| !is_quantized);
            let identities: Vec<_> = inputs.iter().map(LazyBlob::identity).collect();
            let source = storages.entry(identities).or_insert_with(|| {
                let recipe = recipe.clone();
                Arc::new(Inputs {
                    origin: origin.clone(),
                    name: name.clone(),
                    inputs,
                    part,
                    recipe,
                })
            });
            let mut averaged =
                LazyBlob::stored(blob.form.clone(), blob.version(), source.clone(), 0);
            averaged.strides.clone_from(&blob.strides);
            averaged
        };
        let state = newest.with_blobs(blobs.iter().zip(columns).map(average));
        Ok(Averaged { state, warnings: Vec::from_iter(warnings), input: Spared::files(files) })
    }
}

/// An average that is yet to be read.
pub(crate) struct Averaged {
    pub state: State,
    warnings: Vec<Warning>,
    input: Spared,
}

impl Averaged {
    pub fn export(
        self,
        path: &Path,
        format: Format,
        options: &SaveOptions,
    ) -> Result<ExportReport> {
        let mut options = options.clone();
        options.inputs.push(self.input);
        let mut report = options.export(&self.state, path, format)?;
        report.warnings.splice(..0, self.warnings);
        Ok(report)
    }
}

/// The blobs of `state`, in the order of `wanted`. Those with one flat name are paired in order.
fn counterparts<'a>(
    wanted: &[Named<'_>],
    state: &'a State,
    newest: &Member,
) -> Result<Vec<&'a LazyBlob>> {
    let newest = newest.name();
    let newest = newest.display();
    let all = state.blobs();
    let mut unpaired = HashMap::<&str, VecDeque<_>>::new();
    all.iter().for_each(|(name, blob)| unpaired.entry(name).or_default().push_back(*blob));
    let pair = |(name, blob): &Named<'_>| match unpaired
        .get_mut(&name[..])
        .and_then(VecDeque::pop_front)
    {
        Some(own) if own.form == blob.form => Ok(own),
        Some(own) => {
            Err(err!(Mismatch, "it is {}, and {} in {newest}", own.form, blob.form).in_blob(name))
        }
        None => Err(err!(Mismatch, "it is missing, and {newest} has it").in_blob(name)),
    };
    let paired = wanted.iter().map(pair).collect::<Result<_>>()?;
    match all.iter().find(|(name, _)| !unpaired[&name[..]].is_empty()) {
        Some((name, _)) => Err(err!(Mismatch, "{newest} lacks it").in_blob(name)),
        None => Ok(paired),
    }
}

/// The float in which an element, or each half of one, is rounded.
fn part_type(dtype: DType) -> Option<DType> {
    match dtype {
        DType::C64 => Some(DType::F32),
        DType::C128 | DType::F64 => Some(DType::F64),
        _ => Rounding::of(dtype).map(|_| dtype),
    }
}

/// One blob in each checkpoint.
struct Inputs {
    origin: Arc<Origin>,
    name: String,
    inputs: Vec<LazyBlob>,
    /// `None` if they cannot be averaged, and so have to be the same.
    part: Option<DType>,
    recipe: Arc<Recipe>,
}

impl Source for Inputs {
    fn origin(&self) -> &Arc<Origin> {
        &self.origin
    }

    fn name(&self, _: usize) -> String {
        self.name.clone()
    }

    fn reader(self: Arc<Self>, _: usize) -> Result<Arc<dyn Reader>> {
        let open = |blob: &LazyBlob| blob.reader().map_err(|error| blob.add_location(error));
        let readers = self.inputs.iter().map(open).collect::<Result<_>>()?;
        Ok(Arc::new(Average { of: self, readers }))
    }
}

struct Average {
    of: Arc<Inputs>,
    readers: Vec<Arc<dyn Reader>>,
}

impl Average {
    fn read(&self, at: usize, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.readers[at]
            .read_at(offset, to, scratch)
            .map_err(|error| self.of.inputs[at].add_location(error))
    }

    fn read_same(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.read(0, offset, to, scratch)?;
        scratch.with_buffer(to.len(), |other, scratch| {
            for at in 1..self.readers.len() {
                self.read(at, offset, other, scratch)?;
                if other != to {
                    let error = err!(
                        Unsupported,
                        "it is quantized and has changed, so it cannot be averaged; dequantize the checkpoints first"
                    );
                    return Err(self.of.inputs[at].add_location(error));
                }
            }
            Ok(())
        })
    }
}

impl Reader for Average {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let Some(part) = self.of.part else { return self.read_same(offset, to, scratch) };
        let Recipe { terms, divisor } = &*self.of.recipe;
        // The sums start at -0.0, since adding it changes no number. Adding 0.0 would turn a -0.0
        // into 0.0.
        const NOTHING: f64 = -0.0;
        let mut sums = vec![NOTHING; part.count_in(to.len())];
        // For each element, the value that all the sources so far have, or NaN if they differ. Such
        // a value is the average as it is, with no rounding or overflow.
        let mut agreed = Vec::new();
        let mut numbers = Vec::new();
        // A factor of 0 is never multiplied in, since 0 times a mask's infinity is NaN.
        for (at, &Term { kept, weight }) in terms.iter().enumerate() {
            if kept == 0.0 {
                sums.fill(NOTHING);
                agreed.clear();
            }
            if weight == 0.0 {
                continue;
            }
            self.read(at, offset, to, scratch)?;
            let block_count = part.count_in(BLOCK_BYTES);
            for (block, start) in to.chunks(BLOCK_BYTES).zip((0..).step_by(block_count)) {
                widen(part, block, &mut numbers);
                if agreed.len() == start {
                    agreed.extend(&numbers);
                }
                for ((sum, agreed), value) in
                    sums[start..].iter_mut().zip(&mut agreed[start..]).zip(&numbers)
                {
                    *sum = kept * *sum + weight * value;
                    *agreed =
                        if f64::to_bits(*agreed) == value.to_bits() { *value } else { f64::NAN };
                }
            }
        }
        let averages = sums
            .iter()
            .zip(agreed)
            .map(|(sum, agreed)| if agreed.is_nan() { sum / divisor } else { agreed });
        match Rounding::of(part) {
            None => put(to, averages.map(f64::to_le_bytes)),
            Some(_) if part == DType::F32 => {
                put(to, averages.map(|mean| (mean as f32).to_le_bytes()))
            }
            Some(rounding) if part.bits() == 16 => {
                put(to, averages.map(|mean| (rounding.round(mean).0 as u16).to_le_bytes()))
            }
            Some(rounding) => put(to, averages.map(|mean| [rounding.round(mean).0 as u8])),
        }
        Ok(())
    }

    fn check_whole(&self) -> Result<()> {
        let mut inputs = self.readers.iter().zip(&self.of.inputs);
        inputs.try_for_each(|(reader, blob)| {
            reader.check_whole().map_err(|error| blob.add_location(error))
        })
    }
}

fn put<const WIDTH: usize>(to: &mut [u8], words: impl Iterator<Item = [u8; WIDTH]>) {
    to.as_chunks_mut().0.iter_mut().zip(words).for_each(|(to, word)| *to = word);
}
