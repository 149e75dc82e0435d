//! Argo CD's cluster Secrets: key `server`, and JSON under `config`.

use serde::Deserialize;
use serde_json::Value;

use super::{Enrolment, SecretReader, UntypedObject};
use crate::cluster::kubeconfig::{
    Cloud, CredentialRequest, ExecConfig, Profile, decode_base64, present,
};
use crate::cluster::spec::{Fault, Resolution};
use crate::config::Sources;
use crate::control::source::choice::single;
use crate::control::source::rules::Validator;
use crate::control::source::secret::{Overrides, Secret};
use crate::model::{Restrictions, SourceKind, WarningReason, names};
use crate::util::text::{self, yaml};

const IN_CLUSTER: &str = "https://kubernetes.default.svc";

struct Argo {
    allows_server_annotations: bool,
    is_paused: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ArgoConfig {
    #[serde(rename = "bearertoken")]
    bearer_token: Option<String>,
    username: Option<String>,
    password: Option<String>,
    #[serde(rename = "tlsclientconfig")]
    tls_client_config: Option<ArgoTls>,
    #[serde(rename = "awsauthconfig")]
    aws_auth_config: Option<ArgoAws>,
    #[serde(rename = "execproviderconfig")]
    exec_provider_config: Option<Value>,
    #[serde(rename = "proxyurl")]
    proxy_url: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ArgoAws {
    #[serde(rename = "clustername")]
    cluster_name: Option<String>,
    #[serde(rename = "rolearn")]
    role_arn: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ArgoTls {
    insecure: Option<bool>,
    #[serde(rename = "servername")]
    server_name: Option<String>,
    #[serde(rename = "cadata")]
    ca_data: Option<String>,
    #[serde(rename = "certdata")]
    cert_data: Option<String>,
    #[serde(rename = "keydata")]
    key_data: Option<String>,
}

// The cluster is named after the Secret, since the Secret's key `name` is free text.
pub fn enrol(secret: &UntypedObject, sources: &Sources) -> Option<Enrolment> {
    let is_cluster = secret.labels.get("argocd.argoproj.io/secret-type")? == "cluster";
    let settings = sources.argocd.as_ref()?;
    let is_listed = settings.namespaces.includes(&secret.namespace);
    if !is_cluster || !is_listed || !settings.label_selector.matches(&secret.labels) {
        return None;
    }
    // Its restrictions are among the Secret's data, so they are not known until that is read.
    let enrolment = Enrolment::new(SourceKind::Argocd, &secret.namespace, secret)?.restricted(None);
    // These are the words that Go's `ParseBool` takes for true.
    let is_true = |value: &String| matches!(&**value, "1" | "t" | "T" | "true" | "True" | "TRUE");
    let reader = Argo {
        allows_server_annotations: settings.allow_server_annotations,
        is_paused: secret.annotations.get(names::ARGOCD_SKIP_RECONCILE).is_some_and(is_true),
    };
    Some(enrolment.with_secrets(&secret.namespace, &[&secret.name], reader))
}

impl SecretReader for Argo {
    fn resolve(&self, secret: &Secret, validator: &Validator) -> Resolution {
        let why = "Argo CD keeps the credential there";
        let profile = read(secret, validator);
        // Argo CD's API lets a user annotate a cluster who may neither read its token nor change its
        // server. Only the cluster's own CA keeps such a user from sending the token elsewhere.
        let may_redirect = self.allows_server_annotations
            || profile.as_ref().is_ok_and(|profile| profile.ca.is_some());
        let overrides = if may_redirect { &secret.overrides } else { &Overrides::default() };
        let candidate = profile.and_then(|profile| validator.validate(&profile, overrides));
        let mut resolution = single(secret, "config", why, candidate);
        let Overrides { server, tls_server_name, .. } = &secret.overrides;
        if !may_redirect && (server.is_some() || tls_server_name.is_some()) {
            resolution.notes.push(WarningReason::AnnotationIgnored.because(
                "fleetgate.dev/server and fleetgate.dev/tls-server-name are ignored, since the Secret \
                 has no caData; add that, or set sources.argocd.allowServerAnnotations",
            ));
        }
        resolution
    }

    fn restrictions(&self, secret: &Secret) -> Option<Restrictions> {
        let key = |key| secret.get(key).map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        // A Secret that has been emptied must not look like one whose restrictions were lifted.
        secret.has("server").then(|| Restrictions {
            skip_reconcile: self.is_paused,
            project: key("project"),
            namespaces: key("namespaces"),
            cluster_resources: key("clusterResources"),
            shard: key("shard"),
            ..Restrictions::default()
        })
    }
}

fn read(secret: &Secret, validator: &Validator) -> Result<Profile, Fault> {
    let key = |key| {
        let bytes = validator.check_size(secret.get(key).unwrap_or_default());
        let text = bytes.and_then(|bytes| text::decode(bytes).map_err(Fault::unusable));
        text.map_err(|fault| fault.within(&format!("key \"{key}\"")))
    };
    let in_config = |fault: Fault| fault.within("key \"config\"");
    let config =
        yaml::first_document(&key("config")?).map_err(Fault::unusable).map_err(in_config)?;
    let config = config.map(|config| ArgoConfig::deserialize(lower_keys(config))).transpose();
    let config = config.map_err(|_| in_config(Fault::unusable("a value has the wrong type")))?;
    let profile = profile(key("server")?.trim(), config.unwrap_or_default())?;

    let has_credential = profile.token.is_some() || profile.certificate.is_some();
    if profile.server.trim_end_matches('/') == IN_CLUSTER && !has_credential {
        return Err(Fault::credential(
            "it stands for Argo CD's own identity in its own cluster, and fleetgate never lends \
             its identity; annotate the Secret fleetgate.dev/ignore",
        ));
    }
    Ok(profile)
}

/// Puts keys in lower case, since Go's JSON decoder, and so Argo CD, ignores their case.
fn lower_keys(value: Value) -> Value {
    match value {
        Value::Object(map) => {
            let lower = |(key, value): (String, Value)| match key.to_lowercase() {
                // The keys under these are the plugin's, so they keep their case.
                key if key == "env" || key == "config" => (key, value),
                key => (key, lower_keys(value)),
            };
            map.into_iter().map(lower).collect()
        }
        other => other,
    }
}

fn profile(server: &str, config: ArgoConfig) -> Result<Profile, Fault> {
    let tls = config.tls_client_config.unwrap_or_default();
    let pem = |name, field| {
        let invalid = || Fault::unusable(format!("tlsClientConfig.{name} is not base64"));
        let decoded = present(field).map(|text| decode_base64(text).ok_or_else(invalid));
        decoded.transpose()
    };
    let aws = |aws: ArgoAws| {
        let role = present(&aws.role_arn).map(Into::into);
        CredentialRequest::Cloud(Cloud::Aws {
            cluster: aws.cluster_name.unwrap_or_default(),
            region: None,
            role,
            external_id: None,
        })
    };
    let exec =
        config.exec_provider_config.map(|exec| CredentialRequest::Exec(ExecConfig::read(&exec)));
    let endpoint = Profile {
        server: server.into(),
        tls_server_name: present(&tls.server_name).map(Into::into),
        proxy_url: present(&config.proxy_url).map(Into::into),
        insecure: tls.insecure.unwrap_or(false),
        ca: pem("caData", &tls.ca_data)?,
        certificate: pem("certData", &tls.cert_data)?,
        key: pem("keyData", &tls.key_data)?.map(Into::into),
        credential_request: config.aws_auth_config.map(aws).or(exec),
        ..Profile::default()
    };
    // Argo CD drops a token or a password beside a plugin. It keeps a certificate, which client-go
    // then prefers to the plugin.
    if endpoint.credential_request.is_some() {
        return Ok(endpoint);
    }
    Ok(Profile {
        token: present(&config.bearer_token).map(Into::into),
        username: present(&config.username).map(Into::into),
        password: config.password.map(Into::into),
        ..endpoint
    })
}
