//! `fleetgate register` and `unregister`.

mod account;
mod secret;

use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, ResourceExt};

use super::contexts::Contexts;
use super::enrol::{self, AgentFlags};
use super::output::{complain, print};
use super::writer::{self, ObjectWriter, explain};
use super::{CommandResult, Fallible};
use crate::model::{ClusterId, SourceKind, names};
use account::ManagedAccount;
use secret::{Choices, RegisteredCluster};

pub const EXAMPLES: &str = "\
In the managed cluster, this makes a ServiceAccount in kube-system and binds it to --role. In the
management cluster, it makes a Secret with that account's token, which the proxy renews.
What an earlier run set stays, unless a flag changes it.

Examples:
  fleetgate register edge-1 --context edge-1-admin -n team-a --label env=prod
  fleetgate register edge-1 --context edge-1-admin --role view --dry-run
  fleetgate register edge-2 --context edge-2-admin --agent --agent-server https://hub.example:8444 \\
    --agent-certificate-authority ca.crt --agent-image \"$IMAGE\"";

#[derive(Args)]
pub struct Register {
    #[command(flatten)]
    common: Common,
    /// The kubeconfig context of the cluster to enrol.
    #[arg(long, value_name = "NAME")]
    context: String,
    /// The ClusterRole that the proxy gets there. At first it is cluster-admin.
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    /// A label for the cluster, as KEY=VALUE, or KEY- to remove one. It can be repeated.
    #[arg(long = "label", short, value_name = "LABEL", value_delimiter = ',', value_parser = label)]
    labels: Vec<(String, Option<String>)>,
    /// The cluster's URL as the proxy reaches it, if that is not the context's.
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// How long each token lasts, and so how long the proxy may be down. At first it is 720h.
    #[arg(long, value_name = "DURATION", value_parser = lifetime)]
    token_lifetime: Option<Duration>,
    /// Point the name at this cluster although it stands for another, as after a rebuild.
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    agent: AgentFlags,
}

#[derive(Args)]
pub struct Unregister {
    #[command(flatten)]
    common: Common,
    /// The kubeconfig context of the cluster. Without it, the ServiceAccount and any agent there are left alone.
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

#[derive(Args)]
struct Common {
    /// The cluster's id is secret/{namespace}/{NAME}.
    name: String,
    /// The Secret's namespace. The default is that of the management cluster's context.
    #[arg(long, short)]
    namespace: Option<String>,
    #[command(flatten)]
    contexts: Contexts,
    /// Say what would change, and change nothing.
    #[arg(long)]
    dry_run: bool,
}

impl Register {
    pub async fn run(self) -> CommandResult {
        let (id, secrets) = self.common.management().await?;
        let (context, client) = self.common.contexts.connect(Some(&self.context)).await?;
        let account = ManagedAccount::new(&id, client.clone(), self.common.dry_run).await?;
        let agent = self.agent.installation(&id)?;
        let trial = ObjectWriter::quiet("management cluster");
        let stored = trial.find(&secrets, id.name()).await?;
        if !self.replace && stored.as_ref().is_some_and(|secret| !secret::is_for(secret, &account))
        {
            let context = &self.context;
            return Err(format!(
                "{id} stands for another cluster than context {context}; --replace changes that"
            )
            .into());
        }
        let given = Choices {
            server: self.server,
            lifetime: self.token_lifetime,
            labels: self.labels,
            is_behind_agent: agent.is_some(),
        };
        let choices = given.or(stored.as_ref().filter(|secret| secret::is_for(secret, &account)));
        let mut enrolment = RegisteredCluster::new(&id, &account, &context.profile, choices)?;
        // Try the Secret's write first, so that a refusal comes before any change in the managed
        // cluster.
        enrolment.store(&trial, &secrets, None).await?;

        // The Secret is written with its annotation, so that the cluster is never dialled directly.
        if let Some(agent) = agent {
            enrolment.agent = Some(agent.install(&client, self.common.dry_run).await?);
        }
        account.ensure(self.role.as_deref()).await?;
        let writer = ObjectWriter::new("management cluster", self.common.dry_run);
        enrolment.store(&writer, &secrets, Some(&account)).await?;
        if !self.common.dry_run {
            print(&format!("registered {id}"))?;
            let namespace = id.namespace();
            complain(
                "note",
                &format!(
                    "a proxy serves it if its sources.secret covers the namespace {namespace}; `fleetgate clusters {id}` shows whether one does"
                ),
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Unregister {
    pub async fn run(self) -> CommandResult {
        let (id, secrets) = self.common.management().await?;
        let stored =
            secrets.get_opt(id.name()).await.map_err(|e| explain("management cluster", &e))?;
        let mut account = None;
        if let Some(context) = &self.context {
            let (_, client) = self.common.contexts.connect(Some(context)).await?;
            let found = ManagedAccount::new(&id, client.clone(), self.common.dry_run).await?;
            if stored.as_ref().is_some_and(|secret| !secret::is_for(secret, &found)) {
                return Err(
                    format!("context {context} is not the cluster that {id} stands for").into()
                );
            }
            account = Some((found, client));
        }
        ObjectWriter::new("management cluster", self.common.dry_run)
            .remove(&secrets, id.name())
            .await?;
        match account {
            Some((account, client)) => {
                account.remove().await?;
                // With no Secret, an earlier run may have stopped before it came to the agent.
                if stored
                    .is_none_or(|secret| secret.annotations().contains_key(names::AGENT_TOKENS))
                {
                    enrol::uninstall(&client, &id, self.common.dry_run).await?;
                }
            }
            None => complain(
                "note",
                "its ServiceAccount is left; run this again with --context to remove it",
            ),
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Common {
    async fn management(&self) -> Fallible<(ClusterId, Api<Secret>)> {
        let (context, client) = self.contexts.management().await?;
        let namespace = self.namespace.as_ref().unwrap_or(&context.namespace);
        let id = ClusterId::new(SourceKind::Secret, namespace, &self.name)?;
        let secrets = Api::namespaced(client, id.namespace());
        Ok((id, secrets))
    }
}

fn label(text: &str) -> Result<(String, Option<String>), &'static str> {
    let (key, value) = match text.split_once('=') {
        Some((key, value)) => (key, Some(value.into())),
        None => (text.strip_suffix('-').ok_or("expected KEY=VALUE, or KEY- to remove one")?, None),
    };
    match key == names::CLUSTER_LABEL || key == writer::MANAGED_BY {
        true => Err("that label is fleetgate's own"),
        false => Ok((key.into(), value)),
    }
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let span =
        text.parse::<jiff::SignedDuration>().ok().and_then(|span| Duration::try_from(span).ok());
    let allowed = Duration::from_mins(10)..=Duration::from_hours(366 * 24);
    span.filter(|span| allowed.contains(span)).ok_or("expected a duration from 10m to 8784h")
}
