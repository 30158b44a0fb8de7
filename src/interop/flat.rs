//! A state as the list of named blobs that most formats hold.

use std::collections::HashSet;
use std::io::Write;

use super::Format;
use crate::base::error::{IoContext, Result, err};
use crate::base::progress;
use crate::flow::{self, Named, Span};
use crate::format::{WriteSettings, check_limits};
use crate::state::{State, Value};
use crate::types::shape::Form;

pub(crate) struct Flat<'a> {
    pub state: &'a State,
    pub blobs: Vec<Named<'a>>,
}

impl<'a> Flat<'a> {
    pub fn new(state: &'a State, settings: &WriteSettings) -> Result<Self> {
        check_limits(state, &settings.limits)?;
        let blobs = state.own_blobs();
        let mut names = HashSet::with_capacity(blobs.len());
        if let Some((name, _)) = blobs.iter().find(|(name, _)| !names.insert(name)) {
            return Err(err!(AlreadyExists, "two blobs have this flat name").in_blob(name));
        }
        Ok(Self { state, blobs })
    }

    /// For a format of one nameless blob.
    pub(super) fn only_blob(&self) -> Result<&Named<'a>> {
        match &self.blobs[..] {
            [only] => Ok(only),
            all => Err(err!(
                Unsupported,
                "the format holds one blob, and there are {}; select one",
                all.len()
            )),
        }
    }

    /// Whether the state is a list of blobs, whose names are only their positions.
    pub(super) fn is_list(&self) -> bool {
        matches!(self.state.root().untagged(), Value::List(items) if items.iter().all(|item| matches!(item.untagged(), Value::Blob(_))))
    }

    /// Works something out for every blob, before any is written.
    pub(super) fn each<T>(&self, work: impl Fn(&str, &Form) -> Result<T>) -> Result<Vec<T>> {
        self.blobs
            .iter()
            .map(|(name, blob)| work(name, &blob.form).map_err(|error| error.in_blob(name)))
            .collect()
    }

    pub fn left_out(&self, format: Format) -> Vec<String> {
        let own = self.state.without_companions();
        let mut left_out: Vec<_> = own.plain_values().into_iter().map(|(name, _)| name).collect();
        left_out.extend(self.state.companion_names());
        let quantized = own.quantized_blobs().into_iter();
        left_out
            .extend(quantized.map(|(name, kind)| format!("the type {} of {name}", kind.name())));
        left_out.extend(
            self.blobs
                .iter()
                .filter(|(_, blob)| blob.version().is_some() && !format.handler().holds_versions)
                .map(|(name, _)| format!("the version of {name}")),
        );
        let mut reordered = self.blobs.iter().filter(|(_, blob)| blob.is_reordered());
        left_out.extend(reordered.next().map(|(name, _)| match reordered.count() {
            0 => format!("the strides of {name}"),
            others => format!("the strides of {name} and of {others} more"),
        }));
        if !format.handler().holds_metadata {
            left_out.extend(self.state.metadata().keys().map(|key| format!("the metadata {key}")));
        }
        left_out
    }
}

/// Writes the blobs' values in order. `before` may write a header ahead of each blob.
pub(super) fn write_values<W: Write + ?Sized>(
    blobs: &[Named<'_>],
    out: &mut W,
    settings: &WriteSettings,
    mut before: impl FnMut(&mut W, usize) -> Result<()>,
) -> Result<()> {
    let nothing = |_: &Span<'_>, _: &[u8], _: &mut _| Ok(());
    flow::stream(blobs, settings.threads, nothing, |span, values, ()| {
        if span.range.start == 0 {
            before(out, span.blob)?;
        }
        out.write_all(values).cannot("write")?;
        progress::advance(settings.progress.as_ref(), values.len())
    })
}
