//! A Secret, reduced to what sources read. Nothing here implements `Debug` for its data.

use std::collections::BTreeMap;
use std::time::Duration;

use derive_more::Display;
use secrecy::{ExposeSecret, SecretSlice};

use crate::cluster::credential::Registration;
use crate::cluster::kubeconfig::{FileError, FileReader};
use crate::model::{ClusterId, Labels, SourceKind, names};
use crate::util::text::excerpt;

/// A Secret's namespace and name. Both are validated, so they can go into a request's path.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Display)]
#[display("{namespace}/{name}")]
pub struct SecretRef {
    pub namespace: String,
    pub name: String,
}

#[derive(Default)]
pub struct Secret {
    /// `namespace/name`, or the path of a mounted Secret.
    pub name: String,
    pub overrides: Overrides,
    pub registration: Option<Registration>,
    data: BTreeMap<String, SecretSlice<u8>>,
}

/// Settings that decide where a credential goes, and so are read only from the Secret's own
/// annotations or from the operator's configuration.
#[derive(Clone, Default)]
pub struct Overrides {
    pub key: Option<String>,
    pub context: Option<String>,
    pub server: Option<String>,
    pub tls_server_name: Option<String>,
}

impl SecretRef {
    pub fn new(namespace: &str, name: &str) -> Option<Self> {
        ClusterId::new(SourceKind::Secret, namespace, name).ok()?;
        Some(Self { namespace: namespace.into(), name: name.into() })
    }
}

impl Secret {
    pub fn new(
        name: String,
        annotations: &Labels,
        data: impl IntoIterator<Item = (String, Vec<u8>)>,
    ) -> Self {
        let annotation = |name: &str| {
            let value = annotations.get(name)?.trim();
            (!value.is_empty()).then(|| value.to_owned())
        };
        // Make the keys printable, since they are quoted in messages and may not come from an API
        // server.
        let entry = |(key, value): (String, Vec<u8>)| (excerpt(&key, 253), value.into());
        Self {
            name,
            overrides: Overrides {
                key: annotation(names::KEY),
                context: annotation(names::CONTEXT),
                server: annotation(names::SERVER),
                tls_server_name: annotation(names::TLS_SERVER_NAME),
            },
            registration: None,
            data: data.into_iter().map(entry).collect(),
        }
    }

    /// Notes how to renew the Secret's token, if its type shows that `fleetgate register` made it.
    pub fn typed(self, kind: &str, name: &SecretRef, version: &str, annotations: &Labels) -> Self {
        let registration = || {
            let account = annotations.get(names::SERVICE_ACCOUNT)?;
            let seconds: u32 = annotations.get(names::TOKEN_SECONDS)?.parse().ok()?;
            Some(Registration {
                namespace: name.namespace.clone(),
                name: name.name.clone(),
                version: version.into(),
                account: SecretRef::new(Registration::ACCOUNT_NAMESPACE, account)?.name,
                lifetime: Duration::from_secs(seconds.into()),
            })
        };
        Self { registration: (kind == names::REGISTERED_TYPE).then(registration).flatten(), ..self }
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.data.get(key).map(ExposeSecret::expose_secret)
    }

    pub fn has(&self, key: &str) -> bool {
        self.data.contains_key(key)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        self.data.keys().map(String::as_str)
    }

    /// The keys, for a message.
    pub fn key_list(&self) -> String {
        const SHOWN: usize = 10;
        let shown = self.keys().take(SHOWN).collect::<Vec<_>>().join(", ");
        match self.keys().len() {
            0 => "none".into(),
            1..=SHOWN => shown,
            count => format!("{shown} and {} more", count - SHOWN),
        }
    }
}

/// In a Secret, a file name means a sibling key. Any other path could name the proxy's own token.
impl FileReader for Secret {
    fn read(&self, reference: &str) -> Result<Vec<u8>, FileError> {
        match reference.trim_start_matches("./") {
            key if key.contains(['/', '\\']) || key == ".." => Err(FileError::Outside),
            key => self.get(key).map(Into::into).ok_or(FileError::NoSuchKey),
        }
    }
}

impl Overrides {
    /// Fills the gaps from `defaults`.
    pub fn or(&self, defaults: &Self) -> Self {
        let pick = |own: &Option<String>, default| own.as_ref().or(default).cloned();
        Self {
            key: pick(&self.key, defaults.key.as_ref()),
            context: pick(&self.context, defaults.context.as_ref()),
            server: pick(&self.server, defaults.server.as_ref()),
            tls_server_name: pick(&self.tls_server_name, defaults.tls_server_name.as_ref()),
        }
    }
}
