//! A GPU for tests. It has memory of its own, runs nothing until a synchronisation covers it,
//! counts copies, and fails on request. A missing wait therefore shows as wrong values, and a
//! bad address as a panic.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use super::{Context, Device, Handle, Stream};
use crate::error::{Result, ensure, err};
use crate::parallel::lock;

/// Simulated GPUs take the ordinals from here up, one for each test.
const FIRST_ORDINAL: u32 = 1000;

static SHARED_STREAMS: Mutex<Vec<Stream>> = Mutex::new(Vec::new());

pub(super) fn shared_stream(ordinal: u32) -> Option<Stream> {
    lock(&SHARED_STREAMS).get(ordinal.checked_sub(FIRST_ORDINAL)? as usize).cloned()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Allocation,
    /// The next copy is refused.
    Copy,
    /// The next copy is accepted, spoils its target, and fails at the synchronisation.
    LateCopy,
}

#[derive(Default)]
pub(crate) struct Memory(BTreeMap<u64, Vec<u8>>);

impl Memory {
    pub fn at(&mut self, address: u64, bytes: usize) -> &mut [u8] {
        let (start, block) =
            self.0.range_mut(..=address).next_back().expect("an allocated address");
        &mut block[(address - start) as usize..][..bytes]
    }
}

enum Work {
    Run(Box<dyn FnOnce(&mut Memory) -> Result<()> + Send>),
    Wait(Position),
}

/// A stream, and how much work it had been given.
type Position = (Handle, usize);

#[derive(Default)]
struct Machine {
    memory: Memory,
    /// For each stream, the count of work done and the work that is not.
    streams: HashMap<Handle, (usize, VecDeque<Work>)>,
    events: HashMap<Handle, Position>,
    handles: usize,
    copies: (usize, usize),
    fault: Option<Fault>,
}

impl Machine {
    fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        self.handles
    }

    fn queue(&mut self, stream: Handle) -> &mut (usize, VecDeque<Work>) {
        self.streams.entry(stream).or_default()
    }

    fn end_of(&mut self, stream: Handle) -> Position {
        let (done, waiting) = self.queue(stream);
        (stream, *done + waiting.len())
    }

    fn run_until(&mut self, (stream, position): Position) -> Result<()> {
        let mut outcome = Ok(());
        while self.queue(stream).0 < position {
            self.queue(stream).0 += 1;
            outcome = outcome.and(match self.queue(stream).1.pop_front().unwrap() {
                Work::Run(work) => work(&mut self.memory),
                Work::Wait(other) => self.run_until(other),
            });
        }
        outcome
    }
}

pub(crate) struct Simulated {
    ordinal: u32,
    machine: Mutex<Machine>,
}

impl Simulated {
    pub fn new() -> Arc<Self> {
        let mut streams = lock(&SHARED_STREAMS);
        let device = Arc::new(Self {
            ordinal: FIRST_ORDINAL + streams.len() as u32,
            machine: Mutex::default(),
        });
        streams.push(Stream::create(device.clone()).unwrap());
        device
    }

    pub fn context(&self) -> Context {
        Context::Gpu(self.ordinal)
    }

    pub fn stream(&self) -> Stream {
        Stream::shared(self.ordinal).unwrap()
    }

    pub fn new_stream(&self) -> Stream {
        Stream::new(self.ordinal).unwrap()
    }

    /// Uploads and downloads so far.
    pub fn copies(&self) -> (usize, usize) {
        lock(&self.machine).copies
    }

    pub fn allocations(&self) -> usize {
        lock(&self.machine).memory.0.len()
    }

    pub fn fail_next(&self, fault: Fault) {
        lock(&self.machine).fault = Some(fault);
    }

    /// Queues a stand-in for a kernel.
    pub fn enqueue(
        &self,
        stream: Handle,
        work: impl FnOnce(&mut Memory) -> Result<()> + Send + 'static,
    ) {
        lock(&self.machine).queue(stream).1.push_back(Work::Run(Box::new(work)));
    }

    fn takes_fault(&self, fault: Fault) -> bool {
        lock(&self.machine).fault.take_if(|armed| *armed == fault).is_some()
    }

    /// Queues a copy. `ends` gives its target and its source.
    fn enqueue_copy(
        &self,
        stream: Handle,
        bytes: usize,
        ends: impl FnOnce(&mut Memory) -> (*mut u8, *const u8) + Send + 'static,
    ) -> Result<()> {
        ensure!(!self.takes_fault(Fault::Copy), Device, "simulated copy failure");
        let fails = self.takes_fault(Fault::LateCopy);
        self.enqueue(stream, move |memory| {
            let (to, from) = ends(memory);
            // SAFETY: `Memory::at` checks device ranges; the seam's caller vouches for host ones.
            unsafe { if fails { to.write_bytes(0xEE, bytes) } else { to.copy_from(from, bytes) } };
            if fails { Err(err!(Device, "simulated late copy failure")) } else { Ok(()) }
        });
        Ok(())
    }
}

impl Device for Simulated {
    fn ordinal(&self) -> u32 {
        self.ordinal
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        ensure!(!self.takes_fault(Fault::Allocation), OutOfMemory, "the simulated device is full");
        let mut machine = lock(&self.machine);
        let address = (machine.new_handle() as u64) << 36;
        machine.memory.0.insert(address, vec![0xCD; bytes]);
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        lock(&self.machine).memory.0.remove(&address).expect("an allocation of this device");
    }

    unsafe fn zero(&self, address: u64, bytes: usize, stream: Handle) -> Result<()> {
        self.enqueue(stream, move |memory| {
            memory.at(address, bytes).fill(0);
            Ok(())
        });
        Ok(())
    }

    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize, stream: Handle) -> Result<()> {
        lock(&self.machine).copies.0 += 1;
        let from = from as usize;
        self.enqueue_copy(stream, bytes, move |memory| {
            (memory.at(to, bytes).as_mut_ptr(), from as _)
        })
    }

    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Result<()> {
        lock(&self.machine).copies.1 += 1;
        let to = to as usize;
        self.enqueue_copy(stream, bytes, move |memory| (to as _, memory.at(from, bytes).as_ptr()))
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(lock(&self.machine).new_handle())
    }

    // As in CUDA, work that is already queued outlives its stream.
    fn destroy_stream(&self, _: Handle) {}

    fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        let mut machine = lock(&self.machine);
        let end = machine.end_of(stream);
        machine.run_until(end)
    }

    fn record_event(&self, stream: Handle) -> Result<Handle> {
        let mut machine = lock(&self.machine);
        let (event, end) = (machine.new_handle(), machine.end_of(stream));
        machine.events.insert(event, end);
        Ok(event)
    }

    fn destroy_event(&self, event: Handle) {
        lock(&self.machine).events.remove(&event).expect("a live event");
    }

    fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        let mut machine = lock(&self.machine);
        let position = machine.events[&event];
        machine.queue(stream).1.push_back(Work::Wait(position));
        Ok(())
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        let mut machine = lock(&self.machine);
        let position = machine.events[&event];
        machine.run_until(position)
    }
}
