//! Saving named variables, and loading into them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::PoisonError;

use candle_core::Var;
use candle_nn::VarMap;
use parablob::{Error, ErrorKind, LazyBlob, LoadReport, Result, SaveOptions, State};

use crate::tensor::{blob_of, dtype_of, fill};

pub(crate) type Named = BTreeMap<String, Var>;

/// By name, since the map's own order differs from run to run.
pub(crate) fn named(variables: &VarMap) -> Named {
    variables.data().lock().unwrap_or_else(PoisonError::into_inner).clone().into_iter().collect()
}

/// A state that reads the variables when it is saved. One variable under several names is tied.
/// It fails as [`blob_of`] does.
pub fn state_of(variables: &VarMap) -> Result<State> {
    state_of_named(&named(variables))
}

pub(crate) fn state_of_named(variables: &Named) -> Result<State> {
    let mut blobs = HashMap::new();
    let entry = |(name, variable): (&String, &Var)| {
        let blob = blob_of(variable).map_err(|error| error.in_blob(name))?;
        Ok((name.clone(), blobs.entry(variable.id()).or_insert(blob).clone()))
    };
    variables.iter().map(entry).collect()
}

/// Saves the variables atomically and durably, as [`parablob::save`] does.
pub fn save(variables: &VarMap, path: impl AsRef<Path>) -> Result<()> {
    // Each thread has buffers. Two outrun a disk, and keep the whole under 32 MB on any machine.
    SaveOptions::new().threads(2).save(&state_of(variables)?, path)
}

/// [Loads](load_into) whatever [`parablob::open`] opens.
pub fn load(variables: &VarMap, path: impl AsRef<Path>) -> Result<()> {
    load_into(&*parablob::open(path)?, variables)
}

/// Fills the variables in place, by flat name. A tied variable needs only one of its names.
///
/// # Errors
/// Before anything is written, [`Mismatch`](ErrorKind::Mismatch) for a name that only one side has,
/// for another type or shape, and for names of one variable that hold different values. Then those
/// of [reading](ErrorKind#reading), after which some variables may have their new values.
pub fn load_into(source: &State, variables: &VarMap) -> Result<()> {
    Pairs::of(source, &named(variables))?.complete()?.load().map(drop)
}

/// As [`load_into`], but names that only one side has are reported and passed over.
pub fn load_matching(source: &State, variables: &VarMap) -> Result<LoadReport> {
    Pairs::of(source, &named(variables))?.load()
}

/// Each variable with the blob that it is to get.
pub(crate) struct Pairs {
    pairs: Vec<(String, Var, LazyBlob)>,
    report: LoadReport,
}

fn mismatch(message: String) -> Error {
    Error::new(ErrorKind::Mismatch, message)
}

fn expect_fit(variable: &Var, blob: &LazyBlob) -> Result<()> {
    let own = (dtype_of(variable)?, variable.dims());
    if own == (blob.dtype(), blob.shape()) {
        return Ok(());
    }
    Err(mismatch(format!(
        "expected {} {:?}, found {} {:?}",
        own.0,
        own.1,
        blob.dtype(),
        blob.shape()
    )))
}

fn have_same_values(a: &LazyBlob, b: &LazyBlob) -> Result<bool> {
    let alone = |blob: &LazyBlob| State::from_root(blob.clone());
    Ok(a.is_tied_to(b) || parablob::diff(&alone(a), &alone(b))?.is_empty())
}

impl Pairs {
    pub fn of(source: &State, variables: &Named) -> Result<Self> {
        let mut pairs = Vec::<(String, Var, LazyBlob)>::new();
        let mut positions = HashMap::new();
        let mut used = HashSet::new();
        for (name, variable) in variables {
            let blob: LazyBlob = match source.get(name) {
                Err(error) if error.kind() == ErrorKind::Missing => continue,
                found => found?,
            };
            expect_fit(variable, &blob).map_err(|error| error.in_blob(name))?;
            used.insert(blob.storage_id());
            match pairs.get(*positions.entry(variable.id()).or_insert(pairs.len())) {
                None => pairs.push((name.clone(), variable.clone(), blob)),
                Some((_, _, first)) if have_same_values(first, &blob)? => {}
                Some((first, ..)) => {
                    let cause =
                        format!("it is one variable with {first:?}, whose saved values differ");
                    return Err(mismatch(cause).in_blob(name));
                }
            }
        }
        let missing =
            variables.iter().filter(|(_, variable)| !positions.contains_key(&variable.id()));
        let unused =
            source.blobs().into_iter().filter(|(_, blob)| !used.contains(&blob.storage_id()));
        let mut report = LoadReport::default();
        report.missing = missing.map(|(name, _)| name.clone()).collect();
        report.unused = unused.map(|(name, _)| name).collect();
        Ok(Self { pairs, report })
    }

    /// Fails unless each side has all the other's names.
    pub fn complete(self) -> Result<Self> {
        let LoadReport { missing, unused, .. } = &self.report;
        let counts = format!("{} are missing and {} unused", missing.len(), unused.len());
        match (missing.first(), unused.first()) {
            (Some(name), _) => {
                Err(mismatch(format!("the source lacks it; {counts}")).in_blob(name))
            }
            (_, Some(name)) => {
                Err(mismatch(format!("no variable takes it; {counts}")).in_blob(name))
            }
            _ => Ok(self),
        }
    }

    pub fn load(self) -> Result<LoadReport> {
        for (name, variable, blob) in &self.pairs {
            fill(variable, blob).map_err(|error| error.in_blob(name))?;
        }
        Ok(self.report)
    }
}
