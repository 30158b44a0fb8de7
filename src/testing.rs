//! A simulated GPU, for testing your own device code and head states with no card.
//!
//! It has memory of its own, and runs nothing until a synchronisation covers it. So a missing wait
//! shows as wrong values, and an address outside an allocation as a panic. It runs no PTX, and says
//! nothing about a real GPU's speed.
//!
//! ```
//! use parablob::testing::SimulatedGpu;
//! use parablob::{Blob, Head};
//!
//! let gpu = SimulatedGpu::new();
//! let mut blob = Blob::from(vec![1f32, 2.0]);
//! let mut view = blob.mutable_gpu_data_on(&gpu.stream())?;
//! let address = view.as_mut_ptr() as u64;
//! gpu.launch(view.stream(), move |memory| {
//!     let doubled: Vec<f32> = memory.read(address, 2).iter().map(|x: &f32| 2.0 * x).collect();
//!     memory.write(address, &doubled);
//! });
//! drop(view);
//! assert_eq!(blob.head(), Head::AtGpu);
//! assert_eq!(blob.to_vec()?, [2.0, 4.0]);
//! assert_eq!((gpu.uploads(), gpu.downloads()), (1, 1));
//! # Ok::<(), parablob::Error>(())
//! ```

use std::fmt;

use crate::blob::AnyBlob;
use crate::device::simulated::{Memory, Simulated};
pub use crate::device::testing::Fault;
use crate::device::testing::TestGpu;
use crate::device::{Context, Stream};
use crate::types::element::{Element, bytes_of};

/// A GPU of its own, which lasts as long as the process. Tests that run at once each make one.
#[derive(Clone, Copy)]
pub struct SimulatedGpu {
    gpu: &'static TestGpu,
    machine: &'static Simulated,
}

/// A simulated GPU's memory, as a kernel sees it.
pub struct DeviceMemory<'a>(&'a mut Memory);

impl SimulatedGpu {
    /// Adds a GPU, under an ordinal that no card has.
    pub fn new() -> Self {
        let machine: &'static Simulated = Box::leak(Box::default());
        Self { gpu: TestGpu::over(|_| machine), machine }
    }

    /// For resources, and the nodes of a graph.
    pub fn context(&self) -> Context {
        self.gpu.context()
    }

    /// Its shared stream.
    pub fn stream(&self) -> Stream {
        self.gpu.stream()
    }

    /// Queues a kernel, which runs on the host when its turn comes.
    ///
    /// # Panics
    /// If the stream is another GPU's.
    pub fn launch(
        &self,
        stream: &Stream,
        kernel: impl FnOnce(&mut DeviceMemory<'_>) + Send + 'static,
    ) {
        assert_eq!(stream.context(), self.context(), "the stream is another GPU's");
        let queued =
            self.machine.enqueue(stream.handle(), |memory| kernel(&mut DeviceMemory(memory)));
        queued.expect("a simulated stream takes any work");
    }

    /// The copies to it so far. A transfer of more than 2 MiB counts as several.
    pub fn uploads(&self) -> usize {
        self.gpu.copies().0
    }

    /// The copies from it so far.
    pub fn downloads(&self) -> usize {
        self.gpu.copies().1
    }

    /// The allocations that have not been freed.
    pub fn allocations(&self) -> usize {
        self.gpu.allocations()
    }

    /// Makes the next operation of this kind fail.
    pub fn fail_next(&self, fault: Fault) {
        self.gpu.fail_next(fault);
    }
}

/// Both panic outside an allocation.
impl DeviceMemory<'_> {
    /// The elements at an address, which a GPU view's pointer gives.
    pub fn read<T: Element>(&mut self, address: u64, count: usize) -> Vec<T> {
        let values =
            AnyBlob::from_bytes(T::DTYPE, [count], self.0.at(address, count * size_of::<T>()));
        values
            .and_then(|blob| blob.into_typed()?.to_vec())
            .expect("the bytes are elements of this type")
    }

    /// Writes elements at an address.
    pub fn write<T: Element>(&mut self, address: u64, values: &[T]) {
        self.0.at(address, size_of_val(values)).copy_from_slice(bytes_of(values));
    }
}

impl Default for SimulatedGpu {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for SimulatedGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SimulatedGpu({})", self.context())
    }
}

impl fmt::Debug for DeviceMemory<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceMemory").finish_non_exhaustive()
    }
}
