//! What unit tests and fuzz targets share. Any module's tests may import it, and no release has it.

#[cfg(test)]
mod costs;
#[cfg(test)]
pub mod fixtures;
pub mod properties;

#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0xf1ee7),
        failure_persistence: None,
        cases: 512,
        ..Default::default()
    }
}
