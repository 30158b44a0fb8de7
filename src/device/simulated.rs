//! A device for tests. It has memory of its own, and runs nothing until a synchronisation covers
//! it. A missing wait therefore shows as wrong values, and a bad address as a panic.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ptr::NonNull;
use std::sync::Mutex;

use super::hashing::{Chunk, Keys, LONGEST_SHORT, Report};
use super::{Arguments, Device, Handle, Kernel};
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::philox::{self, Address, Distribution};
use crate::types::dtype::DType;
use crate::types::numbers::combine;

#[derive(Default)]
pub(crate) struct Memory(BTreeMap<u64, Vec<u8>>);

impl Memory {
    pub fn at(&mut self, address: u64, bytes: usize) -> &mut [u8] {
        let (start, block) =
            self.0.range_mut(..=address).next_back().expect("an allocated address");
        &mut block[(address - start) as usize..][..bytes]
    }
}

/// The report that the hashing kernel's four threads give for a chunk.
fn hashing_report(keys: &Keys, chunk: &Chunk, values: &[u8]) -> Report {
    let mut report = Report::default();
    if chunk.length <= LONGEST_SHORT {
        bytemuck::bytes_of_mut(&mut report)[..values.len()].copy_from_slice(values);
        return report;
    }
    let mut sums = keys.accumulators;
    let accumulate = |sums: &mut [u64; 8], stripe: &[u8], keys: &[u64]| {
        let words: [u64; 8] = bytemuck::pod_read_unaligned(stripe);
        for lane in 0..8 {
            let keyed = words[lane] ^ keys[lane];
            let product = (keyed & 0xffff_ffff) * (keyed >> 32);
            sums[lane] = sums[lane].wrapping_add(product).wrapping_add(words[lane ^ 1]);
        }
    };
    for (number, stripe) in values[..values.len() - 1].chunks_exact(64).enumerate() {
        accumulate(&mut sums, stripe, &keys.secret[number % 16..]);
        if number % 16 == 15 {
            for (sum, key) in sums.iter_mut().zip(&keys.secret[16..]) {
                *sum = (*sum ^ *sum >> 47 ^ key).wrapping_mul(0x9E37_79B1);
            }
        }
    }
    accumulate(&mut sums, &values[values.len() - 64..], &keys.for_last_stripe);
    for (quarter, pair) in report.iter_mut().zip(sums.chunks(2)) {
        quarter[..2].copy_from_slice(pair);
    }
    let counts = chunk.marks.count(values);
    report[0][2..4].copy_from_slice(&[counts.nans + counts.infinities, counts.nans]);
    report
}

fn hash_chunks(memory: &mut Memory, arguments: Arguments) {
    let keys = arguments.input as *const Keys;
    for at in 0..arguments.count as usize {
        // SAFETY: the launch's caller keeps a table with these keys, chunks and reports.
        unsafe {
            let chunk = keys.add(1).cast::<Chunk>().add(at).read_unaligned();
            let values = memory.at(chunk.address, chunk.length as usize);
            let report = hashing_report(&keys.read_unaligned(), &chunk, values);
            (arguments.out as *mut Report).add(at).write_unaligned(report);
        }
    }
}

/// What a kernel does, by the code that the host uses.
fn run(memory: &mut Memory, kernel: Kernel, arguments: Arguments) {
    let Arguments {
        out, input, key, stream, block, threshold, bits, scale, shift, low, high, ..
    } = arguments;
    let dtype = DType::from_code(arguments.dtype.into()).unwrap();
    let width = arguments.width as usize;
    let bytes = arguments.count as usize * width;
    let distribution = match kernel {
        Kernel::Fill => {
            return memory
                .at(out, bytes)
                .chunks_mut(width)
                .for_each(|element| element.copy_from_slice(&bytemuck::bytes_of(&bits)[..width]));
        }
        Kernel::Combine => {
            let input = (input != 0).then(|| memory.at(input, bytes).to_vec());
            return combine(
                dtype,
                memory.at(out, bytes),
                f64::from_bits(bits[0]),
                input.as_deref(),
            );
        }
        Kernel::Sum => {
            let mut numbers = Vec::new();
            crate::types::numbers::widen(dtype, memory.at(input, bytes), &mut numbers);
            let sum: f64 = numbers
                .iter()
                .map(|&number| if arguments.absolute == 1 { number.abs() } else { number })
                .sum();
            memory.at(out, 8 * arguments.threads as usize).fill(0);
            return memory.at(out, 8).copy_from_slice(&sum.to_le_bytes());
        }
        Kernel::HashChunks => return hash_chunks(memory, arguments),
        Kernel::Uniform => Distribution::Uniform { scale, shift, low, high },
        Kernel::Normal => Distribution::Normal { scale, shift },
        Kernel::Mask => Distribution::Mask { threshold, bits: bits[0] },
    };
    philox::fill(distribution, Address { key, stream, block }, dtype, memory.at(out, bytes), 1);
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
pub(crate) struct Simulated(Mutex<Machine>);

impl Simulated {
    pub fn enqueue(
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

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        Ok(NonNull::from(vec![0u8; bytes].leak()).cast())
    }

    unsafe fn register(&self, _: NonNull<u8>, _: usize) -> Result<()> {
        Ok(())
    }

    unsafe fn unregister(&self, _: NonNull<u8>) {}

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: Handle) -> Result<()> {
        self.enqueue(stream, move |memory| {
            let values = memory.at(from, bytes).to_vec();
            memory.at(to, bytes).copy_from_slice(&values);
        })
    }

    unsafe fn launch(&self, kernel: Kernel, arguments: Arguments, stream: Handle) -> Result<()> {
        self.enqueue(stream, move |memory| run(memory, kernel, arguments))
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
        let event = machine.new_handle();
        let end = machine.end_of(stream);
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
