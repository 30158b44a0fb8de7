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
//! | draw random numbers, borrow temp space | [`ResourceManager`] |
//! | run a graph of operators | [`exec`] |
//! | use a GPU or an engine's own layout | [`Blob::gpu_data`], [`Stream`], [`Layout`] |
//! | build tools | [`SaveOptions::export`], [`diff`], [`Checkpoint::verify`], [`LazyBlob`] |

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("parablob needs a 64-bit, little-endian target");

mod blob;
mod checkpoint;
mod codec;
mod device;
mod dtype;
mod element;
mod error;
pub mod exec;
mod format;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hash;
mod interop;
mod limits;
mod memory;
mod numbers;
mod parallel;
mod philox;
mod progress;
mod resource;
mod shape;
mod simd;
mod state;
mod storage;
mod store;
mod tools;
mod wire;

pub use half::{bf16, f16};

pub use blob::{AnyBlob, Blob, BlobProto};
pub use checkpoint::{Checkpoint, Verification};
pub use device::{Context, GpuInfo, Stream, gpus};
pub use dtype::DType;
pub use element::{Complex, Contents, Element, Float, Real, Untyped};
pub use error::{Error, ErrorKind, Result, escape};
pub use interop::Format;
pub use limits::Limits;
pub use memory::{
    ChannelLayout, CpuView, CpuViewMut, GpuView, GpuViewMut, Head, Layout, SyncedMemory,
};
pub use progress::Progress;
#[cfg(feature = "cudnn")]
pub use resource::CudnnDropout;
pub use resource::{
    CpuSpace, Dropout, GpuSpace, ParallelRandom, Philox, Random, RandomStreams, Request, Resource,
    ResourceManager, TempSpace, TempStats,
};
pub use state::{FromValue, Int, Key, LazyBlob, LoadReport, Map, State, Target, Value};
pub use store::{
    Goal, NewStep, PendingSave, PruneReport, Resumed, Retention, Saved, Step, Store, StoreOptions,
    StoreVerification,
};
pub use tools::{
    Change, Difference, ExportReport, FileSink, OpenOptions, Overflows, SaveOptions, Stats, Writer,
    diff, load, open, open_mapped, save,
};
