//! What a cluster is. The control plane writes it to the registry, and the request path reads it.

pub mod credential;
pub mod kubeconfig;
pub mod locks;
pub mod pointer;
pub mod registry;
pub mod spec;
