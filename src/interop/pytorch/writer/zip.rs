//! The records of a zip archive as torch lays it out: entries that are stored, aligned, and
//! followed by their CRCs, so that the archive can be written front to back.
//!
//! The zip library would sum and copy every byte on one thread.

/// torch maps a storage where it lies.
const ALIGNMENT: usize = 64;
/// From this value on, a size or an offset is in a ZIP64 field.
const WIDE: usize = u32::MAX as usize;
const ZIP64_VERSION: u16 = 45;
const PLAIN_VERSION: u16 = 20;
/// The CRC follows the contents, and names are UTF-8.
const FLAGS: u16 = 1 << 3 | 1 << 11;
const STORED: u16 = 0;
/// 1 January 1980, so that the same state always gives the same bytes.
const DATE: u16 = 0x21;
const ZIP64_FIELD: u16 = 1;
/// The extra field that torch pads with.
const PADDING_FIELD: u16 = u16::from_le_bytes(*b"FB");

/// Little-endian numbers, one after another.
#[derive(Default)]
struct Record(Vec<u8>);

impl Record {
    fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn u16(self, value: u16) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    /// A value that does not fit becomes the mark that sends a reader to the ZIP64 field.
    fn u32(self, value: usize) -> Self {
        self.bytes(&(value.min(WIDE) as u32).to_le_bytes())
    }

    fn u64(self, value: usize) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    /// The fields that both of an entry's headers have, up to the CRC.
    fn method(self, is_wide: bool) -> Self {
        let version = if is_wide { ZIP64_VERSION } else { PLAIN_VERSION };
        self.u16(version).u16(FLAGS).u16(STORED).u16(0).u16(DATE)
    }

    fn zip64_field(self, values: &[usize]) -> Self {
        if values.is_empty() {
            return self;
        }
        values.iter().copied().fold(self.u16(ZIP64_FIELD).u16(8 * values.len() as u16), Self::u64)
    }
}

pub(super) struct Entry {
    pub name: String,
    /// Where its local header starts.
    pub offset: usize,
    pub len: usize,
    pub crc: u32,
}

impl Entry {
    fn is_large(&self) -> bool {
        self.len >= WIDE
    }

    /// The local header, padded so that the contents are aligned.
    pub fn header(&self) -> Vec<u8> {
        const FIXED_BYTES: usize = 30;
        let (len, wide): (_, &[_]) = if self.is_large() { (WIDE, &[0, 0]) } else { (0, &[]) };
        let extra = Record::default().zip64_field(wide);
        let unpadded_end = self.offset + FIXED_BYTES + self.name.len() + extra.0.len() + 4;
        let padding = unpadded_end.wrapping_neg() % ALIGNMENT;
        let extra = extra.u16(PADDING_FIELD).u16(padding as u16).bytes(&[0; ALIGNMENT][..padding]);
        let start = Record::default().bytes(b"PK\x03\x04").method(self.is_large());
        let sized = start.u32(0).u32(len).u32(len);
        let counted = sized.u16(self.name.len() as u16).u16(extra.0.len() as u16);
        counted.bytes(self.name.as_bytes()).bytes(&extra.0).0
    }

    /// The data descriptor. Its length does not depend on the CRC.
    pub fn trailer(&self) -> Vec<u8> {
        let start = Record::default().bytes(b"PK\x07\x08").u32(self.crc as usize);
        match self.is_large() {
            true => start.u64(self.len).u64(self.len).0,
            false => start.u32(self.len).u32(self.len).0,
        }
    }

    fn listed(&self, directory: Record) -> Record {
        let wide = Vec::from_iter(
            [self.len, self.len, self.offset].into_iter().filter(|&value| value >= WIDE),
        );
        let extra = Record::default().zip64_field(&wide);
        let start = directory.bytes(b"PK\x01\x02").u16(ZIP64_VERSION).method(!wide.is_empty());
        let sized = start.u32(self.crc as usize).u32(self.len).u32(self.len);
        let counted = sized.u16(self.name.len() as u16).u16(extra.0.len() as u16);
        // There is no comment, other disk or attribute.
        let placed = counted.bytes(&[0; 10]).u32(self.offset);
        placed.bytes(self.name.as_bytes()).bytes(&extra.0)
    }
}

/// The central directory, which starts at `offset`, and the records that end the archive. Like
/// torch, it writes those of ZIP64 at any size.
pub(super) fn directory(entries: &[Entry], offset: usize) -> Vec<u8> {
    const REST_OF_ZIP64_END: usize = 44;
    let directory = entries.iter().fold(Record::default(), |record, entry| entry.listed(record));
    let (len, count) = (directory.0.len(), entries.len());
    let zip64_end = directory.bytes(b"PK\x06\x06").u64(REST_OF_ZIP64_END);
    let zip64_end = zip64_end.u16(ZIP64_VERSION).u16(ZIP64_VERSION).u32(0).u32(0);
    let zip64_end = zip64_end.u64(count).u64(count).u64(len).u64(offset);
    let locator = zip64_end.bytes(b"PK\x06\x07").u32(0).u64(offset + len).u32(1);
    let count = count.min(u16::MAX.into()) as u16;
    let end = locator.bytes(b"PK\x05\x06").u16(0).u16(0).u16(count).u16(count);
    end.u32(len).u32(offset).u16(0).0
}
