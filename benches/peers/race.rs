//! Timing two pieces of work in turns, so that both meet the same machine.

use std::hint::black_box;
use std::time::Instant;

const ROUNDS: usize = 11;

/// The seconds that `work` takes, not counting the dropping of its result.
pub fn time<R>(work: impl FnOnce() -> R) -> f64 {
    let start = Instant::now();
    let _result = black_box(work());
    start.elapsed().as_secs_f64()
}

/// Each closure returns the seconds that it measured. The first round warms up.
pub fn race(label: &str, mut ours: impl FnMut() -> f64, mut peer: impl FnMut() -> f64) {
    let (our_times, peer_times): (Vec<_>, Vec<_>) =
        (0..=ROUNDS).map(|_| (ours(), peer())).collect();
    report(label, &our_times[1..], &peer_times[1..]);
}

pub fn report(label: &str, ours: &[f64], peer: &[f64]) {
    let summary = |times: &[f64]| {
        let mut times = times.to_vec();
        times.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| times[times.len() * quarter / 4]);
        (median, format!("{:.2} ms ±{:3.0}%", median * 1e3, (high - low) / median * 50.0))
    };
    let ours = summary(ours);
    let peer = summary(peer);
    println!("{label:<62}{:>20}{:>20}{:>8.2}x", ours.1, peer.1, peer.0 / ours.0);
}
