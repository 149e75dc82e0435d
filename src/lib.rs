//! An authenticating reverse proxy for fleets of Kubernetes clusters.
//!
//! This library offers no API. It exists for the `fleetgate` binary and its fuzz targets; what is
//! stable is the binary's routes, flags, configuration, headers, metrics and annotations.
//! `ARCHITECTURE.md` is the map. Each group below imports only from the groups after it.

#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

// Entry.
mod app;
mod cli;

// Serving.
mod admin;
mod fleet;
mod health;
mod proxy;

// Forwarding.
mod forward;

// State.
mod audit;
mod registry;
mod renewal;

// Policy.
mod access;
mod credential;
mod source;

// Mechanism.
mod kubeconfig;
mod listener;
mod management;
mod metrics;
mod tls;
mod upstream;
mod wire;

// Vocabulary.
mod backoff;
mod budget;
mod config;
mod digest;
mod model;
mod text;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod properties;

#[doc(hidden)]
pub use cli::run;
