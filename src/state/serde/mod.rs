//! States to and from any type that serde knows.

pub mod as_blob;
mod de;
mod handoff;
mod ser;

use std::fmt::{self, Display};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::State;
use crate::base::error::{Error, Result, err};

/// # serde
///
/// | Rust | In the state |
/// |---|---|
/// | a struct, a map | a map; keys may be strings, numbers, unit variants and tuples of those |
/// | a sequence, a tuple | a list |
/// | `None`, `()` | null |
/// | a unit variant | its name |
/// | any other variant | a map from its name to its contents |
/// | a [`Blob`](crate::Blob), a [`LazyBlob`](crate::LazyBlob), a `Vec` with [`as_blob`](crate::as_blob) | a blob |
/// | a [`Value`](crate::Value) | itself |
///
/// Errors have the flat name of the value concerned.
impl State {
    /// The state of any serializable value. Its blobs are not copied: the state
    /// [follows](crate::Blob#blobs-stay-attached) them. What cannot be held, such as a struct as a
    /// key, is [`Unsupported`](crate::ErrorKind::Unsupported).
    ///
    /// ```
    /// use parablob::{Blob, State};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("run.pblob");
    ///
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// struct Run {
    ///     weight: Blob<f32>,
    ///     #[serde(with = "parablob::as_blob")]
    ///     moment: Vec<f32>,
    ///     epoch: u32,
    /// }
    ///
    /// let run = Run { weight: Blob::zeros([4, 4])?, moment: vec![0.5; 16], epoch: 3 };
    /// parablob::save(&State::from_serde(&run)?, &path)?;
    /// let run: Run = parablob::open(&path)?.deserialize()?;
    /// # assert_eq!((run.epoch, run.moment[15]), (3, 0.5));
    /// # Ok::<(), parablob::Error>(())
    /// ```
    pub fn from_serde<T: Serialize + ?Sized>(value: &T) -> Result<Self> {
        handoff::during(|| value.serialize(ser::Serializer)).map(Self::from_root)
    }

    /// Builds a value from the state, reading only the blobs that it has fields for. Tied blobs come
    /// back as aliases, and so does one that is in memory.
    ///
    /// A field that the state lacks is [`Missing`](crate::ErrorKind::Missing), and a value of another
    /// kind is [`Mismatch`](crate::ErrorKind::Mismatch). Otherwise it fails as
    /// [reading](crate::ErrorKind#reading) does.
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        handoff::during(|| T::deserialize(de::Deserializer(&self.root)))
    }
}

/// Our error, as serde needs it. It gains its flat name on the way out of the tree.
#[derive(Debug)]
struct Failure(Error);

impl Failure {
    fn under(self, part: impl Display) -> Self {
        let name = self.0.blob().map_or_else(|| part.to_string(), |rest| format!("{part}.{rest}"));
        Self(self.0.in_blob(&name))
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Failure {}

impl serde::ser::Error for Failure {
    fn custom<T: Display>(message: T) -> Self {
        Self(err!(Unsupported, "{message}"))
    }
}

impl serde::de::Error for Failure {
    fn custom<T: Display>(message: T) -> Self {
        Self(err!(Mismatch, "{message}"))
    }

    fn missing_field(field: &'static str) -> Self {
        Self(err!(Missing, "there is no such name")).under(field)
    }
}
