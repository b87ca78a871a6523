//! Reading the gauges and sums in a push, which is OpenTelemetry's `MetricsData` in the encoding of Protocol Buffers.
//!
//! Points are handed on one at a time and borrow from the input, so a push takes little memory whatever it holds.

use std::borrow::Cow;

use floodmark_wire::{Cursor, Malformed};

/// The most attributes of one point. Kafka's clients use up to three.
const MAX_ATTRIBUTES: usize = 16;
/// The value of OpenTelemetry's `AggregationTemporality` for a sum since the previous push.
const DELTA_TEMPORALITY: u64 = 1;

/// One value of one metric.
pub struct DataPoint<'a> {
    pub metric: &'a str,
    pub kind: PointKind,
    /// The attributes that have text or a whole number as their value.
    pub attributes: Vec<(&'a str, Cow<'a, str>)>,
    pub value: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointKind {
    Gauge,
    /// A sum since the client started.
    Total,
    /// A sum since the previous push.
    Increase,
}

/// The value of one field of a message.
enum Value<'a> {
    Varint(u64),
    Fixed64([u8; 8]),
    /// Text, or a nested message.
    Bytes(&'a [u8]),
    Fixed32,
}

/// Calls `on_point` with each point of each gauge and sum. Histograms, which Kafka's clients do not send, are skipped.
pub fn for_each_point<'a>(metrics_data: &'a [u8], mut on_point: impl FnMut(DataPoint<'a>)) -> Result<(), Malformed> {
    for_each_nested(metrics_data, 1, |resource_metrics| {
        for_each_nested(resource_metrics, 2, |scope_metrics| {
            for_each_nested(scope_metrics, 2, |metric| read_metric(metric, &mut on_point))
        })
    })
}

fn read_metric<'a>(metric: &'a [u8], on_point: &mut impl FnMut(DataPoint<'a>)) -> Result<(), Malformed> {
    let name = last_text(metric, 1)?.unwrap_or_default();
    for_each_field(metric, |number, value| {
        let (points, kind) = match (number, value) {
            (5, Value::Bytes(gauge)) => (gauge, PointKind::Gauge),
            (7, Value::Bytes(sum)) => (sum, kind_of_sum(sum)?),
            _ => return Ok(()),
        };
        for_each_nested(points, 1, |point| read_point(point, name, kind).map(&mut *on_point))
    })
}

fn kind_of_sum(sum: &[u8]) -> Result<PointKind, Malformed> {
    let mut kind = PointKind::Total;
    for_each_field(sum, |number, value| {
        if let (2, Value::Varint(DELTA_TEMPORALITY)) = (number, value) {
            kind = PointKind::Increase;
        }
        Ok(())
    })?;
    Ok(kind)
}

fn read_point<'a>(message: &'a [u8], metric: &'a str, kind: PointKind) -> Result<DataPoint<'a>, Malformed> {
    let mut point = DataPoint { metric, kind, attributes: Vec::new(), value: 0.0 };
    for_each_field(message, |number, value| {
        match (number, value) {
            (4, Value::Fixed64(bytes)) => point.value = f64::from_le_bytes(bytes),
            (6, Value::Fixed64(bytes)) => point.value = i64::from_le_bytes(bytes) as f64,
            (7, Value::Bytes(_)) if point.attributes.len() == MAX_ATTRIBUTES => {
                return Err(Malformed::new(format!("a point has more than {MAX_ATTRIBUTES} attributes")));
            }
            (7, Value::Bytes(attribute)) => {
                let mut text = None;
                for_each_nested(attribute, 2, |any_value| as_text(any_value).map(|found| text = found))?;
                point.attributes.extend(last_text(attribute, 1)?.zip(text));
            }
            _ => {}
        }
        Ok(())
    })?;
    Ok(point)
}

/// Reads an attribute's value. librdkafka gives a broker's id as a number.
fn as_text(any_value: &[u8]) -> Result<Option<Cow<'_, str>>, Malformed> {
    let mut text = last_text(any_value, 1)?.map(Cow::Borrowed);
    for_each_field(any_value, |number, value| {
        if let (3, Value::Varint(integer)) = (number, value) {
            text = Some((integer as i64).to_string().into());
        }
        Ok(())
    })?;
    Ok(text)
}

/// The value of the text field `number`. If a field is repeated, the last one counts.
fn last_text(message: &[u8], number: u32) -> Result<Option<&str>, Malformed> {
    let mut text = None;
    for_each_nested(message, number, |bytes| {
        text = Some(str::from_utf8(bytes).map_err(Malformed::from_error)?);
        Ok(())
    })?;
    Ok(text)
}

/// Calls `visit` with the content of each field that has the number `wanted` and a length.
fn for_each_nested<'a>(
    message: &'a [u8],
    wanted: u32,
    mut visit: impl FnMut(&'a [u8]) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    for_each_field(message, |number, value| match value {
        Value::Bytes(content) if number == wanted => visit(content),
        _ => Ok(()),
    })
}

fn for_each_field<'a>(
    message: &'a [u8],
    mut visit: impl FnMut(u32, Value<'a>) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    let mut cursor = Cursor(message);
    while cursor.remaining() > 0 {
        let tag = cursor.unsigned_varint()?;
        let value = match tag & 7 {
            0 => Value::Varint(cursor.unsigned_varlong()?),
            1 => Value::Fixed64(cursor.array()?),
            2 => {
                let length = cursor.unsigned_varint()?;
                Value::Bytes(cursor.take(length as usize)?)
            }
            5 => cursor.take(4).map(|_| Value::Fixed32)?,
            other => return Err(Malformed::new(format!("a field has the unknown wire type {other}"))),
        };
        visit(tag >> 3, value)?;
    }
    Ok(())
}
