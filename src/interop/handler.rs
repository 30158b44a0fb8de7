//! What a format's module provides, and the calls that go through it.

use std::io::Write;

use super::detect::Probe;
use super::protobuf::Signature;
use super::{Flat, Format, Imported, Opening};
use crate::base::error::{ErrorKind, Result, ensure, err};
use crate::format::{WriteSettings, is_pblob};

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

/// Our own file is only recognised here. The module `format` reads and writes it.
pub(super) const PBLOB: Handler = Handler {
    holds_plain_values: true,
    ..Handler::new(
        KnownBy::Contents(|probe| is_pblob(probe.input, &probe.head)),
        |_| Err(err!(Unsupported, "a .pblob file cannot be a part of another format's checkpoint")),
        Writing::No,
    )
};

pub(crate) fn read(format: Format, opening: &Opening<'_>) -> Result<Imported> {
    (format.handler().read)(opening).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => error.with_kind(ErrorKind::Damaged),
        _ => error,
    })
}

/// Writes blobs in a foreign format. Returns the template's blobs that kept their values.
pub(crate) fn write(
    format: Format,
    flat: &Flat<'_>,
    template: Option<&Opening<'_>>,
    out: &mut dyn Write,
    settings: &WriteSettings,
) -> Result<Vec<String>> {
    let handler = format.handler();
    ensure!(!settings.compress || handler.compresses, Unsupported, "{format} has no compression");
    match (&handler.write, template) {
        (Writing::Plain(write), _) => write(flat, out, settings).map(|()| Vec::new()),
        (Writing::FromTemplate(write), Some(template)) => write(flat, template, out, settings),
        (Writing::FromTemplate(_), None) => Err(err!(
            InvalidInput,
            "a .{format} also describes its layers, so writing one needs a template"
        )),
        (Writing::No, _) => {
            Err(err!(Unsupported, "parablob reads {format}, but does not write it"))
        }
    }
}
