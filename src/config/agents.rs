//! The listener for agents.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use http::uri::Authority;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// For clusters that are reached through an agent which dials out.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AgentsSettings {
    /// Address of the listener for agents and for other replicas.
    #[default((Ipv4Addr::UNSPECIFIED, 8444).into())]
    pub listen: SocketAddr,
    /// That listener on all replicas, as `host:port`. A name stands for all its addresses.
    #[serde(deserialize_with = "super::section")]
    #[schemars(with = "Vec<String>")]
    pub peers: Vec<PeerAddress>,
    /// The default is the proxy listener's certificate.
    pub tls: Option<AgentsTls>,
}

/// Both files are reloaded when they change.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct AgentsTls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct PeerAddress {
    pub host: String,
    pub port: u16,
}

impl TryFrom<String> for PeerAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const EXPECTED: &str = "a peer is written host:port, such as fleetgate-peers:8444";
        let authority = Authority::try_from(text.trim()).map_err(|_| EXPECTED)?;
        let host = authority.host().trim_matches(['[', ']']).into();
        Ok(Self { host, port: authority.port_u16().ok_or(EXPECTED)? })
    }
}
