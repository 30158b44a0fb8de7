//! Other people's formats.

mod detect;
mod flat;
mod raw;
mod safetensors;

use std::fmt;
use std::io::Write;
use std::path::Path;
use std::str::FromStr;

pub(crate) use detect::detect;

use crate::error::{Error, Result, err};
use crate::format::WriteSettings;
use crate::state::{ReadSettings, State};
use crate::storage::Input;

macro_rules! formats {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $extensions:expr;)+) => {
        /// A file format. It prints and parses as the name that the command line uses.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Format {
            $($(#[$doc])* #[doc = concat!("Named `", $name, "`.")] $variant,)+
        }

        impl Format {
            /// Every format.
            pub const ALL: &[Format] = &[$(Self::$variant),+];

            /// The name, such as `safetensors`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            const fn extensions(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &$extensions,)+ }
            }
        }
    };
}

formats! {
    /// Our own file.
    Pblob = "pblob", ["pblob"];
    /// A safetensors file, or the `index.json` of a sharded model.
    Safetensors = "safetensors", ["safetensors"];
}

impl Format {
    /// The format that a file's extension suggests. Readers go by the contents instead.
    pub fn from_extension(path: impl AsRef<Path>) -> Option<Self> {
        let extension = path.as_ref().extension()?;
        Self::ALL.iter().copied().find(|format| {
            format.extensions().iter().any(|known| extension.eq_ignore_ascii_case(known))
        })
    }

    /// Whether the format holds numbers, strings and other plain values, and not only blobs.
    pub fn holds_plain_values(self) -> bool {
        self == Self::Pblob
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_named = |format: &Self| {
            format
                .extensions()
                .iter()
                .chain([&format.name()])
                .any(|known| name.eq_ignore_ascii_case(known))
        };
        Self::ALL.iter().copied().find(is_named).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|format| format.name()).collect();
            err!(InvalidInput, "unknown format \"{name}\"; the formats are {}", names.join(", "))
        })
    }
}

/// What a reader is given.
pub(crate) struct Opening<'a> {
    pub input: &'a Input,
    pub settings: &'a ReadSettings,
    /// Opens a file that this one names, if the name stays inside this one's folder.
    pub open_sibling: &'a dyn Fn(&str) -> Result<Input>,
}

/// What a reader gives.
#[derive(Default)]
pub(crate) struct Imported {
    pub state: State,
    /// Things that the user should know, which did not stop the reading.
    pub warnings: Vec<String>,
    pub has_checksums: bool,
}

pub(crate) fn read(format: Format, opening: &Opening<'_>) -> Result<Imported> {
    match format {
        Format::Pblob => unreachable!("our own format is not an import"),
        Format::Safetensors => safetensors::read(opening),
    }
}

/// Writes a state in a foreign format. Returns what that format could not hold.
pub(crate) fn write(
    format: Format,
    state: &State,
    out: &mut dyn Write,
    settings: &WriteSettings,
) -> Result<Vec<String>> {
    let flat = flat::Flat::new(state, settings)?;
    match format {
        Format::Pblob => unreachable!("our own format is not an export"),
        Format::Safetensors => safetensors::write(&flat.blobs, state.metadata(), out, settings)?,
    }
    Ok(flat.left_out(format))
}
