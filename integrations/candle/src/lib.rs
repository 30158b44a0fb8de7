#![doc = include_str!("../README.md")]

mod adamw;
mod builder;
mod tensor;
mod variables;

pub use adamw::AdamW;
pub use builder::var_builder;
pub use tensor::{blob_of, tensor_of};
pub use variables::{load, load_into, load_matching, save, state_of};
