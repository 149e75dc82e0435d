//! The configuration files. Doc comments on these types become the JSON Schema's descriptions.

mod access;
mod agents;
mod audit;
mod credentials;
mod documents;
mod identity;
mod load;
mod publish;
mod schema;
mod sources;
mod tuning;
mod units;
mod validate;

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU8;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use smart_default::SmartDefault;

use access::Authentication;
pub use access::{Authorization, TokenReview};
pub use agents::{AgentsSettings, PeerAddress};
pub use audit::{Audit, AuditLevel};
pub use credentials::{Allowance, Azure, Credentials, Exec};
pub use documents::DocumentCache;
pub use identity::{IdentityMode, IdentityModes, IdentityRules};
pub use load::{AnyConfig, ConfigFile, InvalidSetting};
pub use publish::{Form, Placement, PublishConfig, PublishTarget};
pub use schema::schema;
pub use sources::{FileSource, Kubermatic, SourceScope, Sources};
pub use tuning::{
    HealthSettings, LimitOverride, Limits, Quota, QuotaOverride, Rate, Shutdown, Timeouts, Upstream,
};
pub use units::{Grace, Timeout};

use crate::model::Domain;

/// fleetgate's configuration.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(title = "ProxyConfig")]
pub struct Config {
    #[serde(rename = "apiVersion")]
    _api_version: ApiVersion,
    #[serde(rename = "kind")]
    _kind: ConfigKind,
    /// Address of the proxy listener. Port 0 picks a free port, which is logged.
    #[serde(default = "default_listen")]
    pub listen: SocketAddr,
    /// Address of the admin listener, which has no authentication.
    #[serde(default = "default_admin_listen")]
    pub admin_listen: SocketAddr,
    /// Show full statuses on the admin listener to every peer, and not only through a port-forward.
    #[serde(default)]
    pub admin_details: bool,
    /// The same for all replicas, and for no other installation of the same management cluster. It
    /// lets a request that comes back be refused. The default comes from the serving certificate.
    pub installation_id: Option<String>,
    /// Data-path threads. The default is the number of CPUs available.
    pub threads: Option<NonZeroU8>,
    pub tls: TlsSettings,
    #[serde(default, deserialize_with = "section")]
    pub management: ManagementSettings,
    #[serde(default, deserialize_with = "section")]
    pub authentication: Authentication,
    #[serde(default, deserialize_with = "section")]
    pub authorization: Authorization,
    #[serde(default, deserialize_with = "section")]
    pub identity: IdentityRules,
    #[serde(deserialize_with = "section")]
    pub sources: Sources,
    /// Whether a cluster is served that turns out to be the management cluster. A grant on that
    /// cluster reaches every other cluster's Secret.
    #[serde(default)]
    pub serve_management_cluster: bool,
    #[serde(default, deserialize_with = "section")]
    pub upstream: Upstream,
    #[serde(default, deserialize_with = "section")]
    pub credentials: Credentials,
    /// Off unless this is set.
    pub host_routing: Option<HostRouting>,
    /// Off unless this is listed.
    #[serde(default, deserialize_with = "sources::listed")]
    pub agents: Option<AgentsSettings>,
    /// Locks and deletion budgets are not read unless this is set.
    pub locks: Option<LockSettings>,
    #[serde(default, deserialize_with = "section")]
    pub document_cache: DocumentCache,
    #[serde(default, deserialize_with = "section")]
    pub events: EventSettings,
    #[serde(default, deserialize_with = "section")]
    pub limits: Limits,
    #[serde(default, deserialize_with = "section")]
    pub timeouts: Timeouts,
    #[serde(default, deserialize_with = "section")]
    pub health: HealthSettings,
    #[serde(default, deserialize_with = "section")]
    pub shutdown: Shutdown,
    /// Series for each of the busiest callers. They show user names to whoever can scrape, so they
    /// are off unless this is set.
    pub caller_metrics: Option<CallerMetrics>,
    /// The labels of a cluster that fleetgate_cluster_labels shows to whoever can scrape.
    #[serde(default, deserialize_with = "section")]
    pub metric_labels: Vec<String>,
    #[serde(default, deserialize_with = "section")]
    pub audit: Audit,
    #[serde(default, deserialize_with = "section")]
    pub log: LogSettings,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
enum ApiVersion {
    #[serde(rename = "fleetgate.dev/v1")]
    V1,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
enum ConfigKind {
    ProxyConfig,
}

/// The proxy listener's certificate. All three files are reloaded when they change.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct TlsSettings {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// Callers may authenticate with a client certificate issued by one of these CAs.
    #[serde(rename = "clientCAFile")]
    pub client_ca_file: Option<PathBuf>,
}

/// The cluster that holds the Secrets and reviews callers.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ManagementSettings {
    /// The default is the pod's own ServiceAccount.
    pub kubeconfig: Option<PathBuf>,
    /// The default is the kubeconfig's current context.
    pub context: Option<String>,
    /// Deadline of one call, and of a review's wait for its turn. A list's doubles with each try.
    #[default(Timeout::secs(5))]
    pub timeout: Timeout,
    /// Calls in flight at once, each for token reviews, access reviews and reads of Secrets.
    #[default(const { NonZeroU8::new(32).unwrap() })]
    pub max_concurrent_calls: NonZeroU8,
    /// How long past its lifetime a cached review stays in use while reviews fail.
    #[default(Grace::secs(300))]
    pub stale_answers_for: Grace,
    /// How often to look for a source's missing CRD.
    #[default(Timeout::secs(10))]
    pub discovery_interval: Timeout,
    /// How long a source or a Secret that cannot be read keeps a new replica unready.
    #[default(Timeout::secs(30))]
    pub sync_timeout: Timeout,
    /// How long each watch lasts before it is renewed. A silent connection is noticed after that.
    #[default(Timeout::secs(30))]
    pub watch_timeout: Timeout,
    /// How long clusters are served while their source cannot be watched. Unlimited by default.
    pub serve_unwatched_for: Option<Grace>,
}

/// For clients that drop the path of a server's URL.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HostRouting {
    /// Each cluster is also served at `{label}.{domain}`.
    pub domain: Domain,
}

/// Where Locks and DeletionBudgets are read, beside the namespaces of the sources.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LockSettings {
    /// The proxy's own namespace. A Lock or a DeletionBudget in it covers the whole fleet.
    pub namespace: String,
}

/// Kubernetes Events on a cluster's object when its state changes.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EventSettings {
    #[default(true)]
    pub enabled: bool,
}

#[derive(Clone, Copy, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct CallerMetrics {
    /// How many callers have series of their own, at most 255. The rest are counted together.
    #[default(const { NonZeroU8::new(50).unwrap() })]
    pub max_callers: NonZeroU8,
}

/// The log, on standard error.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LogSettings {
    pub level: LogLevel,
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Config {
    pub fn host_domain(&self) -> Option<Domain> {
        self.host_routing.as_ref().map(|routing| routing.domain.clone())
    }

    /// Whether some clusters cannot be served until the management cluster's UID is known.
    pub fn needs_own_uid(&self) -> bool {
        !self.serve_management_cluster && self.sources.reads_secrets()
    }

    /// Names a setting in use that needs a management cluster, or returns `None` if none does.
    pub fn needs_management(&self) -> Option<&'static str> {
        let other_callers =
            self.authentication.token_file.is_some() || self.tls.client_ca_file.is_some();
        if self.sources.reads_secrets() {
            Some("a source other than file")
        } else if self.authentication.token_review.is_some() {
            Some("authentication.tokenReview")
        } else if self.locks.is_some() {
            Some("locks")
        } else if !other_callers {
            Some("authenticating callers with no tokenFile or clientCAFile")
        } else {
            None
        }
    }
}

/// Deserializes a section, and gives it its defaults if it is null. YAML reads a section as null
/// when all its lines are commented out.
fn section<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

fn default_listen() -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, 8443).into()
}

fn default_admin_listen() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 8080).into()
}
