//! Reading lines of input as Kafka's console producer does: a line ends with LF, CR LF, or a lone CR.

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

/// Bounds the memory used for input that has no line endings.
const MAX_LINE_BYTES: usize = 128 << 20;
const BUFFER_BYTES: usize = 1 << 20;
pub const UTF_8_BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const UTF_16_BYTE_ORDER_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

/// Splits a stream of bytes into lines. The lines need not be UTF-8.
pub struct LineReader<R> {
    input: BufReader<R>,
    line: Vec<u8>,
    line_number: u64,
    /// Whether the previous line ended with CR. An LF that follows is then part of the same line ending.
    is_after_carriage_return: bool,
}

impl<R: AsyncRead + Unpin> LineReader<R> {
    pub fn new(input: R) -> Self {
        let input = BufReader::with_capacity(BUFFER_BYTES, input);
        Self { input, line: Vec::new(), line_number: 0, is_after_carriage_return: false }
    }

    /// Whether a complete line is buffered, so that [`Self::next_line`] will not wait for input.
    pub fn has_next_ready(&self) -> bool {
        let buffer = self.input.buffer();
        let skipped = usize::from(self.is_after_carriage_return && buffer.starts_with(b"\n"));
        buffer[skipped..].iter().any(is_line_end)
    }

    /// Returns the next line without its line ending, or `None` at the end of the input.
    pub async fn next_line(&mut self) -> Result<Option<&[u8]>> {
        self.line_number += 1;
        let has_end = self.read_line().await?;
        let mut line = &self.line[..];
        if self.line_number == 1 {
            let is_utf_16 = UTF_16_BYTE_ORDER_MARKS.iter().any(|mark| line.starts_with(mark));
            ensure!(!is_utf_16, "the input is UTF-16, whose lines cannot be told apart as bytes; save it as UTF-8");
            // The byte order mark is not part of the first line. In the first key, it would send that record to a
            // different partition.
            line = line.strip_prefix(UTF_8_BYTE_ORDER_MARK).unwrap_or(line);
        }
        Ok((has_end || !line.is_empty()).then_some(line))
    }

    /// Reads one line into `self.line`. Returns whether it had a line ending, which the last line may lack.
    async fn read_line(&mut self) -> Result<bool> {
        self.line.clear();
        loop {
            let buffer = self.input.fill_buf().await.context("cannot read the input")?;
            if buffer.is_empty() {
                return Ok(false);
            }
            if std::mem::take(&mut self.is_after_carriage_return) && buffer[0] == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = buffer.iter().position(is_line_end);
            let length = end.unwrap_or(buffer.len());
            self.line.extend_from_slice(&buffer[..length]);
            ensure!(
                self.line.len() <= MAX_LINE_BYTES,
                "line {} is longer than {MAX_LINE_BYTES} bytes",
                self.line_number
            );
            self.is_after_carriage_return = buffer.get(length) == Some(&b'\r');
            self.input.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}

fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn the_lines_are_the_same_wherever_the_input_pauses() {
        let text = b"\xef\xbb\xbfa\r\nb\r\rc\n\nd";
        for pause in 0..text.len() {
            let mut lines = LineReader::new(text[..pause].chain(&text[pause..]));
            let mut read = Vec::new();
            while let Some(line) = lines.next_line().await.unwrap() {
                read.push(String::from_utf8(line.to_vec()).unwrap());
            }
            assert_eq!(read, ["a", "b", "", "c", "", "d"], "with a pause at {pause}");
        }
    }
}
