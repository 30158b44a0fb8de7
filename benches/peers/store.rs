//! What a store costs its trainer.

use std::cell::{Cell, RefCell};
use std::path::Path;

use parablob::{Blob, Retention, State, Store, StoreOptions, Value};

use crate::Outcome;
use crate::race::{race, report, time};

pub fn background(model: &State, folder: &Path) -> Outcome {
    let store =
        StoreOptions::new().retention(Retention::new().last(1)).open(folder.join("background"))?;
    let blobs = model
        .blobs()
        .iter()
        .map(|(name, _)| model.get(name))
        .collect::<Result<Vec<Blob<f32>>, _>>()?;
    let originals = blobs.iter().map(Blob::to_vec).collect::<Result<Vec<_>, _>>()?;
    let blobs = RefCell::new(blobs);
    let step = Cell::new(0);
    let next_step = || step.replace(step.get() + 1);
    // One value in each chunk changes, so that nothing is reused and the change itself is free.
    let touch = || {
        for blob in blobs.borrow_mut().iter_mut() {
            blob.mutable_cpu_data()
                .unwrap()
                .iter_mut()
                .step_by(1 << 18)
                .for_each(|value| *value += 1.0);
        }
    };
    println!(
        "\nbackground saves of {} MB",
        originals.iter().map(|values| values.len() * 4).sum::<usize>() / 1_000_000
    );
    let in_background = |meanwhile: &dyn Fn()| {
        touch();
        let seconds = time(|| (store.save_async(next_step(), model).unwrap(), meanwhile()));
        store.wait().unwrap();
        seconds
    };
    let blocking = || {
        touch();
        time(|| store.save(next_step(), model).unwrap())
    };
    race("save_async returns / blocking save", || in_background(&|| ()), blocking);
    // The second set of buffers is allocated as it is first needed.
    (0..10).for_each(|_| _ = in_background(&touch));
    let mut copies = originals.clone();
    let copy = || {
        time(|| copies.iter_mut().zip(&originals).for_each(|(to, from)| to.copy_from_slice(from)))
    };
    race("save_async, then write to every blob / one plain copy", || in_background(&touch), copy);
    Ok(())
}

pub fn long_history(folder: &Path) -> Outcome {
    let open =
        |name| StoreOptions::new().retention(Retention::new().last(10)).open(folder.join(name));
    let old = open("old")?;
    let young = open("young")?;
    let save = |store: &Store, step: u64| {
        let state = State::from_root(Blob::from(vec![step; 10_000]));
        time(|| store.save(step, &state).unwrap())
    };
    (0..10_000).for_each(|step| _ = save(&old, step));
    (0..10).for_each(|step| _ = save(&young, step));
    let (late, early): (Vec<_>, Vec<_>) =
        (0..21).map(|more| (save(&old, 10_000 + more), save(&young, 10 + more))).collect();
    println!("\na store that keeps its last 10 steps of 80 kB");
    report("save step 10,000 / save step 10", &late, &early);
    Ok(())
}

pub fn receipts(folder: &Path) -> Outcome {
    let commit = |ranks: usize| -> parablob::Result<Vec<f64>> {
        let store = Store::open(folder.join(format!("ranks{ranks}")))?;
        let part = |rank: usize| -> parablob::Result<State> {
            let mut state = State::new();
            for number in 0..1000 {
                let rows = Blob::from_vec([2, 4], vec![(rank + number) as f32; 8])?;
                state.insert(
                    format!("layers.{number}.weight"),
                    Value::boxes(&[2 * ranks, 4], [([2 * rank, 0], &rows)])?,
                )?;
            }
            Ok(state)
        };
        let round = |step| {
            let receipts = (0..ranks).map(|rank| store.save_part(step, rank, ranks, &part(rank)?));
            let receipts = receipts.collect::<parablob::Result<Vec<_>>>()?;
            Ok(time(|| store.commit_parts(step, &receipts).unwrap()))
        };
        (0..3).map(round).collect()
    };
    println!("\nreceipts of 1,000 boxes each");
    report("commit 1,024 writers / commit 102 writers", &commit(1024)?, &commit(102)?);
    Ok(())
}
