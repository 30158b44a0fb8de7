//! The ways to write a `SyncedMemory`. They are reached through its `edit` or its `lend`, so no
//! operation can forget the other library whose memory it is.

use std::sync::Arc;

use super::synced::Side;
use super::{CpuViewMut, GpuViewMut, HostBuffer, Intent, Layout, SyncedMemory};
use crate::base::error::{Result, ensure};
use crate::device::Stream;
use crate::types::element::Element;

#[derive(Clone, Copy)]
pub(crate) struct Writes<'m>(pub(super) &'m SyncedMemory);

impl Writes<'_> {
    pub fn write_host<'a, T: Element>(
        &self,
        bytes: usize,
        intent: Intent,
    ) -> Result<CpuViewMut<'a, T>> {
        let (claim, start) = self
            .0
            .claim(bytes, intent, |sides, intent| Ok((Side::Host, sides.use_host(intent)?)))?;
        // SAFETY: the claim is exclusive, and `use_host` made the buffer writable and unshared.
        unsafe { CpuViewMut::new(claim, start, bytes, intent) }
    }

    pub fn write_device<'a, T>(
        &self,
        bytes: usize,
        stream: Option<&Stream>,
        intent: Intent,
    ) -> Result<GpuViewMut<'a, T>> {
        self.0.claim_device(bytes, stream, intent, |_| Ok(())).map(GpuViewMut)
    }

    /// Has `queue` start work that writes all of the first `bytes` bytes at the address that it
    /// is given. If it fails, the old values stay.
    pub fn overwrite_device(
        &self,
        bytes: usize,
        stream: &Stream,
        queue: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        self.0.claim_device::<u8>(bytes, Some(stream), Intent::Overwrite, queue).map(drop)
    }

    pub fn write_private<'a, T: Element>(
        &self,
        layout: &Arc<dyn Layout>,
        intent: Intent,
    ) -> Result<CpuViewMut<'a, T>> {
        let (claim, (start, bytes)) =
            self.0.claim(layout.plain_size(), intent, |sides, intent| {
                Ok((Side::Private, sides.use_private(layout, intent)?))
            })?;
        // SAFETY: the claim is exclusive, and private buffers are never shared.
        unsafe { CpuViewMut::new(claim, start, bytes, intent) }
    }

    pub fn set_host(&self, buffer: HostBuffer) -> Result<()> {
        ensure!(
            buffer.len() == self.0.size(),
            Mismatch,
            "expected {} bytes, found {}",
            self.0.size(),
            buffer.len()
        );
        self.0.admit(Intent::Overwrite)?.sides.set_host(Arc::new(buffer));
        Ok(())
    }
}
