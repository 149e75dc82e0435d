//! A management cluster, in which fleetgate has the rights of `config/rbac.yaml` and no more.

use std::ops::{Deref, DerefMut};

use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::fixtures::fleet_crds;
use crate::tools::{Kubectl, repository};

pub struct Management {
    cluster: Cluster,
    /// The kubeconfig of fleetgate's ServiceAccount.
    pub kubeconfig: Value,
}

impl Management {
    pub const USER: &str = "system:serviceaccount:fleetgate:fleetgate";

    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    pub async fn start_with(flags: &[&str]) -> Self {
        let management = Self::in_cluster(Cluster::start_with(flags).await).await;
        futures_util::future::join_all(fleet_crds().iter().map(|crd| management.install(crd)))
            .await;
        management.install_locks().await;
        management
    }

    /// Installs the chart's own definitions of Lock and DeletionBudget.
    pub async fn install_locks(&self) {
        let crds = repository().join("deploy/helm/fleetgate/files/crds.yaml");
        Kubectl::new(&self.admin()).install_crds(&crds).await;
    }

    pub async fn without_crds() -> Self {
        Self::in_cluster(Cluster::start().await).await
    }

    pub async fn in_cluster(cluster: Cluster) -> Self {
        let rbac = std::fs::read(repository().join("config/rbac.yaml")).unwrap();
        Kubectl::new(&cluster.admin()).feed("create --validate=false -f -", rbac).await.ok();
        let review =
            json!({"group": "authentication.k8s.io", "resource": "tokenreviews", "verb": "create"});
        cluster.allowed(Self::USER, &review).await;
        let token = cluster
            .token("fleetgate", "fleetgate", &json!({"expirationSeconds": 7 * 86_400}))
            .await;
        Self { kubeconfig: cluster.anonymous().with_token(&token).kubeconfig(), cluster }
    }

    /// The token of a new ServiceAccount that has these rules in its namespace.
    pub async fn caller(&self, namespace: &str, name: &str, rules: &Value) -> String {
        self.grant(namespace, &format!("system:serviceaccount:{namespace}:{name}"), rules).await;
        self.token(namespace, name, &json!({"expirationSeconds": 86_400})).await
    }
}

impl Deref for Management {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for Management {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}
