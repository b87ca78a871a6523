//! Reads a frame in which one bit has flipped. A CRC-32C is enough to locate that bit.
//!
//! Only a restore uses the repaired content. A voter with a damaged file gets a good copy from the other voters
//! instead.

use crate::format::{FRAME_HEADER_BYTES, checksum};

/// The CRC-32C polynomial, in reversed bit order.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// Like [`crate::format::unframe`], but repairs one flipped bit in the length and one in the content.
pub fn unframe(bytes: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let (header, rest) = bytes.split_first_chunk::<FRAME_HEADER_BYTES>()?;
    let (&[mut length, length_checksum, content_checksum], _) = header.as_chunks::<4>() else { return None };
    repair_one_bit(&mut length, length_checksum)?;
    let (content, rest) = rest.split_at_checked(u32::from_be_bytes(length) as usize)?;
    let mut content = content.to_vec();
    repair_one_bit(&mut content, content_checksum)?;
    Some((content, rest))
}

/// Makes `bytes` match the checksum `expected`, if at most one bit is wrong in either. Returns `None` otherwise.
fn repair_one_bit(bytes: &mut [u8], expected: [u8; 4]) -> Option<()> {
    let difference = u32::from_be_bytes(checksum(bytes)) ^ u32::from_be_bytes(expected);
    // Either nothing is wrong, or the flipped bit is in the checksum itself.
    if difference.count_ones() <= 1 {
        return Some(());
    }
    // A CRC is linear, so what a flipped bit does to it depends only on how far that bit is from the end.
    let mut effect = 1u32;
    for bit in (0..8 * bytes.len()).rev() {
        effect = if effect & 1 == 1 { effect >> 1 ^ POLYNOMIAL } else { effect >> 1 };
        if effect == difference {
            bytes[bit / 8] ^= 1 << (bit % 8);
            return Some(());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use crate::format::{encode, frame};

    #[test]
    fn any_one_bit_is_repaired_and_two_bits_of_the_content_are_not() {
        let value = "the content of a frame";
        for bit in 0..8 * frame(&value).len() {
            let mut bytes = frame(&value);
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(super::unframe(&bytes), Some((encode(&value), &[][..])), "bit {bit}");
        }
        let mut bytes = frame(&value);
        bytes[20] ^= 3;
        assert_eq!(super::unframe(&bytes), None);
    }
}
