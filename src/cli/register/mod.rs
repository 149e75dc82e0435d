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

const PLACE: &str = "management cluster";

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
        let is_dry = self.common.dry_run;
        let (id, secrets) = self.common.management().await?;
        let (context, client) = self.common.contexts.connect(Some(&self.context)).await?;
        let account = ManagedAccount::new(&id, client, is_dry).await?;
        let agent = self.agent.installation(&id)?;
        let trial = ObjectWriter::trial(PLACE);
        let mut stored = trial.find(&secrets, id.name()).await?;
        let of_another = stored.take_if(|secret| !secret::is_for(secret, &account));
        if of_another.is_some() && !self.replace {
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
        let choices = given.or(stored.as_ref());
        let mut enrolment = RegisteredCluster::new(&id, &account, &context.profile, choices)?;
        // Try the Secret's write first, so that a refusal comes before any change in the managed
        // cluster.
        enrolment.store(&trial, &secrets).await?;

        // The Secret is written with its annotation, so that the cluster is never dialled directly.
        if let Some(agent) = agent {
            enrolment.agent = Some(agent.install(&account.client, is_dry).await?);
        }
        account.ensure(self.role.as_deref()).await?;
        enrolment.store(&ObjectWriter::new(PLACE, is_dry), &secrets).await?;
        if !is_dry {
            print(&format!("registered {id}"))?;
            let advice = format!(
                "a proxy serves it if its sources.secret covers the namespace {}; \
                 `fleetgate clusters {id}` shows whether one does",
                id.namespace()
            );
            complain("note", &advice);
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Unregister {
    pub async fn run(self) -> CommandResult {
        let is_dry = self.common.dry_run;
        let (id, secrets) = self.common.management().await?;
        let stored = secrets.get_opt(id.name()).await.map_err(|error| explain(PLACE, &error))?;
        let writer = ObjectWriter::new(PLACE, is_dry);
        let Some(context) = &self.context else {
            writer.remove(&secrets, id.name()).await?;
            complain(
                "note",
                "its ServiceAccount is left; run this again with --context to remove it",
            );
            return Ok(ExitCode::SUCCESS);
        };
        let (_, client) = self.common.contexts.connect(Some(context)).await?;
        let account = ManagedAccount::new(&id, client, is_dry).await?;
        if stored.as_ref().is_some_and(|secret| !secret::is_for(secret, &account)) {
            return Err(format!("context {context} is not the cluster that {id} stands for").into());
        }
        writer.remove(&secrets, id.name()).await?;
        account.remove().await?;
        // With no Secret, an earlier run may have stopped before it came to the agent.
        if stored.is_none_or(|secret| secret.annotations().contains_key(names::AGENT_TOKENS)) {
            enrol::uninstall(&account.client, &id, is_dry).await?;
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
    let is_own = key == names::CLUSTER_LABEL || key == writer::MANAGED_BY;
    if is_own { Err("that label is fleetgate's own") } else { Ok((key.into(), value)) }
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let span =
        text.parse::<jiff::SignedDuration>().ok().and_then(|span| Duration::try_from(span).ok());
    let allowed = Duration::from_mins(10)..=Duration::from_hours(366 * 24);
    span.filter(|span| allowed.contains(span)).ok_or("expected a duration from 10m to 8784h")
}
