//! The Prometheus text format.

use std::borrow::Borrow;
use std::io::{self, Write};
use std::time::Duration;

use prometheus::TextEncoder;
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use super::stats::Histogram;

/// The encoder takes whole families, and one family can be tens of megabytes.
const SERIES_PER_BATCH: usize = 32;

pub(crate) type Labels<'a> = Vec<(&'static str, &'a str)>;

/// Writes one scrape's text as it is added, a few series at a time.
pub(crate) struct Exposition<'w> {
    writer: &'w mut dyn Write,
    /// Nothing is written after the first error.
    outcome: io::Result<()>,
}

impl<'w> Exposition<'w> {
    pub(crate) fn new(writer: &'w mut dyn Write) -> Self {
        Self { writer, outcome: Ok(()) }
    }

    pub(crate) fn gauge<'a>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels<'a>, f64)>,
    ) {
        self.family(name, help, MetricType::GAUGE, series, |metric, value| {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        });
    }

    pub(crate) fn counter<'a>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels<'a>, u64)>,
    ) {
        self.fractional_counter(
            name,
            help,
            series.into_iter().map(|(it, value)| (it, value as f64)),
        );
    }

    pub(crate) fn fractional_counter<'a>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels<'a>, f64)>,
    ) {
        self.family(name, help, MetricType::COUNTER, series, |metric, value| {
            let mut counter = proto::Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        });
    }

    pub(crate) fn histogram<'a, const BOUNDS: usize>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels<'a>, impl Borrow<Histogram<BOUNDS>>)>,
    ) {
        self.family(name, help, MetricType::HISTOGRAM, series, |metric, times| {
            let times = times.borrow();
            let mut count = 0;
            let mut buckets = Vec::new();
            for (bound, in_bucket) in times.bounds.iter().zip(&times.counts) {
                count += in_bucket.get();
                let mut bucket = proto::Bucket::default();
                bucket.set_upper_bound(bound.as_secs_f64());
                bucket.set_cumulative_count(count);
                buckets.push(bucket);
            }
            let mut histogram = proto::Histogram::default();
            histogram.set_bucket(buckets);
            histogram.set_sample_count(count + times.longer.get());
            histogram.set_sample_sum(Duration::from_nanos(times.nanos.get()).as_secs_f64());
            metric.set_histogram(histogram);
        });
    }

    /// Adds the usual process figures, under their standard names and again under ours.
    pub(crate) fn finish(mut self) -> io::Result<()> {
        let mut process = ProcessCollector::for_self().collect();
        self.write(&encode(&process));
        for family in &mut process {
            family.set_name(format!("messina_{}", family.name()));
        }
        self.write(&encode(&process));
        self.outcome
    }

    fn family<'a, T>(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        series: impl IntoIterator<Item = (Labels<'a>, T)>,
        set_value: impl Fn(&mut Metric, T),
    ) {
        let metrics = series.into_iter().map(|(labels, value)| {
            let mut metric = Metric::from_label(labels.into_iter().map(label).collect());
            set_value(&mut metric, value);
            metric
        });
        let mut metrics = metrics.peekable();
        let mut is_first_batch = true;
        while metrics.peek().is_some() {
            let mut family = MetricFamily::default();
            family.set_name(format!("messina_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family.set_metric(metrics.by_ref().take(SERIES_PER_BATCH).collect());
            let text = encode(&[family]);
            self.write(if is_first_batch { &text } else { without_comments(&text) });
            is_first_batch = false;
        }
    }

    fn write(&mut self, text: &str) {
        if self.outcome.is_ok() {
            self.outcome = self.writer.write_all(text.as_bytes());
        }
    }
}

fn encode(families: &[MetricFamily]) -> String {
    // The only error is a family with no series, which is rightly left out.
    TextEncoder.encode_to_string(families).unwrap_or_default()
}

/// A family may have its HELP and TYPE lines only once.
fn without_comments(text: &str) -> &str {
    let comments = text.split_inclusive('\n').take_while(|line| line.starts_with('#'));
    &text[comments.map(str::len).sum()..]
}

fn label((name, value): (&str, &str)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(value.into());
    pair
}
