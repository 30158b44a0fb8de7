//! The state machine: which copies of the values exist, and which are current.
//!
//! A copy is marked current only after the work that fills it has succeeded, and only stale
//! copies are ever filled. So a failure leaves the last good copy current, and a reader of a
//! current copy is never disturbed.

use std::ptr::NonNull;
use std::sync::Arc;

use super::{BufferPool, HostBuffer, Layout};
use crate::base::copy::{copy_bytes, copy_bytes_on};
use crate::base::cores;
use crate::base::error::{Result, ensure};
use crate::device::{DeviceBuffer, Stream};

/// Where the current values of a blob are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Head {
    /// Nowhere yet: they are all zero, and nothing is allocated.
    Uninitialized,
    /// On the host only.
    AtCpu,
    /// On the GPU, and not on the host.
    AtGpu,
    /// On the host and on the GPU.
    Synced,
    /// In a private [`Layout`] only.
    AtPrivate,
    /// In a private [`Layout`] and, plain, on the host.
    SyncedPrivate,
}

/// What a view is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Intent {
    Read,
    Modify,
    /// The old values will not be read, so they need not be fetched.
    Overwrite,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Current {
    host: bool,
    device: bool,
    private: bool,
}

const NOWHERE: Current = Current { host: false, device: false, private: false };

/// The caller holds a claim that fits each call's intent: see `SyncedMemory`.
#[derive(Default)]
pub(super) struct Sides {
    size: usize,
    current: Current,
    /// Shared with snapshots, and replaced before a write for as long as one holds it.
    host: Option<Arc<HostBuffer>>,
    pub device: Option<DeviceBuffer>,
    private: Option<(Arc<dyn Layout>, HostBuffer)>,
    /// The stream that the user chose.
    pub stream: Option<Stream>,
    /// The stream of a device buffer that is gone, so that the next goes to the same GPU.
    former_stream: Option<Stream>,
    pub device_views: usize,
    pub private_views: usize,
}

impl Sides {
    pub fn new(size: usize) -> Self {
        Self { size, ..Self::default() }
    }

    pub fn head(&self) -> Head {
        match self.current {
            Current { host: true, device: true, .. } => Head::Synced,
            Current { device: true, .. } => Head::AtGpu,
            Current { host: true, private: true, .. } => Head::SyncedPrivate,
            Current { private: true, .. } => Head::AtPrivate,
            Current { host: true, .. } => Head::AtCpu,
            _ => Head::Uninitialized,
        }
    }

    pub fn chosen_stream(&self) -> Option<Stream> {
        let used = self.device.as_ref().map(DeviceBuffer::stream).or(self.former_stream.as_ref());
        self.stream.as_ref().or(used).cloned()
    }

    /// Takes the GPU and the stream of memory that this replaces.
    pub fn follow(&mut self, old: &Self) {
        (self.stream, self.former_stream) = (old.stream.clone(), old.chosen_stream());
    }

    pub fn own_stream(&self) -> Result<Stream> {
        self.chosen_stream().map_or_else(|| Stream::shared(0), Ok)
    }

    pub fn layout(&self) -> Option<Arc<dyn Layout>> {
        self.private.as_ref().map(|(layout, _)| layout.clone())
    }

    pub fn set_host(&mut self, buffer: Arc<HostBuffer>) {
        assert_eq!(buffer.len(), self.size);
        match self.host.as_mut().and_then(Arc::get_mut).filter(|host| host.is_foreign()) {
            Some(foreign) => copy_bytes(foreign.bytes_mut(), buffer.bytes()),
            None => self.host = Some(buffer),
        }
        self.current = Current { host: true, ..NOWHERE };
    }

    pub fn set_device(&mut self, buffer: DeviceBuffer) {
        self.device = Some(buffer);
        self.current = Current { device: true, ..NOWHERE };
    }

    pub fn host_is_foreign(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.is_foreign())
    }

    pub fn device_is_foreign(&self) -> bool {
        self.device.as_ref().is_some_and(DeviceBuffer::is_foreign)
    }

    pub fn foreign_address(&self) -> Option<usize> {
        let host = self.host.as_ref().filter(|host| host.is_foreign());
        let device = self.device.as_ref().filter(|device| device.is_foreign());
        host.map(|host| host.start().addr().get())
            .or(device.map(|device| device.address() as usize))
    }

    pub fn take_host(&mut self) -> Option<Arc<HostBuffer>> {
        self.host.take()
    }

    /// Makes the host buffer one that nobody else holds and that may be written.
    fn own_host(
        host: &mut Option<Arc<HostBuffer>>,
        size: usize,
        keep_values: bool,
    ) -> Result<&mut [u8]> {
        let buffer = match host {
            Some(buffer) => buffer,
            None => host.insert(Arc::new(HostBuffer::zeroed(size)?)),
        };
        if !buffer.is_writable() || Arc::get_mut(buffer).is_none() {
            let mut replacement = buffer.replacement()?;
            if keep_values {
                copy_bytes_on(cores::half_the_cores(), replacement.bytes_mut(), buffer.bytes());
            }
            *buffer = Arc::new(replacement);
        }
        Ok(Arc::get_mut(buffer).expect("nobody else holds it").bytes_mut())
    }

    fn refresh_host(&mut self) -> Result<&Arc<HostBuffer>> {
        if !self.current.host {
            match (&self.device, &self.private) {
                (Some(device), _) if self.current.device => device
                    .download(device.stream(), Self::own_host(&mut self.host, self.size, false)?)?,
                (_, Some((layout, private))) if self.current.private => {
                    let covered = layout.plain_size();
                    let plain = Self::own_host(&mut self.host, self.size, covered < self.size)?;
                    layout.unpack(private.bytes(), &mut plain[..covered]);
                }
                _ => self.host = Some(Arc::new(HostBuffer::zeroed(self.size)?)),
            }
            self.current.host = true;
        }
        Ok(self.host.as_ref().expect("a current side exists"))
    }

    pub fn use_host(&mut self, intent: Intent) -> Result<NonNull<u8>> {
        if intent != Intent::Overwrite {
            self.refresh_host()?;
        }
        if intent != Intent::Read {
            Self::own_host(&mut self.host, self.size, intent == Intent::Modify)?;
            self.current = Current { host: true, ..NOWHERE };
        }
        Ok(self.refresh_host()?.start())
    }

    /// Makes sure of a buffer on the stream's GPU, whose earlier prefetch is known to have worked.
    fn device_buffer(&mut self, stream: &Stream) -> Result<&mut DeviceBuffer> {
        if self.device.as_ref().is_some_and(|device| device.stream().context() != stream.context())
        {
            self.release_device()?;
        }
        let device = match &mut self.device {
            Some(device) => device,
            empty => empty.insert(DeviceBuffer::zeroed(stream, self.size)?),
        };
        device.confirm().inspect_err(|_| self.current.device = false).map(|()| device)
    }

    pub fn reserve(&mut self, on_device: bool) -> Result<()> {
        match on_device {
            true => self.device_buffer(&self.own_stream()?).map(drop),
            false => Self::own_host(&mut self.host, self.size, true).map(drop),
        }
    }

    /// The values to upload, if the device's are stale and not simply zero.
    fn upload_source(&mut self, stream: &Stream) -> Result<Option<Arc<HostBuffer>>> {
        self.device_buffer(stream)?;
        let is_stale = !self.current.device && self.current != NOWHERE;
        Ok(if is_stale { Some(self.refresh_host()?.clone()) } else { None })
    }

    pub fn prefetch(&mut self, stream: &Stream) -> Result<()> {
        let is_there = self
            .device
            .as_ref()
            .is_some_and(|device| device.stream().context() == stream.context());
        if !(is_there && self.current.device) {
            if let Some(host) = self.upload_source(stream)? {
                self.device_buffer(stream)?.start_upload(stream, host.bytes())?;
            }
            self.current.device = true;
        }
        Ok(())
    }

    /// `start` may queue work on the address. If that fails, no other side has been given up.
    pub fn use_device(
        &mut self,
        stream: &Stream,
        intent: Intent,
        start: impl FnOnce(u64) -> Result<()>,
    ) -> Result<u64> {
        let host = if intent == Intent::Overwrite { None } else { self.upload_source(stream)? };
        let device = self.device_buffer(stream)?;
        if let Some(host) = host {
            device.upload(stream, host.bytes())?;
        }
        device.begin_use(stream, intent != Intent::Read)?;
        let address = device.address();
        start(address)?;
        self.current =
            Current { device: true, ..if intent == Intent::Read { self.current } else { NOWHERE } };
        Ok(address)
    }

    pub fn use_private(
        &mut self,
        layout: &Arc<dyn Layout>,
        intent: Intent,
    ) -> Result<(NonNull<u8>, usize)> {
        let covered = layout.plain_size();
        assert!(covered <= self.size);
        let same = self.private.as_ref().is_some_and(|(held, _)| layout.same_as(&**held));
        ensure!(
            same || self.private_views == 0,
            Busy,
            "the blob has a view in another private layout"
        );
        if covered < self.size && !(same && self.head() == Head::AtPrivate) {
            // The capacity past the blob's end has its values only on the host from here on.
            self.refresh_host()?;
        }
        if !same {
            let mut buffer = HostBuffer::zeroed(layout.size())?;
            let repacked = intent != Intent::Overwrite
                && self.current.private
                && self.private.as_ref().is_some_and(|(held, old)| {
                    held.plain_size() == covered
                        && layout.repack(&**held, old.bytes(), buffer.bytes_mut())
                });
            if !repacked && intent != Intent::Overwrite {
                self.refresh_host()?;
            }
            self.private = Some((layout.clone(), buffer));
            self.current.private = repacked;
        }
        let host = if intent != Intent::Overwrite && !self.current.private {
            Some(self.refresh_host()?.clone())
        } else {
            None
        };
        let (layout, buffer) = self.private.as_mut().expect("it was just set");
        if let Some(host) = host {
            layout.pack(&host.bytes()[..covered], buffer.bytes_mut());
        }
        self.current = Current {
            private: true,
            ..if intent == Intent::Read { self.current } else { NOWHERE }
        };
        Ok((buffer.start(), buffer.len()))
    }

    pub fn release_device(&mut self) -> Result<()> {
        ensure!(self.device_views == 0, Busy, "the blob has a view on its GPU");
        ensure!(
            !self.device_is_foreign(),
            Unsupported,
            "another library's GPU memory cannot be moved or freed"
        );
        if self.current.device {
            self.refresh_host()?;
        }
        if let Some(device) = self.device.take() {
            self.former_stream = Some(device.stream().clone());
        }
        self.current.device = false;
        Ok(())
    }

    pub fn release_host(&mut self) -> Result<()> {
        ensure!(
            !self.host_is_foreign(),
            Unsupported,
            "another library's host memory cannot be freed"
        );
        if self.current != NOWHERE {
            self.use_device(&self.own_stream()?, Intent::Read, |_| Ok(()))?;
            (self.host, self.private) = (None, None);
            self.current = Current { device: true, ..NOWHERE };
        }
        Ok(())
    }

    /// The current values in a host buffer that nobody will write, or `None` if all are zero.
    pub fn snapshot(&mut self, pool: Option<&Arc<BufferPool>>) -> Result<Option<Arc<HostBuffer>>> {
        let size = self.size;
        let spare = || pool.map_or_else(|| HostBuffer::zeroed(size), |pool| pool.take(size));
        let buffer = match (self.head(), &self.device) {
            (Head::Uninitialized, _) => return Ok(None),
            (Head::AtGpu, Some(device)) => {
                let mut staged = spare()?;
                device.download(&device.stream().side(), staged.bytes_mut())?;
                Arc::new(staged)
            }
            _ if self.host_is_foreign() => {
                let mut staged = spare()?;
                copy_bytes(staged.bytes_mut(), self.refresh_host()?.bytes());
                Arc::new(staged)
            }
            _ => self.refresh_host()?.clone(),
        };
        pool.inspect(|pool| buffer.set_home(pool));
        Ok(Some(buffer))
    }
}
