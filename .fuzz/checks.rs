//! What the fuzz targets do with their bytes. Any panic is a finding; an error is not.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};
use std::path::Path;

use parablob::{
    Blob, BlobProto, Format, Limits, OpenOptions, Retention, SaveOptions, State, Store,
};
pub use parablob::{DType, Format::*};
use prost::Message;
use prost::encoding::{bytes::encode as put_bytes, decode_varint};

/// A small file may honestly describe large blobs. Those are not read.
const MOST_BYTES: usize = 4 << 20;

fn options() -> OpenOptions {
    let mut limits = Limits::default();
    (limits.expansion_bytes, limits.entries, limits.index_bytes) =
        (MOST_BYTES, 1 << 16, MOST_BYTES);
    OpenOptions::new().threads(1).limits(limits)
}

pub fn open(bytes: &[u8], formats: &[Format]) {
    for &format in formats {
        for verify in [true, false] {
            if let Ok(file) = options().format(format).verify(verify).open_bytes(bytes.to_vec())
                && is_small(&file)
            {
                drop((file.verify(), file.salvage()));
                read_and_save(&file);
            }
        }
    }
}

pub fn detect(bytes: &[u8]) {
    drop(options().open_bytes(bytes.to_vec()));
}

fn is_small(state: &State) -> bool {
    state.blobs().iter().fold(0, |sum: usize, (_, blob)| sum.saturating_add(blob.size()))
        <= MOST_BYTES
}

/// Whatever loads must survive each of our files unchanged.
fn read_and_save(state: &State) {
    for (_, blob) in state.blobs().iter().take(4) {
        drop(blob.read_box(&blob.shape().iter().map(|&dim| dim / 2..dim).collect::<Vec<_>>()));
    }
    let Ok(loaded) = state.load() else { return };
    for format in [Pblob, Pytorch, Safetensors] {
        let mut saved = Vec::new();
        let Ok(report) = SaveOptions::new().threads(1).export_to(&loaded, &mut saved, format)
        else {
            continue;
        };
        let again = OpenOptions::new().threads(1).open_bytes(saved).unwrap().load().unwrap();
        if format != Safetensors && report.left_out.is_empty() {
            let listed = |state: &State| format!("{:?} {:?}", state.root(), state.metadata());
            assert_eq!(listed(&loaded), listed(&again));
        }
        for ((_, a), (_, b)) in loaded.blobs().into_iter().zip(again.blobs()) {
            assert!(
                *a.read().unwrap().cpu_data().unwrap() == *b.read().unwrap().cpu_data().unwrap()
            );
        }
    }
}

fn hash(bytes: &[u8]) -> Vec<u8> {
    twox_hash::XxHash3_128::oneshot(bytes).to_le_bytes().into()
}

fn delimited(field: u32, contents: &[u8]) -> Vec<u8> {
    let mut record = Vec::new();
    put_bytes(field, &contents.to_vec(), &mut record);
    record
}

/// An index record with its length put right.
fn index_record(record: &[u8]) -> Vec<u8> {
    let mut contents = record.get(1..).unwrap_or_default();
    drop(decode_varint(&mut contents));
    delimited(5, contents)
}

/// Rewrites the footer to suit a mutated index, so that the fuzzer gets past the checksum.
pub fn with_index_resealed(file: &[u8]) -> Vec<u8> {
    let Some((body, footer)) = file.split_last_chunk::<48>() else { return Vec::new() };
    let offset = usize::from_le_bytes(footer[3..11].try_into().unwrap()).min(body.len());
    let index = index_record(&body[offset..]);
    let [start, length] = [offset, index.len()].map(usize::to_le_bytes);
    let footer = [
        &[0x09][..],
        &start,
        &[0x11],
        &length,
        &delimited(3, &hash(&index)),
        &delimited(4, b"parablob"),
    ]
    .concat();
    [&body[..offset], &index, &delimited(6, &footer)].concat()
}

/// Gives a mutated safetensors header its right length and hash, so that the fuzzer gets to the
/// rest of the seal. The header ends with the last run of eight spaces, which is its padding.
pub fn with_header_resealed(file: &[u8]) -> Vec<u8> {
    const HASH_DIGITS: std::ops::Range<usize> = 68..100;
    let mut file = file.to_vec();
    let end = file.windows(8).rposition(|run| run == [b' '; 8]).map_or(0, |start| start + 8);
    if end >= HASH_DIGITS.end {
        file[..8].copy_from_slice(&(end - 8).to_le_bytes());
        let covered = [&file[..HASH_DIGITS.start], &file[HASH_DIGITS.end..end]].concat();
        let digits: String = hash(&covered).iter().map(|byte| format!("{byte:02x}")).collect();
        file[HASH_DIGITS].copy_from_slice(digits.as_bytes());
    }
    file
}

/// Opens an archive whose own record is `record`, and whose storages are those of the seed.
pub fn torch_record(record: &[u8]) {
    const PICKLE: &[u8] = b"\x80\x02N.";
    // Of a repeated field, protobuf takes the last.
    let record = [record, &delimited(2, &hash(PICKLE))].concat();
    let entries: [(_, &[u8]); 4] = [
        ("a/data.pkl", PICKLE),
        ("a/parablob.tree", &record),
        ("a/data/0", &[1; 2400]),
        ("a/data/1", &[1; 2000]),
    ];
    open(&zipped(&entries), &[Pytorch]);
}

pub fn zipped(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let stored =
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, contents) in entries {
        archive.start_file(*name, stored).unwrap();
        archive.write_all(contents).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// Opens a folder whose files are given as `NAME` and contents, each after a line of `====`.
/// `NAME!ENTRY` is an entry of a zip archive, whose checksums are thus right after a mutation.
pub fn folder(bytes: &[u8]) {
    const RULE: &[u8] = b"\n====\n";
    let mut starts: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(RULE)).collect();
    starts.push(bytes.len());
    let records: Vec<_> =
        starts.windows(2).filter_map(|at| bytes.get(at[0] + RULE.len()..at[1])).collect();
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, contents: &[u8]| {
        if !name.contains('/') {
            drop(std::fs::write(folder.path().join(name), contents));
        }
    };
    let mut archives = BTreeMap::<_, BTreeMap<_, _>>::new();
    for [name, contents] in records.as_chunks().0 {
        let Ok(name) = str::from_utf8(name) else { return };
        match name.split_once('!') {
            Some((name, entry)) => drop(archives.entry(name).or_default().insert(entry, *contents)),
            None => write(name, contents),
        }
    }
    for (name, entries) in archives {
        write(name, &zipped(&Vec::from_iter(entries)));
    }
    if let Ok(file) = options().verify(false).open(folder.path())
        && is_small(&file)
    {
        read_and_save(&file);
    }
}

pub fn blob_proto(bytes: &[u8]) {
    if let Ok(blob) = BlobProto::decode(bytes).and_then(|proto| proto.to_blob()) {
        let again = blob.to_proto().unwrap().to_blob().unwrap();
        assert_eq!(
            (blob.dtype(), blob.shape(), blob.version()),
            (again.dtype(), again.shape(), again.version())
        );
        assert!(*blob.cpu_data().unwrap() == *again.cpu_data().unwrap());
    }
}

/// A copy of a store of the fixtures, without its roots.
fn step_files() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/format-1/store");
    for path in fixture.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().unwrap() == "pblob" {
            std::fs::copy(&path, folder.path().join(path.file_name().unwrap())).unwrap();
        }
    }
    folder
}

/// Reseals a root, and uses the store that it describes.
pub fn root(file: &[u8]) {
    #[derive(Message)]
    struct Numbered {
        #[prost(uint64, tag = "3")]
        number: u64,
    }
    let Some(body) = file.get(18..file.len().saturating_sub(18)) else { return };
    let mut root = body.get(1..).unwrap_or_default();
    drop(decode_varint(&mut root));
    let folder = step_files();
    let number = Numbered::decode(root).map_or(1, |root| root.number);
    let sealed =
        [delimited(1, b"\x89parablob root\r\n"), delimited(2, root), delimited(3, &hash(root))]
            .concat();
    std::fs::write(folder.path().join(format!("root-{number:010}.pbroot")), sealed).unwrap();
    if let Ok(store) = Store::open(folder.path()) {
        drop((store.steps(), store.verify(), store.resume()));
        drop(store.save(9, &State::from_root(Blob::from(vec![1u8]))));
        drop(store.prune(&Retention::new().last(1).every(2).best("loss", parablob::Goal::Min, 1)));
    }
}

/// Commits two resealed receipts. The first two bytes are the length of the first.
pub fn receipts(bytes: &[u8]) {
    #[derive(Message)]
    struct Indexed {
        #[prost(bytes, tag = "6")]
        index: Vec<u8>,
    }
    let Some((length, both)) = bytes.split_first_chunk() else { return };
    let pair: [&[u8]; 2] = both.split_at(both.len().min(u16::from_le_bytes(*length).into())).into();
    let resealed = pair.map(|receipt| {
        // Of a repeated field, protobuf takes the last.
        let index = index_record(&Indexed::decode(receipt).unwrap_or_default().index);
        [receipt, &delimited(6, &index), &delimited(7, &hash(&index))].concat()
    });
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let parts = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/tmp/seeds/parts");
    for entry in parts.read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    if store.commit_parts(3, &resealed).is_ok()
        && let Ok(step) = store.open_step(3)
        && is_small(&step)
    {
        read_and_save(&step);
    }
}
