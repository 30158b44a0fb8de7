//! Bytes that may live on the host, on a GPU or in a private layout, and move only when needed.

mod channels;
mod host;
mod layout;
mod pool;
mod sides;
mod synced;
mod transpose;
mod view;
mod writes;

pub use channels::ChannelLayout;
pub(crate) use host::{Arena, HostBuffer, resize_buffer};
pub use layout::Layout;
pub(crate) use pool::BufferPool;
pub use sides::Head;
pub(crate) use sides::Intent;
pub use synced::SyncedMemory;
pub use view::{CpuView, CpuViewMut, GpuView, GpuViewMut};
pub(crate) use writes::Writes;
