//! A follower holds the newest step, for the least reading.

use std::fs;
use std::time::Duration;

use parablob::{Blob, Follower, NewStep, Retention, State, Store, StoreOptions, bf16};
use rand::prelude::*;

use crate::support::*;

const COUNT: usize = 3 * MIB / 2;

struct Trainer(Vec<bf16>, StdRng);

impl Trainer {
    fn new() -> Self {
        Self(weights(0, COUNT).into_iter().map(bf16::from_f32).collect(), StdRng::seed_from_u64(1))
    }

    /// Moves a hundredth of the values by one or two units, and returns how many that is.
    fn train(&mut self) -> usize {
        let places = rand::seq::index::sample(&mut self.1, COUNT, COUNT / 100);
        for at in places.iter() {
            let by = *[-2, -1, 1, 2].choose(&mut self.1).unwrap();
            self.0[at] = bf16::from_bits(self.0[at].to_bits().wrapping_add_signed(by));
        }
        places.len()
    }

    fn state(&self) -> State {
        state_of([("w", Blob::from(self.0.clone()))])
    }
}

fn deltas() -> StoreOptions {
    StoreOptions::new().compress(true).delta(true)
}

fn turn(follower: &mut Follower, model: &mut Blob<bf16>) -> Option<u64> {
    let now = follower.next_with(Duration::ZERO, |step| step.load_into([("w", &mut *model)]));
    now.unwrap().map(|now| now.step.step)
}

#[cfg(target_os = "linux")]
#[test]
fn a_small_step_costs_under_two_bytes_a_change_to_store_and_to_follow() {
    alone(|| {
        let folder = Folder::new();
        let store = deltas().open(folder.path()).unwrap();
        let mut trainer = Trainer::new();
        let mut model = Blob::zeros([COUNT]).unwrap();
        let mut follower = store.follow();
        assert_eq!(turn(&mut follower, &mut model), None);
        store.save(0, &trainer.state()).unwrap();
        assert_eq!(turn(&mut follower, &mut model), Some(0));
        let mut step = 0;
        for steps in [1, 1, 3] {
            let mut added = 0;
            for _ in 0..steps {
                let changes = trainer.train();
                step += 1;
                let bytes = store.save(step, &trainer.state()).unwrap().step.added_bytes as usize;
                assert!(bytes <= changes * 16 / 10, "{bytes} bytes for {changes} changes");
                added += bytes;
            }
            let (now, read, _) = counting_reads(|| turn(&mut follower, &mut model));
            assert!(now == Some(step) && model.to_vec().unwrap() == trainer.0);
            assert!(read < 2 * added + 20_000, "{read} bytes for {added}");
            assert_eq!(turn(&mut follower, &mut model), None);
        }
    });
}

#[test]
fn a_follower_is_right_whatever_became_of_the_model_the_chain_or_the_steps() {
    let place = Place::new();
    let options = deltas().max_deltas(2).retention(Retention::new().last(2));
    let store = options.open(place.path()).unwrap();
    let mut trainer = Trainer::new();
    let mut model = Blob::zeros([COUNT]).unwrap();
    let mut follower = store.follow();
    for step in 0..8 {
        trainer.train();
        store.save(step, &trainer.state()).unwrap();
        match step {
            1 => model.mutable_cpu_data().unwrap()[5] = bf16::NAN,
            3..=5 => continue,
            _ => {}
        }
        assert_eq!(turn(&mut follower, &mut model), Some(step));
        assert!(model.to_vec().unwrap() == trainer.0, "step {step}");
    }
    trainer.train();
    store.save(NewStep::new(7).replace(true), &trainer.state()).unwrap();
    assert_eq!(turn(&mut follower, &mut model), Some(7));
    assert!(model.to_vec().unwrap() == trainer.0);
    store.rewind(6).unwrap();
    assert_eq!(turn(&mut follower, &mut model), Some(6));
    assert!(
        parablob::diff(&state_of([("w", &model)]), &store.open_step(6).unwrap())
            .unwrap()
            .is_empty()
    );
}

#[test]
fn a_damaged_step_is_not_given_and_leaves_no_trace_in_the_model() {
    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    let mut trainer = Trainer::new();
    let mut model = Blob::zeros([COUNT]).unwrap();
    let mut follower = store.follow();
    store.save(1, &trainer.state()).unwrap();
    turn(&mut follower, &mut model);
    let held = trainer.0.clone();
    trainer.train();
    store.save(2, &trainer.state()).unwrap();
    let file = folder.join(folder.names().last().unwrap());
    let mut bytes = fs::read(&file).unwrap();
    bytes[5 * MIB / 2] ^= 1;
    fs::write(file, bytes).unwrap();

    assert_eq!(turn(&mut follower, &mut model), None);
    assert!(model.to_vec().unwrap() == held);
    store.save(3, &trainer.state()).unwrap();
    assert_eq!(turn(&mut follower, &mut model), Some(3));
    assert!(model.to_vec().unwrap() == trainer.0);
}

#[cfg(target_os = "linux")]
#[test]
fn the_deltas_of_many_writers_are_followed() {
    use crate::store_parts::save_parts;
    use parablob::Value;

    alone(|| {
        let folder = Folder::new();
        let store = deltas().open(folder.path()).unwrap();
        let mut trainer = Trainer::new();
        let mut model = Blob::zeros([COUNT]).unwrap();
        let mut follower = store.follow();
        for step in 0..3 {
            trainer.train();
            let share = |(rank, values): (usize, &[bf16])| {
                let values = Blob::from(values.to_vec());
                state_of([("w", Value::boxes(&[COUNT], [([rank * COUNT / 2], &values)]).unwrap())])
            };
            let shares = Vec::from_iter(trainer.0.chunks(COUNT / 2).enumerate().map(share));
            store.commit_parts(step, &save_parts(&store, step, &shares)).unwrap();
            let (now, read, _) = counting_reads(|| turn(&mut follower, &mut model));
            assert!(now == Some(step) && model.to_vec().unwrap() == trainer.0);
            assert!(step == 0 || read < COUNT / 20, "{read}");
        }
    });
}

#[cfg(feature = "testing")]
#[test]
fn testing_a_model_on_a_gpu_is_followed_there() {
    let gpu = parablob::testing::SimulatedGpu::new();
    let folder = Folder::new();
    let store = deltas().open(folder.path()).unwrap();
    let mut trainer = Trainer::new();
    let mut model = Blob::zeros([COUNT]).unwrap();
    drop(model.mutable_gpu_data_on(&gpu.stream()).unwrap());
    let mut follower = store.follow();
    for step in 0..3 {
        trainer.train();
        store.save(step, &trainer.state()).unwrap();
        // Only the new delta can lead to the step now.
        if step == 2 {
            let first = folder.names().into_iter().find(|name| name.starts_with("step")).unwrap();
            fs::write(folder.join(&first), "").unwrap();
        }
        assert_eq!(turn(&mut follower, &mut model), Some(step));
        assert_eq!(model.head(), parablob::Head::AtGpu);
    }
    assert!(model.to_vec().unwrap() == trainer.0);
}
