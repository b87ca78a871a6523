//! Writing metrics in version 0.0.4 of Prometheus's text exposition format.

use std::fmt::{self, Display, Write};

use crate::Histogram;

/// The labels of one series, as pairs of name and value.
pub type Labels<'a> = &'a [(&'a str, &'a dyn Display)];

/// The text of one scrape, built one metric at a time.
#[derive(Default)]
pub struct Exposition(String);

/// Writes the series of one metric. It borrows the whole text, since the format requires them to be contiguous.
pub struct MetricFamily<'a> {
    text: &'a mut String,
    name: &'static str,
}

impl Exposition {
    pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    pub fn gauge(&mut self, name: &'static str, help: &str) -> MetricFamily<'_> {
        self.family(name, "gauge", help)
    }

    pub fn counter(&mut self, name: &'static str, help: &str) -> MetricFamily<'_> {
        self.family(name, "counter", help)
    }

    pub fn histogram(&mut self, name: &'static str, help: &str) -> MetricFamily<'_> {
        self.family(name, "histogram", help)
    }

    pub fn finish(self) -> String {
        self.0
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> MetricFamily<'_> {
        self.0.extend(["# HELP ", name, " ", help, "\n# TYPE ", name, " ", kind, "\n"]);
        MetricFamily { text: &mut self.0, name }
    }
}

impl MetricFamily<'_> {
    pub fn add(&mut self, labels: Labels<'_>, value: impl Display) {
        self.write_sample("", labels, value);
    }

    /// Reserves capacity for `bytes` more, so that megabytes of series are not copied as the text grows.
    pub fn reserve(&mut self, bytes: usize) {
        self.text.reserve(bytes);
    }

    pub fn add_histogram(&mut self, labels: Labels<'_>, histogram: &Histogram) {
        let mut count = 0;
        for (bound, total) in histogram.cumulative() {
            let bound = bound.map_or("+Inf".to_owned(), |seconds| seconds.to_string());
            self.write_sample("_bucket", &[labels, &[("le", &bound)]].concat(), total);
            count = total;
        }
        self.write_sample("_sum", labels, histogram.sum_seconds());
        self.write_sample("_count", labels, count);
    }

    fn write_sample(&mut self, suffix: &str, labels: Labels<'_>, value: impl Display) {
        self.text.extend([self.name, suffix]);
        for (index, (name, value)) in labels.iter().enumerate() {
            self.text.extend([if index == 0 { "{" } else { "," }, name, "=\""]);
            // Writing to a string cannot fail.
            let _ = write!(LabelEscaper(self.text), "{value}");
            self.text.push_str(if index + 1 == labels.len() { "\"}" } else { "\"" });
        }
        // Writing to a string cannot fail.
        let _ = writeln!(self.text, " {value}");
    }
}

/// Appends to a string, escaping the characters that are special inside a label value.
struct LabelEscaper<'a>(&'a mut String);

impl Write for LabelEscaper<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            match character {
                '\\' | '"' => self.0.extend(['\\', character]),
                '\n' => self.0.push_str("\\n"),
                _ => self.0.push(character),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_label_stays_one_value_whatever_it_holds() {
        let mut exposition = Exposition::default();
        exposition.gauge("g", "Help.").add(&[("a", &"x\"} 1\nfake\\"), ("b", &2)], 3);
        assert_eq!(exposition.finish(), "# HELP g Help.\n# TYPE g gauge\ng{a=\"x\\\"} 1\\nfake\\\\\",b=\"2\"} 3\n");
    }

    #[test]
    fn buckets_include_their_bound_and_all_below() {
        let histogram = Histogram::default();
        let mut exposition = Exposition::default();
        for ms in [1, 2, 60_000] {
            histogram.observe(Duration::from_millis(ms));
        }
        exposition.histogram("h", "Help.").add_histogram(&[], &histogram);
        let text = exposition.finish();
        let buckets = ["\"0.0005\"} 0", "\"0.001\"} 1", "\"10\"} 2", "\"+Inf\"} 3"];
        for line in buckets.into_iter().chain(["h_sum 60.003", "h_count 3"]) {
            assert!(text.contains(&format!("{line}\n")), "{line} is not in {text}");
        }
    }
}
