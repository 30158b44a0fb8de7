//! Inputs and checks that several tests share.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use parablob::{
    AnyBlob, Blob, Checkpoint, DType, Error, ErrorKind, Format, Int, Key, Map, OpenOptions, Result,
    SaveOptions, State, Value,
};
use rand::prelude::*;

pub const MIB: usize = 1 << 20;

/// A folder that is removed at the end of the test.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.join(name), bytes).unwrap();
        self.join(name)
    }

    pub fn save(&self, name: &str, state: &State) -> PathBuf {
        let format = Format::from_extension(name).unwrap_or(Format::Pblob);
        SaveOptions::new().export(state, self.join(name), format).unwrap();
        self.join(name)
    }

    pub fn names(&self) -> Vec<String> {
        names_in(self.path())
    }

    /// Windows 10 can on NTFS, and Wine 8 cannot. The caller leaves out what needs it.
    pub fn can_replace_an_open_file(&self) -> bool {
        let trial = Self(tempfile::tempdir_in(self.path()).unwrap());
        let _open = fs::File::create(trial.join("old")).unwrap();
        let can = fs::rename(trial.write("new", ""), trial.join("old")).is_ok();
        if !can {
            // The test harness does not hide what is written so.
            std::io::stderr().write_all(b"SKIPPED replacing an open file\n").unwrap();
        }
        can
    }

    /// The command line, split at spaces, to be run in this folder.
    pub fn command(&self, line: &str) -> Command {
        let mut command = program(env!("CARGO_BIN_EXE_parablob"));
        command.args(line.split(' ')).current_dir(self.path());
        command
    }

    /// Runs a command line, checks its exit status, and returns its standard output and error.
    #[track_caller]
    pub fn run(&self, line: &str, status: i32) -> (String, String) {
        let Output { status: found, stdout, stderr } = self.command(line).output().unwrap();
        let stdout = String::from_utf8(stdout).unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert_eq!(found.code(), Some(status), "{line}\n{stdout}{stderr}");
        (stdout, stderr)
    }

    #[track_caller]
    pub fn json(&self, line: &str, status: i32) -> serde_json::Value {
        serde_json::from_str(&self.run(line, status).0).unwrap()
    }
}

/// Where a store goes: in a new folder, or under a new prefix of the URL in `PARABLOB_TEST_S3`.
pub struct Place(Folder, String);

impl Place {
    pub fn new() -> Self {
        let folder = Folder::new();
        let path = match std::env::var("PARABLOB_TEST_S3") {
            Ok(url) => format!("{url}/{:x}", rand::random::<u64>()),
            Err(_) => folder.join("run").display().to_string(),
        };
        Self(folder, path)
    }

    pub fn path(&self) -> &str {
        &self.1
    }

    /// The bytes in its files, if they are local.
    pub fn size(&self) -> Option<u64> {
        Some(
            fs::read_dir(self.0.join("run"))
                .ok()?
                .map(|entry| entry.unwrap().metadata().unwrap().len())
                .sum(),
        )
    }
}

/// A process that is killed when this is dropped.
pub struct Killed(pub std::process::Child);

impl Drop for Killed {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

pub fn state_of<K: Into<Key>, V: Into<Value>>(entries: impl IntoIterator<Item = (K, V)>) -> State {
    let mut state = State::new();
    entries.into_iter().for_each(|(key, value)| state.insert(key, value).unwrap());
    state
}

/// Values like trained weights.
pub fn weights(seed: u64, count: usize) -> Vec<f32> {
    let normal = rand_distr::Normal::new(0.0, 0.02).unwrap();
    StdRng::seed_from_u64(seed).sample_iter(normal).take(count).collect()
}

/// A blob of any type, the same in every release, with bytes that compress a little.
pub fn patterned(dtype: DType, shape: &[usize], seed: u64) -> AnyBlob {
    let mut blob = AnyBlob::zeroed(dtype, shape).unwrap();
    let mut word = seed;
    for (at, byte) in blob.mutable_cpu_data().unwrap().iter_mut().enumerate() {
        word = word.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        *byte = (word >> 56) as u8 & if dtype == DType::Bool { 1 } else { [0xff, 0x83][at % 2] };
    }
    blob
}

/// A state with every kind of value, key and element type. Fixtures hold it, so it never changes.
pub fn everything() -> State {
    let mut weight =
        Blob::from_vec([2, 3], vec![1.0f32, -0.0, f32::INFINITY, 1234.5, 1e-40, 6.0]).unwrap();
    weight.set_version(7);
    let mut tied = weight.alias();
    tied.reshape([6]).unwrap();
    tied.set_version(-1);
    let mut keys = Map::new();
    let unusual = [Key::Null, Key::Bool(true), Key::Float(0.5), Key::Bytes(vec![0, 255])];
    for (number, key) in unusual
        .into_iter()
        .chain([2.into(), "two".into(), Key::List(vec![1.into(), "a".into()])])
        .enumerate()
    {
        keys.insert(key, number).unwrap();
    }
    let types = DType::ALL[..23].iter().map(|&dtype| (dtype.name(), patterned(dtype, &[2, 4], 1)));
    let mut state = state_of([
        ("fc.weight", Value::from(&weight)),
        ("tied", tied.into()),
        ("scalar", Blob::from_vec([], vec![5i64]).unwrap().into()),
        ("empty", Blob::<f32>::zeros([3, 0]).unwrap().into()),
        ("large", patterned(DType::BF16, &[40, 30], 2).into()),
        ("types", state_of(types).into()),
        ("null", Value::Null),
        ("flag", false.into()),
        (
            "ints",
            vec![
                Value::from(0),
                i64::MIN.into(),
                u128::MAX.into(),
                Int::from_le_bytes(&[0x85; 40]).into(),
            ]
            .into(),
        ),
        ("floats", vec![-0.0, f64::from_bits(0x7ff8_0000_0000_1234), f64::NEG_INFINITY].into()),
        ("text", "naïve \u{1f600}\n".into()),
        ("bytes", Value::Bytes(vec![0, 1, 255])),
        ("nothing", vec![Value::from(Map::new()), Value::List(Vec::new())].into()),
        ("keys", keys.into()),
        ("ranks", Value::PerRank(vec![1.into(), Blob::from(vec![2u8]).into()])),
        ("tuple", Value::tagged("tuple", vec![1, 2])),
    ]);
    state.metadata_mut().insert("note".into(), "ünïcode".into());
    state
}

pub fn encoded(state: &State, options: &SaveOptions) -> Vec<u8> {
    let mut bytes = Vec::new();
    options.export_to(state, &mut bytes, Format::Pblob).unwrap();
    bytes
}

pub fn opened(bytes: &[u8]) -> Result<Checkpoint> {
    OpenOptions::new().open_bytes(bytes.to_vec())
}

pub fn bytes_of(blob: &parablob::LazyBlob) -> Vec<u8> {
    blob.read().unwrap().cpu_data().unwrap().to_vec()
}

/// Compares trees, metadata, versions, ties and every byte, without the library's own `diff`.
#[track_caller]
pub fn assert_same(a: &State, b: &State) {
    assert_eq!(format!("{a:?}"), format!("{b:?}"));
    assert_eq!(a.plain_values(), b.plain_values());
    let describe = |state: &State| {
        let mut storages = std::collections::HashMap::new();
        let described = state.blobs().into_iter().map(|(_, blob)| {
            let next = storages.len();
            (*storages.entry(blob.storage_id()).or_insert(next), blob.version())
        });
        described.collect::<Vec<_>>()
    };
    assert_eq!(describe(a), describe(b), "ties or versions differ");
    for ((name, a), (_, b)) in a.blobs().into_iter().zip(b.blobs()) {
        assert!(bytes_of(a) == bytes_of(b), "{name} differs");
    }
}

/// Checks that a call failed in this way, with all these words in its message.
#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = outcome else { panic!("expected {kind:?}, found success") };
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(&error.to_string(), words);
    error
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

pub fn find(haystack: &[u8], needle: &[u8]) -> usize {
    haystack.windows(needle.len()).position(|window| window == needle).unwrap()
}

/// One of our programs, under the emulator if the tests are under one.
fn program(path: impl AsRef<std::ffi::OsStr>) -> Command {
    let runner = std::env::var("PARABLOB_TEST_RUNNER").unwrap_or_default();
    let mut words = runner.split_whitespace().map(AsRef::as_ref).chain([path.as_ref()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

const CHILD: &str = "PARABLOB_TEST_CHILD";

/// A process that runs the current test again, in which `child_argument` gives `argument`.
pub fn child(argument: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = program(std::env::current_exe().unwrap());
    let test = std::thread::current().name().unwrap().to_owned();
    command
        .args(["--exact", &test, "--include-ignored", "--nocapture", "--quiet"])
        .env(CHILD, argument);
    command.stdout(std::process::Stdio::null());
    command
}

pub fn child_argument() -> Option<String> {
    std::env::var(CHILD).ok()
}

/// This process's greatest resident size so far.
#[cfg(target_os = "linux")]
pub fn peak_memory() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

/// Runs `check` in a process of its own, where no other test reads or allocates.
#[cfg(target_os = "linux")]
pub fn alone(check: impl FnOnce()) {
    match child_argument() {
        Some(_) => check(),
        None => assert!(child("alone").status().unwrap().success()),
    }
}

/// What `work` gives, and the bytes and the calls that this process read meanwhile.
#[cfg(target_os = "linux")]
pub fn counting_reads<T>(work: impl FnOnce() -> T) -> (T, usize, usize) {
    let counts = || {
        let text = fs::read_to_string("/proc/self/io").unwrap();
        ["rchar: ", "syscr: "].map(|key| {
            text.lines().find_map(|line| line.strip_prefix(key)).unwrap().parse::<usize>().unwrap()
        })
    };
    let before = counts();
    let outcome = work();
    let after = counts();
    (outcome, after[0] - before[0], after[1] - before[1])
}
