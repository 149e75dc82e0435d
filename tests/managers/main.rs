//! The real fleet managers, through the proxy and the publisher. `make test-managers` runs them.

mod argocd;
mod autoscaler;
mod consumers;
mod files;
mod flux;
mod runaway;
mod setting;
mod sveltos;
