//! Values that several ranks each wrote a part of.

use std::sync::Arc;

use super::Data;
use crate::base::error::{Result, ensure, err};
use crate::flow::{LazyBlob, Reader, Scratch};
use crate::types::shape::{Form, Region, check_tiling};

impl Data {
    /// The values of a blob of another file, which errors name.
    pub fn of(blob: &LazyBlob) -> Result<Self> {
        Ok(Self::new(Located { reader: blob.reader()?, blob: blob.clone() }, blob.size()))
    }

    /// One part after another. Each is checked whole before any of it is read.
    pub fn joined(parts: Vec<Self>) -> Self {
        let mut len = 0usize;
        let with_end = |part: Self| {
            len = len.saturating_add(part.len);
            (len, part)
        };
        let parts = parts.into_iter().map(with_end).collect();
        Self::new(Joined(parts), len)
    }

    /// The first `len` bytes of the `each` bytes at `offset` of every rank in turn.
    pub fn striped(ranks: &Arc<[Self]>, offset: usize, each: usize, len: usize) -> Result<Self> {
        let fits = |rank: &Self| offset.checked_add(each).is_some_and(|end| end <= rank.len);
        ensure!(
            ranks.iter().all(fits) && len <= each.saturating_mul(ranks.len()),
            Damaged,
            "the ranks hold too few values for it"
        );
        Ok(Self::new(Striped { ranks: ranks.clone(), offset, each }, len))
    }

    /// Boxes that cover the shape.
    pub fn tiled(form: &Form, mut tiles: Vec<(Region, Self)>) -> Result<Self> {
        tiles.retain(|(region, _)| region.count() > 0);
        check_tiling(&form.dims, tiles.iter().map(|(region, _)| region))
            .map_err(|cause| err!(Damaged, "{cause}"))?;
        Ok(match &tiles[..] {
            [(_, only)] => only.clone(),
            _ => Self::new(Tiled { form: form.clone(), tiles }, form.bytes),
        })
    }
}

struct Located {
    reader: Arc<dyn Reader>,
    blob: LazyBlob,
}

impl Reader for Located {
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        self.reader.read_at(offset, to, scratch).map_err(|error| self.blob.add_location(error))
    }

    fn check_whole(&self) -> Result<()> {
        self.reader.check_whole().map_err(|error| self.blob.add_location(error))
    }
}

/// Each part, after the offset at which it ends.
struct Joined(Vec<(usize, Data)>);

impl Reader for Joined {
    fn read_at(&self, mut offset: usize, mut to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        while !to.is_empty() {
            let (end, part) = &self.0[self.0.partition_point(|(end, _)| *end <= offset)];
            let run =
                to.split_off_mut(..to.len().min(end - offset)).expect("it is within the rest");
            part.reader.check_whole()?;
            part.reader.read_at(part.len - (end - offset), run, scratch)?;
            offset += run.len();
        }
        Ok(())
    }
}

struct Striped {
    ranks: Arc<[Data]>,
    offset: usize,
    each: usize,
}

impl Reader for Striped {
    fn read_at(&self, mut offset: usize, mut to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        while !to.is_empty() {
            let rank = &self.ranks[offset / self.each].reader;
            let start = offset % self.each;
            let run =
                to.split_off_mut(..to.len().min(self.each - start)).expect("it is within the rest");
            rank.check_whole()?;
            rank.read_at(self.offset + start, run, scratch)?;
            offset += run.len();
        }
        Ok(())
    }
}

struct Tiled {
    form: Form,
    tiles: Vec<(Region, Data)>,
}

impl Reader for Tiled {
    /// What a range needs of one tile lies together in it, so each tile is read once.
    fn read_at(&self, offset: usize, to: &mut [u8], scratch: &mut Scratch) -> Result<()> {
        let Form { dtype, dims, .. } = &self.form;
        let [start, end] = [offset, offset + to.len()].map(|bytes| dtype.count_in(bytes));
        for (region, tile) in &self.tiles {
            let wanted = region.count_before(dims, start)..region.count_before(dims, end);
            if wanted.is_empty() {
                continue;
            }
            let from = dtype.bytes_for(wanted.start)?;
            let len = dtype.bytes_for(wanted.len())?;
            let run = region.run_length(dims);
            let place = |inner| dtype.bytes_for(region.to_outer(dims, inner) - start);
            if wanted.start / run == (wanted.end - 1) / run {
                tile.reader.read_at(from, &mut to[place(wanted.start)?..][..len], scratch)?;
                continue;
            }
            scratch.with_buffer(len, |values, scratch| {
                tile.reader.read_at(from, values, scratch)?;
                let mut inner = wanted.start;
                while inner < wanted.end {
                    let count = (run - inner % run).min(wanted.end - inner);
                    let row =
                        &values[dtype.bytes_for(inner)? - from..][..dtype.bytes_for(count)?];
                    to[place(inner)?..][..row.len()].copy_from_slice(row);
                    inner += count;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn check_whole(&self) -> Result<()> {
        self.tiles.iter().try_for_each(|(_, tile)| tile.reader.check_whole())
    }
}
