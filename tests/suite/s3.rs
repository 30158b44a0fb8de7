//! What only S3 can show. `python/test.sh` starts a server, and runs these and the store's tests on it.

use crate::support::*;

#[test]
#[ignore = "needs an S3 server"]
fn the_blocking_calls_work_inside_a_tokio_runtime() {
    let place = Place::new();
    assert!(place.path().starts_with("s3://"));
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        parablob::save(&everything(), place.path()).unwrap();
        assert_same(&everything(), &parablob::open(place.path()).unwrap());
    });
}
