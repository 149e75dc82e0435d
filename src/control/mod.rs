//! The control plane, which keeps the registry and the pointers current. No request runs this code.

pub mod agent;
pub mod health;
pub mod own_client;
pub mod publish;
pub mod renewal;
pub mod source;
