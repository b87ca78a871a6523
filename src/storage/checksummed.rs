//! Small files that end with a line holding the CRC-32C of all that comes before it.

use floodmark_wire::records::checksum;

/// `content`, followed by its checksum.
pub fn append_checksum(content: &[u8]) -> Vec<u8> {
    [content, trailer(content).as_bytes()].concat()
}

/// Returns the file's content without its checksum line, or `None` if the checksum is missing or wrong.
pub fn verify(file: &[u8]) -> Option<&[u8]> {
    let (content, found) = file.split_at(file.len().checked_sub(trailer(&[]).len())?);
    (found == trailer(content).as_bytes()).then_some(content)
}

fn trailer(content: &[u8]) -> String {
    format!("#{:08x}\n", checksum(content))
}
