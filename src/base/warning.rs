//! What the user should know that did not stop the work.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;

use super::error::{escape, print_unheard};

/// What a [`Warning`] is about, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WarningKind {
    /// The source holds something that is not in the state.
    NotRead,
    /// A pickle names a class that was not run. The [subject](Warning::subject) is its name.
    UnknownClass,
    /// The source's values cannot be checked, though its format may lead one to think so.
    Unverified,
    /// The format that was written cannot hold part of the state.
    LeftOut,
    /// A file is not in the format that its extension names.
    Misnamed,
    /// A cast changed values by more than rounding, or left a blob's type alone.
    Cast,
    /// A damaged root or step was passed over.
    Damage,
    /// A store's folder does not agree with its list of steps.
    Unlisted,
    /// Steps or files were kept that the retention rules would have dropped.
    NotPruned,
    /// A run has gone back to an earlier step.
    Branch,
    /// Part of a run's state is not restored, so it does not go on exactly as it would have.
    NotRestored,
    /// A save that could have been in the background has to be waited for.
    Wait,
    /// A faster way could not be taken. The result is the same.
    Slow,
}

/// Something that you should know, and that did not stop the work.
///
/// It dereferences to its text, which is one line that is safe to print.
#[derive(Clone)]
pub struct Warning {
    kind: WarningKind,
    text: String,
    subject: Option<String>,
}

impl Warning {
    /// Makes a warning. Control characters in `text` are escaped.
    pub fn new(kind: WarningKind, text: impl fmt::Display) -> Self {
        Self { kind, text: escape(&text.to_string()).to_string(), subject: None }
    }

    /// What it is about.
    pub fn kind(&self) -> WarningKind {
        self.kind
    }

    /// The name that it concerns, for the kinds that say that they have one.
    pub fn subject(&self) -> Option<&str> {
        self.subject.as_deref()
    }

    pub(crate) fn about(self, subject: &str) -> Self {
        Self { subject: Some(subject.to_owned()), ..self }
    }

    /// The same warning with words before its text, such as the name of a file.
    pub(crate) fn context(&self, words: impl fmt::Display) -> Self {
        Self { subject: self.subject.clone(), ..Self::new(self.kind, format!("{words}: {self}")) }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl Deref for Warning {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

// `Borrow` lets a slice of warnings be joined, and obliges equality and the hash to be the text's.
impl Borrow<str> for Warning {
    fn borrow(&self) -> &str {
        self
    }
}

impl PartialEq for Warning {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Warning {}

impl Hash for Warning {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

/// For warnings that no call is left to return.
pub(crate) fn print_warnings(warnings: impl IntoIterator<Item = Warning>) {
    for warning in warnings {
        print_unheard(format_args!("warning: {warning}"));
    }
}

macro_rules! warning {
    ($kind:ident, $($message:tt)+) => {
        $crate::base::warning::Warning::new(
            $crate::base::warning::WarningKind::$kind,
            format!($($message)+),
        )
    };
}

pub(crate) use warning;
