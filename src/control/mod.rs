//! The control plane, which keeps the registry current. No request runs this code.

pub mod health;
pub mod locks;
pub mod own_client;
pub mod renewal;
pub mod source;
