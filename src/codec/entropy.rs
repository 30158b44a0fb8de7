//! Coding one plane: left raw, Huffman-coded, or searched for matches, as samples of it suggest.

use zstd::zstd_safe::{self, CCtx, CParameter, DCtx, ParamSwitch};

use crate::base::error::{Error, Result, ensure, err};

/// At this level zstd looks for no matches to speak of, and what is left is its Huffman coder.
const HUFFMAN_ONLY: i32 = -131_072;
const MATCHING: i32 = 1;
/// zstd leaves a block raw unless it saves 1/64, and our sample reads a little low.
const HOPELESS_BITS: f32 = 7.83;

#[derive(Default)]
pub(super) struct Coder {
    compressor: Option<CCtx<'static>>,
    decompressor: Option<DCtx<'static>>,
    best: Vec<u8>,
    trial: Vec<u8>,
}

fn no_context() -> Error {
    err!(OutOfMemory, "cannot allocate zstd's tables")
}

impl Coder {
    /// A zstd frame that is shorter than the plane, if there is one.
    pub fn compress(&mut self, plane: &[u8]) -> Result<Option<&[u8]>> {
        self.best.clear();
        let levels = [
            (HUFFMAN_ONLY, entropy_bits(&sample_counts(plane)) < HOPELESS_BITS),
            (MATCHING, repeats(plane)),
        ];
        for (level, _) in levels.into_iter().filter(|(_, promising)| *promising) {
            let compressor = match &mut self.compressor {
                Some(compressor) => compressor,
                empty => empty.insert(CCtx::try_create().ok_or_else(no_context)?),
            };
            self.trial.clear();
            self.trial.reserve(zstd_safe::compress_bound(plane.len()));
            // Negative levels turn Huffman coding off unless it is asked for.
            [
                CParameter::CompressionLevel(level),
                CParameter::LiteralCompressionMode(ParamSwitch::Enable),
            ]
            .into_iter()
            .try_for_each(|parameter| compressor.set_parameter(parameter).map(drop))
            .and_then(|()| compressor.compress2(&mut self.trial, plane))
            .map_err(|code| {
                err!(OutOfMemory, "zstd failed: {}", zstd_safe::get_error_name(code))
            })?;
            if self.best.is_empty() || self.trial.len() < self.best.len() {
                std::mem::swap(&mut self.best, &mut self.trial);
            }
        }
        Ok((1..plane.len()).contains(&self.best.len()).then_some(&self.best[..]))
    }

    pub fn decompress(&mut self, frame: &[u8], plane: &mut [u8]) -> Result<()> {
        let decompressor = match &mut self.decompressor {
            Some(decompressor) => decompressor,
            empty => empty.insert(DCtx::try_create().ok_or_else(no_context)?),
        };
        let written = decompressor.decompress(plane, frame).map_err(|code| {
            err!(Damaged, "a compressed chunk is damaged: {}", zstd_safe::get_error_name(code))
        })?;
        ensure!(written == plane.len(), Damaged, "a compressed chunk decodes to the wrong length");
        Ok(())
    }
}

pub(super) fn counts_of<'a>(bytes: impl IntoIterator<Item = &'a u8>) -> [u32; 256] {
    let mut counts = [0; 256];
    bytes.into_iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    counts
}

/// The 64 short stretches that stand for a plane of this length.
pub(super) fn sampled_ranges(len: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..len).step_by((len / 64).max(64)).map(move |start| start..len.min(start + 64))
}

fn sample_counts(plane: &[u8]) -> [u32; 256] {
    counts_of(sampled_ranges(plane.len()).flat_map(|range| &plane[range]))
}

/// The bits in a symbol. The choices that follow from it must be the same on every machine, so the
/// logarithm is ours and not the system's.
pub(super) fn entropy_bits(counts: &[u32]) -> f32 {
    let log2 = |count: u32| {
        let whole = count.ilog2();
        let x = count as f32 / (1u32 << whole) as f32 - 1.0;
        // Within 0.001 of log2(1 + x).
        whole as f32 + x * (1.423_1 + x * (-0.584_5 + x * 0.161_4))
    };
    let total = counts.iter().sum::<u32>().max(1);
    let present = counts.iter().filter(|&&count| count > 0);
    log2(total) - present.map(|&count| count as f32 * log2(count)).sum::<f32>() / total as f32
}

/// Whether windows at scattered places are often equal, as in sparse or periodic data.
fn repeats(plane: &[u8]) -> bool {
    const SAMPLES: usize = 1024;
    const WINDOW: usize = 32;
    let Some(places) = plane.len().checked_sub(WINDOW) else { return false };
    let samples = SAMPLES.min(places / WINDOW);
    let mut seen = [0u64; 4 * SAMPLES];
    let mut equal = 0;
    for sample in 0..samples {
        // One place in each stretch, jittered so that no period is missed.
        let jitter = (sample as u64 * sample as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let at = sample * (places / samples) + jitter as usize % (places / samples);
        let words = plane[at..at + WINDOW].as_chunks::<8>().0.iter();
        let digest = words.fold(1u64, |digest, word| {
            (digest.rotate_left(29) ^ u64::from_le_bytes(*word)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        });
        equal +=
            usize::from(std::mem::replace(&mut seen[(digest >> 52) as usize], digest) == digest);
    }
    equal >= 4
}
