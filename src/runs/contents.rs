//! What makes a `checkpoint-N` whole: writing its list of files, and checking it against that.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use twox_hash::XxHash3_128;

use super::FolderRun;
use super::moves::{at, names_in, sync_folder};
use crate::backend;
use crate::base::error::{Error, ErrorKind, Result, ensure, err};
use crate::base::sync::lock;
use crate::base::warning::Warning;
use crate::flow::{self, NonFinite, is_inexact};
use crate::interop::Format;
use crate::locate::{Run, SaveOptions, TRAINER_STATE, open, step_number};
use crate::state::State;
use crate::store::Counts;
use crate::types::non_finite::Marks;

/// The stock Trainer's mark on a folder that it is writing after a notice of preemption.
const INCOMPLETE: &str = "checkpoint-is-incomplete.txt";

/// Files with these endings may be edited by hand, so only their presence is checked.
const TEXT: [&str; 9] = ["json", "jsonl", "txt", "md", "jinja", "py", "yaml", "yml", "csv"];

/// Each file of a step, with its hash. There is no hash for a text file, which the user may edit,
/// or for a file that we wrote with checksums of its own.
type Listing = BTreeMap<String, Option<String>>;

/// For each blob with values that are not finite: its NaNs, its infinities and its number of
/// elements.
type Tally = BTreeMap<String, (u64, u64, usize)>;

pub(super) struct TrainerState {
    global_step: u64,
    pub max_steps: u64,
}

/// The path of a file in the folder. The name was read from a file, so it is refused if it would
/// lead out of the folder.
pub(super) fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    if !backend::stays_inside(name) {
        return Err(err!(Damaged, "\"{name}\" is no name of a file in this folder").in_file(folder));
    }
    Ok(folder.join(name))
}

/// Everything under a folder, but for symbolic links.
#[derive(Default)]
struct Tree {
    /// By their names relative to the folder.
    files: Vec<String>,
    /// Each comes after its subfolders, which is the order in which to sync them.
    folders: Vec<PathBuf>,
}

fn walk(folder: &Path, prefix: &str, found: &mut Tree) -> Result<()> {
    for name in names_in(folder)? {
        let path = folder.join(&name);
        if path.is_symlink() {
            continue;
        }
        if path.is_dir() {
            walk(&path, &format!("{prefix}{name}/"), found)?;
        } else if path.is_file() {
            found.files.push(format!("{prefix}{name}"));
        }
    }
    found.folders.push(folder.into());
    Ok(())
}

fn hash_of(path: &Path) -> Result<String> {
    let mut file = at(path, "open", File::open(path))?;
    let (mut hasher, mut buffer) = (XxHash3_128::new(), vec![0; 1 << 18]);
    loop {
        match at(path, "read", file.read(&mut buffer))? {
            0 => return Ok(format!("{:032x}", hasher.finish_128())),
            length => hasher.write(&buffer[..length]),
        }
    }
}

fn may_have_checksums(name: &str) -> bool {
    matches!(
        Format::from_extension(name),
        Some(Format::Pblob | Format::Pytorch | Format::Safetensors)
    )
}

fn tally(file: &str, state: &State, into: &mut Tally) -> Result<()> {
    let mut blobs = flow::distinct(state.blobs()).0;
    blobs.retain(|(_, blob)| is_inexact(blob.dtype()));
    let into = Mutex::new(into);
    flow::visit_unordered(&blobs, 0, |position, values| {
        let (name, blob) = &blobs[position];
        let found = Marks::of(blob.dtype()).count(values?);
        if found.any() {
            let mut into = lock(&into);
            let sums = into.entry(format!("{file}/{name}")).or_insert((0, 0, blob.count()));
            sums.0 += found.nans;
            sums.1 += found.infinities;
        }
        Ok(())
    })
}

/// Writes `files` and the list of all that the folder holds, and makes the whole of it durable.
pub(super) fn complete(folder: &Path, files: Vec<(String, State)>) -> Result<Vec<Warning>> {
    let (mut listing, mut counts, mut warnings) = (Listing::new(), Tally::new(), Vec::new());
    let mut resume = State::new();
    for (name, state) in files {
        tally(&name, &state, &mut counts)?;
        if name == FolderRun::RESUME_FILE {
            resume = state;
        } else {
            warnings.extend(SaveOptions::new().save_with_warnings(&state, folder.join(&name))?);
            listing.insert(name, None);
        }
    }
    let mut found = Tree::default();
    walk(folder, "", &mut found)?;
    for name in found.files {
        if listing.contains_key(&name) {
            continue;
        }
        let path = folder.join(&name);
        // Windows syncs only a file that is open for writing. Elsewhere it is opened for reading,
        // since its permissions may allow no more.
        let file = File::options().read(true).write(cfg!(windows)).open(&path);
        at(&path, "sync", file.and_then(|file| backend::sync(&file)))?;
        if name.ends_with(".safetensors") {
            tally(&name, &*open(&path)?, &mut counts)?;
        }
        let is_text = name.rsplit_once('.').is_some_and(|(_, ending)| TEXT.contains(&ending));
        listing.insert(name, if is_text { None } else { Some(hash_of(&path)?) });
    }
    resume.insert("files", serde_json::to_string(&listing).expect("its keys are strings"))?;
    resume.insert("non_finite", serde_json::to_string(&counts).expect("its keys are strings"))?;
    SaveOptions::new().save(&resume, folder.join(FolderRun::RESUME_FILE))?;
    found.folders.iter().try_for_each(|each| sync_folder(each))?;
    Ok(warnings)
}

/// Reads one of the records that [`complete`] adds to a step. A folder that the stock Trainer wrote
/// has none.
fn record<T: serde::de::DeserializeOwned>(folder: &Path, key: &str) -> Result<Option<T>> {
    let path = folder.join(FolderRun::RESUME_FILE);
    if !path.exists() {
        return Ok(None);
    }
    let text: Option<String> = open(&path).map_err(Error::foreign_as_damage)?.get(key).ok();
    let parsed = text.map(|text| serde_json::from_str(&text)).transpose();
    parsed.map_err(|cause| err!(Damaged, "its \"{key}\" cannot be read: {cause}").in_file(path))
}

/// The blobs of a step that have values which are not finite.
pub(super) fn non_finite(folder: &Path) -> Result<Counts> {
    let counts = match record(folder, "non_finite")? {
        Some(counts) => counts,
        None => {
            let mut counts = Tally::new();
            for name in names_in(folder)? {
                if name.ends_with(".safetensors") || name == "optimizer.pt" {
                    tally(&name, &*open(folder.join(&name))?, &mut counts)?;
                }
            }
            counts
        }
    };
    let typed = |(name, (nans, infinities, count))| (name, (NonFinite { nans, infinities }, count));
    Ok(counts.into_iter().map(typed).collect())
}

pub(super) fn trainer_state(folder: &Path) -> Result<TrainerState> {
    let path = folder.join(TRAINER_STATE);
    let text = at(&path, "read", fs::read(&path))?;
    // Python writes a bare `NaN` for a loss that is not a number. Our parser takes that, and
    // serde_json does not.
    let parsed = crate::interop::json::parse(&text).map(State::from_root).and_then(|state| {
        let max_steps = state.get("max_steps").unwrap_or(0);
        Ok(TrainerState { global_step: state.get("global_step")?, max_steps })
    });
    parsed.map_err(|error| error.with_kind(ErrorKind::Damaged).in_file(path))
}

fn lacks(folder: &Path, what: &str) -> Error {
    err!(Truncated, "the folder is not whole: it lacks {what}").in_file(folder)
}

/// The files of a folder that the stock Trainer wrote. It has no list of them, so this fails if it
/// lacks a file that the stock Trainer always writes beside the others.
fn stock_listing(folder: &Path) -> Result<Listing> {
    let names = names_in(folder)?;
    let has = |start: &str| names.iter().any(|name| name.starts_with(start));
    if has(INCOMPLETE) {
        return Err(err!(Truncated, "the Trainer did not finish this folder").in_file(folder));
    }
    // With `save_only_model` all three are absent, which is no damage. DeepSpeed keeps them in a
    // `global_step` folder of its own.
    let has_training_state = has("optimizer") || has("scheduler") || has("rng_state");
    let absent = ["optimizer", "scheduler"].into_iter().find(|start| !has(start));
    if let Some(absent) = absent.filter(|_| has_training_state && !has("global_step")) {
        return Err(lacks(folder, &format!("{absent}.pt")));
    }
    let has_folder = names.iter().any(|name| folder.join(name).is_dir());
    if !Run::has_final_model(folder) && !has_folder && !has("pytorch_model_fsdp") {
        return Err(lacks(folder, "the model's weights"));
    }
    Ok(names
        .into_iter()
        .filter(|name| folder.join(name).is_file())
        .map(|name| (name, None))
        .collect())
}

/// Checks that every file is there, and returns their list.
pub(super) fn check_names(folder: &Path) -> Result<Listing> {
    let listing = match record(folder, "files")? {
        Some(listing) => listing,
        None => stock_listing(folder)?,
    };
    for name in listing.keys().map(String::as_str).chain([TRAINER_STATE]) {
        if !inside(folder, name)?.is_file() {
            return Err(lacks(folder, name));
        }
    }
    Ok(listing)
}

fn check_file(path: &Path, hash: Option<&str>, reads_values: bool) -> Result<()> {
    if hash.is_some() && hash == Some(&hash_of(path)?) {
        return Ok(());
    }
    // The file has changed, or has no hash. People do replace weights with other tools, so a
    // changed file is accepted if its own checksums hold.
    let mut is_vouched_for = hash.is_none();
    if may_have_checksums(&path.to_string_lossy()) {
        match open(path).map_err(Error::foreign_as_damage) {
            // What we cannot read is left to the library that wrote it.
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Limit) => {}
            Ok(_) if is_vouched_for && !reads_values => {}
            file => {
                let verification = file?.verify()?;
                is_vouched_for |= verification.has_checksums;
                verification.into_result()?;
            }
        }
    }
    ensure!(is_vouched_for, Damaged, "the file has changed since it was saved");
    Ok(())
}

pub(super) fn check(folder: &Path, reads_values: &dyn Fn(&str) -> bool) -> Result<()> {
    at(folder, "open the folder", fs::metadata(folder))?;
    let listing = check_names(folder)?;
    let found = trainer_state(folder)?.global_step;
    let named = folder.file_name().and_then(|name| step_number(name.to_str()?));
    let resume = folder.join(FolderRun::RESUME_FILE);
    if resume.exists() {
        if named.is_some_and(|named| named != found) {
            let error = err!(Damaged, "its {TRAINER_STATE} is that of step {found}");
            return Err(error.in_file(folder));
        }
        check_file(&resume, None, true)?;
    }
    for (name, hash) in listing.iter().filter(|(name, _)| *name != FolderRun::RESUME_FILE) {
        let path = folder.join(name);
        check_file(&path, hash.as_deref(), reads_values(name))
            .map_err(|error| error.in_file(&path))?;
    }
    Ok(())
}
