//! What a consumer says about the records that it holds.

use std::ops::Range;

use floodmark_wire::{ApiError, ErrorCode, Offset};

/// Says the same of consecutive offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Acknowledgement {
    pub offsets: Range<Offset>,
    pub kind: AcknowledgementKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcknowledgementKind {
    /// The offset has no record.
    Gap,
    Accept,
    /// The record should be delivered again.
    Release,
    /// The record should not be delivered again, and is a dead letter.
    Reject,
    /// The consumer needs the record for longer.
    Renew,
}

impl AcknowledgementKind {
    fn from_wire(number: i8) -> Option<Self> {
        [Self::Gap, Self::Accept, Self::Release, Self::Reject, Self::Renew].get(usize::try_from(number).ok()?).copied()
    }
}

/// Checks and converts one partition's acknowledgement batches. Each has its first and last offset, and either one type
/// for all of its offsets or one for each.
pub fn parse_acknowledgements<'a>(
    batches: impl Iterator<Item = (i64, i64, &'a [i8])>,
    may_renew: bool,
) -> Result<Vec<Acknowledgement>, ApiError> {
    let mut parsed = Vec::<Acknowledgement>::new();
    for (first, last, types) in batches {
        let refuse = |problem| {
            ApiError::new(ErrorCode::InvalidRequest, format!("The acknowledgement of {first}-{last} {problem}."))
        };
        let offsets = Offset(first)..Offset(last) + 1;
        if offsets.is_empty() || first < 0 {
            return Err(refuse("is no range of offsets".to_owned()));
        }
        if parsed.last().is_some_and(|previous| previous.offsets.end > offsets.start) {
            return Err(refuse("does not come after the one before it".to_owned()));
        }
        let len = offsets.end - offsets.start;
        if types.len() != 1 && types.len() as i64 != len {
            return Err(refuse(format!("has {} types", types.len())));
        }
        let mut next = offsets.start;
        for same in types.chunk_by(i8::eq) {
            let kind = AcknowledgementKind::from_wire(same[0]);
            let kind = kind.ok_or_else(|| refuse(format!("has the unknown type {}", same[0])))?;
            if kind == AcknowledgementKind::Renew && !may_renew {
                return Err(refuse("renews a lock, and the request does not set IsRenewAck".to_owned()));
            }
            let end = if types.len() == 1 { offsets.end } else { next + same.len() as i64 };
            parsed.push(Acknowledgement { offsets: next..end, kind });
            next = end;
        }
    }
    Ok(parsed)
}
