//! Public files in other people's formats, which are kept outside the repository.

use std::path::PathBuf;

use parablob::ErrorKind;
use sha2::{Digest, Sha256};

use crate::support::*;

#[test]
#[ignore = "needs the public samples, in the folder $PARABLOB_SAMPLES"]
fn public_samples_give_their_expected_values() {
    let samples = PathBuf::from(std::env::var_os("PARABLOB_SAMPLES").expect("PARABLOB_SAMPLES"));
    let mut files = 0;
    for list in ["expected.json", "expected_generated.json"] {
        let list: serde_json::Map<_, _> =
            serde_json::from_slice(&std::fs::read(samples.join(list)).unwrap()).unwrap();
        for (path, expected) in list {
            // From memory, so that no name or extension can help.
            let file = opened(&std::fs::read(samples.join(&path)).unwrap())
                .unwrap_or_else(|error| panic!("{path}: {error}"));
            let found = file.blobs();
            let expected = expected.as_array().unwrap();
            assert_eq!(found.len(), expected.len(), "{path}");
            for ((name, blob), expected) in found.into_iter().zip(expected) {
                let hash = format!("{:x}", Sha256::digest(bytes_of(blob)));
                let found = serde_json::json!([
                    name,
                    blob.dtype().name(),
                    blob.shape(),
                    hash,
                    blob.version()
                ]);
                assert_eq!(
                    found,
                    serde_json::json!(
                        ["name", "dtype", "shape", "sha256", "version"].map(|key| &expected[key])
                    ),
                    "{path}"
                );
            }
            files += 1;
        }
    }
    assert_eq!(files, 28);
    let irregular = parablob::open(samples.join("caffe-irregular/bigdl_test_persist.caffemodel"));
    assert!(assert_fails(irregular, ErrorKind::Damaged, &["bytes of data"]).blob().is_some());
}
