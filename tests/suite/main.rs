//! Tests of the public interface. They are one program, because linking is most of a test's cost.

mod attached;
mod blobs;
mod borrowed;
mod builders;
mod cli;
mod codecs;
mod convert;
#[cfg(target_os = "linux")]
mod costs;
mod damage;
mod edits;
mod executor;
mod executor_modes;
mod files;
mod fixtures;
mod folder_runs;
mod following;
mod foreign;
mod limits;
mod mirrors;
mod model_folders;
mod modules;
mod outputs;
mod plans;
mod proto;
mod resources;
mod run_folders;
#[cfg(feature = "remote")]
mod s3;
mod safetensors;
mod samples;
mod saving;
mod seals;
mod seeds;
#[cfg(feature = "serde")]
mod serde_types;
mod states;
mod stock_files;
mod store;
mod store_copies;
mod store_damage;
mod store_parts;
mod support;
mod traps;
