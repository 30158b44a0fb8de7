//! What an operator is given.

use super::OutputRequest;
use crate::base::error::{Result, ensure, err};
use crate::blob::{AnyBlob, Blob, expect_dtype};
use crate::device::{Context, Stream};
use crate::memory::{CpuView, CpuViewMut, GpuView, GpuViewMut, Intent};
use crate::resource::Resource;
use crate::types::element::{Contents, Element};

/// One node's inputs, outputs, context and resources.
///
/// An index that the node lacks is [`InvalidInput`](crate::ErrorKind::InvalidInput), and another
/// element type is [`Mismatch`](crate::ErrorKind::Mismatch). Views can fail
/// [as any do](crate::ErrorKind#views).
#[derive(Debug)]
#[doc(alias = "OpContext")]
pub struct Call {
    pub(super) inputs: Vec<AnyBlob>,
    pub(super) outputs: Vec<(AnyBlob, OutputRequest)>,
    pub(super) resources: Vec<Resource>,
    pub(super) stream: Option<Stream>,
    /// The positions of the inputs that the operator writes.
    pub(super) written: Vec<usize>,
    pub(super) is_train: bool,
}

fn nth<'a, T>(items: &'a [T], index: usize, what: &str) -> Result<&'a T> {
    items.get(index).ok_or_else(|| {
        err!(InvalidInput, "there is no {what} {index}: the node has {}", items.len())
    })
}

impl Call {
    /// Where the node runs.
    pub fn context(&self) -> Context {
        self.stream.as_ref().map_or(Context::Cpu, Stream::context)
    }

    /// Whether the run is for training: see [`Executor::set_train`](super::Executor::set_train).
    pub fn is_train(&self) -> bool {
        self.is_train
    }

    /// The stream of a node on a GPU.
    pub fn stream(&self) -> Result<&Stream> {
        self.stream.as_ref().ok_or_else(|| err!(Mismatch, "this node runs on the CPU"))
    }

    /// The answer to one of [`Operator::resources`](super::Operator::resources).
    pub fn resource(&self, index: usize) -> Result<&Resource> {
        nth(&self.resources, index, "resource")
    }

    /// An input, for its shape or a view in a private layout. It must not be written.
    pub fn input(&self, index: usize) -> Result<&AnyBlob> {
        nth(&self.inputs, index, "input")
    }

    /// An alias of an input that the operator [writes](super::Operator::writes_input).
    pub fn mutable_input<T: Contents>(&self, index: usize) -> Result<Blob<T>> {
        ensure!(
            self.written.contains(&index),
            InvalidInput,
            "the operator does not say that it writes input {index}"
        );
        self.input(index)?.alias_as()
    }

    /// An alias of an output, to hand to whatever fills blobs. [`Untyped`](crate::Untyped) suits
    /// an output of any type.
    pub fn output<T: Contents>(&self, index: usize) -> Result<Blob<T>> {
        nth(&self.outputs, index, "output")?.0.alias_as()
    }

    /// What to do with an output. One that does not exist is not wanted.
    pub fn request(&self, index: usize) -> OutputRequest {
        self.outputs.get(index).map_or(OutputRequest::Null, |(_, request)| *request)
    }

    /// Reads an input on the host.
    pub fn cpu_input<T: Element>(&self, index: usize) -> Result<CpuView<'_, T>> {
        let blob = self.typed_input::<T>(index)?;
        blob.raw.memory.read_host(blob.size())
    }

    /// Writes an output on the host. Its old values are fetched only if the request needs them.
    pub fn cpu_output<T: Element>(&self, index: usize) -> Result<CpuViewMut<'_, T>> {
        let (blob, intent) = self.typed_output::<T>(index)?;
        blob.raw.memory.lend().write_host(blob.size(), intent)
    }

    /// Reads an input on the node's stream.
    pub fn gpu_input<T: Element>(&self, index: usize) -> Result<GpuView<'_, T>> {
        let blob = self.typed_input::<T>(index)?;
        blob.raw.memory.read_device(blob.size(), Some(self.stream()?))
    }

    /// Writes an output on the node's stream.
    pub fn gpu_output<T: Element>(&self, index: usize) -> Result<GpuViewMut<'_, T>> {
        let (blob, intent) = self.typed_output::<T>(index)?;
        blob.raw.memory.lend().write_device(blob.size(), Some(self.stream()?), intent)
    }

    fn typed_input<T: Element>(&self, index: usize) -> Result<&AnyBlob> {
        let blob = self.input(index)?;
        expect_dtype(T::DTYPE, blob.dtype()).map(|()| blob)
    }

    fn typed_output<T: Element>(&self, index: usize) -> Result<(&AnyBlob, Intent)> {
        let (blob, request) = nth(&self.outputs, index, "output")?;
        let keeps_values = matches!(request, OutputRequest::InPlace | OutputRequest::AddTo);
        expect_dtype(T::DTYPE, blob.dtype())
            .map(|()| (blob, if keeps_values { Intent::Modify } else { Intent::Overwrite }))
    }
}
