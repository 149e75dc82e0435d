//! What `register` makes in the management cluster: one Secret.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::account::ManagedAccount;
use crate::cli::Fallible;
use crate::cli::enrol::add_hash;
use crate::cli::output::complain;
use crate::cli::writer::ObjectWriter;
use crate::cluster::credential::{Registration, token_expiry};
use crate::cluster::kubeconfig::Profile;
use crate::model::{ClusterId, Labels, TokenHash, names};
use crate::net::tls;
use crate::net::upstream::{AddressPolicy, Server};
use crate::util::text::yaml;

const USUAL_LIFETIME: Duration = Duration::from_hours(720);
/// A stored token with less life than this is replaced, since it might expire before a proxy renews
/// it.
const ENOUGH_LIFE: jiff::SignedDuration = jiff::SignedDuration::from_mins(3);

/// Flags that the Secret remembers, so that a later run need not repeat them.
pub struct Choices {
    pub server: Option<String>,
    pub lifetime: Option<Duration>,
    pub labels: Vec<(String, Option<String>)>,
    pub is_behind_agent: bool,
}

pub struct RegisteredCluster<'a> {
    id: &'a ClusterId,
    account: &'a ManagedAccount,
    choices: Choices,
    kubeconfig: String,
    /// The token of an agent that this run has installed.
    pub agent: Option<TokenHash>,
}

impl Choices {
    pub fn or(self, stored: Option<&Secret>) -> Self {
        let stored = |name: &str| stored?.annotations().get(name);
        let seconds = stored(names::TOKEN_SECONDS).and_then(|text| text.parse().ok());
        Self {
            server: self.server.or(stored(names::REGISTERED_SERVER).cloned()),
            lifetime: self.lifetime.or(seconds.map(Duration::from_secs)),
            labels: self.labels,
            is_behind_agent: self.is_behind_agent || stored(names::AGENT_TOKENS).is_some(),
        }
    }
}

impl<'a> RegisteredCluster<'a> {
    pub fn new(
        id: &'a ClusterId,
        account: &'a ManagedAccount,
        context: &Profile,
        choices: Choices,
    ) -> Fallible<Self> {
        if context.insecure {
            return Err("that context skips TLS verification; give it the cluster's CA".into());
        }
        if choices.is_behind_agent && context.ca.is_none() {
            return Err(
                "a cluster behind an agent must pin a CA; give that context the cluster's".into()
            );
        }
        let tls_server_name = context.tls_server_name.as_ref().filter(|_| choices.server.is_none());
        let server = Server::parse(choices.server.as_ref().unwrap_or(&context.server));
        let server = server.map_err(|why| format!("the cluster cannot be enrolled: {why}"))?;
        let host = server.authority.host().trim_matches(['[', ']']);
        if !choices.is_behind_agent
            && let Err(what) = AddressPolicy::default().judge_host(host)
        {
            complain("warning", &format!("the server is {what}; --server names another"));
        }
        // The token has a key of its own, so that renewal need not edit a kubeconfig.
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": id.name(),
            "clusters": [{"name": id.name(), "cluster": {
                "server": server.to_string(),
                "tls-server-name": tls_server_name,
                "certificate-authority-data": context.ca.as_deref().map(tls::only_certificates).map(|pem| STANDARD.encode(pem)),
            }}],
            "users": [{"name": "fleetgate", "user": {"tokenFile": Registration::TOKEN_KEY}}],
            "contexts": [{"name": id.name(), "context": {"cluster": id.name(), "user": "fleetgate"}}],
        });
        Ok(Self { id, account, choices, kubeconfig: yaml::write(&kubeconfig)?, agent: None })
    }

    /// Writes the Secret, and keeps a stored token that still works. A trial does not check it.
    pub async fn store(&self, writer: &ObjectWriter, secrets: &Api<Secret>) -> Fallible<()> {
        let shape = async |secret: &mut Secret| {
            // The agents of a cluster that `--replace` puts aside must not serve the new one.
            if !is_for(secret, self.account) {
                secret.annotations_mut().remove(names::AGENT_TOKENS);
            }
            self.describe(secret);
            if let Some(token) = &self.agent {
                add_hash(secret.annotations_mut(), token)?;
            }
            let data = secret.data.get_or_insert_default();
            data.insert("value".into(), ByteString(self.kubeconfig.clone().into()));
            if writer.is_trial {
                return Ok(());
            }
            let stored =
                data.get(Registration::TOKEN_KEY).map(|token| String::from_utf8_lossy(&token.0));
            let lasts = |at: Timestamp| at.duration_since(Timestamp::now()) > ENOUGH_LIFE;
            if let Some(token) = stored.filter(|token| token_expiry(token).is_some_and(lasts))
                && self.account.owns(&token).await?
            {
                return Ok(());
            }
            let token = match writer.is_dry {
                true => "a new token".into(),
                false => self.account.new_token(self.lifetime()).await?,
            };
            data.insert(Registration::TOKEN_KEY.into(), ByteString(token.into()));
            Ok(())
        };
        writer.ensure(secrets, self.id.name(), shape).await
    }

    fn lifetime(&self) -> Duration {
        self.choices.lifetime.unwrap_or(USUAL_LIFETIME)
    }

    fn describe(&self, secret: &mut Secret) {
        secret.type_ = Some(names::REGISTERED_TYPE.into());
        let annotations = secret.annotations_mut();
        annotations.insert(names::SERVICE_ACCOUNT.into(), self.account.name.clone());
        annotations.insert(names::TOKEN_SECONDS.into(), self.lifetime().as_secs().to_string());
        annotations.insert(names::EXPECTED_UID.into(), self.account.cluster_uid.clone());
        set(annotations, names::REGISTERED_SERVER, self.choices.server.clone());
        let labels = secret.labels_mut();
        labels.insert(names::CLUSTER_LABEL.into(), "true".into());
        labels.insert(names::CLUSTERCTL_MOVE.into(), String::new());
        for (key, value) in &self.choices.labels {
            set(labels, key, value.clone());
        }
    }
}

/// Sets a label or an annotation, or removes it.
fn set(all: &mut Labels, key: &str, value: Option<String>) {
    match value {
        Some(value) => all.insert(key.into(), value),
        None => all.remove(key),
    };
}

/// Whether the Secret stands for the cluster that the account is in.
pub fn is_for(secret: &Secret, account: &ManagedAccount) -> bool {
    let expected = secret.annotations().get(names::EXPECTED_UID);
    expected.is_none_or(|uid| *uid == account.cluster_uid)
}
