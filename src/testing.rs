//! Shared by the unit tests.

use proptest::test_runner::{Config, RngSeed};

#[path = "../tests/support/hello.rs"]
pub(crate) mod hello;
#[path = "../tests/support/objects.rs"]
pub(crate) mod objects;

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
pub(crate) fn seeded(cases: u32) -> Config {
    let usual = Config::default();
    let rng_seed =
        if usual.rng_seed == RngSeed::Random { RngSeed::Fixed(9142) } else { usual.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..usual }
}
