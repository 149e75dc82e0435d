//! What `register` makes in the managed cluster: a ServiceAccount, and its rights.

use std::time::Duration;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::authentication::v1::{
    TokenRequest, TokenRequestSpec, TokenReview, TokenReviewSpec,
};
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
};
use kube::api::{Api, PostParams};

use crate::cli::Fallible;
use crate::cli::contexts::cluster_uid;
use crate::cli::writer::{ApiObject, ObjectWriter, explain};
use crate::cluster::credential::Registration;
use crate::model::ClusterId;

const PLACE: &str = "managed cluster";
const NAMESPACE: &str = Registration::ACCOUNT_NAMESPACE;

pub struct ManagedAccount {
    /// The name of the ServiceAccount, and of its roles and bindings.
    pub name: String,
    pub cluster_uid: String,
    pub client: kube::Client,
    writer: ObjectWriter,
}

impl ManagedAccount {
    pub async fn new(id: &ClusterId, client: kube::Client, is_dry: bool) -> Fallible<Self> {
        let name = format!("fleetgate.{}.{}", id.namespace(), id.name());
        if name.len() > 253 {
            return Err("that name is too long to be part of a ServiceAccount's".into());
        }
        let cluster_uid = cluster_uid(&client).await?;
        Ok(Self { name, cluster_uid, client, writer: ObjectWriter::new(PLACE, is_dry) })
    }

    pub async fn ensure(&self, role: Option<&str>) -> Fallible<()> {
        let Self { name, client, writer, .. } = self;
        let bindings = Api::<ClusterRoleBinding>::all(client.clone());
        let bound = writer.find(&bindings, name).await?.map(|binding| binding.role_ref.name);
        let role = role.or(bound.as_deref()).unwrap_or("cluster-admin");
        let roles = Api::<ClusterRole>::all(client.clone());
        if roles.get_opt(role).await.map_err(fault)?.is_none() {
            return Err(format!("the {PLACE} has no ClusterRole {role}").into());
        }
        writer.ensure(&self.api::<ServiceAccount>(), name, async |_| Ok(())).await?;

        // Whatever its role, the account may renew its own token and read the cluster's UID.
        let rule = |verb: &str, resource: &str, name: &str| PolicyRule {
            api_groups: Some(vec![String::new()]),
            resources: Some(vec![resource.into()]),
            resource_names: Some(vec![name.into()]),
            verbs: vec![verb.into()],
            non_resource_urls: None,
        };
        let rules = vec![
            rule("create", "serviceaccounts/token", name),
            rule("get", "namespaces", NAMESPACE),
        ];
        let own_role = async |own: &mut Role| {
            own.rules = Some(rules.clone());
            Ok(())
        };
        writer.ensure(&self.api(), name, own_role).await?;
        let own_binding = async |binding: &mut RoleBinding| {
            (binding.role_ref, binding.subjects) = self.binding("Role", name);
            Ok(())
        };
        writer.ensure(&self.api(), name, own_binding).await?;

        // A binding's role cannot be changed, so a binding to another role must be replaced.
        if bound.as_ref().is_some_and(|bound| bound != role) {
            writer.remove(&bindings, name).await?;
            if writer.is_dry {
                return writer.say::<ClusterRoleBinding>(name, "created");
            }
        }
        let binding = async |binding: &mut ClusterRoleBinding| {
            (binding.role_ref, binding.subjects) = self.binding("ClusterRole", role);
            Ok(())
        };
        writer.ensure(&bindings, name, binding).await
    }

    pub async fn remove(&self) -> Fallible<()> {
        let Self { name, client, writer, .. } = self;
        writer.remove(&Api::<ClusterRoleBinding>::all(client.clone()), name).await?;
        writer.remove(&self.api::<RoleBinding>(), name).await?;
        writer.remove(&self.api::<Role>(), name).await?;
        writer.remove(&self.api::<ServiceAccount>(), name).await
    }

    /// Whether the cluster authenticates `token` as this account.
    pub async fn owns(&self, token: &str) -> Fallible<bool> {
        // Check that the account exists too, since the cluster accepts a deleted one's token for
        // some seconds.
        let account = self.api::<ServiceAccount>().get_opt(&self.name).await.map_err(fault)?;
        let spec = TokenReviewSpec { token: Some(token.into()), audiences: None };
        let review = TokenReview { spec, ..TokenReview::default() };
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &review).await;
        let status =
            review.map_err(fault)?.status.filter(|status| status.authenticated == Some(true));
        let uid = status.and_then(|status| status.user?.uid);
        Ok(uid.is_some() && uid == account.and_then(|account| account.metadata.uid))
    }

    pub async fn new_token(&self, lifetime: Duration) -> Fallible<String> {
        let seconds = Some(lifetime.as_secs().try_into()?);
        let spec = TokenRequestSpec { expiration_seconds: seconds, ..TokenRequestSpec::default() };
        let request = TokenRequest { spec, ..TokenRequest::default() };
        let accounts = self.api::<ServiceAccount>();
        let answer =
            accounts.create_token_request(&self.name, &PostParams::default(), &request).await;
        Ok(answer.map_err(fault)?.status.ok_or("the cluster gave no token")?.token)
    }

    fn binding(&self, kind: &str, role: &str) -> (RoleRef, Option<Vec<Subject>>) {
        let subject = Subject {
            kind: "ServiceAccount".into(),
            name: self.name.clone(),
            namespace: Some(NAMESPACE.into()),
            api_group: None,
        };
        let role = RoleRef {
            api_group: "rbac.authorization.k8s.io".into(),
            kind: kind.into(),
            name: role.into(),
        };
        (role, Some(vec![subject]))
    }

    fn api<K: ApiObject<Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }
}

#[allow(clippy::needless_pass_by_value, reason = "it is given to `map_err`")]
fn fault(error: kube::Error) -> String {
    explain(PLACE, &error)
}
