//! The guard: a walk over a message that checks every count and length before the message is decoded.
//!
//! `kafka-protocol` reserves memory for an array from the count on the wire, so four bytes could abort the process,
//! and honest counts still turn two bytes into seventy. The walk allocates nothing, proves that each element is
//! really there, and bounds how many there are.

mod shapes;

use std::fmt::Debug;

use kafka_protocol::protocol::Request;
pub use shapes::visit_all;

use crate::{Cursor, Malformed};

/// The most array elements and tagged fields in one request: room to name 100,000 topics and their partitions.
pub const MAX_REQUEST_ELEMENTS: usize = 1 << 18;
const MAX_RESPONSE_ELEMENTS: usize = 1 << 24;

/// A request whose shape, and whose response's, the guard knows.
pub trait Guarded: Request {
    const REQUEST: &[Field];
    const RESPONSE: &[Field];

    /// Whether this version uses compact lengths and tagged fields (KIP-482).
    fn is_flexible(version: i16) -> bool {
        Self::header_version(version) >= 2
    }
}

/// Something that is done for each API.
pub trait Visitor {
    fn visit<R: Guarded<Response: Default + Debug> + Default + Debug>(&mut self);
}

#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub kind: Kind,
    pub first_version: i16,
    pub last_version: i16,
    pub tag: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// This many bytes: a number, a flag, an id, or a run of them.
    Fixed(usize),
    ErrorCode,
    String,
    Bytes,
    Array(&'static Kind),
    Struct(&'static [Field]),
    /// A struct behind a byte that says whether it is present.
    Optional(&'static [Field]),
}

impl Field {
    pub fn is_in_version(&self, version: i16) -> bool {
        (self.first_version..=self.last_version).contains(&version)
    }
}

/// Checks a request's body, and returns how many bytes of it the decoder will read. Like Kafka, it allows a tail.
pub fn check_request<R: Guarded>(body: &[u8], version: i16) -> Result<usize, Malformed> {
    MessageWalker::new::<R>(version, MAX_REQUEST_ELEMENTS, &mut drop).walk_message(R::REQUEST, body)
}

pub fn check_response<R: Guarded>(body: &[u8], version: i16) -> Result<usize, Malformed> {
    MessageWalker::new::<R>(version, MAX_RESPONSE_ELEMENTS, &mut drop).walk_message(R::RESPONSE, body)
}

/// Tells `note` of each error that a response's body reports, at whatever depth.
pub fn find_errors<R: Guarded>(body: &[u8], version: i16, mut note: impl FnMut(i16)) -> Result<usize, Malformed> {
    MessageWalker::new::<R>(version, usize::MAX, &mut note).walk_message(R::RESPONSE, body)
}

/// A long name is compared or copied for each element under it, so each counts once more for this much of the name.
const NAME_BYTES_PER_ELEMENT: usize = 256;

struct MessageWalker<'a> {
    version: i16,
    flexible: bool,
    elements_left: usize,
    /// What an element costs, given the strings before it in the structs around it.
    element_cost: usize,
    on_error_code: &'a mut dyn FnMut(i16),
}

impl<'a> MessageWalker<'a> {
    fn new<R: Guarded>(version: i16, elements_left: usize, note_error: &'a mut dyn FnMut(i16)) -> Self {
        Self { version, flexible: R::is_flexible(version), elements_left, element_cost: 1, on_error_code: note_error }
    }

    fn walk_message(mut self, fields: &[Field], body: &[u8]) -> Result<usize, Malformed> {
        let mut cursor = Cursor(body);
        self.walk_fields(fields, &mut cursor)?;
        Ok(body.len() - cursor.remaining())
    }

    fn walk_fields(&mut self, fields: &[Field], cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        let outer_weight = self.element_cost;
        for field in fields {
            if field.tag.is_none() && field.is_in_version(self.version) {
                let before = cursor.remaining();
                self.walk_value(&field.kind, cursor)?;
                if matches!(field.kind, Kind::String) {
                    self.element_cost += (before - cursor.remaining()) / NAME_BYTES_PER_ELEMENT;
                }
            }
        }
        self.element_cost = outer_weight;
        if self.flexible { self.walk_tagged_fields(fields, cursor) } else { Ok(()) }
    }

    fn walk_tagged_fields(&mut self, fields: &[Field], cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        let count = cursor.unsigned_varint()?;
        for _ in 0..self.count_elements(count.into())? {
            let (tag, len) = (cursor.unsigned_varint()?, cursor.unsigned_varint()?);
            let mut content = Cursor(cursor.take(len as usize)?);
            // The decoder ignores the declared size of a tag that it knows, so the two must agree.
            if let Some(field) = fields.iter().find(|field| field.tag == Some(tag)) {
                self.walk_value(&field.kind, &mut content)?;
                content.finish()?;
            }
        }
        Ok(())
    }

    fn walk_value(&mut self, kind: &Kind, cursor: &mut Cursor<'_>) -> Result<(), Malformed> {
        match kind {
            Kind::Fixed(len) => cursor.take(*len).map(drop),
            Kind::ErrorCode => {
                cursor.i16().map(|code| (code != 0).then_some(code).into_iter().for_each(&mut self.on_error_code))
            }
            Kind::String => match self.read_length(cursor, |cursor| cursor.i16().map(i64::from))? {
                len if len > i16::MAX.into() => Err(Malformed::new(format!("a string of {len} bytes is too long"))),
                len => cursor.nullable(len).map(drop),
            },
            Kind::Bytes => {
                let len = self.read_length(cursor, |cursor| cursor.i32().map(i64::from))?;
                cursor.nullable(len).map(drop)
            }
            Kind::Array(element) => {
                let count = self.read_length(cursor, |cursor| cursor.i32().map(i64::from))?;
                (0..self.count_elements(count)?).try_for_each(|_| self.walk_value(element, cursor))
            }
            Kind::Struct(fields) => self.walk_fields(fields, cursor),
            Kind::Optional(fields) => match cursor.i8()? {
                -1 => Ok(()),
                1 => self.walk_fields(fields, cursor),
                marker => Err(Malformed::new(format!("an optional struct is marked {marker}"))),
            },
        }
    }

    fn read_length(
        &self,
        cursor: &mut Cursor<'_>,
        classic: impl FnOnce(&mut Cursor<'_>) -> Result<i64, Malformed>,
    ) -> Result<i64, Malformed> {
        if self.flexible { Ok(i64::from(cursor.unsigned_varint()?) - 1) } else { classic(cursor) }
    }

    fn count_elements(&mut self, count: i64) -> Result<usize, Malformed> {
        let elements = if count == -1 { Some(0) } else { usize::try_from(count).ok() };
        let elements =
            elements.filter(|&elements| elements <= self.elements_left / self.element_cost).ok_or_else(|| {
                Malformed::new(format!(
                    "an array claims {count} elements, with room for {}",
                    self.elements_left / self.element_cost
                ))
            })?;
        self.elements_left -= elements * self.element_cost;
        Ok(elements)
    }
}
