//! Reading and writing the primitive types of Kafka's protocol. Every read checks its length.

use std::borrow::Cow;
use std::collections::BTreeMap;

use bytes::BufMut;

/// The error for bytes that cannot be parsed, with a description of what is wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(Cow<'static, str>);

impl Malformed {
    pub fn new(problem: impl Into<Cow<'static, str>>) -> Self {
        Self(problem.into())
    }

    pub fn from_error(error: impl ToString) -> Self {
        Self::new(error.to_string())
    }
}

const TOO_SHORT: Malformed = Malformed(Cow::Borrowed("a field runs past the end of the data"));

/// Reads values off the front of a byte slice. The field holds the bytes that are still unread.
#[derive(Clone, Debug)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn remaining(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(TOO_SHORT)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(TOO_SHORT)?;
        self.0 = rest;
        Ok(*head)
    }

    #[inline]
    pub fn i8(&mut self) -> Result<i8, Malformed> {
        self.array().map(i8::from_be_bytes)
    }

    pub fn i16(&mut self) -> Result<i16, Malformed> {
        self.array().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Result<i32, Malformed> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Result<i64, Malformed> {
        self.array().map(i64::from_be_bytes)
    }

    /// Reads an unsigned integer stored seven bits to a byte, lowest bits first.
    #[inline]
    fn base128(&mut self, max_bytes: u32) -> Result<u64, Malformed> {
        let mut value = 0;
        for index in 0..max_bytes {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Malformed::new("a variable-length integer is too long"))
    }

    #[inline]
    pub fn unsigned_varint(&mut self) -> Result<u32, Malformed> {
        u32::try_from(self.base128(5)?).map_err(|_| Malformed::new("a variable-length integer is too large"))
    }

    #[inline]
    pub fn unsigned_varlong(&mut self) -> Result<u64, Malformed> {
        self.base128(10)
    }

    #[inline]
    pub fn varint(&mut self) -> Result<i32, Malformed> {
        self.unsigned_varint().map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }

    #[inline]
    pub fn varlong(&mut self) -> Result<i64, Malformed> {
        self.base128(10).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// Takes `len` bytes, or returns `None` if `len` is -1, which means null.
    #[inline]
    pub fn nullable(&mut self, len: i64) -> Result<Option<&'a [u8]>, Malformed> {
        match usize::try_from(len) {
            Ok(len) => self.take(len).map(Some),
            Err(_) if len == -1 => Ok(None),
            Err(_) => Err(Malformed::new(format!("a field has the length {len}"))),
        }
    }

    pub fn nullable_string(&mut self) -> Result<Option<&'a str>, Malformed> {
        let len = self.i16()?;
        self.nullable(len.into())?.map(utf8).transpose()
    }

    /// Reads a string with a 16-bit length. Null counts as empty.
    pub fn string(&mut self) -> Result<&'a str, Malformed> {
        self.nullable_string().map(Option::unwrap_or_default)
    }

    pub fn compact_bytes(&mut self) -> Result<Option<&'a [u8]>, Malformed> {
        let len = i64::from(self.unsigned_varint()?) - 1;
        self.nullable(len)
    }

    pub fn compact_nullable_string(&mut self) -> Result<Option<&'a str>, Malformed> {
        self.compact_bytes()?.map(utf8).transpose()
    }

    pub fn compact_string(&mut self) -> Result<&'a str, Malformed> {
        self.compact_nullable_string().map(Option::unwrap_or_default)
    }

    /// Reads an array with a 32-bit count. Null counts as empty. `item` must consume at least one byte, which is what
    /// keeps a false count from allocating without bound.
    pub fn list<T, C: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<C, Malformed> {
        (0..self.i32()?).map(|_| item(self)).collect()
    }

    /// Like [`Self::list`], for a compact array, whose count is a varint of one more than its length.
    pub fn compact_list<T, C: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<C, Malformed> {
        (1..self.unsigned_varint()?).map(|_| item(self)).collect()
    }

    /// Reads the tagged fields that end a struct in a flexible version, and returns a cursor over each, by tag.
    pub fn tagged_fields(&mut self) -> Result<BTreeMap<u32, Self>, Malformed> {
        let count = self.unsigned_varint()?;
        let field = |_| {
            let tag = self.unsigned_varint()?;
            let len = self.unsigned_varint()?;
            Ok((tag, Self(self.take(len as usize)?)))
        };
        (0..count).map(field).collect()
    }

    /// Reads bytes with a 32-bit length. Null counts as empty.
    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.i32()?;
        self.nullable(len.into()).map(Option::unwrap_or_default)
    }

    /// Fails if any bytes are still unread.
    #[inline]
    pub fn finish(self) -> Result<(), Malformed> {
        match self.remaining() {
            0 => Ok(()),
            left => Err(Malformed::new(format!("{left} bytes follow the last field"))),
        }
    }
}

fn utf8(bytes: &[u8]) -> Result<&str, Malformed> {
    str::from_utf8(bytes).map_err(|_| Malformed::new("a string is not UTF-8"))
}

/// Writes the primitive types of Kafka's protocol to any buffer.
pub trait PutExt: BufMut {
    fn put_unsigned_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.put_u8(value as u8);
    }

    fn put_varint(&mut self, value: i64) {
        self.put_unsigned_varint(((value << 1) ^ (value >> 63)) as u64);
    }

    /// Writes a string with a 16-bit length. The caller must keep `text` under 32 KB, which the request guard ensures
    /// for every string that came from a request.
    fn put_nullable_string(&mut self, text: Option<&str>) {
        self.put_i16(text.map_or(-1, |text| text.len() as i16));
        self.put_slice(text.unwrap_or_default().as_bytes());
    }

    fn put_string(&mut self, text: &str) {
        self.put_nullable_string(Some(text));
    }

    fn put_compact_bytes(&mut self, bytes: Option<&[u8]>) {
        self.put_unsigned_varint(bytes.map_or(0, |bytes| bytes.len() as u64 + 1));
        self.put_slice(bytes.unwrap_or_default());
    }

    fn put_compact_string(&mut self, text: &str) {
        self.put_compact_bytes(Some(text.as_bytes()));
    }

    fn put_compact_list<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut put: impl FnMut(&mut Self, T),
    ) {
        let items = items.into_iter();
        self.put_unsigned_varint(items.len() as u64 + 1);
        for item in items {
            put(self, item);
        }
    }

    /// Writes the tagged fields that end a struct in a flexible version. The tags must be in ascending order.
    fn put_tagged_fields(&mut self, fields: &[(u32, &[u8])]) {
        self.put_unsigned_varint(fields.len() as u64);
        for &(tag, content) in fields {
            self.put_unsigned_varint(tag.into());
            self.put_unsigned_varint(content.len() as u64);
            self.put_slice(content);
        }
    }

    fn put_sized_bytes(&mut self, bytes: &[u8]) {
        self.put_i32(bytes.len() as i32);
        self.put_slice(bytes);
    }
}

impl<T: BufMut> PutExt for T {}
