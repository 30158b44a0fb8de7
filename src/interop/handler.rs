//! What a format's module provides, and the calls that go through it.

use std::borrow::Cow;
use std::io::Write;

use super::detect::Probe;
use super::protobuf::Signature;
use super::{Flat, Format, Imported, Opening, Output, safetensors};
use crate::base::error::{ErrorKind, Result, ensure, err};
use crate::format::{Encoder, WriteSettings, check_limits, is_pblob};
use crate::state::State;

pub(super) struct Handler {
    pub known_by: KnownBy,
    /// For a format that is a folder: the file to start from, if these are the names in one.
    pub in_folder: fn(&[String]) -> Option<&String>,
    pub read: fn(&Opening<'_>) -> Result<Imported>,
    pub write: Writing,
    pub compresses: bool,
    pub holds_plain_values: bool,
    pub holds_versions: bool,
    pub holds_metadata: bool,
}

pub(super) enum KnownBy {
    /// Its first bytes, or the names in its archive. The first such format in the table wins.
    Contents(fn(&Probe<'_>) -> Result<bool>),
    /// The fields of its protobuf message, which has no magic.
    Fields(Signature),
    /// Only the folder that its files lie in.
    Folder,
}

pub(super) enum Writing {
    No,
    /// It keeps the whole tree, so that we read back what was saved.
    AnyState(fn(&State, &mut Output<'_>, &WriteSettings) -> Result<()>),
    Plain(fn(&Flat<'_>, &mut dyn Write, &WriteSettings) -> Result<()>),
    FromTemplate(TemplateWriter),
}

/// Returns the template's blobs that kept their values.
type TemplateWriter =
    fn(&Flat<'_>, &Opening<'_>, &mut dyn Write, &WriteSettings) -> Result<Vec<String>>;

impl Handler {
    /// A format that holds blobs and nothing else.
    pub const fn new(
        known_by: KnownBy,
        read: fn(&Opening<'_>) -> Result<Imported>,
        write: Writing,
    ) -> Self {
        Self {
            known_by,
            in_folder: |_| None,
            read,
            write,
            compresses: false,
            holds_plain_values: false,
            holds_versions: false,
            holds_metadata: false,
        }
    }

    /// A format that holds plain values too, and is only read.
    pub const fn of_trees(known_by: KnownBy, read: fn(&Opening<'_>) -> Result<Imported>) -> Self {
        Self { holds_plain_values: true, ..Self::new(known_by, read, Writing::No) }
    }
}

/// The module `format` reads and writes our own file.
pub(super) const PBLOB: Handler = Handler {
    compresses: true,
    holds_plain_values: true,
    ..Handler::new(
        KnownBy::Contents(|probe| is_pblob(probe.input, &probe.head)),
        |_| Err(err!(Unsupported, "a .pblob file cannot be a part of another format's checkpoint")),
        Writing::AnyState(write_pblob),
    )
};

fn write_pblob(state: &State, out: &mut Output<'_>, settings: &WriteSettings) -> Result<()> {
    let encoder = Encoder::new(out, settings)?.handing_over(|out, block| out.write_block(block));
    encoder.write_state(state, None).map(drop)
}

pub(crate) fn read(format: Format, opening: &Opening<'_>) -> Result<Imported> {
    (format.handler().read)(opening).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => error.with_kind(ErrorKind::Damaged),
        _ => error,
    })
}

/// What an export in this format holds of a state, and the names of what it leaves out. People
/// publish what they export, so that is only what the format itself has a place for.
pub(crate) fn for_export<'a>(
    format: Format,
    state: &'a State,
    settings: &WriteSettings,
) -> Result<(Cow<'a, State>, Vec<String>)> {
    check_limits(state, &settings.limits)?;
    Ok(match format {
        Format::Pblob => (Cow::Borrowed(state), Vec::new()),
        // An optimizer beside the weights would be in the way of `load_state_dict`.
        Format::Pytorch => (state.without_companions(), state.companion_names()),
        Format::Safetensors => {
            let flat = Flat::new(state, settings)?;
            (Cow::Owned(safetensors::flattened(&flat)?), flat.left_out(format))
        }
        _ => (Cow::Borrowed(state), Flat::new(state, settings)?.left_out(format)),
    })
}

/// Writes as much as the format can hold of a state that is within the limits. Returns the
/// template's blobs that kept their values.
pub(crate) fn write(
    format: Format,
    state: &State,
    template: Option<&Opening<'_>>,
    out: &mut Output<'_>,
    settings: &WriteSettings,
) -> Result<Vec<String>> {
    let handler = format.handler();
    ensure!(!settings.compress || handler.compresses, Unsupported, "{format} has no compression");
    match (&handler.write, template) {
        (Writing::AnyState(write), _) => write(state, out, settings).map(|()| Vec::new()),
        (Writing::Plain(write), _) => {
            write(&Flat::new(state, settings)?, out, settings).map(|()| Vec::new())
        }
        (Writing::FromTemplate(write), Some(template)) => {
            write(&Flat::new(state, settings)?, template, out, settings)
        }
        (Writing::FromTemplate(_), None) => Err(err!(
            InvalidInput,
            "a .{format} also describes its layers, so writing one needs a template"
        )),
        (Writing::No, _) => {
            Err(err!(Unsupported, "parablob reads {format}, but does not write it"))
        }
    }
}
