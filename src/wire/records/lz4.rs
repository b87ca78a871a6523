//! Decompressing LZ4 frames.
//!
//! `lz4_flex` has a frame decoder, but for each frame it zeroes a buffer of the declared block size, and Go clients
//! declare 4 MB however small the batch is. So this module parses the frame, and passes only its blocks to the library.

use std::cell::RefCell;

use twox_hash::XxHash32;

use crate::{Cursor, Malformed};

const MAGIC: u32 = 0x184d_2204;
const VERSION_1: u8 = 0b0100_0000;
const INDEPENDENT_BLOCKS: u8 = 0b0010_0000;
const BLOCK_CHECKSUMS: u8 = 0b0001_0000;
const CONTENT_SIZE: u8 = 0b0000_1000;
const CONTENT_CHECKSUM: u8 = 0b0000_0100;
/// The bit of a block's size field that marks the block as uncompressed.
const STORED_BLOCK: u32 = 1 << 31;
const MAX_BLOCK_BYTES: usize = 4 << 20;
const WINDOW_BYTES: usize = 64 << 10;

thread_local! {
    /// Scratch space for one decompressed block. Only the pages that blocks have actually filled take up memory.
    static BLOCK_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; MAX_BLOCK_BYTES]);
}

/// Decompresses one frame. Stops after the block that takes the output past `max_bytes`, so the caller must check the
/// length.
pub fn decompress(input: &[u8], max_bytes: usize) -> Result<Vec<u8>, Malformed> {
    let mut cursor = Cursor(input);
    let mut output = Vec::new();
    let (flags, max_block_bytes) = read_header(&mut cursor)?;
    while let size @ 1.. = read_u32_le(&mut cursor)? {
        let block = cursor.take((size & !STORED_BLOCK) as usize)?;
        ensure(block.len() <= max_block_bytes, "a block is larger than its frame allows")?;
        if flags & BLOCK_CHECKSUMS != 0 {
            ensure(read_u32_le(&mut cursor)? == checksum(block), "a block's checksum is wrong")?;
        }
        if size & STORED_BLOCK != 0 {
            output.extend_from_slice(block);
        } else {
            let window = if flags & INDEPENDENT_BLOCKS == 0 { WINDOW_BYTES.min(output.len()) } else { 0 };
            BLOCK_BUFFER.with_borrow_mut(|buffer| {
                let dictionary = &output[output.len() - window..];
                let len = lz4_flex::block::decompress_into_with_dict(block, &mut buffer[..max_block_bytes], dictionary)
                    .map_err(Malformed::from_error)?;
                output.extend_from_slice(&buffer[..len]);
                Ok::<_, Malformed>(())
            })?;
        }
        if output.len() > max_bytes {
            return Ok(output);
        }
    }
    if flags & CONTENT_CHECKSUM != 0 {
        ensure(read_u32_le(&mut cursor)? == checksum(&output), "the checksum is wrong")?;
    }
    cursor.finish()?;
    Ok(output)
}

/// Reads the frame header, and returns its flags and its maximum block size.
fn read_header(cursor: &mut Cursor<'_>) -> Result<(u8, usize), Malformed> {
    ensure(read_u32_le(cursor)? == MAGIC, "it is not an LZ4 frame")?;
    let start = cursor.0;
    let [flags, size_code] = cursor.array()?;
    let optional = INDEPENDENT_BLOCKS | BLOCK_CHECKSUMS | CONTENT_SIZE | CONTENT_CHECKSUM;
    ensure(flags & !optional == VERSION_1 && matches!(size_code, 0x40 | 0x50 | 0x60 | 0x70), "its header is unknown")?;
    cursor.take(if flags & CONTENT_SIZE == 0 { 0 } else { 8 })?;
    let descriptor = &start[..start.len() - cursor.remaining()];
    ensure(cursor.array()? == [(checksum(descriptor) >> 8) as u8], "its header's checksum is wrong")?;
    // The four size codes stand for 64 KiB, 256 KiB, 1 MiB and 4 MiB.
    Ok((flags, 256 << (size_code / 8)))
}

fn read_u32_le(cursor: &mut Cursor<'_>) -> Result<u32, Malformed> {
    cursor.array().map(u32::from_le_bytes)
}

fn checksum(bytes: &[u8]) -> u32 {
    XxHash32::oneshot(0, bytes)
}

fn ensure(holds: bool, problem: &'static str) -> Result<(), Malformed> {
    if holds { Ok(()) } else { Err(Malformed::new(problem)) }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};

    use super::*;

    #[test]
    fn every_kind_of_frame_reads_back_and_damage_shows() {
        let noise = (0..70_000u32).flat_map(|number| checksum(&number.to_le_bytes()).to_le_bytes());
        let content: Vec<u8> = (0..300_000u32).map(|number| (number % 1001) as u8).chain(noise).collect();
        for (size, mode) in [
            (BlockSize::Max64KB, BlockMode::Linked),
            (BlockSize::Max256KB, BlockMode::Independent),
            (BlockSize::Max4MB, BlockMode::Independent),
        ] {
            for checked in [false, true] {
                let info = FrameInfo::new()
                    .block_size(size)
                    .block_mode(mode)
                    .block_checksums(checked)
                    .content_checksum(checked);
                let mut encoder = FrameEncoder::with_frame_info(
                    info.content_size(checked.then_some(content.len() as u64)),
                    Vec::new(),
                );
                encoder.write_all(&content).unwrap();
                let mut frame = encoder.finish().unwrap();
                assert!(decompress(&frame, usize::MAX).unwrap() == content);
                *frame.last_mut().unwrap() ^= 1;
                assert!(decompress(&frame, usize::MAX).is_err());
            }
        }
    }
}
