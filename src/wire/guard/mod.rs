//! The request guard: a pass over a message that checks every count and length before the message is decoded.
//!
//! `kafka-protocol` reserves memory for an array from the count on the wire, so four crafted bytes could abort the
//! process. Even with a true count, an element of two bytes can take seventy in memory. The guard allocates nothing,
//! checks that each element is really there, and limits how many there are.

mod shapes;

use std::fmt::Debug;

use kafka_protocol::protocol::Request;
pub use shapes::visit_all;

use crate::{Cursor, Malformed};

/// The most array elements and tagged fields in one request: enough to name 100,000 topics and their partitions.
pub const MAX_REQUEST_ELEMENTS: usize = 1 << 18;
const MAX_RESPONSE_ELEMENTS: usize = 1 << 24;

/// A request type for which the guard knows the layout of both the request and its response.
pub trait Guarded: Request {
    const REQUEST: &[Field];
    const RESPONSE: &[Field];

    /// Whether this version uses compact lengths and tagged fields (KIP-482).
    fn is_flexible(version: i16) -> bool {
        Self::header_version(version) >= 2
    }
}

/// An operation that [`visit_all`] runs once for each API.
pub trait Visitor {
    fn visit<R: Guarded<Response: Default + Debug> + Default + Debug>(&mut self);
}

/// One field of a message, with the versions that have it.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub kind: FieldKind,
    pub first_version: i16,
    pub last_version: i16,
    /// The field's tag, if it is a tagged field.
    pub tag: Option<u32>,
}

/// How a field is encoded.
#[derive(Clone, Copy, Debug)]
pub enum FieldKind {
    /// A fixed number of bytes: an integer, a boolean, a UUID, or several of them in a row.
    Fixed(usize),
    ErrorCode,
    String,
    Bytes,
    Array(&'static FieldKind),
    Struct(&'static [Field]),
    /// A nullable struct, preceded by a byte that says whether it is present.
    Optional(&'static [Field]),
}

impl Field {
    pub fn is_in_version(&self, version: i16) -> bool {
        (self.first_version..=self.last_version).contains(&version)
    }
}

/// Checks a request's body, and returns how many bytes of it the decoder will read. Like Kafka, this allows trailing
/// bytes.
pub fn check_request<R: Guarded>(body: &[u8], version: i16) -> Result<usize, Malformed> {
    MessageWalker::new::<R>(version, MAX_REQUEST_ELEMENTS, &mut drop).walk_message(R::REQUEST, body)
}

/// Checks a response's body, and returns how many bytes of it the decoder will read.
pub fn check_response<R: Guarded>(body: &[u8], version: i16) -> Result<usize, Malformed> {
    MessageWalker::new::<R>(version, MAX_RESPONSE_ELEMENTS, &mut drop).walk_message(R::RESPONSE, body)
}

/// Calls `on_error_code` with each non-zero error code in a response's body, at any depth.
pub fn find_errors<R: Guarded>(
    body: &[u8],
    version: i16,
    mut on_error_code: impl FnMut(i16),
) -> Result<usize, Malformed> {
    MessageWalker::new::<R>(version, usize::MAX, &mut on_error_code).walk_message(R::RESPONSE, body)
}

/// Handlers compare or copy a name once for each element under it, such as a topic's name for each partition. So each
/// such element counts as one more for every this many bytes of the name.
const NAME_BYTES_PER_ELEMENT: usize = 256;

/// Walks over one message, counting its elements against a limit.
struct MessageWalker<'a> {
    version: i16,
    flexible: bool,
    elements_left: usize,
    /// How much one element counts against the limit, given the strings that precede it in the enclosing structs.
    element_cost: usize,
    on_error_code: &'a mut dyn FnMut(i16),
}

impl<'a> MessageWalker<'a> {
    fn new<R: Guarded>(version: i16, elements_left: usize, on_error_code: &'a mut dyn FnMut(i16)) -> Self {
        Self { version, flexible: R::is_flexible(version), elements_left, element_cost: 1, on_error_code }
    }

    fn walk_message(mut self, fields: &[Field], body: &[u8]) -> Result<usize, Malformed> {
        let mut cursor = Cursor(body);
        self.walk_fields(fields, &mut cursor)?;
        Ok(body.len() - cursor.remaining())
    }

    fn walk_fields(&mut self, fields: &[Field], cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        let outer_cost = self.element_cost;
        for field in fields {
            if field.tag.is_none() && field.is_in_version(self.version) {
                let before = cursor.remaining();
                self.walk_value(&field.kind, cursor)?;
                if matches!(field.kind, FieldKind::String) {
                    self.element_cost += (before - cursor.remaining()) / NAME_BYTES_PER_ELEMENT;
                }
            }
        }
        self.element_cost = outer_cost;
        if self.flexible { self.walk_tagged_fields(fields, cursor) } else { Ok(()) }
    }

    fn walk_tagged_fields(&mut self, fields: &[Field], cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        let count = cursor.unsigned_varint()?;
        for _ in 0..self.count_elements(count.into())? {
            let tag = cursor.unsigned_varint()?;
            let len = cursor.unsigned_varint()?;
            let mut content = Cursor(cursor.take(len as usize)?);
            // The decoder ignores the declared size of a tag that it knows. If that size differed from the real one,
            // the guard and the decoder would read the rest of the message differently.
            if let Some(field) = fields.iter().find(|field| field.tag == Some(tag)) {
                self.walk_value(&field.kind, &mut content)?;
                content.finish()?;
            }
        }
        Ok(())
    }

    fn walk_value(&mut self, kind: &FieldKind, cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        match kind {
            FieldKind::Fixed(len) => cursor.take(*len).map(drop),
            FieldKind::ErrorCode => {
                let code = cursor.i16()?;
                if code != 0 {
                    (self.on_error_code)(code);
                }
                Ok(())
            }
            FieldKind::String => match self.read_length(cursor, |cursor| cursor.i16().map(i64::from))? {
                len if len > i16::MAX.into() => Err(Malformed::new(format!("a string of {len} bytes is too long"))),
                len => cursor.nullable(len).map(drop),
            },
            FieldKind::Bytes => {
                let len = self.read_length(cursor, |cursor| cursor.i32().map(i64::from))?;
                cursor.nullable(len).map(drop)
            }
            FieldKind::Array(element) => {
                let count = self.read_length(cursor, |cursor| cursor.i32().map(i64::from))?;
                for _ in 0..self.count_elements(count)? {
                    self.walk_value(element, cursor)?;
                }
                Ok(())
            }
            FieldKind::Struct(fields) => self.walk_fields(fields, cursor),
            FieldKind::Optional(fields) => match cursor.i8()? {
                -1 => Ok(()),
                1 => self.walk_fields(fields, cursor),
                marker => Err(Malformed::new(format!("an optional struct is marked {marker}"))),
            },
        }
    }

    /// Reads a length or a count, in the encoding of this version. -1 means null.
    fn read_length(
        &self,
        cursor: &mut Cursor<'_>,
        read_non_compact: impl FnOnce(&mut Cursor<'_>) -> Result<i64, Malformed>,
    ) -> Result<i64, Malformed> {
        if self.flexible { Ok(i64::from(cursor.unsigned_varint()?) - 1) } else { read_non_compact(cursor) }
    }

    /// Counts an array of `count` elements against the limit, and returns how many there are to walk.
    fn count_elements(&mut self, count: i64) -> Result<usize, Malformed> {
        let allowed = self.elements_left / self.element_cost;
        let elements = if count == -1 { Some(0) } else { usize::try_from(count).ok() };
        let Some(elements) = elements.filter(|&elements| elements <= allowed) else {
            return Err(Malformed::new(format!("an array claims {count} elements, with room for {allowed}")));
        };
        self.elements_left -= elements * self.element_cost;
        Ok(elements)
    }
}
