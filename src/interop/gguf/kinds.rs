//! GGML's types. A quantized tensor is a blob of bytes under a tag such as `gguf.Q4_K`, and its
//! last axis counts the bytes of a row.

use std::sync::Arc;

use super::blocks::{self, Decode};
use crate::base::error::{Result, ensure, err};
use crate::flow::{LazyBlob, Reader, Scratch};
use crate::state::{State, Value};
use crate::types::dtype::DType;
use crate::types::shape::Form;

pub(super) fn plain(number: u32) -> Option<DType> {
    Some(match number {
        0 => DType::F32,
        1 => DType::F16,
        24 => DType::I8,
        25 => DType::I16,
        26 => DType::I32,
        27 => DType::I64,
        28 => DType::F64,
        30 => DType::BF16,
        _ => return None,
    })
}

/// The number, the name, and the elements and bytes of a block.
type Known = (u32, &'static str, usize, usize, Option<Decode>);

const KNOWN: [Known; 27] = [
    (2, "Q4_0", 32, 18, Some(blocks::q4_0)),
    (3, "Q4_1", 32, 20, Some(blocks::q4_1)),
    (6, "Q5_0", 32, 22, Some(blocks::q5_0)),
    (7, "Q5_1", 32, 24, Some(blocks::q5_1)),
    (8, "Q8_0", 32, 34, Some(blocks::q8_0)),
    // ggml's two scales are halves. The `gguf` package still counts them as floats.
    (9, "Q8_1", 32, 36, None),
    (10, "Q2_K", 256, 84, Some(blocks::q2_k)),
    (11, "Q3_K", 256, 110, Some(blocks::q3_k)),
    (12, "Q4_K", 256, 144, Some(blocks::q4_k)),
    (13, "Q5_K", 256, 176, Some(blocks::q5_k)),
    (14, "Q6_K", 256, 210, Some(blocks::q6_k)),
    (15, "Q8_K", 256, 292, None),
    (16, "IQ2_XXS", 256, 66, None),
    (17, "IQ2_XS", 256, 74, None),
    (18, "IQ3_XXS", 256, 98, None),
    (19, "IQ1_S", 256, 50, None),
    (20, "IQ4_NL", 32, 18, None),
    (21, "IQ3_S", 256, 110, None),
    (22, "IQ2_S", 256, 82, None),
    (23, "IQ4_XS", 256, 136, None),
    (29, "IQ1_M", 256, 56, None),
    (34, "TQ1_0", 256, 54, None),
    (35, "TQ2_0", 256, 66, None),
    (39, "MXFP4", 32, 17, None),
    (40, "NVFP4", 64, 36, None),
    (41, "Q1_0", 128, 18, None),
    (42, "Q2_0", 64, 18, None),
];

const TAG: &str = "gguf.";

pub(crate) struct Quantization {
    name: String,
    known: Option<&'static Known>,
}

impl Quantization {
    pub(super) fn numbered(number: u32) -> Self {
        let known = KNOWN.iter().find(|known| known.0 == number);
        Self { name: known.map_or_else(|| format!("TYPE_{number}"), |known| known.1.into()), known }
    }

    /// The type and the bytes of a value that is quantized.
    pub fn of(value: &Value) -> Option<(Self, &LazyBlob)> {
        let Value::Tagged(tag, inner) = value else { return None };
        let (name, Value::Blob(blob)) = (tag.strip_prefix(TAG)?, &**inner) else { return None };
        let known = KNOWN.iter().find(|known| known.1 == name);
        (blob.dtype() == DType::U8).then(|| (Self { name: name.into(), known }, blob))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn tag(&self) -> String {
        format!("{TAG}{}", self.name)
    }

    /// The shape with each `from` of its last axis replaced by `to`.
    fn rescaled(&self, dims: &[usize], from: usize, to: usize) -> Result<Vec<usize>> {
        let (&row, outer) = dims.split_last().unwrap_or((&1, &[]));
        ensure!(
            row % from == 0,
            Damaged,
            "its rows of {row} are not whole blocks of {}",
            self.name
        );
        Ok([outer, &[(row / from).saturating_mul(to)]].concat())
    }

    pub(super) fn stored_shape(&self, dims: &[usize]) -> Result<Option<Vec<usize>>> {
        self.known
            .map(|&(_, _, elements, bytes, _)| self.rescaled(dims, elements, bytes))
            .transpose()
    }

    /// The values, as f32.
    pub fn dequantize(&self, stored: &LazyBlob) -> Result<LazyBlob> {
        let Some(&(_, _, elements, bytes, Some(decode))) = self.known else {
            return Err(err!(
                Unsupported,
                "it is quantized as {}, which parablob cannot cast",
                self.name
            ));
        };
        let form = Form::stored(DType::F32, &self.rescaled(stored.shape(), bytes, elements)?)?;
        Ok(stored
            .derive(form, move |source| Arc::new(Dequantized { source, elements, bytes, decode })))
    }
}

impl State {
    pub(crate) fn quantized_blobs(&self) -> Vec<(String, Quantization)> {
        let leaves = self.tagged_blobs().into_iter();
        leaves.filter_map(|(name, value)| Some((name, Quantization::of(value)?.0))).collect()
    }

    /// The same tree, with each quantized blob as f32.
    pub(crate) fn dequantized(&self) -> Result<State> {
        self.replace_tagged(&mut |name, value| {
            let Some((kind, stored)) = Quantization::of(value) else { return Ok(None) };
            let values = kind
                .dequantize(stored)
                .map_err(|error| stored.add_location(error).in_blob(name))?;
            Ok(Some(values.into()))
        })
    }
}

struct Dequantized {
    source: Arc<dyn Reader>,
    elements: usize,
    bytes: usize,
    decode: Decode,
}

impl Reader for Dequantized {
    fn read_at(&self, offset: usize, mut to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let decoded = 4 * self.elements;
        let blocks = offset / decoded..(offset + to.len()).div_ceil(decoded);
        scratch.with_buffer(blocks.len() * self.bytes, |stored, scratch| {
            self.source.read_at(blocks.start * self.bytes, stored, scratch)?;
            let values = &mut [0.0; 256][..self.elements];
            let mut skipped = offset % decoded;
            for block in stored.chunks_exact(self.bytes) {
                (self.decode)(block, values);
                let wanted = &bytemuck::cast_slice(values)[std::mem::take(&mut skipped)..];
                let room =
                    to.split_off_mut(..to.len().min(wanted.len())).expect("it is within the rest");
                room.copy_from_slice(&wanted[..room.len()]);
            }
            Ok(())
        })
    }

    fn check_whole(&self) -> Result<()> {
        self.source.check_whole()
    }
}
