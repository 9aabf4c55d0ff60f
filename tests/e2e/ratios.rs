//! The intervals that the benchmarks print.

use crate::support::rounds::Samples;

/// Of rounds whose ratios are 1.01, 1.02 and so on.
fn printed(rounds: u32) -> String {
    let ours = Samples((1..=rounds).rev().map(|round| f64::from(100 + round)).collect());
    ours.over(&Samples(vec![100.0; ours.0.len()])).to_string()
}

/// Tables of the sign test give the ranks 2 and 8 of 9 samples, and 14 and 28 of 41.
#[test]
fn an_interval_has_the_ranks_of_the_sign_test_and_says_if_it_is_wide() {
    assert_eq!(printed(5), "1.03× (too few rounds)");
    assert_eq!(printed(9), "1.05× (1.02–1.08)");
    assert_eq!(printed(41), "1.21× (1.14–1.28, wide)");
}
