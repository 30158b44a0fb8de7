//! Tensors and NumPy arrays, from the calls that would have rebuilt them.

use std::collections::HashMap;

use super::pickle::{Id, Object, Pickle};
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::flow::LazyBlob;
use crate::interop::import::{Importer, laid_out};
use crate::interop::numpy::parse_descriptor;
use crate::interop::readers::Data;
use crate::types::dtype::DType::{self, *};

/// PyTorch's name for each type, and that of its storage class where it has one.
const TYPES: [(&str, &str, DType); 26] = [
    ("float32", "Float", F32),
    ("float64", "Double", F64),
    ("float16", "Half", F16),
    ("bfloat16", "BFloat16", BF16),
    ("bool", "Bool", Bool),
    ("uint8", "Byte", U8),
    ("uint16", "", U16),
    ("uint32", "", U32),
    ("uint64", "", U64),
    ("int8", "Char", I8),
    ("int16", "Short", I16),
    ("int32", "Int", I32),
    ("int64", "Long", I64),
    ("complex64", "ComplexFloat", C64),
    ("complex128", "ComplexDouble", C128),
    ("float8_e4m3fn", "", F8E4M3),
    ("float8_e5m2", "", F8E5M2),
    ("float8_e4m3fnuz", "", F8E4M3Fnuz),
    ("float8_e5m2fnuz", "", F8E5M2Fnuz),
    ("float8_e8m0fnu", "", F8E8M0),
    ("float4_e2m1fn_x2", "", F4),
    ("qint8", "QInt8", I8),
    ("quint8", "QUInt8", U8),
    ("qint32", "QInt32", I32),
    ("quint4x2", "QUInt4x2", U8),
    ("quint2x4", "QUInt2x4", U8),
];

/// The type that a global such as `torch.float32` names.
pub(super) fn dtype_named(global: &str) -> Option<DType> {
    TYPES
        .iter()
        .find(|(name, ..)| Some(*name) == global.strip_prefix("torch."))
        .map(|(.., dtype)| *dtype)
}

/// A persistent id: `("storage", class, key, device, count)`, and in a legacy file a view.
pub(super) struct StorageId<'p> {
    pub key: &'p str,
    pub dtype: DType,
    pub count: usize,
    view_offset: usize,
}

impl<'p> StorageId<'p> {
    pub fn parse(pickle: &'p Pickle, id: Id) -> Result<Self> {
        let fields = if let Object::Persistent(id) = pickle.objects[id] {
            pickle.sequence(id)?
        } else {
            &[]
        };
        let &[_, class, key, _, count, ref view @ ..] = fields else {
            return Err(err!(Damaged, "a tensor has no storage"));
        };
        let class = pickle.text(class)?;
        let dtype = match class.rsplit('.').next().and_then(|name| name.strip_suffix("Storage")) {
            Some("Untyped") => Some(U8),
            Some("") | None => None,
            Some(stem) => {
                TYPES.iter().find(|(_, known, _)| *known == stem).map(|(.., dtype)| *dtype)
            }
        };
        let view_offset = match view.first().map(|&view| pickle.sequence(view)) {
            Some(Ok(&[_, offset, _])) => pickle.size(offset)?,
            _ => 0,
        };
        let dtype =
            dtype.ok_or_else(|| err!(Unsupported, "the storage class {class} is unknown"))?;
        Ok(Self { key: pickle.text(key)?, dtype, count: pickle.size(count)?, view_offset })
    }
}

/// Where a tensor's elements are. Tensors with equal views are tied.
#[derive(PartialEq, Eq, Hash)]
struct View<'p> {
    key: &'p str,
    dtype: DType,
    offset: usize,
    /// For a contiguous tensor, one axis, so that its shape does not matter.
    axes: Vec<(usize, usize)>,
    signs: [bool; 2],
}

pub(super) struct Tensors<'p> {
    pickle: &'p Pickle,
    /// Each storage, and the bytes of it that no tensor has claimed yet.
    storages: HashMap<String, (Data, usize)>,
    is_big_endian: bool,
    views: HashMap<View<'p>, LazyBlob>,
}

impl<'p> Tensors<'p> {
    pub fn new(pickle: &'p Pickle, storages: HashMap<String, Data>, is_big_endian: bool) -> Self {
        let storages =
            storages.into_iter().map(|(key, data)| (key, (data.clone(), data.len))).collect();
        Self { pickle, storages, is_big_endian, views: HashMap::new() }
    }

    /// A storage that is a value in its own right.
    pub fn storage(&mut self, importer: &mut Importer<'_>, name: &str, id: Id) -> Result<LazyBlob> {
        let StorageId { key, dtype, count, .. } = StorageId::parse(self.pickle, id)?;
        self.view(
            importer,
            name,
            View { key, dtype, offset: 0, axes: vec![(count, 1)], signs: [false; 2] },
        )
    }

    /// From the arguments of `_rebuild_tensor`, or of its second or third version.
    pub fn tensor(
        &mut self,
        importer: &mut Importer<'_>,
        name: &str,
        arguments: &[Id],
        has_dtype: bool,
    ) -> Result<LazyBlob> {
        let pickle = self.pickle;
        let &[storage, offset, dims, strides, ..] = arguments else {
            return Err(err!(Damaged, "a tensor has too few arguments"));
        };
        let storage = StorageId::parse(pickle, storage)?;
        let dtype = match arguments.get(6).filter(|_| has_dtype) {
            Some(&id) => dtype_named(pickle.text(id)?).ok_or_else(|| {
                err!(Unsupported, "the element type {} is unknown", pickle.text(id).unwrap_or(""))
            })?,
            None => storage.dtype,
        };
        let flags = match arguments.get(6 + usize::from(has_dtype)).map(|&id| &pickle.objects[id]) {
            Some(Object::Dict(entries)) => &entries[..],
            _ => &[],
        };
        let signs = ["conj", "neg"].map(|flag| {
            flags.chunks(2).take(8).any(|pair| {
                pickle.text(pair[0]).is_ok_and(|key| key == flag) && pickle.is_true(pair[1])
            })
        });
        let dims = pickle.sizes(dims, &importer.limits)?;
        let strides = pickle.sizes(strides, &importer.limits)?;
        ensure!(
            dims.len() == strides.len(),
            Damaged,
            "the shape has {} axes and {} strides",
            dims.len(),
            strides.len()
        );
        let offset = pickle.size(offset)?.saturating_add(storage.view_offset);
        self.view(
            importer,
            name,
            View {
                key: storage.key,
                dtype,
                offset,
                axes: dims.into_iter().zip(strides).collect(),
                signs,
            },
        )
    }

    fn view(
        &mut self,
        importer: &mut Importer<'_>,
        name: &str,
        mut view: View<'p>,
    ) -> Result<LazyBlob> {
        let (dims, strides): (Vec<_>, Vec<_>) = view.axes.iter().copied().unzip();
        let mut shape = dims.clone();
        if view.dtype == F4 {
            // PyTorch counts pairs.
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
            .get_mut(view.key)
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

/// Bytes, in any of the ways in which the protocols write them.
pub(super) fn bytes_of(pickle: &Pickle, id: Id) -> Option<Vec<u8>> {
    match (&pickle.objects[id], pickle.call(id)) {
        (Object::Bytes(bytes) | Object::ByteArray(bytes), _) => Some(bytes.clone()),
        (Object::Str(text), _) => Some(text.clone().into_bytes()),
        (_, Some(("_codecs.encode", &[text, _], _))) => {
            pickle.text(text).ok()?.chars().map(|c| c.try_into().ok()).collect()
        }
        (_, Some(("builtins.bytes" | "__builtin__.bytes", [], _))) => Some(Vec::new()),
        _ => None,
    }
}

/// The two parts of a NumPy type's descriptor, such as `<` and `f4`.
fn order_and_code(pickle: &Pickle, dtype: Id) -> Option<(&str, &str)> {
    let (_, &[code, ..], call) = pickle.call(dtype)? else { return None };
    let order = pickle.text(*pickle.sequence(call.state?).ok()?.get(1)?).ok()?;
    Some((order, pickle.text(code).ok()?))
}

/// A NumPy array, whose bytes are in the pickle. `None` if it is not one of numbers.
/// They lie in row-major order for `dims`, and axis `k` of the array is axis `axes[k]` of those.
pub(super) fn array(
    pickle: &Pickle,
    importer: &mut Importer<'_>,
    name: &str,
    [dtype, bytes]: [Id; 2],
    dims: &[usize],
    axes: &[usize],
) -> Result<Option<LazyBlob>> {
    let descriptor = order_and_code(pickle, dtype)
        .and_then(|(order, code)| parse_descriptor(&format!("{order}{code}")).ok());
    let Some(((dtype, is_big_endian), bytes)) = descriptor.zip(bytes_of(pickle, bytes)) else {
        return Ok(None);
    };
    let form = importer.form(dtype, dims)?;
    let len = bytes.len();
    let data = Data::raw(&Input::from_bytes(bytes.into(), importer.input.path()), 0, len)?;
    let is_order = axes.len() == dims.len() && (0..dims.len()).all(|axis| axes.contains(&axis));
    ensure!(is_order, Damaged, "{axes:?} is no order of the axes of {form}");
    ensure!(len == form.bytes, Damaged, "{form} needs {} bytes of data, found {len}", form.bytes);
    let stride = |axis: usize| dims[axis + 1..].iter().product::<usize>();
    let (shape, strides): (Vec<_>, Vec<_>) =
        axes.iter().map(|&axis| (dims[axis], stride(axis))).unzip();
    let form = importer.form(dtype, &shape)?;
    let data = data.strided(dtype.bits() / 8, 0, &shape, &strides)?;
    let blob = importer.blob(name, form, data.swapped_if(is_big_endian, dtype))?;
    Ok(Some(laid_out(blob, &strides)))
}

/// A scalar of NumPy's string type, which is UTF-32.
pub(super) fn numpy_text(pickle: &Pickle, dtype: Id, bytes: Id) -> Option<String> {
    let (order, code) = order_and_code(pickle, dtype)?;
    let bytes = (order == "<" && code.starts_with('U')).then(|| bytes_of(pickle, bytes))??;
    bytes.as_chunks().0.iter().map(|&code| char::from_u32(u32::from_le_bytes(code))).collect()
}
