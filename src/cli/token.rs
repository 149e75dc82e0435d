//! `fleetgate token`.

use std::env;
use std::path::PathBuf;

use clap::Args;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{CommandResult, succeed_with};
use crate::cluster::kubeconfig::MAX_OWN_SIZE;
use crate::model::names;
use crate::util::text;

pub const EXAMPLES: &str = "\
It is an exec plugin, for a client that has no setting for a token file, such as a consumer of
ClusterProfiles. Its output holds the token, so do not log it.

Example:
  fleetgate token --file /var/run/secrets/fleetgate/token";

/// A client runs the plugin again after this long, and so sees a token that the kubelet has replaced.
const LIFETIME: SignedDuration = SignedDuration::from_mins(1);

#[derive(Args)]
pub struct Token {
    /// The file that holds the token.
    #[arg(long, value_name = "FILE", default_value = names::POD_TOKEN_FILE)]
    file: PathBuf,
}

impl Token {
    pub fn run(self) -> CommandResult {
        let token = text::read_token(&self.file, MAX_OWN_SIZE)?;
        // A client says in which version it wants the answer.
        let asked = env::var("KUBERNETES_EXEC_INFO").unwrap_or_default();
        let asked: Value = serde_json::from_str(&asked).unwrap_or_default();
        let credential = json!({
            "apiVersion": asked["apiVersion"].as_str().unwrap_or("client.authentication.k8s.io/v1"),
            "kind": "ExecCredential",
            "status": {
                "token": token,
                "expirationTimestamp": format!("{:.0}", Timestamp::now() + LIFETIME),
            },
        });
        succeed_with(&credential.to_string())
    }
}
