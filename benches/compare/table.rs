//! Runs a workload's rounds until its ratios can be trusted, and prints its rows.

use std::collections::BTreeMap;

use crate::peers::Path;
use crate::support::rounds::{Options, Ratio, Samples};

/// After the first rounds, a peer this far behind the best in every row is measured no more.
const FAR_BEHIND: f64 = 1.5;

/// A sample for each round, of each path that has such a figure.
#[derive(Default)]
struct Row(BTreeMap<Path, Samples>);

pub(crate) fn print_head() {
    let names = Path::ALL.map(Path::name).join(" | ");
    println!("| Workload | {names} | messina ÷ best peer | bare relay ÷ best peer | Rounds |");
    println!("|{}", " --- |".repeat(Path::ALL.len() + 4));
}

/// `measure` returns a figure for each title, or for the first few.
pub(crate) async fn print_rows(
    titles: &[&str],
    mut paths: Vec<Path>,
    options: &Options,
    measure: impl AsyncFn(Path) -> Vec<f64>,
) {
    let mut rows: Vec<_> = titles.iter().map(|_| Row::default()).collect();
    for round in 1..=options.max_rounds() {
        fastrand::shuffle(&mut paths);
        for &path in &paths {
            for (row, figure) in rows.iter_mut().zip(measure(path).await) {
                row.0.entry(path).or_default().0.push(figure);
            }
        }
        if !options.may_end_after(round) {
            continue;
        }
        if rows.iter().all(|row| row.ratio(Path::Messina).is_some_and(|it| it.is_narrow())) {
            break;
        }
        paths.retain(|path| !path.is_peer() || !rows.iter().all(|row| row.is_far_behind(*path)));
    }
    for (title, row) in titles.iter().zip(rows) {
        println!("| {title} | {} |", row.cells().join(" | "));
    }
}

impl Row {
    fn best_peer(&self) -> &Samples {
        let peers = self.0.iter().filter(|(path, _)| path.is_peer()).map(|(_, samples)| samples);
        peers.min_by(|a, b| a.median().total_cmp(&b.median())).unwrap()
    }

    fn ratio(&self, path: Path) -> Option<Ratio> {
        Some(self.0.get(&path)?.over(self.best_peer()))
    }

    fn is_far_behind(&self, peer: Path) -> bool {
        self.0[&peer].median() > FAR_BEHIND * self.best_peer().median()
    }

    fn cells(&self) -> Vec<String> {
        let medians = Path::ALL.map(|path| self.0.get(&path).map(|it| rounded(it.median())));
        let ratios = [Path::Messina, Path::Bare].map(|path| Some(self.ratio(path)?.to_string()));
        let rounds = self.0[&Path::Messina].0.len().to_string();
        medians.into_iter().chain(ratios).map(Option::unwrap_or_default).chain([rounds]).collect()
    }
}

fn rounded(figure: f64) -> String {
    format!("{figure:.0$}", usize::from(figure < 100.0))
}
