//! Tensors and NumPy arrays, from the calls that would have rebuilt them.

use std::collections::HashMap;

use super::pickle::{Id, Object, Pickle};
use super::views::{View, Views};
use crate::base::error::{Result, ensure, err};
use crate::flow::LazyBlob;
use crate::interop::import::{Importer, laid_out};
use crate::interop::numpy::parse_descriptor;
use crate::interop::readers::Data;
use crate::types::dtype::DType::{self, *};

/// PyTorch's name for each type, and that of its storage class where it has one.
pub(super) const TYPES: [(&str, &str, DType); 26] = [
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
    /// The elements that it refers to. Before torch 0.4.1 they could be a slice of the storage.
    pub offset: usize,
    pub count: usize,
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
        let (offset, count) = match view.first().map(|&view| pickle.sequence(view)) {
            Some(Ok(&[_, offset, count])) => (pickle.size(offset)?, pickle.size(count)?),
            _ => (0, pickle.size(count)?),
        };
        let dtype =
            dtype.ok_or_else(|| err!(Unsupported, "the storage class {class} is unknown"))?;
        Ok(Self { key: pickle.text(key)?, dtype, offset, count })
    }
}

pub(super) struct Tensors<'p> {
    pickle: &'p Pickle,
    views: Views,
    /// The types of the storages that lie inside the pickle.
    inline: HashMap<Id, DType>,
}

impl<'p> Tensors<'p> {
    pub fn new(pickle: &'p Pickle, views: Views) -> Self {
        Self { pickle, views, inline: HashMap::new() }
    }

    /// A storage that is a value in its own right.
    pub fn storage(&mut self, importer: &mut Importer<'_>, name: &str, id: Id) -> Result<LazyBlob> {
        let StorageId { key, dtype, offset, count } = StorageId::parse(self.pickle, id)?;
        let view =
            View { key: key.into(), dtype, offset, axes: vec![(count, 1)], signs: [false; 2] };
        self.views.blob(importer, name, view)
    }

    /// A storage's key, type and offset. A plain pickle holds each as a whole legacy file.
    fn find_storage(
        &mut self,
        importer: &mut Importer<'_>,
        id: Id,
    ) -> Result<(String, DType, usize)> {
        let Some(("torch.storage._load_from_bytes", &[bytes], _)) = self.pickle.call(id) else {
            let StorageId { key, dtype, offset, .. } = StorageId::parse(self.pickle, id)?;
            return Ok((key.into(), dtype, offset));
        };
        let key = format!("inline {bytes}");
        if !self.inline.contains_key(&bytes) {
            let file =
                self.pickle.bytes(bytes).ok_or_else(|| err!(Damaged, "a tensor has no storage"))?;
            let (dtype, data) = super::legacy::lone_storage(&file, importer)?;
            self.views.add_storage(&key, data);
            self.inline.insert(bytes, dtype);
        }
        Ok((key, self.inline[&bytes], 0))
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
        let (key, storage_dtype, view_offset) = self.find_storage(importer, storage)?;
        let dtype = match arguments.get(6).filter(|_| has_dtype) {
            Some(&id) => dtype_named(pickle.text(id)?).ok_or_else(|| {
                err!(Unsupported, "the element type {} is unknown", pickle.text(id).unwrap_or(""))
            })?,
            None => storage_dtype,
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
        let offset = pickle.size(offset)?.saturating_add(view_offset);
        let axes = dims.into_iter().zip(strides).collect();
        self.views.blob(importer, name, View { key, dtype, offset, axes, signs })
    }
}

const BFLOAT16: &str = "ml_dtypes.bfloat16";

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
    let descriptor = order_and_code(pickle, dtype).and_then(|(order, code)| match code {
        BFLOAT16 => Some((BF16, false)),
        _ => parse_descriptor(&format!("{order}{code}")).ok(),
    });
    let Some(((dtype, is_big_endian), bytes)) = descriptor.zip(pickle.bytes(bytes)) else {
        return Ok(None);
    };
    let form = importer.form(dtype, dims)?;
    let len = bytes.len();
    let data = Data::raw(&bytes, 0, len)?;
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
    let bytes = (order == "<" && code.starts_with('U')).then(|| pickle.bytes(bytes))??;
    let bytes = bytes.read_vec(0, bytes.len()).ok()?;
    bytes.as_chunks().0.iter().map(|&code| char::from_u32(u32::from_le_bytes(code))).collect()
}
