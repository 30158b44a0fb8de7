//! Sorting many blobs into few rows, by their names.

use indexmap::{IndexMap, IndexSet};

/// The names' positions, with layer 2 before layer 10, which files that sort their names have the
/// other way round. Parts that are not numbers keep their order.
pub(super) fn reading_order(names: &[&str]) -> Vec<usize> {
    let mut seen = IndexSet::new();
    let mut keys = Vec::new();
    for (at, name) in names.iter().enumerate() {
        let mut parent = None;
        let key = name.split('.').map(|part| {
            let (met, _) = seen.insert_full((parent, part));
            parent = Some(met);
            part.parse::<u64>().map_err(|_| met)
        });
        keys.push((Vec::from_iter(key), at));
    }
    keys.sort();
    keys.into_iter().map(|(_, at)| at).collect()
}

/// Names the groups, and gives the positions of each one's names. There are at most `most`.
///
/// The top-level parts, such as a model and its optimizer, share the groups out.
pub(super) fn group(names: &[&str], most: usize) -> Vec<(String, Vec<usize>)> {
    const MOST_PARTS: usize = 8;
    let mut parts = IndexMap::<&str, Vec<usize>>::new();
    for (at, name) in names.iter().enumerate() {
        parts.entry(name.split_once('.').map_or("", |(top, _)| top)).or_default().push(at);
    }
    if parts.len() > MOST_PARTS {
        return group_part(names, most);
    }
    parts.sort_by_cached_key(|_, members| members.len());
    let mut groups = Vec::new();
    for (done, members) in parts.values().enumerate() {
        let own: Vec<_> = members.iter().map(|&at| names[at]).collect();
        for (name, within) in group_part(&own, (most - groups.len()) / (parts.len() - done)) {
            groups.push((name, Vec::from_iter(within.into_iter().map(|at| members[at]))));
        }
    }
    groups.sort_by_key(|(_, members)| members[0]);
    groups
}

/// Names are cut at the deepest dot that leaves few enough. If a list of layers is still too long,
/// neighbours share a group.
fn group_part(names: &[&str], most: usize) -> Vec<(String, Vec<usize>)> {
    let by = |prefix: &dyn Fn(&str) -> usize| {
        let mut groups = IndexMap::<&str, Vec<usize>>::new();
        for (at, name) in names.iter().enumerate() {
            groups.entry(&name[..prefix(name)]).or_default().push(at);
        }
        groups
    };
    let cut = |extra: usize| by(&|name| after_the_layer(name, extra));
    let groups = [usize::MAX, 2, 1].into_iter().map(cut).find(|groups| groups.len() <= most);
    let groups: Vec<_> = groups.unwrap_or_else(|| cut(0)).into_iter().collect();
    let join = |neighbours: &[(&str, Vec<usize>)]| {
        let name = match neighbours {
            [(first, _), .., (last, _)] => {
                let shared = first.split('.').zip(last.split('.')).take_while(|(a, b)| a == b);
                let shared: usize = shared.map(|(part, _)| part.len() + 1).sum();
                format!("{first} to {}", last.get(shared..).unwrap_or(last))
            }
            _ => neighbours[0].0.to_owned(),
        };
        (name, neighbours.iter().flat_map(|(_, members)| members.iter().copied()).collect())
    };
    groups.chunks(groups.len().div_ceil(most).max(1)).map(join).collect()
}

/// Where a name ends `extra` parts after its first number, or after its parent if it has none.
fn after_the_layer(name: &str, extra: usize) -> usize {
    let parts: Vec<_> = name.split('.').collect();
    let number = parts.iter().position(|part| part.parse::<u64>().is_ok());
    let count = number.map_or(parts.len().max(2) - 1, |at| at + 1).saturating_add(extra);
    parts.iter().take(count).map(|part| part.len() + 1).sum::<usize>() - 1
}
