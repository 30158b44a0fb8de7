//! How many threads a piece of work gets.
//!
//! | Work | Threads by default |
//! |---|---|
//! | copying and hashing | this process's share of the cores, up to 32 |
//! | coding, decoding and all reading | the same, up to 64 |
//! | reading that has had to wait for a disk | at least 16, since those mostly sleep |
//! | a background save | half of the share, so that the trainer keeps the rest |
//!
//! Small work gets fewer, and a number that the user chose takes the place of all four.

use std::cell::Cell;
use std::sync::OnceLock;

use crate::base::sync::OnDrop;

/// Starting a thread costs about as much as copying a tenth of this.
pub(super) const BYTES_PER_THREAD: usize = 2 << 20;
/// The memory bus is full by then.
const MOST_FOR_COPYING: usize = 32;
/// Each thread holds a few mebibytes of buffers, so this bounds the memory of any operation.
const MOST_FOR_COMPUTING: usize = 64;
/// With a chunk each, these keep an NVMe drive or a network file system busy.
const FEWEST_FOR_WAITING: usize = 16;

/// The variables in which launchers say how many ranks they have started on this machine: those of
/// torchrun, Open MPI, MPICH and Slurm.
const RANK_COUNTS: [&str; 4] = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
];

/// What bounds the work that one thread starts. The threads that help with that work inherit it.
#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    /// The user's choice, or 0.
    chosen: usize,
    is_beside_a_trainer: bool,
}

thread_local! {
    static ALLOWANCE: Cell<Allowance> =
        const { Cell::new(Allowance { chosen: 0, is_beside_a_trainer: false }) };
}

impl Allowance {
    pub fn current() -> Self {
        // The caller is about to start a thread, which must not be the one to read the environment.
        ranks_on_this_machine();
        ALLOWANCE.get()
    }

    /// The same, for work that runs while a trainer needs the cores too.
    pub fn beside_a_trainer(self) -> Self {
        Self { is_beside_a_trainer: true, ..self }
    }

    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        let outer = ALLOWANCE.replace(self);
        let _restore = OnDrop(|| ALLOWANCE.set(outer));
        work()
    }
}

/// The user's choice, from an option or from an enclosing [`within`]. Of two, the lower holds.
fn chosen(requested: usize) -> Option<usize> {
    [requested, ALLOWANCE.get().chosen].into_iter().filter(|&threads| threads > 0).min()
}

/// Runs `work`, in which nothing uses more than `threads` threads. 0 changes nothing.
pub(crate) fn within<T>(threads: usize, work: impl FnOnce() -> T) -> T {
    Allowance { chosen: chosen(threads).unwrap_or(0), ..ALLOWANCE.get() }.during(work)
}

/// The ranks of a distributed run on this machine, this process included.
pub(crate) fn ranks_on_this_machine() -> usize {
    // Reading the environment while another thread adds to it can crash, and Python takes no lock.
    static RANKS: OnceLock<usize> = OnceLock::new();
    *RANKS.get_or_init(|| {
        let mut values = RANK_COUNTS.iter().filter_map(|name| std::env::var(name).ok());
        values.find_map(|value| rank_count(&value)).unwrap_or(1)
    })
}

/// Slurm writes a list such as `8(x3),4`, whose first number is the largest.
fn rank_count(text: &str) -> Option<usize> {
    text.split(['(', ',']).next()?.trim().parse().ok().filter(|&count| count > 0)
}

/// The cores that this process may use, and those that its launcher may.
fn cores() -> (usize, usize) {
    static CORES: OnceLock<(usize, usize)> = OnceLock::new();
    *CORES.get_or_init(|| {
        let own = std::thread::available_parallelism().map_or(1, usize::from);
        (own, cores_of_a_launcher_that_bound_us().unwrap_or(own))
    })
}

/// A launcher that binds each rank to some of its cores has already divided them.
#[cfg(target_os = "linux")]
fn cores_of_a_launcher_that_bound_us() -> Option<usize> {
    let count = |process| rustix::thread::sched_getaffinity(process).ok().map(|set| set.count());
    let launcher = count(rustix::process::getppid())?;
    (launcher > count(None)?).then_some(launcher as usize)
}

#[cfg(not(target_os = "linux"))]
fn cores_of_a_launcher_that_bound_us() -> Option<usize> {
    None
}

fn share(own_cores: usize, launchers_cores: usize, ranks: usize) -> usize {
    own_cores.min(launchers_cores.div_ceil(ranks))
}

fn default_threads(most: usize) -> usize {
    let (own, launchers) = cores();
    let share = share(own, launchers, ranks_on_this_machine());
    most.min(if ALLOWANCE.get().is_beside_a_trainer { share.div_ceil(2) } else { share })
}

fn worthwhile(requested: usize, bytes: usize, default: impl FnOnce() -> usize) -> usize {
    match bytes / BYTES_PER_THREAD {
        0 | 1 => 1,
        useful => useful.min(chosen(requested).unwrap_or_else(default)),
    }
}

/// The threads for copying or hashing `bytes`. `requested` is 0 for the default.
pub(crate) fn threads_for(requested: usize, bytes: usize) -> usize {
    worthwhile(requested, bytes, || default_threads(MOST_FOR_COPYING))
}

/// The threads for work on `bytes` that may code or decode them.
pub(crate) fn threads_for_computing(requested: usize, bytes: usize) -> usize {
    worthwhile(requested, bytes, || default_threads(MOST_FOR_COMPUTING))
}

/// The threads for reading `bytes` from a disk that makes them wait.
pub(crate) fn threads_for_waiting(requested: usize, bytes: usize) -> usize {
    worthwhile(requested, bytes, || default_threads(MOST_FOR_COMPUTING).max(FEWEST_FOR_WAITING))
}

/// The threads that a trainer has, while a background save runs on the others.
pub(crate) fn half_the_cores() -> usize {
    threads_for(0, usize::MAX).div_ceil(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_of_a_machine_share_its_cores() {
        assert_eq!(share(64, 64, 1), 64);
        assert_eq!(share(64, 64, 8), 8);
        assert_eq!(share(2, 2, 8), 1);
        // Each of eight ranks is bound to cores of its own, and then to one of two sockets.
        assert_eq!(share(8, 64, 8), 8);
        assert_eq!(share(32, 64, 8), 8);
        let counts = ["8", "8(x3),4", "2,1", "0", ""].map(rank_count);
        assert_eq!(counts, [Some(8), Some(8), Some(2), None, None]);
    }

    #[test]
    fn the_lower_of_two_choices_holds_for_every_kind_of_work() {
        for threads in [threads_for, threads_for_computing, threads_for_waiting] {
            assert_eq!(threads(100, usize::MAX), 100);
            assert_eq!(within(3, || [0, 2, 32].map(|asked| threads(asked, 1 << 30))), [3, 2, 3]);
            assert_eq!(within(3, || within(0, || within(5, || threads(0, 1 << 30)))), 3);
            assert_eq!(threads(100, 1 << 20), 1);
        }
    }
}
