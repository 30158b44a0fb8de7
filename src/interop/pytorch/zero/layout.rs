//! Where each parameter lies in the ranks' flat vectors.

use std::sync::Arc;

use super::fields::Fields;
use crate::base::error::{Result, ensure, err};
use crate::flow::LazyBlob;
use crate::interop::import::Importer;
use crate::interop::readers::Data;
use crate::state::Value;
use crate::types::dtype::DType;

pub(super) struct Parameter {
    pub name: String,
    pub dims: Vec<usize>,
    /// The unused elements after it.
    padding: usize,
}

impl Parameter {
    /// From a dict of shapes.
    pub fn all(shapes: &Value) -> Result<Vec<Self>> {
        let shapes = shapes.map()?.iter();
        shapes
            .map(|(name, dims)| {
                Ok(Self { name: name.to_string(), dims: dims.sizes()?, padding: 0 })
            })
            .collect()
    }
}

pub(super) struct Partition {
    pub groups: Vec<Vec<Parameter>>,
    /// Stage 3 splits each parameter among the ranks. The others split each group.
    is_stage_3: bool,
}

/// The values of one tensor of each rank, and their type.
pub(super) fn vectors<'a>(
    ranks: impl Iterator<Item = Result<&'a Value>>,
) -> Result<(DType, Vec<Data>)> {
    let blobs = ranks.map(|value| value?.blob()).collect::<Result<Vec<_>>>()?;
    let dtype = blobs.first().ok_or_else(|| err!(Damaged, "the run has no ranks"))?.dtype();
    ensure!(
        dtype.bits() >= 8 && blobs.iter().all(|blob| blob.dtype() == dtype),
        Damaged,
        "the ranks' parts are not of one type"
    );
    Ok((dtype, blobs.into_iter().map(Data::of).collect::<Result<_>>()?))
}

impl Partition {
    pub fn new(model: &Value, ranks: &[Value], is_stage_3: bool) -> Result<Self> {
        let shapes = model.field("param_shapes")?.list()?;
        let mut groups = shapes.iter().map(Parameter::all).collect::<Result<Vec<_>>>()?;
        if let Some(paddings) = ranks[0].find("param_alignment_paddings") {
            for (at, group) in groups.iter_mut().enumerate() {
                let paddings = paddings.item(at)?.sizes()?;
                ensure!(
                    paddings.len() == group.len(),
                    Damaged,
                    "the paddings of group {at} do not fit its parameters"
                );
                group
                    .iter_mut()
                    .zip(paddings)
                    .for_each(|(parameter, padding)| parameter.padding = padding);
            }
        }
        Ok(Self { groups, is_stage_3 })
    }

    /// The parameters of a group, or their moments, from each rank's part of the group's vector.
    pub fn cut<'a>(
        &self,
        importer: &mut Importer<'_>,
        group: usize,
        ranks: impl Iterator<Item = Result<&'a Value>>,
    ) -> Result<Vec<(String, LazyBlob)>> {
        let (dtype, parts) = vectors(ranks)?;
        let width = dtype.bits() / 8;
        let whole = Data::joined(parts.clone());
        let parts: Arc<[Data]> = parts.into();
        let mut offset = 0usize;
        let mut blobs = Vec::new();
        for Parameter { name, dims, padding } in &self.groups[group] {
            let mut cut = || {
                let form = importer.form(dtype, dims)?;
                let (data, taken) = if self.is_stage_3 {
                    let each = form.count().div_ceil(parts.len()) * width;
                    (Data::striped(&parts, offset, each, form.bytes)?, each)
                } else {
                    (
                        whole.part(offset, form.bytes)?,
                        padding.saturating_mul(width).saturating_add(form.bytes),
                    )
                };
                offset = offset.saturating_add(taken);
                importer.blob(name, form, data)
            };
            blobs.push((name.clone(), cut().map_err(|error| error.in_blob(name))?));
        }
        // Values that are left over mean a layout that we do not know. A group is padded so that
        // each rank's part starts at an even element.
        let padded = |bytes: usize| bytes.div_ceil(2 * parts.len() * width);
        let fits = match self.is_stage_3 {
            true => parts.iter().all(|part| part.len == offset),
            false => padded(offset) == padded(whole.len),
        };
        ensure!(
            fits,
            Damaged,
            "the parameters of group {group} do not fill the {} values that the ranks hold",
            whole.len / width
        );
        Ok(blobs)
    }
}
