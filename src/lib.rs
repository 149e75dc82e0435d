//! An authenticating reverse proxy for fleets of Kubernetes clusters.
//!
//! This library offers no API. It exists for the `fleetgate` binary and its fuzz targets. What is
//! stable is the binary's routes, flags, configuration, headers, metrics and annotations.
//! `ARCHITECTURE.md` is the map.

#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod admin;
mod agent;
mod cli;
mod cluster;
mod config;
mod control;
mod metrics;
mod model;
mod net;
mod process;
mod proxy;
mod publish;
mod serve;
#[cfg(any(test, feature = "fuzzing"))]
mod testing;
mod util;

#[doc(hidden)]
pub use cli::run;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub use testing::properties;
