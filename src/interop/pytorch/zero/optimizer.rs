//! The optimizer's state for each parameter, by name, as `get_optimizer_state_dict` lays it out.

use super::fields::Fields;
use super::layout::Partition;
use crate::base::error::{Result, ensure, err};
use crate::interop::import::Importer;
use crate::interop::readers::Data;
use crate::state::{Map, Value};

/// The state of the optimizer that DeepSpeed wraps, whose parameters are the flat vectors.
fn inner(rank: &Value) -> Result<&Value> {
    rank.field("base_optimizer_state").or_else(|_| rank.field("optimizer_state_dict"))
}

/// `None` before the first step. An elastic checkpoint has a list in place of torch's dict.
fn of_group(rank: &Value, group: usize) -> Result<Option<&Value>> {
    match inner(rank)? {
        list @ Value::List(_) => list.item(group).map(Some),
        dict => Ok(dict.field("state")?.map()?.get(group)),
    }
}

fn param_groups(layout: &Partition, rank: &Value) -> Result<Value> {
    let mut groups = Vec::new();
    let mut vectors = 0;
    for group in inner(rank)?.field("param_groups")?.list()? {
        let mut names = Vec::new();
        for at in group.field("params")?.sizes()? {
            ensure!(
                at == vectors && at < layout.groups.len(),
                Unsupported,
                "its groups are not those of the model"
            );
            names.extend(layout.groups[at].iter().map(|parameter| Value::from(&parameter.name)));
            vectors += 1;
        }
        let mut group = group.map()?.clone();
        group.replace("params", Value::List(names));
        groups.push(group.into());
    }
    ensure!(vectors == layout.groups.len(), Unsupported, "its groups are not those of the model");
    Ok(Value::List(groups))
}

pub(super) fn assemble(
    importer: &mut Importer<'_>,
    layout: &Partition,
    ranks: &[Value],
) -> Result<Map> {
    let groups =
        inner(&ranks[0])?.map().is_ok().then(|| param_groups(layout, &ranks[0])).transpose()?;
    let mut state = Map::new();
    for (group, parameters) in layout.groups.iter().enumerate() {
        let Some(first) = of_group(&ranks[0], group)? else { continue };
        let mut states = vec![Map::new(); parameters.len()];
        for (key, value) in first.map()?.iter() {
            let name = key.to_string();
            if value.blob().is_ok_and(|blob| !blob.shape().is_empty()) {
                let missing = || err!(Damaged, "a rank has no state for group {group}");
                let parts = ranks
                    .iter()
                    .map(|rank| of_group(rank, group)?.ok_or_else(missing)?.field(&name));
                let blobs =
                    layout.cut(importer, group, parts).map_err(|error| error.context(&name))?;
                states
                    .iter_mut()
                    .zip(blobs)
                    .for_each(|(state, (_, blob))| drop(state.replace(&name, blob)));
                continue;
            }
            for state in &mut states {
                // An optimizer adds to each parameter's count in place, so they must not be tied.
                let own = match value.blob() {
                    Ok(blob) => importer.blob(&name, blob.form.clone(), Data::of(blob)?)?.into(),
                    Err(_) => value.clone(),
                };
                state.replace(&name, own);
            }
        }
        state.extend(parameters.iter().map(|parameter| &parameter.name).zip(states));
    }
    let mut optimizer = Map::from_iter([("state", state)]);
    optimizer.extend(groups.map(|groups| ("param_groups", groups)));
    Ok(optimizer)
}
