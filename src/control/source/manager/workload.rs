//! A SveltosCluster with `workloadIdentity`, which has an endpoint and a CA but no kubeconfig.

use super::{Enrolment, Object, Recipe};
use crate::cluster::kubeconfig::{Cloud, Profile, Wish};
use crate::cluster::spec::{Candidate, Fault, Resolution};
use crate::control::source::rules::Judge;
use crate::control::source::secret::Secret;

const CA_KEY: &str = "ca.crt";

pub struct WorkloadIdentity {
    object: String,
    endpoint: String,
    cloud: Cloud,
    has_ca: bool,
}

impl WorkloadIdentity {
    pub fn enrol(cluster: &Object, enrolment: Enrolment) -> Enrolment {
        let field =
            |path| cluster.text(&format!("/spec/workloadIdentity/{path}")).map(String::from);
        let cloud = match field("provider").as_deref() {
            Some("AWS") => Cloud::Aws {
                cluster: field("aws/clusterName").unwrap_or_default(),
                region: field("aws/region"),
                role: field("aws/roleARN"),
            },
            Some("Azure") => {
                Cloud::Azure { tenant: field("azure/tenantID"), client: field("azure/clientID") }
            }
            Some("GCP") => Cloud::Gcp,
            _ => return enrolment.invalid("workloadIdentity.provider is not AWS, Azure or GCP"),
        };
        let ca = field("caSecretRef/name");
        let recipe = Self {
            object: format!(
                "the workloadIdentity of SveltosCluster {}/{}",
                cluster.namespace, cluster.name
            ),
            endpoint: field("endpoint").unwrap_or_default(),
            cloud,
            has_ca: ca.is_some(),
        };
        enrolment.reading(&cluster.namespace, ca.as_deref().as_slice(), recipe)
    }
}

impl Recipe for WorkloadIdentity {
    fn resolve(&self, secret: &Secret, judge: &Judge) -> Resolution {
        let profile = Profile {
            server: self.endpoint.clone(),
            ca: secret.get(CA_KEY).map(Into::into),
            wish: Some(Wish::Cloud(self.cloud.clone())),
            ..Profile::default()
        };
        let candidate = match self.has_ca && profile.ca.is_none() {
            true => Err(Fault::unusable(format!("Secret {} has no key {CA_KEY}", secret.name))),
            false => judge.admit(&profile, &secret.overrides),
        };
        let named = |candidate| vec![Candidate { secret: self.object.clone(), ..candidate }];
        Resolution::new(
            Some(&self.object),
            candidate.map(named).map_err(|fault| fault.within(&self.object)),
        )
    }
}
