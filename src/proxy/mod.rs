//! The request path, from an accepted request to its relayed reply.

pub mod access;
pub mod agents;
pub mod audit;
mod delete_options;
pub mod deletion_counter;
pub mod documents;
mod exchange;
pub mod fleet;
pub mod forward;
pub mod in_flight;
mod locked;
pub mod pipeline;
mod self_review;
pub mod service;
mod write_checks;
