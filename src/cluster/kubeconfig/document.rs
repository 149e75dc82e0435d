//! The kubeconfig format as client-go reads it: unknown keys ignored, and null the same as absent.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Document {
    pub kind: Option<String>,
    pub current_context: Option<String>,
    pub clusters: Option<Vec<Named<Cluster>>>,
    pub users: Option<Vec<Named<User>>>,
    pub contexts: Option<Vec<Named<Context>>>,
}

#[derive(Deserialize)]
pub struct Named<T> {
    pub name: Option<String>,
    #[serde(rename = "cluster", alias = "user", alias = "context")]
    pub value: Option<T>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Context {
    pub cluster: Option<String>,
    pub user: Option<String>,
    pub namespace: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Cluster {
    pub server: Option<String>,
    pub tls_server_name: Option<String>,
    pub insecure_skip_tls_verify: Option<bool>,
    pub certificate_authority: Option<String>,
    pub certificate_authority_data: Option<String>,
    pub proxy_url: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct User {
    pub client_certificate: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key: Option<String>,
    pub client_key_data: Option<String>,
    pub token: Option<String>,
    #[serde(rename = "tokenFile")]
    pub token_file: Option<String>,
    pub username: Option<String>,
    pub password: Option<String>,
    #[serde(rename = "as")]
    pub as_user: Option<String>,
    pub as_uid: Option<String>,
    pub as_groups: Option<Vec<String>>,
    pub as_user_extra: Option<BTreeMap<String, Vec<String>>>,
    pub exec: Option<serde_json::Value>,
    pub auth_provider: Option<IgnoredAny>,
}
