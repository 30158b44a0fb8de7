//! `Blob<T>` on the host. The library's own unit tests cover the GPU's side.

use parablob::{AnyBlob, Blob, Complex, DType, ErrorKind, Head, State, bf16};

use crate::support::*;

#[test]
fn blobs_start_empty_unversioned_and_unallocated() {
    let blob = Blob::<f32>::default();
    assert_eq!((blob.shape(), blob.count(), blob.version()), (&[0][..], 0, None));
    assert!(blob.cpu_data().unwrap().is_empty());
    assert_eq!(Blob::<f64>::zeros([]).unwrap().to_vec().unwrap(), [0.0]);
    let huge = Blob::<f32>::zeros([1 << 30, 1 << 28]).unwrap();
    assert_eq!((huge.count(), huge.head()), (1 << 58, Head::Uninitialized));
    assert_fails(huge.cpu_data(), ErrorKind::OutOfMemory, &["cannot allocate"]);
}

#[test]
fn a_shape_that_overflows_is_an_error() {
    assert_fails(Blob::<f32>::zeros([1 << 40, 1 << 40]), ErrorKind::Limit, &["overflow"]);
    assert_fails(Blob::<f64>::zeros([1 << 62]), ErrorKind::Limit, &["overflow"]);
    let mut blob = Blob::from(vec![1u8]);
    assert_fails(blob.reshape([1 << 40, 1 << 40]), ErrorKind::Limit, &[]);
    assert_eq!(blob.to_vec().unwrap(), [1]);
    assert_fails(AnyBlob::zeroed(DType::F4, [3]), ErrorKind::InvalidInput, &["whole bytes"]);
}

#[test]
fn reshape_reallocates_only_past_the_capacity() {
    let mut blob = Blob::from(vec![1, 2, 3, 4]);
    let alias = blob.alias();
    blob.reshape([1, 2]).unwrap();
    assert_eq!((blob.capacity(), blob.to_vec().unwrap()), (4, vec![1, 2]));
    blob.reshape_like(&Blob::<u8>::zeros([2, 2]).unwrap()).unwrap();
    assert_eq!(blob.to_vec().unwrap(), [1, 2, 3, 4]);
    assert!(blob.shares_data_with(&alias));
    blob.reshape([5]).unwrap();
    assert_eq!((blob.to_vec().unwrap(), alias.to_vec().unwrap()), (vec![0; 5], vec![1, 2, 3, 4]));
}

#[test]
fn growing_after_sharing_leaves_the_other_blob_intact() {
    let mut a = Blob::<i32>::zeros([100]).unwrap();
    let b = Blob::from(vec![7; 10]);
    a.reshape([10]).unwrap();
    a.share_data(&b).unwrap();
    a.reshape([50]).unwrap();
    a.mutable_cpu_data().unwrap().fill(1);
    assert_eq!((a.count(), b.to_vec().unwrap()), (50, vec![7; 10]));
}

#[test]
fn copies_compare_whole_shapes_and_reach_aliases() {
    let source = Blob::from_vec([2, 3, 1], vec![1, 2, 3, 4, 5, 6]).unwrap();
    assert_fails(
        Blob::zeros([2, 3]).unwrap().copy_from(&source),
        ErrorKind::Mismatch,
        &["[2, 3]", "[2, 3, 1]"],
    );
    let mut target = Blob::default();
    target.reshape_and_copy_from(&source).unwrap();
    assert_eq!(
        (target.shape(), target.to_vec().unwrap()),
        (source.shape(), source.to_vec().unwrap())
    );
    let alias = target.alias();
    target.copy_from(&Blob::zeros([2, 3, 1]).unwrap()).unwrap();
    target.copy_from(&alias).unwrap();
    assert_eq!(alias.to_vec().unwrap(), [0; 6]);
}

#[test]
fn swap_exchanges_values_and_not_versions() {
    let mut a = Blob::from(vec![1]);
    let mut b = Blob::from(vec![2]);
    a.set_version(5);
    a.swap(&mut b).unwrap();
    assert_eq!(
        (a.to_vec().unwrap(), a.version(), b.to_vec().unwrap(), b.version()),
        (vec![2], Some(5), vec![1], None)
    );
    assert_fails(a.swap(&mut Blob::from_vec([1, 1], vec![3]).unwrap()), ErrorKind::Mismatch, &[]);
}

#[test]
fn conflicting_views_are_errors() {
    let mut a = Blob::from(vec![1]);
    let mut b = a.alias();
    let reading = a.cpu_data().unwrap();
    assert_eq!(b.to_vec().unwrap(), [1]);
    assert_fails(b.mutable_cpu_data(), ErrorKind::Busy, &[]);
    assert_fails(b.set_cpu_data(vec![2]), ErrorKind::Busy, &[]);
    drop(reading);
    let writing = a.mutable_cpu_data().unwrap();
    assert_fails(b.cpu_data(), ErrorKind::Busy, &[]);
    assert_fails(
        parablob::save(&state_of([("w", &b)]), Folder::new().join("w.pblob")),
        ErrorKind::Busy,
        &["\"w\""],
    );
    drop(writing);
    assert!(b.mutable_cpu_data().is_ok());
}

#[test]
fn threads_never_see_a_half_written_blob_or_a_changed_snapshot() {
    let blob = Blob::<u32>::zeros([500]).unwrap();
    let is_uniform = |values: &[u32]| values.iter().all(|&value| value == values[0]);
    let writes: u32 = std::thread::scope(|scope| {
        let work = |mut blob: Blob<u32>| {
            let mut writes = 0;
            for _ in 0..3000 {
                let before = blob.snapshot().map(|snapshot| (snapshot.to_vec().unwrap(), snapshot));
                if let Ok(mut view) = blob.mutable_cpu_data() {
                    view.iter_mut().for_each(|value| *value += 1);
                    writes += 1;
                }
                assert!(blob.cpu_data().map_or(true, |view| is_uniform(&view)));
                assert!(before.map_or(true, |(values, snapshot)| is_uniform(&values)
                    && snapshot.to_vec().unwrap() == values));
            }
            writes
        };
        [(); 4]
            .map(|()| blob.alias())
            .map(|alias| scope.spawn(move || work(alias)))
            .map(|thread| thread.join().unwrap())
            .iter()
            .sum()
    });
    assert!(writes > 0);
    assert_eq!(blob.to_vec().unwrap(), [writes; 500]);
}

#[test]
fn vectors_are_adopted_without_a_copy() {
    let mut blob = Blob::zeros([2]).unwrap();
    let values = vec![Complex { re: 1.0f32, im: 2.0 }; 2];
    let alias = blob.alias();
    let address = values.as_ptr();
    blob.set_cpu_data(values).unwrap();
    assert_eq!(alias.cpu_data().unwrap().as_ptr(), address);
    drop(alias);
    let values = blob.into_vec().unwrap();
    assert_eq!(values.as_ptr(), address);
    assert_fails(Blob::from_slice([3], &values), ErrorKind::Mismatch, &["needs 3 values, found 2"]);
}

#[test]
fn nothing_is_cast_and_bools_are_checked() {
    assert_fails(
        Blob::from(vec![1u32]).into_any().into_typed::<f32>(),
        ErrorKind::Mismatch,
        &["f32", "u32"],
    );
    assert!(AnyBlob::from_bytes(DType::Bool, [2], &[1, 2]).is_err());
    let flags = Blob::from(vec![true]);
    flags.alias().into_any().mutable_cpu_data().unwrap()[0] = 3;
    assert_fails(flags.cpu_data(), ErrorKind::Damaged, &["bool"]);
    assert!(parablob::save(&State::from_root(&flags), Folder::new().join("flags.pblob")).is_err());
}

#[test]
fn sums_and_means_say_which_they_are() {
    let blob = Blob::from(vec![1.0f32, -2.0, 3.0, -6.0]);
    assert_eq!(
        [blob.sum(), blob.abs_sum(), blob.mean(), blob.abs_mean()].map(Result::unwrap),
        [-4.0, 12.0, -1.0, 3.0]
    );
    assert_eq!(Blob::<f32>::default().mean().unwrap(), 0.0);
    assert_eq!(Blob::from(vec![i32::MIN; 100]).abs_sum().unwrap(), 100.0 * 2f64.powi(31));
    assert_eq!(Blob::from(vec![bf16::ONE; 1000]).sum().unwrap(), 1000.0);
    assert_eq!(Blob::from(vec![f64::INFINITY, 1.0]).sum().unwrap(), f64::INFINITY);
    assert!(Blob::from(vec![f32::NAN; 40]).sum().unwrap().is_nan());
}

#[test]
fn a_hundred_million_values_sum_accurately() {
    let sum = Blob::from(vec![0.1f32; 100_000_000]).sum().unwrap();
    assert!((sum / (f64::from(0.1f32) * 1e8) - 1.0).abs() < 1e-15, "{sum}");
}

#[cfg(feature = "ndarray")]
#[test]
fn arrays_convert_in_logical_order() {
    use ndarray::{ArrayD, array, s};
    let matrix = array![[1, 2, 3], [4, 5, 6]];
    assert_eq!(Blob::try_from(matrix.t()).unwrap().to_vec().unwrap(), [1, 4, 2, 5, 3, 6]);
    assert_eq!(
        Blob::try_from(matrix.clone().slice_move(s![1.., ..])).unwrap().to_vec().unwrap(),
        [4, 5, 6]
    );
    assert_eq!(
        ArrayD::try_from(Blob::try_from(matrix.clone()).unwrap()).unwrap(),
        matrix.into_dyn()
    );
}

#[test]
fn a_vector_that_was_saved_in_the_background_comes_back_uncopied_and_unshared() {
    let folder = tempfile::tempdir().unwrap();
    let values = vec![1f32; 1 << 16];
    let store = parablob::Store::open(folder.path()).unwrap();
    let address = values.as_ptr();
    let blob = Blob::from(values);
    store.save_async(1, parablob::State::from_root(&blob)).unwrap().wait().unwrap();
    store.wait().unwrap();
    let values = blob.into_vec().unwrap();
    assert_eq!(values.as_ptr(), address);
}

#[test]
fn a_vector_of_bools_never_comes_back_with_another_byte() {
    let blob = Blob::from(vec![false]);
    blob.alias().into_any().mutable_cpu_data().unwrap()[0] = 7;
    assert!(blob.into_vec().is_err());
}
