//! The calls by which torch's reader rebuilds each kind of tensor.

use super::pickler::{Pickler, are_lengths};
use super::row_major;
use crate::base::error::Result;
use crate::flow::{LazyBlob, is_inexact};
use crate::interop::pytorch::opcodes::BINPERSID;
use crate::interop::pytorch::tensors::TYPES;
use crate::interop::tags;
use crate::state::{Map, Value};
use crate::types::dtype::DType;

const SPARSE_LAYOUTS: [&str; 5] =
    ["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"];
/// The types of torch that a blob holds as integers of their width, with that width in bits.
const VIEWED_TYPES: [(&str, usize); 6] = [
    ("complex32", 32),
    ("bits16", 16),
    ("bits8", 8),
    ("bits1x8", 8),
    ("bits2x4", 8),
    ("bits4x2", 8),
];
/// The calls for sparse tensors, which a state that was read from torch's file holds as they were.
const SPARSE_CALLS: [&str; 2] =
    ["torch._utils._rebuild_sparse_tensor", "torch.serialization._get_layout"];

/// One of torch's element types.
#[derive(Clone, Copy)]
struct TorchType {
    name: &'static str,
    /// As in `FloatStorage`. It is empty for the later types, whose storages are untyped.
    storage: &'static str,
}

impl TorchType {
    fn find(is_wanted: impl Fn(&str, DType) -> bool) -> Option<Self> {
        let (name, storage, _) = *TYPES.iter().find(|(name, _, dtype)| is_wanted(name, *dtype))?;
        Some(Self { name, storage })
    }
}

/// The type and the shape that torch gives a blob. One that it has no type for becomes its bytes.
fn torch_form(blob: &LazyBlob) -> (TorchType, Vec<usize>) {
    let shape = match (blob.dtype(), blob.shape()) {
        // torch counts these in pairs.
        (DType::F4, [outer @ .., last]) if last % 2 == 0 => Some([outer, &[last / 2]].concat()),
        (DType::F4, _) => None,
        (_, shape) => Some(shape.to_vec()),
    };
    let bytes = || (TorchType { name: "uint8", storage: "Byte" }, vec![blob.size()]);
    TorchType::find(|_, dtype| dtype == blob.dtype()).zip(shape).unwrap_or_else(bytes)
}

fn text_of<'a>(parts: &'a Map, key: &str) -> Option<&'a str> {
    match parts.get(key)?.untagged() {
        Value::Str(text) => Some(text),
        _ => None,
    }
}

impl Pickler<'_> {
    fn lengths(&mut self, lengths: &[usize]) -> Result<()> {
        self.tuple(|this| lengths.iter().try_for_each(|&length| this.int(&length.into())))
    }

    /// The storage, offset, shape and strides with which the arguments of each rebuilding start.
    fn view(&mut self, blob: &LazyBlob, kind: TorchType, shape: &[usize]) -> Result<()> {
        let position = self.storages.position_of(blob);
        self.tuple(|this| {
            this.text("storage")?;
            let count = if kind.storage.is_empty() {
                this.global("torch.storage.UntypedStorage");
                blob.size()
            } else {
                this.global(&format!("torch.{}Storage", kind.storage));
                blob.size() / blob.dtype().bits().div_ceil(8)
            };
            this.text(&position.to_string())?;
            this.text("cpu")?;
            this.int(&count.into())
        })?;
        self.opcode(BINPERSID);
        self.int(&0.into())?;
        self.lengths(shape)?;
        // Strides that move no value, as those of axes of length 1, suit a row-major storage too.
        let harmless = blob.strides().filter(|_| !blob.is_reordered());
        match self.storages.strides[position].or(harmless) {
            Some(strides) => self.lengths(strides),
            None => self.lengths(&row_major(shape)),
        }
    }

    /// Whether it needs a gradient, and its backward hooks, of which there are none.
    fn gradient(&mut self, requires_grad: bool) -> Result<()> {
        self.bool(requires_grad);
        self.call("collections.OrderedDict", |_| Ok(()))
    }

    fn typed_tensor(
        &mut self,
        blob: &LazyBlob,
        (kind, shape): (TorchType, Vec<usize>),
        requires_grad: bool,
    ) -> Result<()> {
        let is_untyped = kind.storage.is_empty();
        let version = if is_untyped { 3 } else { 2 };
        self.call(&format!("torch._utils._rebuild_tensor_v{version}"), |this| {
            this.view(blob, kind, &shape)?;
            this.gradient(requires_grad)?;
            if is_untyped {
                this.global(&format!("torch.{}", kind.name));
            }
            Ok(())
        })
    }

    pub fn tensor(&mut self, blob: &LazyBlob, requires_grad: bool) -> Result<()> {
        self.typed_tensor(blob, torch_form(blob), requires_grad && can_have_gradient(blob))
    }

    /// Writes a tagged value as the kind of tensor that it is, or else as what is under the tag.
    pub fn tagged_tensor(&mut self, tag: &str, inner: &Value) -> Result<()> {
        let written = match (tag, inner) {
            (tags::REQUIRES_GRAD, Value::Blob(blob)) => Some(self.tensor(blob, true)),
            (tags::PARAMETER, _) => self.parameter(inner),
            ("torch.sparse", Value::Map(parts)) => self.sparse(parts),
            ("torch.quantized", Value::Map(parts)) => self.quantized(parts),
            (_, Value::Blob(blob)) => self.viewed(tag, blob),
            (_, Value::List(arguments)) => {
                let callee = tag.strip_prefix("pickle:").filter(|name| SPARSE_CALLS.contains(name));
                callee.map(|callee| self.call(callee, |this| this.values(arguments)))
            }
            _ => None,
        };
        written.unwrap_or_else(|| self.value(inner))
    }

    // Each of these writes nothing, and returns `None`, if the value is not what its tag says.

    fn parameter(&mut self, inner: &Value) -> Option<Result<()>> {
        let Value::Blob(blob) = inner.untagged() else { return None };
        let is_trained = matches!(inner, Value::Tagged(tag, _) if tag == tags::REQUIRES_GRAD);
        Some(self.call("torch._utils._rebuild_parameter", |this| {
            this.tensor(blob, false)?;
            this.gradient(is_trained && can_have_gradient(blob))
        }))
    }

    fn viewed(&mut self, tag: &str, blob: &LazyBlob) -> Option<Result<()>> {
        let wanted = (tag.strip_prefix("torch.view:")?, blob.dtype().bits());
        let (name, _) = VIEWED_TYPES.into_iter().find(|known| *known == wanted)?;
        Some(self.typed_tensor(blob, (TorchType { name, storage: "" }, blob.shape().into()), false))
    }

    fn sparse(&mut self, parts: &Map) -> Option<Result<()>> {
        let layout = text_of(parts, "layout").filter(|layout| SPARSE_LAYOUTS.contains(layout))?;
        let (tensors, coalesced): (&[_], _) = match layout {
            "sparse_coo" => (&["indices", "values"], Some(parts.get("coalesced")?)),
            _ => (&["starts", "indices", "values"], None),
        };
        let tensors = tensors.iter().map(|&name| parts.get(name)).collect::<Option<Vec<_>>>()?;
        let Value::List(shape) = parts.get("shape")? else { return None };
        are_lengths(shape).then(|| {
            self.call(SPARSE_CALLS[0], |this| {
                this.call(SPARSE_CALLS[1], |this| this.text(&format!("torch.{layout}")))?;
                this.tuple(|this| {
                    this.values(tensors)?;
                    this.tuple(|this| this.values(shape))?;
                    this.values(coalesced)
                })
            })
        })
    }

    fn quantized(&mut self, parts: &Map) -> Option<Result<()>> {
        let Value::Blob(codes) = parts.get("values")? else { return None };
        // The types that pack several codes into a byte have no such call in every version.
        let name = text_of(parts, "dtype").filter(|name| !name.contains('x'))?;
        let kind = TorchType::find(|known, dtype| known == name && dtype == codes.dtype())?;
        let (scale, zero, axis) = (parts.get("scale")?, parts.get("zero")?, parts.get("axis"));
        Some(self.call("torch._utils._rebuild_qtensor", |this| {
            this.view(codes, kind, codes.shape())?;
            this.tuple(|this| {
                this.global(match axis {
                    Some(_) => "torch.per_channel_affine",
                    None => "torch.per_tensor_affine",
                });
                this.values([scale, zero].into_iter().chain(axis))
            })?;
            this.gradient(false)
        }))
    }
}

fn can_have_gradient(blob: &LazyBlob) -> bool {
    is_inexact(blob.dtype()) && blob.dtype().bits() >= 8
}
