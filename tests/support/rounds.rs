//! How many rounds a benchmark runs, and what their samples can show.

use std::fmt;
use std::time::Duration;

/// With an interval no wider than this, two ratios that differ by a tenth can be told apart.
const NARROW: f64 = 0.1;

/// The arguments that every benchmark takes.
#[derive(clap::Parser)]
pub(crate) struct Options {
    /// Only the measurements whose names contain this
    only: Option<String>,
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// A comparison with a peer goes on up to this round, until its interval is narrow
    #[arg(long, default_value_t = 45)]
    max_rounds: usize,
    /// One short, small round: enough to show that everything runs, and to measure nothing
    #[arg(long)]
    pub(crate) brief: bool,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    pub(crate) fn includes(&self, name: &str) -> bool {
        self.only.as_ref().is_none_or(|only| name.contains(only))
    }

    pub(crate) fn rounds(&self) -> usize {
        if self.brief { 1 } else { self.rounds }
    }

    pub(crate) fn max_rounds(&self) -> usize {
        if self.brief { 1 } else { self.max_rounds.max(self.rounds) }
    }

    /// Whether a comparison may end here. Asking after every round would often end one by luck.
    pub(crate) fn may_end_after(&self, round: usize) -> bool {
        round.is_multiple_of(self.rounds())
    }

    pub(crate) fn scaled(&self, count: usize) -> usize {
        if self.brief { count.div_ceil(20) } else { count }
    }

    pub(crate) fn span(&self) -> Duration {
        Duration::from_millis(if self.brief { 100 } else { 600 })
    }
}

#[derive(Clone, Default)]
pub(crate) struct Samples(pub(crate) Vec<f64>);

impl Samples {
    pub(crate) fn quantile(&self, share: f64) -> f64 {
        self.sorted()[((self.0.len() - 1) as f64 * share).round() as usize]
    }

    pub(crate) fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Divides round by round, so that a slow period of the machine cancels out.
    pub(crate) fn over(&self, other: &Self) -> Ratio {
        let ratios = self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs);
        let ratios = Self(ratios.collect());
        let sorted = ratios.sorted();
        let interval =
            outliers(sorted.len()).map(|outliers| [outliers, sorted.len() - 1 - outliers]);
        Ratio { median: ratios.median(), interval: interval.map(|ends| ends.map(|at| sorted[at])) }
    }

    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }
}

/// How many samples can be left off each end, so that the rest span the true median 95 times in 100.
/// Each falls below it by the toss of a coin, whatever their distribution. `None` under six samples.
fn outliers(count: usize) -> Option<usize> {
    let mut exactly = 0.5_f64.powi(count as i32);
    let mut at_most = 0.0;
    let rare = (0..count).take_while(|&below| {
        at_most += exactly;
        exactly *= (count - below) as f64 / (below + 1) as f64;
        at_most <= 0.025
    });
    rare.last()
}

/// The median of the rounds' ratios, with its 95% confidence interval.
pub(crate) struct Ratio {
    median: f64,
    interval: Option<[f64; 2]>,
}

impl Ratio {
    /// A ratio above 1 is judged in proportion to its size.
    pub(crate) fn is_narrow(&self) -> bool {
        self.interval.is_some_and(|[low, high]| high - low <= NARROW * self.median.max(1.0))
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some([low, high]) = self.interval else {
            return write!(f, "{:.2}× (too few rounds)", self.median);
        };
        let remark = if self.is_narrow() { "" } else { ", wide" };
        write!(f, "{:.2}× ({low:.2}–{high:.2}{remark})", self.median)
    }
}
