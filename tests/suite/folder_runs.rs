//! Saving, checking and pruning a trainer's `checkpoint-N` folders.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use parablob::{Blob, ErrorKind, FolderRun, Retention, State, WarningKind};

fn stage(run: &FolderRun, step: u64) -> std::path::PathBuf {
    let staged = run.staging().unwrap().join(format!("checkpoint-{step}"));
    fs::create_dir_all(staged.join("more")).unwrap();
    let state = format!(r#"{{"global_step": {step}, "max_steps": 9, "loss": NaN}}"#);
    fs::write(staged.join("trainer_state.json"), state).unwrap();
    fs::write(staged.join("more/table.dat"), [1, 2, 3]).unwrap();
    staged
}

fn save(run: &FolderRun, step: u64, values: &[f32], rules: Retention) {
    let mask = Blob::from(vec![f32::NEG_INFINITY]);
    let state = State::from_iter([("w", &Blob::from(values.to_vec())), ("mask", &mask)]);
    let files = ["model.safetensors", "optimizer.pt"].map(|name| (name.to_owned(), state.clone()));
    run.save_async(&stage(run, step), &files, rules).unwrap();
    run.wait().unwrap();
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn a_limit_keeps_the_best_the_newest_and_the_last_finite_step() {
    let folder = tempfile::tempdir().unwrap();
    let run = FolderRun::new(&folder).unwrap();
    let heard = Arc::new(Mutex::new(Vec::new()));
    let kinds = heard.clone();
    run.on_warning(move |warning| kinds.lock().unwrap().push(warning.kind()));
    for step in 1..=4 {
        save(&run, step, &[1.0], Retention::new().limit(2).keep(1));
    }
    assert_eq!(names(folder.path()), ["checkpoint-1", "checkpoint-4"]);
    assert!(heard.lock().unwrap().is_empty(), "a constant mask is no gain");
    for step in 5..=7 {
        save(&run, step, &[f32::NAN], Retention::new().limit(1));
    }
    assert_eq!(run.steps().unwrap(), [4, 7]);
    assert_eq!(*heard.lock().unwrap(), [WarningKind::NotPruned; 3]);
}

#[test]
fn a_folder_that_is_not_whole_takes_no_good_ones_place() {
    let folder = tempfile::tempdir().unwrap();
    let run = FolderRun::new(&folder).unwrap();
    for step in 1..=3 {
        save(&run, step, &[1.0], Retention::new().limit(2));
        if step == 2 {
            fs::remove_file(run.folder(2).join("optimizer.pt")).unwrap();
        }
    }
    assert!(run.steps().unwrap().contains(&1));
}

#[test]
fn damage_to_any_file_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let run = FolderRun::new(&folder).unwrap();
    save(&run, 1, &[1.5; 5000], Retention::new());
    let step = run.folder(1);
    for name in ["model.safetensors", "optimizer.pt", "more/table.dat", FolderRun::RESUME_FILE] {
        let whole = fs::read(step.join(name)).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.len() / 2] ^= 1;
        for bytes in [&flipped[..], &whole[..whole.len() / 2], &vec![0; whole.len()], &[]] {
            fs::write(step.join(name), bytes).unwrap();
            let error = FolderRun::check(&step, &[]).unwrap_err();
            assert!(error.is_damage() && error.file().unwrap().ends_with(name), "{name}: {error}");
        }
        fs::write(step.join(name), whole).unwrap();
        FolderRun::check(&step, &[]).unwrap();
    }
}

#[test]
fn a_crash_while_a_step_is_replaced_loses_neither_it_nor_what_was_added() {
    for has_new_arrived in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let run = FolderRun::new(&folder).unwrap();
        save(&run, 1, &[1.0], Retention::new());
        fs::write(run.folder(1).join("more/note.txt"), "added").unwrap();
        fs::rename(run.folder(1), folder.path().join("_replaced-1")).unwrap();
        if has_new_arrived {
            save(&run, 1, &[2.0], Retention::new());
        }
        stage(&run, 2);
        run.recover().unwrap();
        assert_eq!(names(folder.path()), ["checkpoint-1"]);
        assert_eq!(names(&run.folder(1).join("more")), ["note.txt", "table.dat"]);
        let saved = parablob::open(run.folder(1).join("model.safetensors")).unwrap();
        assert_eq!(saved.get::<Vec<f32>>("w").unwrap(), [if has_new_arrived { 2.0 } else { 1.0 }]);
    }
}

#[test]
fn a_save_that_fails_leaves_no_step_and_is_heard_of() {
    let folder = tempfile::tempdir().unwrap();
    let run = FolderRun::new(&folder).unwrap();
    let staged = stage(&run, 1);
    fs::create_dir(staged.join("optimizer.pt")).unwrap();
    let named = |name: &str| [(name.to_owned(), State::new())];
    run.save_async(&staged, &named("optimizer.pt"), Retention::new()).and(run.wait()).unwrap_err();
    assert_eq!(run.steps().unwrap(), [] as [u64; 0]);

    assert!(run.save_async(&stage(&run, 1), &named("../out.pt"), Retention::new()).is_err());
    let elsewhere = run.save_async(&run.folder(1), &[], Retention::new());
    assert_eq!(elsewhere.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn another_handle_leaves_a_save_in_flight_alone_or_fails_it() {
    let folder = tempfile::tempdir().unwrap();
    let run = FolderRun::new(&folder).unwrap();
    let staged = stage(&run, 1);
    FolderRun::new(&folder).unwrap().recover().unwrap();
    assert!(staged.join("more/table.dat").exists());

    // With no locks it is removed, and the trainer goes on to make part of it again. Windows may
    // refuse that, since the save has a file open in it.
    if cfg!(windows) {
        return;
    }
    fs::remove_dir_all(staged.parent().unwrap()).unwrap();
    fs::create_dir_all(&staged).unwrap();
    run.save_async(&staged, &[], Retention::new()).and(run.wait()).unwrap_err();
    assert!(!run.folder(1).exists());
}

#[test]
fn steps_whose_optimizers_were_deleted_still_count_toward_the_limit() {
    let folder = tempfile::tempdir().unwrap();
    let run = FolderRun::new(&folder).unwrap();
    for step in 1..=5 {
        save(&run, step, &[1.0], Retention::new().limit(3));
        fs::remove_file(run.folder(step).join("optimizer.pt")).unwrap();
    }
    assert_eq!(run.steps().unwrap(), [3, 4, 5]);
}
