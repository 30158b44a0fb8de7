//! Each limit, from both sides, for writers and readers.

use parablob::{Blob, ErrorKind, Format, Limits, OpenOptions, SaveOptions, State, Value};

use crate::support::*;

/// Checks that `limits` takes the first state and refuses the second, which `raised` takes.
#[track_caller]
fn assert_boundary(name: &str, limits: Limits, raised: Limits, [inside, outside]: [State; 2]) {
    let open = |bytes: &[u8], limits| OpenOptions::new().limits(limits).open_bytes(bytes.to_vec());
    assert_same(
        &inside,
        &open(&encoded(&inside, &SaveOptions::new().limits(limits)), limits).unwrap(),
    );
    assert_fails(
        SaveOptions::new().limits(limits).export_to(&outside, Vec::new(), Format::Pblob),
        ErrorKind::Limit,
        &[name],
    );
    let bytes = encoded(&outside, &SaveOptions::new().limits(raised));
    assert_fails(open(&bytes, limits), ErrorKind::Limit, &[name]);
    assert_same(&outside, &open(&bytes, raised).unwrap());
}

fn with(change: impl FnOnce(&mut Limits)) -> Limits {
    let mut limits = Limits::default();
    change(&mut limits);
    limits
}

#[test]
fn nesting() {
    let nest =
        |depth| State::from_root((0..depth).fold(Value::Null, |inner, _| vec![inner].into()));
    assert_boundary(
        "nesting",
        Limits::default(),
        with(|limits| limits.nesting = 129),
        [128, 129].map(nest),
    );
}

#[test]
fn rank() {
    let blob = |rank| State::from_root(Blob::<u8>::zeros(vec![1; rank]).unwrap());
    assert_boundary("rank", Limits::default(), with(|limits| limits.rank = 33), [32, 33].map(blob));
}

#[test]
fn entries() {
    let list = |nodes: usize| State::from_root(vec![Value::Null; nodes - 1]);
    assert_boundary(
        "entries",
        with(|limits| limits.entries = 1000),
        Limits::default(),
        [1000, 1001].map(list),
    );
}

#[test]
fn index_bytes() {
    let text = |length| State::from_root("x".repeat(length));
    // All of a file with no blobs is index, but for the magic and the footer.
    let exact = encoded(&text(1000), &SaveOptions::new()).len() - 16 - 48;
    assert_boundary(
        "index_bytes",
        with(|limits| limits.index_bytes = exact),
        Limits::default(),
        [1000, 1001].map(text),
    );
}
