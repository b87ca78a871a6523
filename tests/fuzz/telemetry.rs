//! Fuzzes the OpenTelemetry metrics that clients push.

use floodmark_inspection::telemetry::PushedSeries;

pub fn run(input: &[u8]) -> bool {
    PushedSeries::parse(input, &["*".to_owned()]).is_ok()
}

/// A field of Protocol Buffers that has a length, which must be below 128.
fn field(number: u8, content: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, content.len() as u8], content].concat()
}

pub fn samples() -> Vec<Vec<u8>> {
    let attribute = [field(1, b"topic"), field(2, &field(1, b"orders"))].concat();
    let point = [field(7, &attribute), vec![4 << 3 | 1], 1.5_f64.to_le_bytes().into()].concat();
    let gauge = field(5, &field(1, &point));
    let sum = field(7, &[field(1, &point), vec![2 << 3, 1]].concat());
    let metrics_data = |points| field(1, &field(2, &field(2, &[field(1, b"a.metric"), points].concat())));
    vec![metrics_data(gauge), metrics_data(sum)]
}
