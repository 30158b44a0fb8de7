//! Writes the files that the fuzzers in .fuzz start from, to target/tmp/seeds. This is a test only
//! so that it can use the suite's builders; `.fuzz/run` asks for it.

use std::fs;
use std::io::{Cursor, Read};
use std::path::Path;

use parablob::{DType, Format::*, SaveOptions, Store};

use crate::builders::*;
use crate::fixtures::{fixture, part, step};
use crate::stock_files::saved;
use crate::support::*;

#[test]
#[ignore = "it writes the fuzzers' seeds"]
fn write_the_seeds() {
    let seeds = Path::new(env!("CARGO_TARGET_TMPDIR")).join("seeds");
    drop(fs::remove_dir_all(&seeds));
    let mut count = 0;
    let mut write = |target: &str, bytes: &[u8]| {
        count += 1;
        fs::create_dir_all(seeds.join(target)).unwrap();
        fs::write(seeds.join(format!("{target}/{count}")), bytes).unwrap();
    };

    let mut files = one_of_each();
    for state in [everything(), step(1)] {
        files.extend(
            [false, true]
                .map(|compress| (Pblob, encoded(&state, &SaveOptions::new().compress(compress)))),
        );
    }
    for format in [Safetensors, Mxnet, Npz] {
        let state = state_of([
            ("a", patterned(DType::F32, &[2, 3], 1)),
            ("b", patterned(DType::U8, &[4], 2)),
        ]);
        let mut bytes = Vec::new();
        SaveOptions::new().export_to(&state, &mut bytes, format).unwrap();
        files.push((format, bytes));
    }
    for (format, name) in [(Safetensors, "a.safetensors"), (Pytorch, "a.pt")] {
        files.push((format, saved(name, &everything())));
    }
    for state in [everything(), step(1)] {
        write("seal", &saved("a.safetensors", &state));
    }
    let mut archive = zip::ZipArchive::new(Cursor::new(saved("a.pt", &step(1)))).unwrap();
    let mut record = Vec::new();
    archive.by_name("archive/parablob.tree").unwrap().read_to_end(&mut record).unwrap();
    write("torch_record", &record);
    for (format, bytes) in files {
        let file = parablob::OpenOptions::new().format(format).open_bytes(bytes.clone()).unwrap();
        drop(file.load().unwrap());
        write("file", &bytes);
        write(
            match format {
                Pblob => "index",
                Npy | Npz => "numpy",
                SingaBlob | SingaCheckpoint | SingaSnapshot => "singa",
                CaffeBlob | CaffeModel | CaffeSolver => "caffe",
                other => other.name(),
            },
            &bytes,
        );
    }
    write("pytorch", &pickled_dict(&[("w", &tensor(1, &[2, 2], &[1, 2]))]));
    for (number, &dtype) in DType::ALL.iter().enumerate() {
        write("blob_proto", patterned(dtype, &[2, 4], 1).to_proto().unwrap().as_bytes());
        let plane = zstd::bulk::compress(&[number as u8; 64], 1).unwrap();
        let record = [&(plane.len() as u32).to_le_bytes(), &plane[..]].concat();
        let width = (dtype.bits() / 8).clamp(1, 8);
        write("codec", &[vec![number as u8, 0, 4 * width as u8], record.repeat(width)].concat());
    }
    for name in names_in(&fixture("format-1/store")) {
        write(
            if name.starts_with("root") { "root" } else { "index" },
            &fs::read(fixture("format-1/store").join(name)).unwrap(),
        );
    }

    let folder = Folder::new();
    let store = Store::open(folder.path()).unwrap();
    let receipts = [0, 1].map(|rank| store.save_part(3, rank, 2, &part(rank)).unwrap());
    write("receipt", &[&(receipts[0].len() as u16).to_le_bytes()[..], &receipts.concat()].concat());
    fs::create_dir(seeds.join("parts")).unwrap();
    for name in folder.names().iter().filter(|name| name.starts_with("part")) {
        fs::copy(folder.join(name), seeds.join("parts").join(name)).unwrap();
    }
    store.commit_parts(3, &receipts).unwrap();
}
