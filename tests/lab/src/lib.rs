//! Real and scripted servers for fleetgate's tests, demo and benchmarks.
//!
//! Everything listens on loopback and dies with the process that started it. A fault in the lab
//! panics: nothing here skips.

mod admin;
mod agent;
mod balancer;
mod client;
mod clouds;
mod cluster;
mod etcd;
mod far_link;
pub mod fixtures;
mod flooding;
mod forward_proxy;
pub mod frames;
mod interceptor;
mod issuer;
mod management;
mod pki;
mod process;
mod proxy;
mod publisher;
mod relay;
mod scheduler;
mod scripted;
mod soak;
mod stand_in_agent;
mod tools;
mod wait;

pub use admin::Server;
pub use agent::{Agent, AgentBuilder};
pub use balancer::{Balancer, balance};
pub use client::{Answer, Call, Client, Stream};
pub use clouds::Clouds;
pub use cluster::{Cluster, Sibling};
pub use far_link::{FarLink, Sharing};
pub use flooding::{Flood, FloodingServer};
pub use forward_proxy::ForwardProxy;
pub use interceptor::{Action, Intercepted, Interceptor};
pub use issuer::OidcIssuer;
pub use management::Management;
pub use pki::{Authority, Issued};
pub use process::{Folder, Output, Process, free_address, raise_file_limit, run};
pub use proxy::{Proxy, ProxyBuilder};
pub use publisher::Publisher;
pub use relay::Relay;
pub use scheduler::Scheduler;
pub use scripted::{Body, Feed, Received, Scripted, reply, streamed};
pub use soak::Soak;
pub use stand_in_agent::StandInAgent;
pub use tools::{Kubectl, repository, tool};
pub use wait::{eventually, until, within};
