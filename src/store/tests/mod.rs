//! The store on a simulated disk.

mod background;
mod mirrors;
mod model;
mod races;
mod sweeps;

use std::cell::RefCell;
use std::collections::HashMap;

use crate::backend::simulated::SimulatedDisk;
use crate::{Blob, Result, State, Store, StoreOptions};

const STORE: &str = "runs/a";

fn open(disk: &SimulatedDisk, options: &StoreOptions) -> Result<Store> {
    options.open_on(disk.folder(STORE), STORE.as_ref())
}

/// One blob that never changes, one that changes a little, and one that changes wholly.
fn state(version: u32) -> State {
    // The sweeps ask for the same few many thousands of times.
    thread_local!(static MADE: RefCell<HashMap<u32, State>> = RefCell::default());
    MADE.with_borrow_mut(|made| {
        made.entry(version).or_insert_with(|| make_state(version)).snapshot()
    })
    .unwrap()
}

fn make_state(version: u32) -> State {
    let noise = |seed: u32| {
        (0..1000u32).map(move |at| (at + seed).wrapping_mul(0x9e37_79b9).rotate_left(at % 32))
    };
    let mut state = State::new();
    state
        .insert("frozen", Blob::from(noise(0).chain(noise(7)).chain(noise(9)).collect::<Vec<_>>()))
        .unwrap();
    state
        .insert(
            "nudged",
            Blob::from(noise(1).map(|value| value.wrapping_add(version)).collect::<Vec<_>>()),
        )
        .unwrap();
    state.insert("changed", Blob::from(noise(1000 * version + 2).collect::<Vec<_>>())).unwrap();
    state.insert("version", version).unwrap();
    state
}

/// Which version a state is, if it is one to the bit.
fn version_of(found: &State) -> Result<u32> {
    let version = found.get("version")?;
    assert!(crate::diff(found, &state(version))?.is_empty(), "wrong values in version {version}");
    Ok(version)
}

/// Each step's number and version, read in full.
fn contents(store: &Store) -> Result<Vec<(u64, u32)>> {
    store
        .steps()?
        .iter()
        .map(|step| Ok((step.step, version_of(&*store.open_step(step.step)?)?)))
        .collect()
}

fn data_files(disk: &SimulatedDisk) -> usize {
    disk.folder(STORE).list().unwrap().iter().filter(|name| !name.starts_with("root-")).count()
}
