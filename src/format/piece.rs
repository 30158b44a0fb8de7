//! One box of a stored blob.

use std::ops::Range;
use std::sync::OnceLock;

use super::PblobFile;
use super::chunks::{Cuts, Table};
use crate::base::error::{Result, ensure, err};
use crate::base::hash::{HASH_BYTES, hash};
use crate::base::wire::pb::piece::Chunks;
use crate::base::wire::{self, pb};
use crate::flow::NonFinite;
use crate::types::shape::{Form, Region};

/// Readers hold a few chunks for each thread, so this bounds their memory.
const LARGEST_CHUNK: usize = 16 << 20;

pub(crate) struct Piece {
    pub region: Region,
    pub cuts: Cuts,
    /// A position in the index's list of files.
    pub first_file: usize,
    pub outside: Option<pb::Outside>,
    /// Zero if the file has no counts.
    pub non_finite: NonFinite,
    table: OnceLock<Table>,
}

/// The box that a piece says it is, checked against its blob.
pub(crate) fn region_of(piece: &pb::Piece, form: &Form) -> Result<Region> {
    if piece.origin.is_empty() && piece.extent.is_empty() {
        return Ok(Region::whole(&form.dims));
    }
    ensure!(
        [piece.origin.len(), piece.extent.len()] == [form.dims.len(); 2],
        Damaged,
        "a piece has the wrong number of axes"
    );
    let ranges = piece
        .origin
        .iter()
        .zip(&piece.extent)
        .map(|(&start, &length)| start as usize..start.saturating_add(length) as usize);
    Region::new(form, &ranges.collect::<smallvec::SmallVec<[Range<usize>; 4]>>())
        .map_err(|cause| err!(Damaged, "{cause}"))
}

impl Piece {
    pub fn new(piece: pb::Piece, form: &Form) -> Result<Self> {
        let region = region_of(&piece, form)?;
        let chunk_elements =
            if piece.chunk_elements == 0 { region.count() } else { piece.chunk_elements as usize };
        let bytes = |count| form.dtype.bytes_for(count).map_err(|cause| err!(Damaged, "{cause}"));
        let cuts = Cuts {
            piece_bytes: bytes(region.count())?,
            chunk_bytes: bytes(chunk_elements)?.max(1),
        };
        ensure!(
            cuts.chunk_bytes <= LARGEST_CHUNK,
            Damaged,
            "a chunk has {} bytes, and the most is {LARGEST_CHUNK}",
            cuts.chunk_bytes
        );
        let first_file = piece.first_file as usize;
        let non_finite = NonFinite { nans: piece.nans, infinities: piece.infinities };
        let (outside, table) =
            match piece.chunks.ok_or_else(|| err!(Damaged, "a piece has no chunk table"))? {
                Chunks::Table(columns) => (None, Table::new(columns, cuts, first_file)?.into()),
                Chunks::Outside(outside) => {
                    ensure!(
                        outside.length as usize / HASH_BYTES >= cuts.chunks(),
                        Damaged,
                        "a chunk table is too short for its piece"
                    );
                    (Some(outside), OnceLock::new())
                }
            };
        Ok(Self { region, cuts, first_file, outside, non_finite, table })
    }

    /// Fetches and checks a table that lies outside the index, the first time.
    pub fn table(&self, file: &PblobFile) -> Result<&Table> {
        let (None, Some(outside)) = (self.table.get(), &self.outside) else {
            return Ok(self.table.get().expect("an inline table is set from the start"));
        };
        file.settings().limits.check_index_bytes(outside.length as usize)?;
        let input = file.input(self.first_file)?;
        let encoded = input.read_vec(outside.offset as usize, outside.length as usize)?;
        if outside.hash[..] != hash(&encoded).to_le_bytes() {
            return Err(input.add_location(err!(Damaged, "a chunk table fails its checksum")));
        }
        let table =
            Table::new(wire::decode(bytes::Bytes::from(encoded))?, self.cuts, self.first_file)?;
        Ok(self.table.get_or_init(|| table))
    }
}
