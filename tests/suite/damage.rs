//! Files that are damaged, cut short, foreign or from a later release.

use std::fs;

use parablob::{Blob, ErrorKind, LazyBlob, OpenOptions, SaveOptions};

use crate::support::*;

/// Whatever can be read of a changed file must be right, and `verify` must object.
fn assert_caught(original: &parablob::State, changed: &[u8], what: &str) {
    let Ok(file) = opened(changed).inspect_err(|error| {
        assert!(error.is_damage() || error.kind() == ErrorKind::Foreign, "{what}: {error:?}")
    }) else {
        return;
    };
    assert_eq!(file.plain_values(), original.plain_values(), "{what}");
    for ((name, blob), (_, expected)) in file.blobs().into_iter().zip(original.blobs()) {
        match blob.read() {
            Ok(found) => {
                assert!(*found.cpu_data().unwrap() == bytes_of(expected), "{what}: {name}")
            }
            Err(error) => assert!(
                error.is_damage() && error.blob().is_some() && error.file().is_some(),
                "{what}: {error:?}"
            ),
        }
    }
    assert!(!file.verify().unwrap().damage.is_empty(), "{what} went unnoticed");
}

#[test]
fn every_flipped_byte_and_every_cut_is_caught() {
    let state = everything();
    for compress in [false, true] {
        let bytes = encoded(&state, &SaveOptions::new().compress(compress));
        for at in 0..bytes.len() {
            for mask in [1 << (at % 8), 0x10, 0xff] {
                let mut changed = bytes.clone();
                changed[at] ^= mask;
                assert_caught(
                    &state,
                    &changed,
                    &format!("byte {at} ^ {mask:#x}, compress {compress}"),
                );
            }
            assert!(opened(&bytes[..at]).is_err());
            if at > 2 {
                assert_fails(opened(&bytes[..at]), ErrorKind::Truncated, &["cut short"]);
            }
        }
        assert!(opened(&[&bytes[..], b"\n"].concat()).unwrap_err().is_damage());
    }
}

#[test]
fn one_flipped_bit_fails_its_own_blob_only() {
    let folder = Folder::new();
    let mut bytes = encoded(
        &state_of([
            ("good", Blob::from(vec![1.0f32; 500])),
            ("bad", Blob::from(vec![1234.5f32; 500])),
        ]),
        &SaveOptions::new(),
    );
    let at = find(&bytes, &1234.5f32.to_le_bytes());
    bytes[at + 3] ^= 1;
    let path = folder.write("model.pblob", bytes);
    // SAFETY: nothing changes the file.
    for file in [parablob::open(&path), unsafe { parablob::open_mapped(&path) }].map(Result::unwrap)
    {
        assert_fails(
            file.get::<Blob<f32>>("bad"),
            ErrorKind::Damaged,
            &["model.pblob", "\"bad\"", "checksum"],
        );
        assert_fails(
            file.get::<LazyBlob>("bad").unwrap().read_box(&[400..401]),
            ErrorKind::Damaged,
            &["\"bad\""],
        );
        assert_fails(file.load(), ErrorKind::Damaged, &["\"bad\""]);
        let mut target = Blob::from(vec![7.0f32; 500]);
        assert_fails(file.load_matching([("bad", &mut target)]), ErrorKind::Damaged, &[]);
        assert!(!target.to_vec().unwrap().contains(&4938.0));
        assert_eq!(file.get::<Blob<f32>>("good").unwrap().sum().unwrap(), 500.0);
    }
    let unverified: Blob<f32> =
        OpenOptions::new().verify(false).open(&path).unwrap().get("bad").unwrap();
    assert_eq!(unverified.to_vec().unwrap()[0], 4938.0);
}

#[test]
fn a_box_reads_only_the_chunks_under_it() {
    let mut bytes = encoded(
        &state_of([("w", Blob::from_vec([4, MIB], vec![1u8; 4 * MIB]).unwrap())]),
        &SaveOptions::new(),
    );
    bytes[3 * MIB / 2] ^= 1;
    let blob: LazyBlob = opened(&bytes).unwrap().get("w").unwrap();
    assert_eq!(
        [0, 1, 2, 3].map(|row| blob.read_box(&[row..row + 1, 5..9]).is_ok()),
        [true, false, true, true]
    );
}

#[test]
fn truncation_after_opening_is_an_error_and_not_a_signal() {
    let folder = Folder::new();
    let path = folder.save("a.pblob", &state_of([("w", Blob::from(weights(1, MIB)))]));
    let file = parablob::open(&path).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_len(1000).unwrap();
    assert_fails(file.get::<Blob<f32>>("w"), ErrorKind::Truncated, &["a.pblob", "\"w\""]);
}

#[test]
fn failed_downloads_are_called_what_they_are() {
    let folder = Folder::new();
    let cases: [(&[u8], _); 6] = [
        (
            b"version https://git-lfs.github.com/spec/v1\r\noid sha256:4d7a\r\nsize 12345\r\n",
            "Git LFS pointer",
        ),
        (b"\xef\xbb\xbf\n<!DOCTYPE html>\n<html><title>404</title>", "web page"),
        (b"<?xml version=\"1.0\"?><Error><Code>AccessDenied</Code></Error>", "error page"),
        (b"Entry not found", "Entry not found"),
        (b"{\"error\":\"Invalid username or password.\"}", "Invalid username"),
        (&[0xfe; 5000], "no format"),
    ];
    for (contents, words) in cases {
        assert_fails(
            parablob::open(folder.write("model.safetensors", contents)),
            ErrorKind::Foreign,
            &["model.safetensors", words],
        );
    }
    assert_fails(parablob::open(folder.write("empty.pblob", "")), ErrorKind::Truncated, &["empty"]);
    assert_fails(
        parablob::open(folder.join("absent.pblob")),
        ErrorKind::NotFound,
        &["absent.pblob"],
    );
}

/// A file of these index fields and no payload, with a true checksum.
pub fn file_with_index(index: &[u8]) -> Vec<u8> {
    let empty = encoded(&parablob::State::new(), &SaveOptions::new());
    let mut record = Vec::new();
    let mut footer = empty[empty.len() - 48..].to_vec();
    prost::encoding::bytes::encode(5, &index.to_vec(), &mut record);
    footer[12..20].copy_from_slice(&record.len().to_le_bytes());
    footer[22..38].copy_from_slice(&twox_hash::XxHash3_128::oneshot(&record).to_le_bytes());
    [&empty[..16], &record, &footer].concat()
}

#[test]
fn files_of_a_later_release_are_refused_by_name() {
    const NULL: &[u8] = &[0x22, 2, 0x10, 1];
    let open = |parts: &[&[u8]]| opened(&file_with_index(&parts.concat()));
    assert!(open(&[&[8, 1], NULL, &[0xf8, 0x01, 5]]).is_ok(), "an unknown field is skipped");
    assert_fails(open(&[&[8, 2], NULL]), ErrorKind::TooNew, &["version 2"]);
    assert_fails(open(&[&[8, 1], b"\x12\x06sparse", NULL]), ErrorKind::TooNew, &["\"sparse\""]);
    assert_fails(
        open(&[&[8, 1], &[0x22, 2, 0x68, 0], &[0x2a, 3, 0x80, 1, 99]]),
        ErrorKind::TooNew,
        &["element type 99"],
    );
}

#[test]
fn numbers_in_an_index_size_nothing_until_they_are_checked() {
    let open = |parts: &[&[u8]]| opened(&file_with_index(&parts.concat()));
    let two_to_the_40 = [0x80, 0x80, 0x80, 0x80, 0x80, 0x20];
    assert_fails(
        open(&[&[8, 1, 0x22, 7, 0x48], &two_to_the_40]),
        ErrorKind::Damaged,
        &["ends early"],
    );
    let blob = [8, 1, 0x22, 2, 0x68, 0, 0x2a];
    assert_fails(
        open(&[&blob, &[14, 8], &two_to_the_40, &[8], &two_to_the_40]),
        ErrorKind::Limit,
        &["overflow"],
    );
    assert_fails(
        open(&[&blob, &[7, 8], &two_to_the_40]).unwrap().load(),
        ErrorKind::Damaged,
        &["uncovered"],
    );
    assert_fails(
        open(&[&[8, 1], &[0x22, 2, 0x48, 1].repeat(100_000)]),
        ErrorKind::Limit,
        &["nesting"],
    );
}

#[test]
fn an_unknown_codec_is_too_new() {
    use crate::builders::{int, nested};
    let columns = [int(3, 1), int(4, 0), int(5, 0), int(6, 4), int(7, 9)].concat();
    let piece = nested(19, &[&nested(5, &[&nested(1, &[&[0; 16]]), &columns])]);
    let index = [int(1, 1), nested(4, &[&int(13, 0)]), nested(5, &[&int(1, 1), &piece])].concat();
    let file = opened(&file_with_index(&index)).unwrap();
    assert_fails(file.load(), ErrorKind::TooNew, &["codec 9"]);
    assert_fails(file.verify(), ErrorKind::TooNew, &["codec 9"]);
}
