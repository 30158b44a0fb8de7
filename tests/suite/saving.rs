//! Saves that are interrupted, refused or killed, and what they leave behind.

use std::fs;
use std::io::{self, Write};
use std::time::Duration;

use parablob::{Blob, ErrorKind, Format, Progress, SaveOptions, State};
use rand::prelude::*;

use crate::support::*;

fn filled(value: u8) -> State {
    state_of([("w", Blob::from(vec![value; 6 * MIB]))])
}

#[test]
fn interrupted_and_short_writes_succeed() {
    struct Awkward(Vec<u8>, usize);
    impl Write for Awkward {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1 += 1;
            if self.1.is_multiple_of(3) {
                Err(io::ErrorKind::Interrupted.into())
            } else {
                self.0.write(&bytes[..bytes.len().min(7)])
            }
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut sink = Awkward(Vec::new(), 0);
    SaveOptions::new().export_to(&everything(), &mut sink, Format::Pblob).unwrap();
    assert_same(&everything(), &opened(&sink.0).unwrap());
}

#[cfg(unix)]
pub fn in_shell(folder: &Folder, setup: &str, line: &str) -> std::process::Output {
    let script = format!("{setup}; exec $PARABLOB_TEST_RUNNER \"$0\" {line}");
    std::process::Command::new("sh")
        .args(["-c", &script, env!("CARGO_BIN_EXE_parablob")])
        .current_dir(folder.path())
        .output()
        .unwrap()
}

#[cfg(unix)]
#[test]
fn running_out_of_room_keeps_the_old_file_and_a_retry_works() {
    let folder = Folder::new();
    folder.save("new.pblob", &filled(2));
    let path = folder.save("model.pblob", &filled(1));
    let output = in_shell(&folder, "trap '' XFSZ; ulimit -f 2000", "convert new.pblob model.pblob");
    assert_eq!(output.status.code(), Some(2));
    assert_mentions(
        &String::from_utf8_lossy(&output.stderr),
        &["model.pblob", "cannot write", "too large"],
    );
    assert_same(&filled(1), &parablob::open(&path).unwrap());
    assert_eq!(folder.names(), ["model.pblob", "new.pblob"]);
    folder.run("convert new.pblob model.pblob", 0);
    assert_same(&filled(2), &parablob::open(&path).unwrap());
}

#[cfg(unix)]
#[test]
fn new_files_follow_the_umask_and_old_ones_keep_their_mode() {
    use std::os::unix::fs::PermissionsExt;
    let folder = Folder::new();
    folder.save("a.pblob", &everything());
    let mode_after_saving = || {
        assert!(in_shell(&folder, "umask 022", "convert a.pblob b.pblob").status.success());
        fs::metadata(folder.join("b.pblob")).unwrap().permissions().mode() & 0o777
    };
    assert_eq!(mode_after_saving(), 0o644);
    fs::set_permissions(folder.join("b.pblob"), fs::Permissions::from_mode(0o640)).unwrap();
    assert_eq!(mode_after_saving(), 0o640);
}

#[cfg(unix)]
#[test]
fn a_symbolic_link_is_replaced_and_its_target_stays() {
    let folder = Folder::new();
    let real = folder.save("real.pblob", &State::new());
    std::os::unix::fs::symlink("real.pblob", folder.join("link.pblob")).unwrap();
    let link = folder.save("link.pblob", &everything());
    assert!(!link.is_symlink());
    assert_same(&everything(), &parablob::open(link).unwrap());
    assert_same(&State::new(), &parablob::open(&real).unwrap());

    let output = in_shell(&folder, "exec >out.pblob", "convert link.pblob /dev/stdout --to pblob");
    assert!(output.status.success());
    assert_same(&everything(), &parablob::open(folder.join("out.pblob")).unwrap());
}

#[test]
fn a_cancelled_or_misdirected_save_changes_nothing() {
    let folder = Folder::new();
    let progress = Progress::new();
    let path = folder.join("a.pblob");
    SaveOptions::new().progress(&progress).save(&filled(1), &path).unwrap();
    assert_eq!(progress.bytes(), 6 << 20);
    progress.cancel();
    assert_fails(
        SaveOptions::new().progress(&progress).save(&filled(2), &path),
        ErrorKind::Cancelled,
        &[],
    );
    assert_fails(
        parablob::save(&filled(2), folder.join("absent/a.pblob")),
        ErrorKind::NotFound,
        &["absent", "a.pblob"],
    );
    let cause = if cfg!(windows) { "denied" } else { "directory" };
    assert_fails(parablob::save(&filled(2), folder.path()), ErrorKind::Io, &[cause]);
    assert_same(&filled(1), &parablob::open(&path).unwrap());
    assert_eq!(folder.names(), ["a.pblob"]);
}

#[test]
fn a_killed_save_leaves_one_whole_file() {
    if let Some(path) = child_argument() {
        return (2..=255).for_each(|value| parablob::save(&filled(value), &path).unwrap());
    }
    let folder = Folder::new();
    let mut random = StdRng::seed_from_u64(1);
    let path = folder.save("a.pblob", &filled(1));
    let mut kills = 0;
    let mut replaced = false;
    while kills < 15 || !replaced {
        let mut saver = child(&path).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(random.random_range(5..80) + kills));
        saver.kill().unwrap();
        saver.wait().unwrap();
        let values =
            parablob::open(&path).unwrap().get::<Blob<u8>>("w").unwrap().into_vec().unwrap();
        assert!(values == vec![values[0]; 6 * MIB]);
        (kills, replaced) = (kills + 1, replaced || values[0] > 1);
        assert!(kills < 500, "no save ever finished");
    }
    // Elsewhere a dead writer's file waits a day.
    if cfg!(target_os = "linux") {
        folder.save("a.pblob", &filled(1));
        assert_eq!(folder.names(), ["a.pblob"]);
    }
}

#[test]
fn the_next_save_removes_a_dead_writers_file_and_no_other() {
    let folder = Folder::new();
    // Both are from other machines, where a free lock proves nothing.
    let dead = fs::File::create(folder.join(".parablob-0123456789abcdef.tmp")).unwrap();
    dead.set_modified(std::time::SystemTime::now() - std::time::Duration::from_secs(25 * 3600))
        .unwrap();
    drop(dead);
    folder.write(".parablob-1111111111111111.tmp", "being written");
    folder.write(".parablob-notes.tmp", "somebody's");
    let live = fs::File::create(folder.join(".parablob-fedcba9876543210.tmp")).unwrap();
    live.lock().unwrap();
    folder.save("a.pblob", &State::new());
    assert_eq!(
        folder.names(),
        [
            ".parablob-1111111111111111.tmp",
            ".parablob-fedcba9876543210.tmp",
            ".parablob-notes.tmp",
            "a.pblob"
        ]
    );
}
