//! Reading a header, and checking it against the file.

use std::borrow::Cow;
use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{LARGEST_HEADER, METADATA, seal};
use crate::base::error::{Error, Result, ensure, err};
use crate::interop::import::Importer;
use crate::types::dtype::DType;
use crate::types::shape::Form;

/// What the header says of one tensor.
#[derive(Deserialize, Serialize)]
pub(super) struct Entry<'a> {
    #[serde(borrow)]
    pub dtype: Cow<'a, str>,
    pub shape: Cow<'a, [usize]>,
    pub data_offsets: (usize, usize),
}

pub(super) struct Tensor {
    pub name: String,
    pub form: Form,
    /// Where its values start in the file.
    pub offset: usize,
}

pub(super) struct Header {
    /// In the header's order. Together they fill the rest of the file exactly.
    pub tensors: Vec<Tensor>,
    pub metadata: BTreeMap<String, String>,
    /// Whether the header is laid out as ours are. Its hash has then been checked.
    pub is_sealed: bool,
}

fn invalid(cause: serde_json::Error) -> Error {
    err!(Damaged, "the header is not valid: {cause}")
}

impl Header {
    pub fn read(importer: &Importer<'_>) -> Result<Self> {
        let input = importer.input;
        input.check_range(0, 8)?;
        let start = input.read_vec(0, input.len().min(seal::MARKED_BYTES))?;
        let is_sealed = seal::is_marked(&start);
        let length = usize::from_le_bytes(*start.first_chunk().expect("the file has them"));
        ensure!(
            !is_sealed || (seal::MARKED_BYTES..=LARGEST_HEADER).contains(&length),
            Damaged,
            "a sealed header cannot have {length} bytes"
        );
        ensure!(
            length <= LARGEST_HEADER,
            Limit,
            "the header has {length} bytes, and safetensors allows {LARGEST_HEADER}"
        );
        importer.limits.check_index_bytes(length)?;
        let bytes = input.read_vec(0, 8 + length)?;
        if is_sealed {
            seal::check_header(&bytes)?;
        }

        let entries: IndexMap<String, &RawValue> =
            serde_json::from_slice(&bytes[8..]).map_err(invalid)?;
        importer.limits.check_entries(entries.len())?;
        let mut header = Self { tensors: Vec::new(), metadata: BTreeMap::new(), is_sealed };
        for (name, entry) in entries {
            if name == METADATA {
                let metadata: Option<_> = serde_json::from_str(entry.get()).map_err(invalid)?;
                header.metadata = metadata.unwrap_or_default();
                continue;
            }
            let (form, offset) =
                place(importer, entry, bytes.len()).map_err(|error| error.in_blob(&name))?;
            header.tensors.push(Tensor { name, form, offset });
        }
        header.expect_no_gaps(bytes.len(), input.len())?;
        Ok(header)
    }

    fn expect_no_gaps(&self, data_start: usize, file_end: usize) -> Result<()> {
        let mut tensors = Vec::from_iter(&self.tensors);
        tensors.sort_unstable_by_key(|tensor| (tensor.offset, tensor.form.bytes));
        let mut position = data_start;
        for tensor in tensors {
            if tensor.offset != position {
                let [start, end] = [tensor.offset, position].map(|offset| offset - data_start);
                let error = err!(
                    Damaged,
                    "its data starts at {start}, and the data before it ends at {end}"
                );
                return Err(error.in_blob(&tensor.name));
            }
            position += tensor.form.bytes;
        }
        ensure!(
            position == file_end,
            Damaged,
            "{} bytes follow the last tensor",
            file_end - position
        );
        Ok(())
    }
}

/// A tensor's form, and its offset in the file.
fn place(importer: &Importer<'_>, entry: &RawValue, data_start: usize) -> Result<(Form, usize)> {
    let Entry { dtype, shape, data_offsets: (start, end) } =
        serde_json::from_str(entry.get()).map_err(invalid)?;
    let known = DType::ALL.iter().find(|known| known.name().eq_ignore_ascii_case(&dtype));
    let known = known.ok_or_else(|| err!(Unsupported, "the element type {dtype} is unknown"))?;
    let form = importer.form(*known, &shape)?;
    ensure!(
        end.checked_sub(start) == Some(form.bytes),
        Damaged,
        "{form} needs {} bytes, and its offsets are {start} and {end}",
        form.bytes
    );
    let offset = data_start.saturating_add(start);
    importer.input.check_range(offset, form.bytes)?;
    Ok((form, offset))
}
