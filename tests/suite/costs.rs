//! What is read, and what is stored, follows the work.

use std::fs;

use parablob::{Blob, DType, ErrorKind, Format, LazyBlob, SaveOptions, Store, Value};

use crate::store_parts::save_parts;
use crate::support::*;

#[test]
fn column_shards_are_read_once() {
    alone(|| {
        for (ranks, rows, width) in [(48, 2200, 512), (1000, 500, 16)] {
            let folder = Folder::new();
            let store = Store::open(folder.join("run")).unwrap();
            let shard = |rank: usize| {
                let values = Blob::from_vec([rows, width], vec![rank as u8; rows * width]).unwrap();
                state_of([(
                    "w",
                    Value::boxes(&[rows, ranks * width], [([0, rank * width], &values)]).unwrap(),
                )])
            };
            let receipts = save_parts(&store, 1, &Vec::from_iter((0..ranks).map(shard)));
            store.commit_parts(1, &receipts).unwrap();
            let step = store.open_step(1).unwrap();
            let blob: LazyBlob = step.get("w").unwrap();
            let row: Vec<_> = (0..ranks * width).map(|at| (at / width) as u8).collect();
            let most = blob.size() + blob.size() / 50;

            let (values, read, _) = counting_reads(|| bytes_of(&blob));
            assert!(read < most && values.chunks(row.len()).all(|found| found == row), "{read}");
            let mut exported = Vec::new();
            let (_, read, _) = counting_reads(|| {
                SaveOptions::new().export_to(&step, &mut exported, Format::Npy).unwrap()
            });
            assert!(read < most && exported.ends_with(&values), "{read}");
            let (inner, read, _) =
                counting_reads(|| bytes_of(&blob.slice(&[0..rows, 3..row.len()]).unwrap()));
            assert!(
                read < most && inner.chunks(row.len() - 3).all(|found| *found == row[3..]),
                "{read}"
            );
        }
    });
}

#[test]
fn small_reused_blobs_are_read_in_few_calls_with_little_waste() {
    alone(|| {
        let folder = Folder::new();
        let store = Store::open(folder.path()).unwrap();
        for step in 1..4 {
            let seed = |at: u64| if at.is_multiple_of(3) { at + 10_000 * step } else { at };
            store
                .save(step, &state_of((0..2000).map(|at| (at, Blob::from(vec![seed(at); 256])))))
                .unwrap();
        }
        let size = 2000 * 2048;
        let (_, read, calls) = counting_reads(|| store.resume_with(|step| step.load()).unwrap());
        assert!(read < size * 3 / 2 && calls < 100, "{read} bytes in {calls} calls");
        // This reads the framing between the chunks too.
        let (_, read, calls) = counting_reads(|| store.resume().unwrap());
        assert!(read < size * 2 && calls < 150, "{read} bytes in {calls} calls");
    });
}

#[test]
fn damage_that_many_steps_share_is_found_once() {
    alone(|| {
        let folder = Folder::new();
        let store = Store::open(folder.path()).unwrap();
        let state = state_of([("frozen", patterned(DType::U8, &[4 * MIB], 1))]);
        (0..20).for_each(|step| drop(store.save(step, &state).unwrap()));
        for name in folder.names().iter().filter(|name| name.starts_with("step")).take(2) {
            let mut bytes = fs::read(folder.join(name)).unwrap();
            bytes[7 * MIB / 2] ^= 1;
            folder.write(name, bytes);
        }
        let (_, read, _) = counting_reads(|| {
            assert_fails(store.resume_with(|step| step.load()), ErrorKind::Damaged, &["no step"]);
            assert_fails(store.resume(), ErrorKind::Damaged, &["no step"]);
            assert!(store.audit().unwrap().steps.iter().all(|(_, damage)| damage.len() == 1));
        });
        assert!(read < 3 * 2 * 5 * MIB, "{read}");
    });
}

#[test]
fn a_root_grows_with_the_steps_alone() {
    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    let experts = |step: u64| {
        state_of((0..120).map(|at| (at, Blob::from(vec![2 * at + u64::from(at < step); 1024]))))
    };
    let root_after = |step| {
        store.save(step, &experts(step)).unwrap();
        fs::read(folder.join(folder.names().iter().rfind(|name| name.starts_with("root")).unwrap()))
            .unwrap()
    };
    let roots: Vec<_> = (0..120).map(root_after).collect();
    assert!(roots[119].len() < 120 * 170, "{}", roots[119].len());
    // The first step leans on nothing, so its root needs no feature.
    let needs_the_feature = |root: &[u8]| root.windows(11).any(|window| window == b"need-ranges");
    assert!(!needs_the_feature(&roots[0]) && needs_the_feature(&roots[2]));
    store.prune(&parablob::Retention::new().last(1).every(60)).unwrap();
    for step in [0, 60, 119] {
        assert_same(&experts(step), &store.open_step(step).unwrap());
    }
}

#[test]
fn there_may_be_more_shards_than_descriptors() {
    let folder = Folder::new();
    folder.save(
        "m.pblob",
        &state_of((0..100u64).map(|at| (format!("t{at}"), Blob::from(vec![at; 100])))),
    );
    for line in ["convert m.pblob model.safetensors --shard-size 1KB", "diff m.pblob ."] {
        let output = crate::saving::in_shell(&folder, "ulimit -n 32", line);
        assert!(output.status.success(), "{output:?}");
    }
    assert_eq!(folder.names().len(), 102);
}
