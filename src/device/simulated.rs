//! A device for tests. It has memory of its own, and runs nothing until a synchronisation covers
//! it. A missing wait therefore shows as wrong values, and a bad address as a panic.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Mutex;

use super::{Device, Handle};
use crate::error::Result;
use crate::parallel::lock;

#[derive(Default)]
struct Memory(BTreeMap<u64, Vec<u8>>);

impl Memory {
    fn at(&mut self, address: u64, bytes: usize) -> &mut [u8] {
        let (start, block) =
            self.0.range_mut(..=address).next_back().expect("an allocated address");
        &mut block[(address - start) as usize..][..bytes]
    }
}

enum Work {
    Run(Box<dyn FnOnce(&mut Memory) + Send>),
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

    fn run_until(&mut self, (stream, position): Position) {
        while self.queue(stream).0 < position {
            self.queue(stream).0 += 1;
            match self.queue(stream).1.pop_front().unwrap() {
                Work::Run(work) => work(&mut self.memory),
                Work::Wait(other) => self.run_until(other),
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Simulated(Mutex<Machine>);

impl Simulated {
    fn enqueue(
        &self,
        stream: Handle,
        work: impl FnOnce(&mut Memory) + Send + 'static,
    ) -> Result<()> {
        lock(&self.0).queue(stream).1.push_back(Work::Run(Box::new(work)));
        Ok(())
    }
}

impl Device for Simulated {
    fn ordinal(&self) -> u32 {
        0
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut machine = lock(&self.0);
        let address = (machine.new_handle() as u64) << 36;
        machine.memory.0.insert(address, vec![0xCD; bytes]);
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        lock(&self.0).memory.0.remove(&address).expect("an allocation of this device");
    }

    unsafe fn zero(&self, address: u64, bytes: usize, stream: Handle) -> Result<()> {
        self.enqueue(stream, move |memory| memory.at(address, bytes).fill(0))
    }

    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize, stream: Handle) -> Result<()> {
        let from = from as usize;
        // SAFETY: `Memory::at` checks the device's range; the seam's caller vouches for the host's.
        self.enqueue(stream, move |memory| unsafe {
            memory.at(to, bytes).as_mut_ptr().copy_from(from as _, bytes)
        })
    }

    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Result<()> {
        let to = to as usize;
        // SAFETY: as for `upload`.
        self.enqueue(stream, move |memory| unsafe {
            memory.at(from, bytes).as_ptr().copy_to(to as _, bytes)
        })
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(lock(&self.0).new_handle())
    }

    // As in CUDA, work that is already queued outlives its stream.
    fn destroy_stream(&self, _: Handle) {}

    fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        let mut machine = lock(&self.0);
        let end = machine.end_of(stream);
        machine.run_until(end);
        Ok(())
    }

    fn record_event(&self, stream: Handle) -> Result<Handle> {
        let mut machine = lock(&self.0);
        let (event, end) = (machine.new_handle(), machine.end_of(stream));
        machine.events.insert(event, end);
        Ok(event)
    }

    fn destroy_event(&self, event: Handle) {
        lock(&self.0).events.remove(&event).expect("a live event");
    }

    fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        let mut machine = lock(&self.0);
        let position = machine.events[&event];
        machine.queue(stream).1.push_back(Work::Wait(position));
        Ok(())
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        let mut machine = lock(&self.0);
        let position = machine.events[&event];
        machine.run_until(position);
        Ok(())
    }
}
