//! `fleetgate agent enrol`.

mod flags;
mod installation;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Args;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

pub use flags::{AgentFlags, target};
pub use installation::uninstall;

use crate::cli::contexts::{Contexts, cluster_uid};
use crate::cli::output::complain;
use crate::cli::writer::{ATTEMPTS, explain};
use crate::cli::{CommandResult, Fallible};
use crate::control::source::CUSTOM_RESOURCES;
use crate::model::{ClusterId, Expectations, Labels, SourceKind, TokenHash, names};
use crate::net::management::status_code;
use flags::Flags;
use installation::Installation;

pub const EXAMPLES: &str = "\
This makes a token, installs the agent with it, and only then adds the token's hash to the annotation
fleetgate.dev/agent of the cluster's object. From then on the proxy does not dial that cluster directly.
It is safe to run again: it reuses an installed token or adds a hash, and never removes one. It keeps
a CA and a target that it is not given again.

Examples:
  fleetgate agent enrol capi/team-a/edge-1 --context edge-1-admin \\
    --server https://hub.example:8444 --certificate-authority ca.crt --image \"$IMAGE\"
  fleetgate agent enrol capi/team-a/edge-1 \\
    --server https://hub.example:8444 --certificate-authority ca.crt --image \"$IMAGE\" > agent.yaml";

const PLACE: &str = "management cluster";

#[derive(Args)]
pub struct Enrol {
    /// The cluster, as {source}/{namespace}/{name}.
    #[arg(value_parser = ClusterId::parse)]
    id: ClusterId,
    /// The kubeconfig context of that cluster. Without it, the agent's manifests are printed, with
    /// its token in them.
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    contexts: Contexts,
    /// Say what would change, and change nothing.
    #[arg(long)]
    dry_run: bool,
}

/// The object that stands for a cluster in the management cluster.
struct ClusterObject {
    api: Api<DynamicObject>,
    name: String,
}

impl Enrol {
    pub async fn run(self) -> CommandResult {
        let Self { id, context, flags, contexts, dry_run } = self;
        let installation = Installation::new(&id, flags)?;
        let (_, management) = contexts.management().await?;
        let object = ClusterObject::find(&id, management.clone()).await?;
        // Try a write first, so that a refusal comes before any change in the managed cluster.
        let annotations = object.annotate(&TokenHash::of("a trial"), true).await?;

        let token = match &context {
            Some(context) => {
                let (_, client) = contexts.connect(Some(context)).await?;
                let expected = Expectations::annotated(&annotations).uid;
                if let Some(flaw) = mistaken_cluster(expected, &client, &management).await? {
                    return Err(format!("context {context} {flaw}").into());
                }
                installation.install(&client, dry_run).await?
            }
            None => {
                let (manifests, token) = installation.manifests()?;
                // Unlike other output, this must arrive whole, or nobody would have the token.
                let mut output = io::stdout();
                output.write_all(manifests.as_bytes()).and_then(|()| output.flush())?;
                token
            }
        };
        object.annotate(&token, dry_run).await?;
        if dry_run {
            complain("note", &format!("{id} would be reached only through its agent (dry run)"));
            return Ok(ExitCode::SUCCESS);
        }
        let task = match context {
            Some(_) => "",
            None => "; apply these manifests there, and keep them secret",
        };
        complain("ok", &format!("{id} is now reached only through its agent{task}"));
        let advice = format!(
            "it is unreachable until an agent connects, which `fleetgate clusters {id}` shows; \
             to go back, remove the annotation {}",
            names::AGENT_TOKENS
        );
        complain("note", &advice);
        Ok(ExitCode::SUCCESS)
    }
}

/// Says why `managed` cannot be the cluster that is being enrolled. An agent in another cluster would
/// take that one offline.
async fn mistaken_cluster(
    expected_uid: Option<String>,
    managed: &kube::Client,
    management: &kube::Client,
) -> Fallible<Option<&'static str>> {
    if let Some(expected) = expected_uid {
        let is_other = !expected.eq_ignore_ascii_case(&cluster_uid(managed).await?);
        return Ok(is_other.then_some("is not the cluster that fleetgate.dev/expected-uid names"));
    }
    // A user who may not read the UIDs can still enrol.
    let uids = (cluster_uid(managed).await, cluster_uid(management).await);
    Ok(matches!(uids, (Ok(one), Ok(other)) if one == other).then_some(
        "is the management cluster; if that is meant, first give the cluster's object the \
         annotation fleetgate.dev/expected-uid",
    ))
}

pub fn add_hash(annotations: &mut Labels, token: &TokenHash) -> Fallible<()> {
    let listed = annotations.entry(names::AGENT_TOKENS.into()).or_default();
    *listed = token.added_to(listed).map_err(|flaw| format!("{}: {flaw}", names::AGENT_TOKENS))?;
    Ok(())
}

impl ClusterObject {
    async fn find(id: &ClusterId, client: kube::Client) -> Fallible<Self> {
        if id.source() == SourceKind::File {
            return Err(
                "a file has no annotations; give its entry of sources.file an `agent`".into()
            );
        }
        let custom = CUSTOM_RESOURCES.into_iter().find(|custom| custom.source == id.source());
        let mut resource = ApiResource::erase::<Secret>(&());
        if let Some(custom) = custom {
            let group = kube::discovery::group(&client, custom.group).await;
            let served = group.map_err(|error| explain(PLACE, &error))?.resources_by_stability();
            let found = served.into_iter().find(|(resource, _)| resource.kind == custom.kind);
            (resource, _) = found.ok_or(format!("the {PLACE} serves no {}", custom.kind))?;
        }
        let api = match custom {
            Some(custom) if !custom.namespaced => Api::all_with(client, &resource),
            _ => Api::namespaced_with(client, id.namespace(), &resource),
        };
        Ok(Self { api, name: id.name().into() })
    }

    /// Adds the hash, unless it is there, and returns the annotations.
    async fn annotate(&self, token: &TokenHash, is_dry: bool) -> Fallible<Labels> {
        let params = PatchParams { dry_run: is_dry, ..PatchParams::default() };
        for _ in 0..ATTEMPTS {
            let found = self.api.get_metadata(&self.name).await;
            let found = found.map_err(|error| explain(PLACE, &error))?;
            let mut annotations = found.annotations().clone();
            add_hash(&mut annotations, token)?;
            // The version makes the write fail if another run has added a hash meanwhile.
            let patch = json!({"metadata": {
                "resourceVersion": found.resource_version(),
                "annotations": {names::AGENT_TOKENS: annotations[names::AGENT_TOKENS]},
            }});
            match self.api.patch_metadata(&self.name, &params, &Patch::Merge(patch)).await {
                Ok(_) => return Ok(annotations),
                Err(error) if status_code(&error) == Some(409) => {}
                Err(error) => return Err(explain(PLACE, &error).into()),
            }
        }
        Err(format!("in the {PLACE}, {} keeps changing; try again", self.name).into())
    }
}
