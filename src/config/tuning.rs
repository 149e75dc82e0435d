//! Limits and timeouts, with their defaults.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::section;
use super::units::{Grace, Size, Timeout};

/// Connections to managed clusters, and what their Secrets may ask for.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Upstream {
    /// Whether a Secret may name a loopback server. File sources always may.
    pub allow_loopback: bool,
    /// Whether a kubeconfig may turn off verification of the server's certificate.
    #[serde(rename = "allowInsecureTLS")]
    pub allow_insecure_tls: bool,
    /// Follow HTTPS_PROXY and NO_PROXY to token services, and to clusters that have no proxy-url.
    pub proxy_from_environment: bool,
    /// Deadline for DNS, TCP, any proxy and TLS together.
    #[default(Timeout::secs(5))]
    pub connect_timeout: Timeout,
    /// Deadline for a reply's headers, except from behind a proxy subresource. The API server's own
    /// limit for a request is one minute.
    #[default(Timeout::secs(300))]
    pub response_timeout: Timeout,
    /// An HTTP/2 connection that is silent for this long is sent a PING.
    #[default(Timeout::secs(10))]
    pub ping_interval: Timeout,
    /// A connection that stays silent for this long after a PING is dead.
    #[default(Timeout::secs(5))]
    pub ping_timeout: Timeout,
    /// A connection with no request for this long is closed. The API server does so after 90s.
    #[default(Timeout::secs(80))]
    pub idle_timeout: Timeout,
    /// An older connection takes no new requests, so that a new DNS answer comes into use.
    #[default(Timeout::secs(1800))]
    pub max_connection_age: Timeout,
    /// How long a request that met a 401 waits for a new credential.
    #[default(Grace::secs(2))]
    pub refresh_wait: Grace,
    /// How long the last good version of a Secret is used after it turns unusable.
    #[default(Grace::secs(900))]
    pub keep_last_good_for: Grace,
    /// The period over which watches move off a replaced certificate, CA or server.
    #[default(Grace::secs(10))]
    pub retire_over: Grace,
    /// A reply's headers, at most 256Ki. Some clients drop their whole connection over 64Ki.
    #[default(Size::kib(32))]
    pub max_reply_header_size: Size,
}

/// Sizes, counts and rates. Each replica counts on its own.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    /// All that callers and clusters can make the process hold, at least 16Mi. The default is half
    /// of the container's memory limit, or else of the machine's memory.
    pub memory_budget: Option<Size<1024>>,
    /// For each user name, across all clusters.
    pub per_caller: Quota<10_000, 200_000>,
    /// For each cluster, across all callers.
    pub per_cluster: Quota<4_000, 20_000>,
    /// For one user name on one cluster, so that no caller can use up a cluster's share.
    pub per_caller_and_cluster: Quota<2_000, 15_000>,
    /// Other quotas for some callers. The first entry that matches a caller wins.
    #[serde(deserialize_with = "section")]
    pub overrides: Vec<LimitOverride>,
    /// Connections on which a caller has authenticated. One caller gets about half.
    #[default(count::<50_000>())]
    pub max_connections: NonZeroU32,
    /// Open connections to one cluster. A request that finds none free waits for a second.
    #[default(count::<2048>())]
    pub max_connections_per_cluster: NonZeroU32,
    /// Concurrent HTTP/2 streams on one caller's connection.
    #[default(count::<10_000>())]
    pub max_streams_per_connection: NonZeroU32,
    /// Lists and queries under /fleet that one user name has in flight.
    #[default(count::<16>())]
    pub max_fleet_requests_per_caller: NonZeroU32,
    /// Watches under /fleet that one user name has open.
    #[default(count::<64>())]
    pub max_fleet_watches_per_caller: NonZeroU32,
    /// Clusters that one fleet query, or the lists of one fleet watch, ask at once.
    #[default(count::<64>())]
    pub max_query_concurrency: NonZeroU32,
    /// One page of one cluster's answer to a fleet query.
    #[default(Size::mib(32))]
    pub max_query_page_size: Size,
    /// A request's path and headers together.
    #[default(Size::kib(64))]
    pub max_header_size: Size,
    /// A request's body. Unlimited by default, since bodies stream.
    pub max_body_size: Option<Size>,
    /// The largest request body that is kept so that it can be sent again.
    #[default(Size::mib(3))]
    pub max_replay_body_size: Size,
    /// All kept request bodies together, beyond the first 64Ki of each.
    #[default(Size::mib(128))]
    pub replay_budget: Size,
    /// The largest watch event that is relayed whole. A larger one is relayed in pieces.
    #[default(Size::mib(8))]
    pub max_watch_event_size: Size,
    /// One kubeconfig, or one file that it refers to.
    #[default(Size::kib(512))]
    pub max_kubeconfig_size: Size,
    /// Remembered token reviews.
    #[default(count::<20_000>())]
    pub max_cached_tokens: NonZeroU32,
    /// Remembered access reviews.
    #[default(count::<200_000>())]
    pub max_cached_decisions: NonZeroU32,
}

/// A request over quota gets 429 with `Retry-After: 1`.
#[derive(Clone, Copy, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub struct Quota<const REQUESTS: u32, const STREAMS: u32> {
    /// Ordinary requests in flight.
    #[serde(default = "count::<REQUESTS>")]
    #[default(count::<REQUESTS>())]
    pub requests: NonZeroU32,
    /// Open watches, followed logs, proxy subresources and upgraded connections.
    #[serde(default = "count::<STREAMS>")]
    #[default(count::<STREAMS>())]
    pub streams: NonZeroU32,
    /// Unlimited by default.
    pub rate: Option<Rate>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LimitOverride {
    pub users: Vec<String>,
    /// Each member has the quota to itself.
    pub groups: Vec<String>,
    pub per_caller: QuotaOverride,
    pub per_caller_and_cluster: QuotaOverride,
}

/// What is left out stays as it is for other callers.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QuotaOverride {
    pub requests: Option<NonZeroU32>,
    pub streams: Option<NonZeroU32>,
    pub rate: Option<Rate>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Rate {
    pub per_second: NonZeroU32,
    /// Requests that may come at once. The default is `perSecond`.
    pub burst: Option<NonZeroU32>,
}

/// Deadlines for callers. None applies to a stream that is being read.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Timeouts {
    /// From a new connection to the end of its TLS handshake.
    #[default(Timeout::secs(10))]
    pub handshake: Timeout,
    /// From there to the end of its first request's headers.
    #[default(Timeout::secs(10))]
    pub headers: Timeout,
    /// A connection with no open request for this long is closed.
    #[default(Timeout::secs(120))]
    pub idle: Timeout,
    /// A reply that the caller does not read for this long is dropped.
    #[default(Timeout::secs(120))]
    pub stall: Timeout,
    /// An older connection is told to take new requests elsewhere, so that new replicas fill.
    #[default(Timeout::secs(900))]
    pub max_connection_age: Timeout,
    /// How long a fleet query waits for one cluster, over all its pages.
    #[default(Timeout::secs(30))]
    pub query: Timeout,
    /// How often certificates, the token file and file sources are read again.
    #[default(Timeout::millis(500))]
    pub file_poll: Timeout,
}

/// Probes of each cluster.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct HealthSettings {
    #[default(Timeout::secs(15))]
    pub interval: Timeout,
    #[default(Timeout::secs(8))]
    pub timeout: Timeout,
    #[default(count::<256>())]
    pub max_concurrent_probes: NonZeroU32,
}

/// What happens after SIGTERM.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Shutdown {
    /// How long to go on serving while unready, so that load balancers notice first.
    #[default(Grace::secs(0))]
    pub delay: Grace,
    /// The period over which watches are then ended.
    #[default(Grace::secs(5))]
    pub drain: Grace,
    /// The process exits this long after the delay, whatever is still open.
    #[default(Grace::secs(20))]
    pub timeout: Grace,
}

impl Limits {
    pub const MIN_MEMORY_BUDGET: usize = 16 << 20;
}

fn count<const N: u32>() -> NonZeroU32 {
    const { NonZeroU32::new(N).unwrap() }
}

#[cfg(test)]
mod tests {
    use crate::config::{Config, ConfigFile};

    #[test]
    fn the_example_of_tuning_has_the_defaults() {
        let path = lab::repository().join("config/tuning.yaml");
        let text = std::fs::read_to_string(&path).unwrap();
        let bare = text.split("# threads").next().unwrap();
        let folder = lab::Folder::new();
        let [bare, full] = [bare, &text].map(|text| {
            let mut config = Config::load(folder.write("c.yaml", text).as_ref()).unwrap();
            config.authentication.token_review.get_or_insert_default();
            format!("{config:#?}")
        });
        assert_eq!(Vec::from_iter(full.lines()), Vec::from_iter(bare.lines()));
    }
}
