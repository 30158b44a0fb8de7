//! Calls that a Rust user would try first.

use std::collections::{BTreeMap, HashMap};
use std::error::Error as _;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};

use parablob::{Blob, Error, ErrorKind, SaveOptions, State, Store, Value};

use crate::support::*;

#[test]
fn a_verification_becomes_a_result() {
    let values = weights(1, 1000);
    let mut bytes = encoded(&state_of([("w", Blob::from(values.clone()))]), &SaveOptions::new());
    opened(&bytes).unwrap().verify().unwrap().into_result().unwrap();
    let at = find(&bytes, &values[5].to_le_bytes());
    bytes[at] ^= 1;
    assert_fails(
        opened(&bytes).unwrap().verify().unwrap().into_result(),
        ErrorKind::Damaged,
        &["w"],
    );
}

#[test]
fn a_blob_reads_as_a_vec_of_its_own_type_only() {
    let state = state_of([("w", Blob::from_vec([2, 2], vec![1f32, 2.0, 3.0, 4.0]).unwrap())]);
    assert_eq!(state.get::<Vec<f32>>("w").unwrap(), [1.0, 2.0, 3.0, 4.0]);
    assert_fails(state.get::<Vec<u8>>("w"), ErrorKind::Mismatch, &["w", "f32"]);
}

#[test]
fn a_long_list_of_numbers_leads_its_user_to_a_blob() {
    if let Some(count) = child_argument() {
        return State::new().insert("w", vec![0f32; count.parse().unwrap()]).unwrap();
    }
    let said = |count| {
        String::from_utf8(
            child(count).stderr(std::process::Stdio::piped()).output().unwrap().stderr,
        )
        .unwrap()
    };
    assert_mentions(&said("100000"), &["Blob::from"]);
    assert_eq!(said("100"), "");
}

#[test]
fn an_error_of_the_resuming_closure_is_not_taken_for_damage() {
    let folder = Folder::new();
    let store = Store::open(folder.join("store")).unwrap();
    (1..3).for_each(|step| drop(store.save(step, &state_of([("step", step)])).unwrap()));
    let torn = folder.write("torn", &encoded(&everything(), &SaveOptions::new())[..200]);
    for own_file in [folder.join("absent"), torn] {
        let mut tried = Vec::new();
        let outcome = store.resume_with(|step| {
            tried.push(step.get::<u64>("step")?);
            parablob::open(&own_file)
        });
        assert_eq!(outcome.unwrap_err().kind(), parablob::open(&own_file).unwrap_err().kind());
        assert_eq!(tried, [2]);
    }
}

#[test]
fn a_nested_error_names_the_value_that_is_wrong() {
    let rates = state_of([("rates", vec![Value::from(0.1), "fast".into()])]);
    let state = state_of([("config", rates)]);
    let outcome = state.get::<BTreeMap<String, Vec<f64>>>("config");
    assert_eq!(outcome.unwrap_err().blob(), Some("config.rates.1"));
}

#[test]
fn both_values_with_one_flat_name_can_be_read() {
    let state = state_of([("a", state_of([("w", 1)]).into()), ("a.w", Value::from(2))]);
    let file = opened(&encoded(&state, &SaveOptions::new())).unwrap();
    assert_eq!(file.get::<u8>("a.w").unwrap(), 2);
    assert_eq!(file.get_at::<u8>(["a", "w"]).unwrap(), 1);
}

#[test]
fn a_chain_of_causes_has_the_error_of_the_system_once() {
    let folder = Folder::new();
    let error = parablob::open(folder.join("absent")).unwrap_err();
    let cause = error.io_error().unwrap().to_string();
    let sources = std::iter::successors(error.source(), |&cause| cause.source());
    let chain = sources.fold(error.to_string(), |text, cause| format!("{text}: {cause}"));
    assert_eq!(chain.matches(&cause).count(), 1, "{chain}");
    let converted = io::Error::from(error);
    assert_eq!(converted.kind(), io::ErrorKind::NotFound);
    assert_eq!(converted.downcast::<Error>().unwrap().kind(), ErrorKind::NotFound);
}

#[test]
fn we_change_no_other_crate_for_the_program_that_uses_us() {
    for (features, unwanted) in [
        ("--all-features", ["preserve_order", "arbitrary_precision", "cuda-1"]),
        ("--features=cuda", ["cudarc", "ndarray", "matrixmultiply"]),
        ("--no-default-features", ["tokio", "clap", "libloading"]),
    ] {
        let mut tree = std::process::Command::new(env!("CARGO"));
        tree.args("tree --locked -e normal --prefix none -f {p}:{f}".split(' ')).arg(features);
        let tree = String::from_utf8(tree.output().unwrap().stdout).unwrap();
        assert_mentions(&tree, &["serde_json"]);
        assert!(!unwanted.iter().any(|name| tree.contains(name)), "{tree}");
    }
}

#[test]
fn tuples_arrays_and_maps_are_values() {
    let sizes = HashMap::from([("b".to_owned(), 2u8), ("a".to_owned(), 1)]);
    let entries = [
        ("betas", Value::from((0.5, "x"))),
        ("grid", [1, 2].into()),
        ("sizes", sizes.clone().into()),
    ];
    let state: State = entries.into_iter().collect();
    assert_eq!(state.get::<(f64, String)>("betas").unwrap(), (0.5, "x".into()));
    assert_eq!(state.get::<[u8; 2]>("grid").unwrap(), [1, 2]);
    assert_fails(state.get::<[u8; 3]>("grid"), ErrorKind::Mismatch, &["grid", "3"]);
    assert_eq!(state.get::<HashMap<String, u8>>("sizes").unwrap(), sizes);
    assert_eq!(
        state.root().to_string(),
        r#"{"betas": tuple([0.5, "x"]), "grid": [1, 2], "sizes": {"a": 1, "b": 2}}"#
    );
}

#[test]
fn blobs_are_collected_and_their_views_are_iterated() {
    let mut blob: Blob<u8> = (1..4).collect();
    for value in &mut blob.mutable_cpu_data().unwrap() {
        *value *= 2;
    }
    assert!((&blob.cpu_data().unwrap()).into_iter().eq(&[2, 4, 6]));
}

/// The least that a runtime does. It never polls unless it is woken.
fn block_on<F: Future>(future: F) -> F::Output {
    struct Signal(std::sync::mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            self.0.send(()).ok();
        }
    }
    let (sender, woken) = std::sync::mpsc::channel();
    let waker = Arc::new(Signal(sender)).into();
    let mut future = std::pin::pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => woken.recv_timeout(std::time::Duration::from_secs(60)).unwrap(),
        }
    }
}

#[test]
fn pending_saves_are_awaited_with_no_runtime() {
    let folder = Folder::new();
    let store = Store::open(folder.join("store")).unwrap();
    let state = state_of([("w", Blob::from(weights(1, 100_000)))]);
    block_on(store.clone().save_async(1, &state).unwrap()).unwrap();
    assert_same(&store.open_step(1).unwrap(), &state);
    block_on(SaveOptions::new().save_async(&state, folder.join("a")).unwrap()).unwrap();
    assert_same(&parablob::open(folder.join("a")).unwrap(), &state);
    let nowhere = SaveOptions::new().save_async(&state, folder.join("a/nowhere")).unwrap();
    assert_mentions(&block_on(nowhere).unwrap_err().to_string(), &["nowhere"]);
}

#[test]
fn saves_of_one_path_land_in_the_order_in_which_they_began() {
    let folder = Folder::new();
    let large = state_of([("w", Blob::<u8>::zeros([30 << 20]).unwrap())]);
    let small = state_of([("w", 1)]);
    let first = SaveOptions::new().save_async(&large, folder.join("a")).unwrap();
    let second = SaveOptions::new().save_async(&small, folder.join("a")).unwrap();
    let third = SaveOptions::new().save_async(&large, folder.join("b")).unwrap();
    folder.save("b", &small);
    [first, second, third].into_iter().for_each(|pending| pending.wait().unwrap());
    ["a", "b"]
        .iter()
        .for_each(|name| assert_same(&parablob::open(folder.join(name)).unwrap(), &small));
}
