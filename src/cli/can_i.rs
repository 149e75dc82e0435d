//! `fleetgate can-i`.

use std::process::ExitCode;

use clap::Args;
use clap::builder::PossibleValuesParser;
use strum::VariantNames;

use super::connection::{Client, ConnectionFlags};
use super::filter::Filter;
use super::get::Resource;
use super::output::{complain, print};
use super::{CommandResult, succeed_with};
use crate::model::{AccessVerdict, ClusterId, Verb};
use crate::util::text::printable;

pub const EXAMPLES: &str = "\
Checks the grant in the management cluster, and not what the managed cluster then allows.
Prints yes and exits 0, or prints no with the rule that is missing and exits 1.

Examples:
  fleetgate can-i list pods --cluster capi/team-a/prod-1
  fleetgate can-i create deployments --cluster prod-1 -n web --as system:serviceaccount:team-a:deployer
  fleetgate can-i create pods/exec --cluster prod-1 -n web --as ann --as-group team-a
  fleetgate can-i use clusters --cluster prod-1 --as ann
  fleetgate can-i get /metrics --cluster prod-1";

#[derive(Args)]
pub struct CanI {
    #[arg(value_parser = PossibleValuesParser::new(Verb::VARIANTS))]
    verb: String,
    /// A resource such as pods, deployments.apps or pods/log, or a path such as /metrics.
    resource: String,
    /// The cluster's id. Its name is enough if you may use it and no other has that name.
    #[arg(long, value_name = "ID")]
    cluster: String,
    /// A namespace of the managed cluster. The default is all of them.
    #[arg(long, short)]
    namespace: Option<String>,
    /// The default, taken for kubectl's sake.
    #[arg(long, short = 'A', conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Ask about this user of the management cluster. You need to be allowed to create
    /// SubjectAccessReviews there, and to use the cluster.
    #[arg(long = "as", value_name = "USER")]
    user: Option<String>,
    /// A group of that user. It can be repeated. A ServiceAccount's own groups are implied.
    #[arg(long = "as-group", value_name = "GROUP", requires = "user")]
    groups: Vec<String>,
    #[command(flatten)]
    connection: ConnectionFlags,
}

impl CanI {
    pub async fn run(mut self) -> CommandResult {
        let client = self.connection.client().await?;
        let id = match ClusterId::parse(&self.cluster) {
            Ok(id) => id.to_string(),
            Err(_) => Filter::default().one(&client, &self.cluster).await?.id,
        };
        self.resolve_resource(&client, &id).await;
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("verb", &self.verb)
            .append_pair("resource", &self.resource)
            .extend_pairs(self.namespace.iter().map(|namespace| ("namespace", namespace)))
            .extend_pairs(self.user.iter().map(|user| ("user", user)))
            .extend_pairs(self.groups.iter().map(|group| ("group", group)))
            .finish();
        let verdict: AccessVerdict = client.get(&format!("/fleet/v1/access/{id}?{query}")).await?;
        if verdict.allowed {
            return succeed_with("yes");
        }
        print(&format!("no\n{}", printable(&verdict.message)))?;
        Ok(ExitCode::FAILURE)
    }

    /// Turns what was typed, such as `deploy/scale`, into the name that a Role needs.
    async fn resolve_resource(&mut self, client: &Client, id: &str) {
        let name = self.resource.split('/').next().unwrap_or_default();
        let is_only_in_roles = matches!(&*self.verb, "use" | "impersonate");
        if is_only_in_roles || matches!(name, "" | "*" | "nonresource") {
            return;
        }
        let found = match Resource::find_in(client, id, name).await {
            Ok(found) => found,
            Err(error) => {
                return complain("note", &format!("taking {name} as it is typed: {error}"));
            }
        };
        self.resource = self.resource.replacen(name, &found.name_in_roles(), 1);
        if !found.is_namespaced && found.name_in_roles() != "namespaces" {
            self.namespace = None;
        }
    }
}
