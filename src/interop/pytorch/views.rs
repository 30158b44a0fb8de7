//! Tensors as views of a file's storages.

use std::collections::HashMap;

use crate::base::error::{Result, err};
use crate::flow::LazyBlob;
use crate::interop::import::{Importer, laid_out};
use crate::interop::readers::Data;
use crate::types::dtype::DType::{self, F4};

/// Where a tensor's elements are. Tensors with equal views are tied.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct View {
    pub key: String,
    pub dtype: DType,
    pub offset: usize,
    /// Lengths and strides.
    pub axes: Vec<(usize, usize)>,
    /// PyTorch's lazy conjugation and negation.
    pub signs: [bool; 2],
}

#[derive(Default)]
pub(super) struct Views {
    /// Each storage, and the bytes of it that no tensor has claimed yet.
    storages: HashMap<String, (Data, usize)>,
    pub is_big_endian: bool,
    /// A contiguous tensor is here with one axis, so that its shape does not matter.
    views: HashMap<View, LazyBlob>,
}

impl Views {
    pub fn add_storage(&mut self, key: &str, data: Data) {
        self.storages.entry(key.into()).or_insert((data.clone(), data.len));
    }

    pub fn blob(
        &mut self,
        importer: &mut Importer<'_>,
        name: &str,
        mut view: View,
    ) -> Result<LazyBlob> {
        let (dims, strides): (Vec<_>, Vec<_>) = view.axes.iter().copied().unzip();
        let mut shape = dims.clone();
        if view.dtype == F4 {
            // PyTorch counts 4-bit floats in pairs, and we count them singly.
            let last = shape.pop().unwrap_or(1);
            shape.push(last.saturating_mul(2));
        }
        let form = importer.form(view.dtype, &shape)?;
        let dense = view.axes.iter().rev().try_fold(1, |expected, &(dim, stride)| {
            (dim <= 1 || stride == expected).then(|| expected * dim)
        });
        if let Some(count) = dense {
            view.axes = vec![(count, 1)];
        }
        if let Some(first) = self.views.get(&view).filter(|_| form.bytes > 0) {
            let mut tied = first.clone();
            tied.form = form;
            return Ok(laid_out(tied, &strides));
        }
        let (storage, unclaimed) = self
            .storages
            .get_mut(&view.key)
            .ok_or_else(|| err!(Damaged, "the file has no storage \"{}\"", view.key))?;
        let data = storage.strided(view.dtype.bits().div_ceil(8), view.offset, &dims, &strides)?;
        importer.expand(form.bytes.saturating_sub(*unclaimed))?;
        *unclaimed = unclaimed.saturating_sub(form.bytes);
        let data = data.swapped_if(self.is_big_endian, view.dtype).with_signs(
            view.dtype,
            view.signs[0],
            view.signs[1],
        );
        let blob = importer.blob(name, form, data)?;
        self.views.insert(view, blob.clone());
        Ok(laid_out(blob, &strides))
    }
}
