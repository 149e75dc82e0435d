//! A SveltosCluster with `workloadIdentity`, which has an endpoint and a CA but no kubeconfig.

use super::{Enrolment, SecretReader, UntypedObject};
use crate::cluster::kubeconfig::{Cloud, CredentialRequest, Profile};
use crate::cluster::spec::{Candidate, Fault, Resolution};
use crate::control::source::rules::Validator;
use crate::control::source::secret::Secret;

const CA_KEY: &str = "ca.crt";

pub struct WorkloadIdentity {
    object: String,
    endpoint: String,
    cloud: Cloud,
    has_ca: bool,
}

impl WorkloadIdentity {
    pub fn enrol(cluster: &UntypedObject, enrolment: Enrolment) -> Enrolment {
        let field =
            |path| cluster.text(&format!("/spec/workloadIdentity/{path}")).map(String::from);
        let cloud = match field("provider").as_deref() {
            Some("AWS") => Cloud::Aws {
                cluster: field("aws/clusterName").unwrap_or_default(),
                region: field("aws/region"),
                role: field("aws/roleARN"),
                external_id: None,
            },
            Some("Azure") => {
                Cloud::Azure { tenant: field("azure/tenantID"), client: field("azure/clientID") }
            }
            Some("GCP") => Cloud::Gcp,
            _ => return enrolment.invalid("workloadIdentity.provider is not AWS, Azure or GCP"),
        };
        let ca = field("caSecretRef/name");
        let UntypedObject { namespace, name, .. } = cluster;
        let reader = Self {
            object: format!("the workloadIdentity of SveltosCluster {namespace}/{name}"),
            endpoint: field("endpoint").unwrap_or_default(),
            cloud,
            has_ca: ca.is_some(),
        };
        enrolment.with_secrets(namespace, ca.as_deref().as_slice(), reader)
    }
}

impl SecretReader for WorkloadIdentity {
    fn resolve(&self, secret: &Secret, validator: &Validator) -> Resolution {
        let profile = Profile {
            server: self.endpoint.clone(),
            ca: secret.get(CA_KEY).map(Into::into),
            credential_request: Some(CredentialRequest::Cloud(self.cloud.clone())),
            ..Profile::default()
        };
        let candidate = match self.has_ca && profile.ca.is_none() {
            true => Err(Fault::unusable(format!("Secret {} has no key {CA_KEY}", secret.name))),
            false => validator.validate(&profile, &secret.overrides),
        };
        let named = |candidate| vec![Candidate { secret: self.object.clone(), ..candidate }];
        let candidates = candidate.map(named).map_err(|fault| fault.within(&self.object));
        Resolution::new(Some(&self.object), candidates)
    }
}
