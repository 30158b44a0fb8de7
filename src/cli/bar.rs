//! A progress bar on standard error, if that is a terminal and the work takes a while.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::Progress;
use indicatif::{ProgressBar, ProgressStyle};

pub fn with_bar<R>(progress: &Progress, total_bytes: u64, work: impl FnOnce() -> R) -> R {
    let (running, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let is_running_after = |milliseconds| {
                finished.recv_timeout(Duration::from_millis(milliseconds))
                    == Err(RecvTimeoutError::Timeout)
            };
            if !is_running_after(300) {
                return;
            }
            let style = ProgressStyle::with_template(
                "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
            );
            let bar =
                ProgressBar::new(total_bytes).with_style(style.expect("the template is valid"));
            while is_running_after(100) {
                bar.set_position(progress.bytes());
            }
            bar.finish_and_clear();
        });
        let _running = running;
        work()
    })
}
