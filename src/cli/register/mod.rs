//! `fleetgate register` and `unregister`.

mod account;
mod secret;
mod writer;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::client::retry::RetryPolicy;
use tokio::time::timeout;
use tower::retry::RetryLayer;
use tower::{BoxError, Layer, service_fn};

use super::connection::{CONNECT_TIMEOUT, load_kubeconfig, named_or_current};
use super::output::{complain, print};
use super::{Fallible, Outcome};
use crate::control::own_client::Context;
use crate::model::{ClusterId, SourceKind, names};
use account::Account;
use secret::{Choices, Enrolment};
use writer::{Writer, explain};

pub const EXAMPLES: &str = "\
In the managed cluster, this makes a ServiceAccount in kube-system and binds it to --role. In the
management cluster, it makes a Secret with that account's token, which the proxy renews.
What an earlier run set stays, unless a flag changes it.

Examples:
  fleetgate register edge-1 --context edge-1-admin -n team-a --label env=prod
  fleetgate register edge-1 --context edge-1-admin --role view --dry-run";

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
}

#[derive(Args)]
pub struct Unregister {
    #[command(flatten)]
    common: Common,
    /// The kubeconfig context of the cluster. Without it, the ServiceAccount there is left alone.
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
    /// The kubeconfig context of the management cluster. The default is the current one.
    #[arg(long, value_name = "NAME")]
    management_context: Option<String>,
    /// The default is $KUBECONFIG, or else ~/.kube/config.
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Say what would change, and change nothing.
    #[arg(long)]
    dry_run: bool,
}

impl Register {
    pub async fn run(self) -> Outcome {
        let (id, secrets) = self.common.management().await?;
        let (context, client) = self.common.connect(Some(&self.context)).await?;
        let account = Account::new(&id, client, self.common.dry_run).await?;
        let trial = Writer::quiet("management cluster");
        let stored = trial.find(&secrets, id.name()).await?;
        if !self.replace && stored.as_ref().is_some_and(|secret| !secret::is_for(secret, &account))
        {
            let context = &self.context;
            return Err(format!(
                "{id} stands for another cluster than context {context}; --replace changes that"
            )
            .into());
        }
        let given =
            Choices { server: self.server, lifetime: self.token_lifetime, labels: self.labels };
        let choices = given.or(stored.as_ref().filter(|secret| secret::is_for(secret, &account)));
        let enrolment = Enrolment::new(&id, &account, &context.profile, choices)?;
        // Try the Secret's write first, so that a refusal comes before any change in the managed
        // cluster.
        enrolment.store(&trial, &secrets, None).await?;

        account.ensure(self.role.as_deref()).await?;
        let writer = Writer::new("management cluster", self.common.dry_run);
        enrolment.store(&writer, &secrets, Some(&account)).await?;
        if !self.common.dry_run {
            print(&format!("fleetgate serves it as {id}"))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Unregister {
    pub async fn run(self) -> Outcome {
        let (id, secrets) = self.common.management().await?;
        let stored =
            secrets.get_opt(id.name()).await.map_err(|e| explain("management cluster", &e))?;
        let mut account = None;
        if let Some(context) = &self.context {
            let (_, client) = self.common.connect(Some(context)).await?;
            let found = Account::new(&id, client, self.common.dry_run).await?;
            if stored.as_ref().is_some_and(|secret| !secret::is_for(secret, &found)) {
                return Err(
                    format!("context {context} is not the cluster that {id} stands for").into()
                );
            }
            account = Some(found);
        }
        Writer::new("management cluster", self.common.dry_run).remove(&secrets, id.name()).await?;
        match account {
            Some(account) => account.remove().await?,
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
        let (context, client) = self.connect(self.management_context.as_deref()).await?;
        let namespace = self.namespace.as_ref().unwrap_or(&context.namespace);
        let id = ClusterId::new(SourceKind::Secret, namespace, &self.name)?;
        let secrets = Api::namespaced(client, id.namespace());
        Ok((id, secrets))
    }

    async fn connect(&self, name: Option<&str>) -> Fallible<(Context, kube::Client)> {
        let context = named_or_current(&load_kubeconfig(self.kubeconfig.clone())?, name)?;
        let context =
            context.ok_or("the kubeconfig has no current-context; give --management-context")?;
        let client = context.client(CONNECT_TIMEOUT).await;
        let client = client.map_err(|cause| format!("cannot use the kubeconfig: {cause}"))?;
        Ok((context, patient(client)))
    }
}

/// Repeats a call that the server asks to have repeated, and gives up on one that gets no answer.
fn patient(client: kube::Client) -> kube::Client {
    let namespace = client.default_namespace().to_owned();
    let send = service_fn(move |request| {
        let client = client.clone();
        async move {
            let reply = timeout(Duration::from_mins(1), client.send(request)).await;
            Ok::<_, BoxError>(reply.map_err(|_| "no answer within a minute")??)
        }
    });
    kube::Client::new(RetryLayer::new(RetryPolicy::server_retry()).layer(send), namespace)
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
