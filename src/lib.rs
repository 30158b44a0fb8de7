//! Model parameters: blobs that sync lazily between CPU and GPU, and checkpoints that are fast,
//! verified and safe from a power cut.
//!
//! ```
//! use parablob::{Blob, State};
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("model.pblob");
//!
//! let mut weight = Blob::<f32>::zeros([784, 256])?;
//! weight.mutable_cpu_data()?.fill(0.25);
//!
//! let mut state = State::new();
//! state.insert("fc.weight", &weight)?; // copies nothing
//! state.insert("epoch", 3)?;
//! parablob::save(&state, &path)?; // atomic and durable
//!
//! let file = parablob::open(&path)?; // reads the index only
//! assert_eq!(file.get::<u32>("epoch")?, 3);
//! file.load_into([("fc.weight", &mut weight)])?; // verified
//! # Ok::<(), parablob::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | hold values | [`Blob`], [`AnyBlob`], [`SyncedMemory`] |
//! | exchange one blob with SINGA | [`BlobProto`] |
//! | save and load | [`State`], [`save`], [`open`], [`Writer`] |
//! | keep a run's steps | [`Store`], [`Retention`] |
//! | follow, mirror, average or examine a run | [`Store::follow`], [`Store::copy_to`], [`Series`] |
//! | draw random numbers, borrow temp space | [`ResourceManager`] |
//! | run a graph of operators | [`exec`] |
//! | use a GPU or an engine's own layout | [`Blob::gpu_data`], [`Stream`], [`Layout`] |
//! | build tools | [`SaveOptions::export`], [`diff`], [`Checkpoint::verify`], [`LazyBlob`] |

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("parablob needs a 64-bit, little-endian target");

mod backend;
mod base;
mod blob;
mod checkpoint;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod codec;
mod device;
pub mod exec;
mod flow;
mod format;
#[cfg(fuzzing)]
pub mod fuzzing;
mod interop;
mod locate;
mod memory;
mod philox;
mod resource;
mod runs;
mod saving;
mod state;
mod store;
#[cfg(feature = "testing")]
pub mod testing;
mod tools;
mod types;

pub use half::{bf16, f16};

pub use backend::is_address;
pub use base::error::{Error, ErrorKind, Result, escape};
pub use base::limits::Limits;
pub use base::progress::Progress;
pub use base::warning::{Warning, WarningKind};
#[cfg(feature = "cudarc")]
pub use blob::cudarc::{CudaSliceMut, CudaSliceRef};
pub use blob::{AnyBlob, Blob, BlobProto};
pub use checkpoint::{Checkpoint, Verification};
pub use device::{Context, GpuInfo, Stream, gpus};
pub use flow::{LazyBlob, Lender, Overflows, Staging, lend};
pub use interop::Format;
pub use locate::{
    ExportReport, FileSink, OpenOptions, PendingFile, SaveOptions, Writer, load, open, open_mapped,
    save,
};
pub use memory::{
    ChannelLayout, CpuView, CpuViewMut, GpuView, GpuViewMut, Head, Layout, SyncedMemory,
};
#[cfg(feature = "cudnn")]
pub use resource::CudnnDropout;
pub use resource::{
    CpuSpace, Dropout, GpuSpace, ParallelRandom, Philox, Random, RandomStreams, Request, Resource,
    ResourceManager, TempSpace, TempStats,
};
pub use runs::FolderRun;
#[cfg(feature = "serde")]
pub use state::serde::as_blob;
pub use state::{FromValue, Int, Key, LoadPlan, LoadReport, Map, Part, State, Target, Value};
pub use store::{
    CopyReport, Follower, Goal, NewStep, PendingSave, PruneReport, Repair, RepairReport, Resumed,
    Retention, Saved, Step, StepName, Store, StoreOptions, StoreVerification,
};
pub use tools::{Averaging, Change, Difference, Gain, Health, Jump, Series, Stats, diff};
pub use types::dtype::DType;
pub use types::element::{Complex, Contents, Element, Float, Real, Untyped};
