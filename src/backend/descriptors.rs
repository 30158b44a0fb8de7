//! What the standard library leaves out about file descriptors.

#[cfg(not(unix))]
pub(super) use other::*;
#[cfg(unix)]
pub(super) use unix::*;

#[cfg(unix)]
mod unix {
    use std::fs::File;
    use std::io;
    use std::os::fd::{AsRawFd, IntoRawFd};
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

    /// A bit for each descriptor that a forked child lets go of. A child may take no lock.
    static KEPT: [AtomicU64; 1 << 10] = [const { AtomicU64::new(0) }; 1 << 10];

    /// Dropping a file ignores the error.
    pub fn close(file: File) -> io::Result<()> {
        // SAFETY: the descriptor is ours, and is not used again.
        match unsafe { libc::close(file.into_raw_fd()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// How many files the process may have open.
    pub fn limit() -> usize {
        let mut limit = libc::rlimit { rlim_cur: 256, rlim_max: 256 };
        // SAFETY: the call only writes `limit`.
        unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
        limit.rlim_cur as usize
    }

    /// A child that is forked during a save, such as a data loader's worker, has the save's files
    /// and not its threads. It would keep them on the disk long after they were pruned.
    pub fn keep_from_children(file: &File, keep: bool) {
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        if keep && !IS_REGISTERED.swap(true, SeqCst) {
            // SAFETY: the handler makes only calls that are safe after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(let_go)) };
        }
        let descriptor = file.as_raw_fd() as usize;
        let bit = 1 << (descriptor % 64);
        if let Some(word) = KEPT.get(descriptor / 64) {
            if keep {
                word.fetch_or(bit, SeqCst)
            } else {
                word.fetch_and(!bit, SeqCst)
            };
        }
    }

    extern "C" fn let_go() {
        for (at, word) in KEPT.iter().enumerate().filter(|(_, word)| word.load(SeqCst) != 0) {
            let bits = word.swap(0, SeqCst);
            for descriptor in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| 64 * at + bit) {
                // SAFETY: each number stays open, so the `File` that owns it stays valid. It now
                // means a folder, which can be neither read nor written as a file.
                unsafe {
                    let nothing = libc::open(c"/".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
                    libc::dup2(nothing, descriptor as i32);
                    libc::fcntl(descriptor as i32, libc::F_SETFD, libc::FD_CLOEXEC);
                    libc::close(nothing);
                }
            }
        }
    }
}

#[cfg(not(unix))]
mod other {
    use std::fs::File;

    pub fn close(_: File) -> std::io::Result<()> {
        Ok(())
    }

    pub fn limit() -> usize {
        usize::MAX
    }

    pub fn keep_from_children(_: &File, _: bool) {}
}
