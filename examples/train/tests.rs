use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use parablob::Store;
use rand::prelude::*;

use super::*;

const SMALL: Size = Size { batch: 16, time_steps: 12, hidden: 64, dropout: 0.1 };

fn text() -> Text {
    Text::read(None).unwrap()
}

fn new_trainer(text: &Text, size: Size, passes: ExecutorOptions) -> Trainer<'_> {
    Trainer::new(text, size, passes, Run::start(text, size).unwrap()).unwrap()
}

#[test]
fn the_loss_falls_well_below_the_entropy_of_single_characters() {
    let text = text();
    let mut trainer = new_trainer(&text, SMALL, ExecutorOptions::new());
    let losses: Vec<_> = (0..600).map(|_| trainer.train_step().unwrap()).collect();
    assert!(losses[0] > text.entropy());
    assert!(
        losses[580..].iter().sum::<f64>() / 20.0 < 0.65 * text.entropy(),
        "{:?}",
        &losses[580..]
    );
}

#[test]
fn gradients_agree_with_finite_differences() {
    let text = text();
    let size = Size { batch: 3, time_steps: 4, hidden: 6, dropout: 0.3 };
    let mut trainer = new_trainer(&text, size, ExecutorOptions::new());
    let start = trainer.resources.state();
    trainer.forward_and_back().unwrap();
    for (parameter, gradient) in trainer
        .gradients
        .each_ref()
        .map(|name| trainer.executor.output::<f32>(name).unwrap().to_vec().unwrap())
        .iter()
        .enumerate()
    {
        assert!(gradient.iter().any(|value| value.abs() > 0.01));
        for (at, &expected) in gradient.iter().enumerate() {
            let [above, below, _] = [0.01, -0.02, 0.01].map(|nudge| {
                trainer.run.parameters[parameter].value.mutable_cpu_data().unwrap()[at] += nudge;
                trainer.resources.restore(&start).unwrap();
                trainer.forward_and_back().unwrap()
            });
            assert!(
                ((above - below) / 0.02 - f64::from(expected)).abs() < 1e-4,
                "parameter {parameter}, element {at}"
            );
        }
    }
}

#[test]
fn the_passes_save_memory_and_change_no_bit() {
    let text = text();
    let [mut with, mut without] = [true, false]
        .map(|on| new_trainer(&text, SMALL, ExecutorOptions::new().plan_memory(on).add_to(on)));
    (0..5).for_each(|_| assert_eq!(with.train_step().unwrap(), without.train_step().unwrap()));
    assert!(parablob::diff(&with.state().unwrap(), &without.state().unwrap()).unwrap().is_empty());
    assert!(with.executor.plan().bytes * 5 < without.executor.plan().bytes);
}

thread_local! {
    static ALIGNED_ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// Counts allocations that are aligned as blobs and temp space are.
struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALIGNED_ALLOCATIONS.set(ALIGNED_ALLOCATIONS.get() + usize::from(layout.align() == 64));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_step_allocates_no_blob_or_temp_memory() {
    let text = text();
    let mut trainer = new_trainer(&text, SMALL, ExecutorOptions::new());
    let products = trainer
        .executor
        .plan()
        .nodes
        .iter()
        .filter(|node| node.description.starts_with("Product"))
        .count();
    // The matrix crate allocates a packing buffer of its own, which may be aligned likewise.
    let before = ALIGNED_ALLOCATIONS.get();
    // SAFETY: each matrix is one element.
    unsafe { matrixmultiply::sgemm(1, 1, 1, 1.0, &1.0, 1, 1, &1.0, 1, 1, 0.0, &mut 0.0, 1, 1) };
    let theirs = products * (ALIGNED_ALLOCATIONS.get() - before);
    let ours = [(); 4].map(|()| {
        let before = ALIGNED_ALLOCATIONS.get();
        trainer.train_step().unwrap();
        ALIGNED_ALLOCATIONS.get() - before - theirs
    });
    assert!(ours[0] > 0 && ours[1..] == [0; 3], "{ours:?}");
    assert_eq!(trainer.resources.temp_stats(parablob::Context::Cpu).allocations, 1);
}

#[test]
fn a_run_that_is_killed_at_random_ends_with_the_bits_of_an_unbroken_one() {
    const STEPS: u64 = 60;
    if let Some(dir) = std::env::var_os("TRAIN_TEST_DIR") {
        let arguments = Arguments {
            dir: dir.into(),
            steps: STEPS,
            every: 2,
            text: None,
            compare_passes: false,
        };
        return train(&arguments, &text(), Size { time_steps: 4, ..SIZE }).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let mut random = StdRng::seed_from_u64(1);
    let start = |dir: &Path, threads: u32| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap()]).stdout(Stdio::null());
        command
            .env("TRAIN_TEST_DIR", dir)
            .env("MATMUL_NUM_THREADS", threads.to_string())
            .spawn()
            .unwrap()
    };
    let unbroken = folder.path().join("unbroken");
    assert!(start(&unbroken, 1).wait().unwrap().success());
    for threads in [1, 2] {
        let broken = folder.path().join(format!("broken{threads}"));
        let reached =
            || Store::open(&broken).unwrap().steps().unwrap().last().map_or(0, |last| last.step);
        let mut kills = 0;
        while reached() < STEPS {
            let from = reached();
            let mut run = start(&broken, threads);
            while reached() == from {
                assert!(run.try_wait().unwrap().is_none_or(|status| status.success()));
                std::thread::sleep(Duration::from_millis(1));
            }
            std::thread::sleep(Duration::from_micros(random.random_range(0..3000)));
            drop((run.kill(), run.wait()));
            kills += 1;
        }
        let [a, b] =
            [&unbroken, &broken].map(|dir| Store::open(dir).unwrap().open_step(STEPS).unwrap());
        assert!(kills > 1 && parablob::diff(&a, &b).unwrap().is_empty(), "after {kills} kills");
    }
}
