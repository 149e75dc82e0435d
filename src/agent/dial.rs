//! The agent's two destinations: the proxy, and its own cluster's API server.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::time::timeout;

use super::AgentError;
use crate::cluster::kubeconfig::MAX_OWN_SIZE;
use crate::model::{ClusterId, names};
use crate::net::reverse::{self, Exit};
use crate::net::tls::{self, Trust};
use crate::net::upstream::{AddressPolicy, Connector, DialTimeout, Endpoint, EndpointParts};
use crate::net::wire::NotUpgraded;
use crate::util::text;

const TIMEOUT: DialTimeout = DialTimeout { duration: Duration::from_secs(10), name: "10 seconds" };
/// It is under the proxy's own default, so that the proxy hears the cause.
const TARGET_TIMEOUT: DialTimeout =
    DialTimeout { duration: Duration::from_secs(4), name: "4 seconds" };
const MAX_TOKEN_FILE: usize = 4 << 10;
/// It is above what two replicas open under their default limit.
const MAX_CONNECTIONS: u32 = 8192;

pub struct Settings {
    pub server: String,
    pub tls_server_name: Option<String>,
    /// `None` stands for the system's roots.
    pub ca_file: Option<PathBuf>,
    pub cluster: ClusterId,
    pub token_file: PathBuf,
    /// `host:port`.
    pub target: String,
}

impl Settings {
    pub(super) fn check(&self) -> Result<(), AgentError> {
        self.endpoint().and(self.headers()).map(drop)
    }

    /// The target is dialled as a server with no TLS, since the proxy's TLS passes through.
    pub(super) fn target(&self) -> Result<Connector, AgentError> {
        let endpoint = Endpoint::own(&EndpointParts {
            server: &format!("http://{}", self.target),
            tls_server_name: None,
            proxy_url: None,
            follows_environment: false,
            trust: Trust::Anything,
            certificate: None,
        });
        let endpoint = endpoint.map_err(AgentError::Target)?;
        Ok(Connector::new(endpoint.without_proxy_advice(), TARGET_TIMEOUT))
    }

    /// Reads the token and the CA anew, so that neither's replacement needs a restart.
    pub(super) async fn dial(&self) -> Result<Exit, AgentError> {
        let (endpoint, headers) = (self.endpoint()?, self.headers()?);
        let server = endpoint.server.clone();
        let io = Connector::new(endpoint, TIMEOUT).connect().await;
        let io = io.map_err(AgentError::Dial)?;
        let tunnel = async {
            let reply = reverse::request(io, server.authority.as_str(), &server.base_path, headers);
            Exit::start(reply.await?.into_body(), MAX_CONNECTIONS).await
        };
        let tunnel =
            timeout(TIMEOUT.duration, tunnel).await.unwrap_or_else(|late| Err(late.into()));
        tunnel.map_err(|error| AgentError::Tunnel(self.explain(&error)))
    }

    fn endpoint(&self) -> Result<Endpoint, AgentError> {
        let read = |path: &PathBuf| text::read_named(path, MAX_OWN_SIZE);
        let ca = self.ca_file.as_ref().map(read).transpose()?;
        let parts = EndpointParts {
            server: &self.server,
            tls_server_name: self.tls_server_name.as_deref(),
            proxy_url: None,
            follows_environment: true,
            trust: ca.as_deref().map_or(Trust::System, Trust::Bundle),
            certificate: None,
        };
        Endpoint::new(&parts, AddressPolicy::OWN).map_err(AgentError::Server)
    }

    fn headers(&self) -> Result<HeaderMap, AgentError> {
        let token = text::read_token(&self.token_file, MAX_TOKEN_FILE)?;
        let fields = [
            (AUTHORIZATION, format!("Bearer {token}")),
            (names::CLUSTER_HEADER, self.cluster.to_string()),
        ];
        let field = |(name, text)| Some((name, HeaderValue::try_from(text).ok()?));
        Ok(fields.into_iter().filter_map(field).collect())
    }

    fn explain(&self, error: &io::Error) -> String {
        let Some(NotUpgraded(code)) = error.get_ref().and_then(|cause| cause.downcast_ref()) else {
            return format!("{}: {}", self.server, tls::explain(error));
        };
        let remedy = match *code {
            StatusCode::UNAUTHORIZED => &format!(
                "check that this is its listener for agents, that it serves {}, and that the \
                 annotation {} there lists this token's hash",
                self.cluster,
                names::AGENT_TOKENS
            ),
            StatusCode::TOO_MANY_REQUESTS => {
                "tunnels hold their share of its limits.memoryBudget or its file descriptors, or this \
                 cluster has eight there"
            }
            code if code.is_server_error() => "it may be starting or stopping",
            _ => {
                "check that this is its listener for agents, and that any balancer passes WebSockets"
            }
        };
        format!("{} answered {code}; {remedy}", self.server)
    }
}
