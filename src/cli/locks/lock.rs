//! `fleetgate lock`.

use std::process::ExitCode;

use clap::Args;
use futures_util::future::join_all;
use jiff::Timestamp;
use kube::api::{Api, DynamicObject, PostParams};
use serde_json::json;

use super::list::{callers, clusters};
use super::{BrakePlace, explain, from_now, object_name};
use crate::cli::CommandResult;
use crate::cli::output::{complain, print};
use crate::cluster::locks::{BrakeKind, CallerScope, ClusterScope, Lock, LockSpec, spec_of};
use crate::model::{ClusterId, LockLevel, Selector, SourceKind};
use crate::net::management::status_code;

pub const LOCK_EXAMPLES: &str = "\
This creates a Lock in the management cluster, with your own rights there. Every replica obeys it
within a second. Each flag that takes names can be repeated.

Examples:
  fleetgate lock inc-42 --reason INC-42 --user system:serviceaccount:ops:deployer
  fleetgate lock freeze --reason 'end of year' -l env=prod --except-group oncall --for 48h
  fleetgate lock leak --reason INC-43 --level all --cluster capi/team-a/prod-1 --resource secrets";

#[derive(Args)]
pub struct LockCommand {
    #[arg(value_parser = object_name)]
    name: String,
    /// Why. Every caller that is stopped is told.
    #[arg(long, value_name = "TEXT")]
    reason: String,
    /// What it stops.
    #[arg(long, value_enum, default_value_t)]
    level: LockLevel,
    /// A user that it stops. With no user and no group, it stops everyone.
    #[arg(long = "user", value_name = "NAME")]
    users: Vec<String>,
    /// A group that it stops.
    #[arg(long = "group", value_name = "NAME")]
    groups: Vec<String>,
    /// A user that it lets through.
    #[arg(long = "except-user", value_name = "NAME")]
    except_users: Vec<String>,
    /// A group that it lets through.
    #[arg(long = "except-group", value_name = "NAME")]
    except_groups: Vec<String>,
    /// The labels of the clusters that it covers. With no selector and no cluster, it covers all.
    #[arg(long, short = 'l', value_name = "SELECTOR")]
    selector: Option<Selector>,
    /// The id of a cluster that it covers.
    #[arg(long = "cluster", value_name = "ID", value_delimiter = ',', value_parser = ClusterId::parse)]
    clusters: Vec<ClusterId>,
    /// A resource that it covers, such as secrets or deployments.apps. The default is all.
    #[arg(long = "resource", value_name = "NAME", value_delimiter = ',')]
    resources: Vec<String>,
    /// How long it lasts, such as 2h. The default is until it is lifted.
    #[arg(long = "for", value_name = "DURATION", value_parser = from_now)]
    end: Option<Timestamp>,
    /// When it ends, such as 2027-01-03T06:00:00Z.
    #[arg(long, value_name = "TIME", conflicts_with = "end")]
    until: Option<Timestamp>,
    /// Have the lock checked, and do not create it.
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    place: BrakePlace,
}

impl LockCommand {
    pub async fn run(self) -> CommandResult {
        if let Some(until) = self.until.filter(|until| *until <= Timestamp::now()) {
            return Err(format!("{until} is in the past, so the lock would stop nothing").into());
        }
        let Self { users, groups, except_users, except_groups, .. } = self;
        let spec = LockSpec {
            reason: self.reason,
            level: self.level,
            callers: CallerScope { users, groups, except_users, except_groups },
            clusters: ClusterScope {
                selector: self.selector,
                ids: self.clusters.iter().map(ToString::to_string).collect(),
            },
            resources: self.resources,
            until: self.end.or(self.until),
        };
        let (namespace, name) = self.place.split(&self.name);
        let [locks, _] = self.place.apis(namespace).await?;
        let object = DynamicObject::new(name, &BrakeKind::Lock.resource()).within(namespace);
        let object = object.data(json!({"spec": spec}));
        let options = PostParams { dry_run: self.dry_run, field_manager: Some("fleetgate".into()) };
        let verb = match locks.create(&options, &object).await {
            Ok(_) if self.dry_run => "would be created",
            Ok(_) => "created",
            // Another person's lock is never replaced, since the new one may stop less.
            Err(error) if status_code(&error) == Some(409) => {
                let existing = locks.get(name).await.map_err(|error| explain(&error))?;
                if spec_of(&existing).ok() != Some(spec) {
                    return Err(format!(
                        "the lock {namespace}/{name} exists with other terms; choose another name, \
                         or change it with kubectl edit"
                    )
                    .into());
                }
                "unchanged"
            }
            Err(error) => return Err(explain(&error).into()),
        };
        let Lock { status, spec, .. } = Lock::read(&object)?;
        let (who, places) = (callers(&spec.callers), clusters(&spec.clusters));
        let stops =
            status.explain(&format!("{} by {who} (clusters: {places})", spec.level.stops()));
        print(&format!("lock {namespace}/{name} {verb}; it stops {stops}"))?;
        let client = locks.into_client();
        join_all(self.clusters.iter().map(|id| warn_if_absent(&client, id))).await;
        Ok(ExitCode::SUCCESS)
    }
}

/// A mistyped id would leave the cluster that was meant open. A user who may not read the cluster's
/// object gets no warning.
async fn warn_if_absent(client: &kube::Client, id: &ClusterId) {
    let (group, kind) = match id.source() {
        SourceKind::Capi => ("cluster.x-k8s.io", "Cluster"),
        SourceKind::Sveltos => ("lib.projectsveltos.io", "SveltosCluster"),
        SourceKind::Secret | SourceKind::Argocd => ("", "Secret"),
        SourceKind::Kubermatic | SourceKind::KubermaticSeed | SourceKind::File => return,
    };
    let Ok(group) = kube::discovery::group(client, group).await else { return };
    let Some((resource, _)) = group.recommended_kind(kind) else { return };
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), id.namespace(), &resource);
    if api.get_metadata_opt(id.name()).await.is_ok_and(|found| found.is_none()) {
        let (namespace, name) = (id.namespace(), id.name());
        complain(
            "warning",
            &format!("there is no {kind} {namespace}/{name}, so check the id {id}"),
        );
    }
}
