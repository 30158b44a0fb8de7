//! Bytes that may live on the host, on a GPU or in a private layout, and move only when needed.

mod arena;
mod channels;
mod host;
mod landing;
mod layout;
mod new_pages;
mod pool;
mod room;
mod sides;
mod synced;
mod transpose;
mod view;
mod writes;

pub(crate) use arena::Arena;
pub use channels::ChannelLayout;
pub(crate) use host::{HostBuffer, resize_buffer};
pub(crate) use landing::Landing;
pub use layout::Layout;
pub(crate) use new_pages::NewPages;
pub(crate) use pool::{BufferPool, new_buffers};
#[cfg(test)]
pub(crate) use room::ROOM_IN_A_TEST;
pub(crate) use room::host_room;
pub use sides::Head;
pub(crate) use sides::Intent;
pub use synced::SyncedMemory;
pub use view::{CpuView, CpuViewMut, GpuView, GpuViewMut};
pub(crate) use writes::Writes;
