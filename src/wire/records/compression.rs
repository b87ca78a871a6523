//! Kafka's four compression codecs. Decompression always has a size limit, since a small batch can expand enormously.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::str::FromStr;

use bytes::Bytes;
use zstd::zstd_safe::{DCtx, ResetDirective};

use crate::{Cursor, Malformed};

/// A compression codec, numbered as in a batch's attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Codec {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

/// The compression level for each codec that has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompressionLevels {
    /// -1 is the library's default.
    pub gzip: i32,
    pub zstd: i32,
}

impl Default for CompressionLevels {
    fn default() -> Self {
        Self { gzip: -1, zstd: zstd::DEFAULT_COMPRESSION_LEVEL }
    }
}

/// Java's clients wrap snappy blocks in this stream format; librdkafka sends one bare block.
const SNAPPY_STREAM_MAGIC: &[u8] = b"\x82SNAPPY\0";
/// A bound on how far a valid snappy block can expand: the format encodes at most 64 bytes in 3.
const MAX_SNAPPY_RATIO: usize = 32;
/// A zstd context that has grown beyond this size is freed instead of being reused for the next batch.
const MAX_KEPT_ZSTD_CONTEXT_BYTES: usize = 4 << 20;

thread_local! {
    static ZSTD_CONTEXT: RefCell<Option<DCtx<'static>>> = const { RefCell::new(None) };
}

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub fn from_id(id: i16) -> Result<Self, Malformed> {
        let known = Self::ALL.into_iter().find(|&codec| codec as i16 == id);
        known.ok_or_else(|| Malformed::new(format!("a batch names the unknown codec {id}")))
    }

    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    pub fn decompress(self, input: &Bytes, max_bytes: usize) -> Result<Bytes, Malformed> {
        let output = match self {
            Self::None => return Ok(input.clone()),
            Self::Gzip => read_bounded(flate2::bufread::MultiGzDecoder::new(&input[..]), input, max_bytes),
            Self::Snappy => decompress_snappy(input, max_bytes),
            Self::Lz4 => super::lz4::decompress(input, max_bytes).map_err(io::Error::other),
            Self::Zstd => decompress_zstd(input, max_bytes),
        };
        let output =
            output.and_then(|output| if output.len() > max_bytes { Err(too_large(max_bytes)) } else { Ok(output) });
        output.map(Bytes::from).map_err(|error| Malformed::new(format!("cannot decompress {}: {error}", self.name())))
    }

    pub(super) fn compress(self, input: Vec<u8>, levels: CompressionLevels) -> Vec<u8> {
        let output = match self {
            Self::None => return input,
            Self::Gzip => {
                // A negative level selects the library's default.
                let level = u32::try_from(levels.gzip).map(flate2::Compression::new).unwrap_or_default();
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), level);
                encoder.write_all(&input).and_then(|()| encoder.finish())
            }
            Self::Snappy => snap::raw::Encoder::new().compress_vec(&input).map_err(io::Error::from),
            Self::Lz4 => {
                let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
                encoder.write_all(&input).and_then(|()| Ok(encoder.finish()?))
            }
            Self::Zstd => zstd::bulk::compress(&input, levels.zstd),
        };
        output.expect("compressing a batch in memory cannot fail")
    }
}

impl FromStr for Codec {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|codec| codec.name() == name);
        known.ok_or_else(|| format!("{name:?} is not one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}

fn too_large(max_bytes: usize) -> io::Error {
    io::Error::other(format!("the records come to more than {max_bytes} bytes"))
}

/// Reads at most `max_bytes + 1` bytes from `decoder`. The extra byte lets the caller see that the limit was exceeded.
fn read_bounded(decoder: impl Read, input: &[u8], max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut output = Vec::with_capacity(max_bytes.min(4 * input.len()));
    decoder.take((max_bytes as u64).saturating_add(1)).read_to_end(&mut output)?;
    Ok(output)
}

fn decompress_zstd(input: &[u8], max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut context = ZSTD_CONTEXT.take().unwrap_or_default();
    let output = read_bounded(zstd::Decoder::with_context(input, &mut context), input, max_bytes);
    if context.reset(ResetDirective::SessionOnly).is_ok() && context.sizeof() <= MAX_KEPT_ZSTD_CONTEXT_BYTES {
        ZSTD_CONTEXT.set(Some(context));
    }
    output
}

fn decompress_snappy(input: &[u8], max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    let mut add_block = |block: &[u8]| {
        let start = output.len();
        let len = snap::raw::decompress_len(block)?;
        if len > max_bytes - start {
            return Err(too_large(max_bytes));
        }
        if len > MAX_SNAPPY_RATIO * block.len() {
            return Err(io::Error::other(format!("a block of {} bytes claims to hold {len}", block.len())));
        }
        output.resize(start + len, 0);
        snap::raw::Decoder::new().decompress(block, &mut output[start..])?;
        Ok(())
    };
    match input.strip_prefix(SNAPPY_STREAM_MAGIC) {
        None => add_block(input)?,
        Some(stream) => {
            let mut cursor = Cursor(stream);
            let _versions = cursor.i64().map_err(io::Error::other)?;
            while cursor.remaining() > 0 {
                add_block(cursor.bytes().map_err(io::Error::other)?)?;
            }
        }
    }
    Ok(output)
}
