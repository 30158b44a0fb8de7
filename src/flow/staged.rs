//! Filling targets that only their owner can write, through windows of host memory.

use std::fmt;
use std::ops::Range;

use super::fill::read_into;
use super::{Footprint, LazyBlob, Named};
use crate::base::error::{Result, ensure};
use crate::base::parallel;
use crate::blob::AnyBlob;
use crate::types::shape::Form;

/// Windows are read in parallel until they hold this much, and are then handed over. It is a whole
/// number of chunks, so that none is read twice, and has a few for each thread.
fn window_bytes(requested_threads: usize) -> usize {
    (4 * parallel::threads_for_computing(requested_threads, usize::MAX)).clamp(16, 64) << 20
}

/// How values reach a [staged target](crate::Target::staged). The two calls alternate.
pub trait Staging: Send + Sync {
    /// Gives host memory for these bytes of the values, which are counted in row-major order.
    ///
    /// `with_values` asks for the target's present values in it, so that a follower need read only
    /// what has changed.
    fn stage(&mut self, bytes: Range<usize>, with_values: bool) -> Result<AnyBlob>;

    /// Moves the memory that was staged last, which now holds verified values, into the target.
    fn transfer(&mut self) -> Result<()>;
}

pub(crate) struct Staged<'t> {
    pub form: Form,
    pub footprint: Footprint,
    pub staging: Box<dyn Staging + 't>,
}

impl fmt::Debug for Staged<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Staged({})", self.form)
    }
}

struct Window {
    /// The position of its pair.
    pair: usize,
    source: LazyBlob,
    memory: AnyBlob,
}

type StagedPair<'a, 't> = (Named<'a>, &'a mut Staged<'t>);

pub(super) fn fill_staged(mut pairs: Vec<StagedPair<'_, '_>>) -> Result<()> {
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    let window_bytes = window_bytes(pairs.first().map_or(0, |((_, it), _)| it.settings().threads));
    for pair in 0..pairs.len() {
        let blob = pairs[pair].0.1;
        // A window of elements that are narrower than a byte might start inside one.
        let step = if blob.dtype().bits() < 8 { usize::MAX } else { window_bytes };
        for start in (0..blob.size()).step_by(step) {
            let bytes = start..start.saturating_add(step).min(blob.size());
            batch_bytes += bytes.len();
            let ((name, _), target) = &mut pairs[pair];
            let window = stage(pair, blob, target, bytes);
            batch.push(window.map_err(|error| error.in_blob(name))?);
            // A full window always ends its batch, so a target never has two staged at once.
            if batch_bytes >= window_bytes {
                hand_over(std::mem::take(&mut batch), &mut pairs)?;
                batch_bytes = 0;
            }
        }
    }
    hand_over(batch, &mut pairs)
}

fn stage(
    pair: usize,
    blob: &LazyBlob,
    target: &mut Staged<'_>,
    bytes: Range<usize>,
) -> Result<Window> {
    let source = if bytes.len() == blob.size() {
        blob.clone()
    } else {
        let [first, end] = [bytes.start, bytes.end].map(|bytes| blob.dtype().count_in(bytes));
        blob.reshaped(&[blob.count()])?.slice(&[first..end])?
    };
    let memory = target.staging.stage(bytes, blob.settings().known.files_in_targets.is_some())?;
    ensure!(
        memory.size() == source.size(),
        Mismatch,
        "{} bytes were staged for a window of {}",
        memory.size(),
        source.size()
    );
    Ok(Window { pair, source, memory })
}

fn hand_over(mut batch: Vec<Window>, pairs: &mut [StagedPair<'_, '_>]) -> Result<()> {
    let mut sources = Vec::new();
    let mut views = Vec::new();
    for Window { pair, source, memory } in &mut batch {
        sources.push((pairs[*pair].0.0.clone(), &*source));
        views.push(memory.mutable_cpu_data()?);
    }
    read_into(&sources, views.iter_mut().map(|view| &mut view[..]))?;
    drop(views);
    for window in batch {
        let ((name, _), target) = &mut pairs[window.pair];
        target.staging.transfer().map_err(|error| error.in_blob(name))?;
    }
    Ok(())
}
