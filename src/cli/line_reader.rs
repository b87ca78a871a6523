//! Lines of input as Kafka's console producer reads them: each ends with LF, CR LF, or a lone CR.

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

/// A bound on memory, for input that has no line ends.
const MAX_LINE_BYTES: usize = 128 << 20;
const BUFFER_BYTES: usize = 1 << 20;
const UTF_8_BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const UTF_16_BYTE_ORDER_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

pub struct LineReader<R> {
    input: BufReader<R>,
    line: Vec<u8>,
    line_number: u64,
    /// Whether the last line ended with CR, so that an LF which follows belongs to it.
    is_after_carriage_return: bool,
}

impl<R: AsyncRead + Unpin> LineReader<R> {
    pub fn new(input: R) -> Self {
        let input = BufReader::with_capacity(BUFFER_BYTES, input);
        Self { input, line: Vec::new(), line_number: 0, is_after_carriage_return: false }
    }

    /// Whether the next line can be had without waiting for more input.
    pub fn has_next_ready(&self) -> bool {
        let buffer = self.input.buffer();
        let skipped = usize::from(self.is_after_carriage_return && buffer.starts_with(b"\n"));
        buffer[skipped..].iter().any(is_line_end)
    }

    /// The next line, without its end.
    pub async fn next_line(&mut self) -> Result<Option<&[u8]>> {
        self.line_number += 1;
        let has_end = self.read_line().await?;
        let mut line = &self.line[..];
        if self.line_number == 1 {
            let is_utf_16 = UTF_16_BYTE_ORDER_MARKS.iter().any(|mark| line.starts_with(mark));
            ensure!(!is_utf_16, "the input is UTF-16, whose lines cannot be told apart as bytes; save it as UTF-8");
            // The mark belongs to the file. In the first key it would send that record to another partition.
            line = line.strip_prefix(UTF_8_BYTE_ORDER_MARK).unwrap_or(line);
        }
        Ok((has_end || !line.is_empty()).then_some(line))
    }

    /// Returns whether the line has an end, which the last one need not.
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
