//! A lone `BlobProto`, with its values inline.

use std::borrow::Cow;
use std::fmt;

use super::{AnyBlob, Blob, expect_dtype};
use crate::base::copy::copy_bytes;
use crate::base::error::{Result, ensure, err};
use crate::base::limits::Limits;
use crate::base::wire::{self, Field};
use crate::memory::Intent;
use crate::types::dtype::DType;
use crate::types::element::{Contents, Element};
use crate::types::shape::{Dims, Form};

const SHAPE: u64 = 1;
const DATA: u64 = 2;
const DTYPE: u64 = 16;
const RAW_DATA: u64 = 17;
const VERSION: u64 = 18;
const PIECES: u64 = 19;
const PROTOBUF_LIMIT: usize = i32::MAX as usize;

/// The fields of a `BlobProto`, lone or in a file, that say what the blob is.
pub(crate) struct ProtoFields {
    pub form: Form,
    pub version: Option<i64>,
    pub pieces: usize,
}

impl ProtoFields {
    /// Reads a message, and hands each of its pieces to `visit_piece`.
    pub fn parse<'a>(
        mut message: &'a [u8],
        limits: &Limits,
        mut visit_piece: impl FnMut(&'a [u8]),
    ) -> Result<Self> {
        let mut dims = Dims::new();
        let mut dtype = DType::F32;
        let mut version = None;
        let mut pieces = 0;
        while let Some(field) = wire::take_field(&mut message)? {
            match field {
                (SHAPE, field) => wire::each_varint(field, |dim| {
                    ensure!(dim as i64 >= 0, Damaged, "the shape has the length {}", dim as i64);
                    dims.push(dim as usize);
                    limits.check_rank(dims.len())
                })?,
                (DTYPE, Field::Varint(code)) => dtype = DType::from_code(code)?,
                (VERSION, Field::Varint(zigzag)) => version = Some(wire::unzigzag(zigzag)),
                (PIECES, Field::Delimited(piece)) => {
                    pieces += 1;
                    limits.check_entries(pieces)?;
                    visit_piece(piece);
                }
                (DATA, Field::Delimited(_) | Field::Fixed32(_))
                | (RAW_DATA, Field::Delimited(_))
                | (20.., _) => {}
                (number @ ..DTYPE, _) => {
                    return Err(err!(
                        Foreign,
                        "this is not SINGA's BlobProto: its field {number} suggests Caffe's, or another message"
                    ));
                }
                (number, _) => {
                    return Err(err!(
                        Damaged,
                        "field {number} of a BlobProto has the wrong wire type"
                    ));
                }
            }
        }
        Ok(Self { form: Form::stored(dtype, &dims)?, version, pieces })
    }

    /// Writes the fields that come before the values. An f32 blob has only SINGA's.
    pub fn put(out: &mut Vec<u8>, form: &Form) {
        form.dims.iter().for_each(|&dim| wire::put_varint_field(out, SHAPE, dim as u64));
        if form.dtype != DType::F32 {
            wire::put_varint_field(out, DTYPE, form.dtype as u64);
        }
    }

    pub fn put_piece(out: &mut Vec<u8>, piece: &wire::pb::Piece) {
        wire::put_message(out, PIECES, piece);
    }
}

/// One blob as an encoded protobuf message, known to be valid.
///
/// For `f32` this is Apache SINGA's `BlobProto`, in both directions. Other types and the version
/// use fields that SINGA skips. Like any protobuf message it must be under 2 GiB, and it has no
/// checksum: to keep blobs on disk, use [`save`](crate::save).
///
/// ```
/// use parablob::{Blob, BlobProto};
///
/// let blob = Blob::from_vec([2], vec![1.0f32, 2.0])?;
/// let bytes = blob.to_proto()?.into_bytes();
/// assert_eq!(bytes[..4], [0x08, 2, 0x12, 8]);
///
/// let copy = Blob::<f32>::from_proto(&BlobProto::decode(&bytes)?)?;
/// assert_eq!(copy.to_vec()?, [1.0, 2.0]);
/// # Ok::<(), parablob::Error>(())
/// ```
#[derive(Clone)]
pub struct BlobProto<'a> {
    message: Cow<'a, [u8]>,
    form: Form,
    version: Option<i64>,
}

/// Visits the stretches of a message that hold values. Writers may split or unpack `data`.
fn each_stretch<'a>(
    mut message: &'a [u8],
    dtype: DType,
    mut visit: impl FnMut(&'a [u8]) -> Result<()>,
) -> Result<()> {
    let mut raw_data = None;
    while let Some(field) = wire::take_field(&mut message)? {
        match field {
            (DATA, Field::Delimited(floats) | Field::Fixed32(floats)) => {
                ensure!(
                    dtype == DType::F32 || floats.is_empty(),
                    Damaged,
                    "a BlobProto of {dtype} has f32 data"
                );
                ensure!(
                    floats.len().is_multiple_of(4),
                    Damaged,
                    "the data is not a whole number of floats"
                );
                visit(floats)?;
            }
            // As with any field that is not repeated, the last one counts.
            (RAW_DATA, Field::Delimited(bytes)) => raw_data = Some(bytes),
            _ => {}
        }
    }
    raw_data.map_or(Ok(()), visit)
}

impl<'a> BlobProto<'a> {
    /// Checks a message, without copying it. Its values must fill its shape exactly.
    pub fn decode(message: &'a [u8]) -> Result<Self> {
        ensure!(message.len() <= PROTOBUF_LIMIT, Limit, "a protobuf message must be under 2 GiB");
        let ProtoFields { form, version, pieces } =
            ProtoFields::parse(message, &Limits::default(), |_| ())?;
        ensure!(
            pieces == 0,
            InvalidInput,
            "this BlobProto's values are in the file that it came from"
        );
        let mut found = 0;
        each_stretch(message, form.dtype, |stretch| {
            found += stretch.len();
            form.dtype.check_values(stretch)
        })?;
        ensure!(
            found == form.bytes,
            Damaged,
            "{form} needs {} bytes of data, found {found}",
            form.bytes
        );
        Ok(Self { message: message.into(), form, version })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.form.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.form.dims
    }

    /// The blob's version, if it had one.
    pub fn version(&self) -> Option<i64> {
        self.version
    }

    /// The encoded message.
    pub fn as_bytes(&self) -> &[u8] {
        &self.message
    }

    /// The encoded message, copied only if it was borrowed.
    pub fn into_bytes(self) -> Vec<u8> {
        self.message.into_owned()
    }

    /// The message's blob, whatever its type.
    pub fn to_blob(&self) -> Result<AnyBlob> {
        let mut blob = AnyBlob::zeroed(self.dtype(), [0])?;
        blob.copy_from_proto(self)?;
        Ok(blob)
    }
}

impl fmt::Debug for BlobProto<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BlobProto({})", self.form)
    }
}

impl<T: Element> Blob<T> {
    /// The blob that a message holds, if its elements are `T`.
    pub fn from_proto(proto: &BlobProto<'_>) -> Result<Self> {
        expect_dtype(T::DTYPE, proto.dtype())?;
        proto.to_blob()?.into_typed()
    }
}

impl<T: Contents> Blob<T> {
    /// Encodes the shape, the version and the values.
    pub fn to_proto(&self) -> Result<BlobProto<'static>> {
        let mut message = Vec::new();
        self.write_proto(&mut message)?;
        Ok(BlobProto {
            message: message.into(),
            form: self.raw.form.clone(),
            version: self.version(),
        })
    }

    /// As [`to_proto`](Self::to_proto), reusing `message`, whose contents are replaced.
    pub fn write_proto(&self, message: &mut Vec<u8>) -> Result<()> {
        Limits::default().check_rank(self.shape().len())?;
        let mut head = Vec::new();
        ProtoFields::put(&mut head, &self.raw.form);
        if let Some(version) = self.version() {
            wire::put_varint_field(&mut head, VERSION, (version << 1 ^ version >> 63) as u64);
        }
        if self.size() > 0 {
            wire::put_header(
                &mut head,
                if self.dtype() == DType::F32 { DATA } else { RAW_DATA },
                self.size(),
            );
        }
        let total = head.len() + self.size();
        ensure!(
            total <= PROTOBUF_LIMIT,
            Limit,
            "{} is past protobuf's 2 GiB limit for one message; save it in a .pblob file",
            self.raw.form
        );
        let values = self.raw.memory.read_host(self.size())?;
        self.dtype().check_values(&values)?;
        message.truncate(total);
        let (start, rest) = crate::memory::resize_buffer(message, total)?.split_at_mut(head.len());
        start.copy_from_slice(&head);
        copy_bytes(rest, &values);
        Ok(())
    }

    /// Takes a message's shape, version and values, reusing this blob's memory if they fit.
    pub fn copy_from_proto(&mut self, proto: &BlobProto<'_>) -> Result<()> {
        self.expect_dtype(proto.dtype())?;
        self.change_or_keep(proto.shape(), |blob| {
            blob.set_version(proto.version);
            blob.raw.memory.edit(|memory| {
                let mut view = memory.write_host(blob.size(), Intent::Overwrite)?;
                let mut rest = &mut view[..];
                each_stretch(&proto.message, proto.dtype(), |stretch| {
                    copy_bytes(
                        rest.split_off_mut(..stretch.len()).expect("decode checked the length"),
                        stretch,
                    );
                    Ok(())
                })
            })
        })
    }
}
