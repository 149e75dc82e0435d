//! The kubeconfig format as client-go reads it: unknown keys ignored, and null the same as absent.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct KubeconfigDocument {
    pub kind: Option<String>,
    pub current_context: Option<String>,
    #[serde(deserialize_with = "cluster")]
    pub clusters: Vec<NamedEntry<ClusterEntry>>,
    #[serde(deserialize_with = "user")]
    pub users: Vec<NamedEntry<UserEntry>>,
    #[serde(deserialize_with = "context")]
    pub contexts: Vec<NamedEntry<ContextEntry>>,
}

impl KubeconfigDocument {
    pub fn is_config(&self) -> bool {
        super::present(&self.kind).is_none_or(|kind| kind == "Config")
    }
}

pub struct NamedEntry<T> {
    pub name: Option<String>,
    pub value: Option<T>,
}

/// Defines the function that reads a list whose entries have their value under this key.
macro_rules! list_of {
    ($key:ident: $value:ty) => {
        fn $key<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<NamedEntry<$value>>, D::Error> {
            #[derive(Deserialize)]
            struct Entry {
                name: Option<String>,
                $key: Option<$value>,
            }
            let entries = Option::<Vec<Option<Entry>>>::deserialize(input)?.unwrap_or_default();
            let named = |entry: Entry| NamedEntry { name: entry.name, value: entry.$key };
            Ok(entries.into_iter().flatten().map(named).collect())
        }
    };
}

list_of!(cluster: ClusterEntry);
list_of!(user: UserEntry);
list_of!(context: ContextEntry);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ContextEntry {
    pub cluster: Option<String>,
    pub user: Option<String>,
    pub namespace: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct ClusterEntry {
    pub server: Option<String>,
    pub tls_server_name: Option<String>,
    pub insecure_skip_tls_verify: Option<bool>,
    pub certificate_authority: Option<String>,
    pub certificate_authority_data: Option<String>,
    pub proxy_url: Option<String>,
    pub extensions: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct UserEntry {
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
    pub exec: Option<Value>,
    pub auth_provider: Option<Value>,
}
