//! Reading a kubeconfig that nobody vouches for.
//!
//! This runs no command, and references go through [`FileReader`]. No error quotes the
//! input, not even a name, since people paste tokens into the wrong field.

mod document;
mod own;
mod profile;
mod request;

use serde_json::Value;

use document::{ClusterEntry, ContextEntry, KubeconfigDocument, NamedEntry, UserEntry};
pub use own::{Disk, MAX_OWN_SIZE};
pub use profile::{KeyPairError, Profile, decode_base64, present};
pub use request::{AKS_SERVER_ID, Cloud, CredentialRequest, ExecConfig};

use crate::model::Identity;
use crate::util::text::{self, yaml};

/// The extension of a cluster that client-go passes to its plugin.
const EXEC_EXTENSION: &str = "client.authentication.k8s.io/exec";

/// Follows a kubeconfig's file references.
pub trait FileReader {
    fn read(&self, reference: &str) -> Result<Vec<u8>, FileError>;
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FileError {
    #[error("names a path outside the Secret; inline the data or name a key of the same Secret")]
    Outside,
    #[error("names a key that the Secret does not have")]
    NoSuchKey,
    #[error("names a file that cannot be read: {0}")]
    Unreadable(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is empty")]
    Empty,
    #[error("it is not a kubeconfig")]
    NotKubeconfig,
    #[error("it is a kubeconfig that was base64-encoded once too often; store it decoded")]
    EncodedTwice,
    #[error(transparent)]
    NotText(#[from] text::NotText),
    #[error("{0}")]
    Malformed(yaml::Malformed),
    #[error("it has {0} contexts and no current-context; set one, or name one with `context`")]
    NoContextChosen(usize),
    #[error("{by} names a {what} that the kubeconfig does not define")]
    Undefined { by: &'static str, what: &'static str },
    #[error("it defines the chosen {0} twice")]
    Duplicate(&'static str),
    #[error("{0}-data is not base64")]
    NotBase64(&'static str),
    #[error("{0} {1}")]
    File(&'static str, FileError),
    #[error("as-uid, as-groups and as-user-extra need `as`")]
    ActsAsNobody,
    #[error("its secrets were left out; print it with `kubectl config view --raw`")]
    Redacted,
}

pub struct Kubeconfig(KubeconfigDocument);

impl Kubeconfig {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let document = first_document(&text::decode(bytes)?)?;
        if document.clusters.is_empty() { Err(Error::NotKubeconfig) } else { Ok(Self(document)) }
    }

    pub fn current_context(&self) -> Option<&str> {
        present(&self.0.current_context)
    }

    /// Each context's name and default namespace.
    pub fn contexts(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.0.contexts.iter().filter_map(|entry| {
            Some((present(&entry.name)?, present(&entry.value.as_ref()?.namespace)))
        })
    }

    /// The server of a context, which is known even when its credential cannot be read.
    pub fn server(&self, context: Option<&str>) -> Option<&str> {
        present(&self.cluster(self.context(context).ok()?).ok()??.server)
    }

    /// Reads the given context, or else the current one.
    pub fn profile(&self, context: Option<&str>, files: &dyn FileReader) -> Result<Profile, Error> {
        let context = self.context(context)?;
        let (no_cluster, no_user) = (ClusterEntry::default(), UserEntry::default());
        let cluster = self.cluster(context)?.unwrap_or(&no_cluster);
        let user = self.user(context)?.unwrap_or(&no_user);
        let inline = [
            &cluster.certificate_authority_data,
            &user.client_key_data,
            &user.token,
            &user.password,
        ];
        let is_redacted = |field| matches!(present(field), Some("REDACTED" | "DATA+OMITTED"));
        if inline.into_iter().any(is_redacted) {
            return Err(Error::Redacted);
        }
        let pem = |field, data, file| match (present(data), present(file)) {
            (Some(data), _) => decode_base64(data).map(Some).ok_or(Error::NotBase64(field)),
            (None, Some(file)) => files.read(file).map(Some).map_err(|e| Error::File(field, e)),
            (None, None) => Ok(None),
        };
        let certificate =
            pem("client-certificate", &user.client_certificate_data, &user.client_certificate)?;
        // As in client-go, a key with no certificate is not read.
        let key = match certificate {
            Some(_) => pem("client-key", &user.client_key_data, &user.client_key)?,
            None => None,
        };
        Ok(Profile {
            server: present(&cluster.server).unwrap_or_default().into(),
            tls_server_name: present(&cluster.tls_server_name).map(Into::into),
            proxy_url: present(&cluster.proxy_url).map(Into::into),
            insecure: cluster.insecure_skip_tls_verify.unwrap_or(false),
            ca: pem(
                "certificate-authority",
                &cluster.certificate_authority_data,
                &cluster.certificate_authority,
            )?,
            certificate,
            key: key.map(Into::into),
            token: token(user, files)?.map(Into::into),
            token_file: present(&user.token_file).map(Into::into),
            username: present(&user.username).map(Into::into),
            password: user.password.as_deref().map(Into::into),
            act_as: act_as(user)?,
            credential_request: credential_request(cluster, user),
        })
    }

    /// The chosen context, or `None` if the file has no contexts and only one cluster and one user.
    fn context(&self, chosen: Option<&str>) -> Result<Option<&ContextEntry>, Error> {
        static EMPTY: ContextEntry = ContextEntry { cluster: None, user: None, namespace: None };
        let document = &self.0;
        let contexts = &document.contexts[..];
        let is_plain = document.clusters.len() == 1 && document.users.len() == 1;
        let context = match (chosen, present(&document.current_context), contexts) {
            (Some(name), ..) => find(contexts, name, "the context setting", "context")?,
            (None, Some(name), _) => find(contexts, name, "current-context", "context")?,
            (None, None, [only]) => only.value.as_ref(),
            (None, None, []) if is_plain => return Ok(None),
            (None, None, _) => return Err(Error::NoContextChosen(contexts.len())),
        };
        Ok(Some(context.unwrap_or(&EMPTY)))
    }

    fn cluster(&self, context: Option<&ContextEntry>) -> Result<Option<&ClusterEntry>, Error> {
        let clusters = &self.0.clusters[..];
        match context.map(|context| present(&context.cluster).unwrap_or("")) {
            Some(name) => find(clusters, name, "the context", "cluster"),
            None => Ok(clusters.first().and_then(|only| only.value.as_ref())),
        }
    }

    fn user(&self, context: Option<&ContextEntry>) -> Result<Option<&UserEntry>, Error> {
        let users = &self.0.users[..];
        match context.map(|context| present(&context.user)) {
            Some(Some(name)) => find(users, name, "the context", "user"),
            Some(None) => Ok(None),
            None => Ok(users.first().and_then(|only| only.value.as_ref())),
        }
    }
}

fn first_document(text: &str) -> Result<KubeconfigDocument, Error> {
    match yaml::first_document::<KubeconfigDocument>(text) {
        Ok(Some(document)) if document.is_config() => Ok(document),
        Ok(Some(_)) => Err(Error::NotKubeconfig),
        Ok(None) => Err(Error::Empty),
        Err(malformed) if resembles_kubeconfig(text) => Err(Error::Malformed(malformed)),
        Err(_) if is_encoded_kubeconfig(text) => Err(Error::EncodedTwice),
        // With a zero byte in it, the text is not in the encoding that it was read in.
        Err(malformed) if malformed.is_certain() || text.contains('\0') => {
            Err(Error::Malformed(malformed))
        }
        Err(_) => Err(Error::NotKubeconfig),
    }
}

fn find<'a, T>(
    entries: &'a [NamedEntry<T>],
    name: &str,
    by: &'static str,
    what: &'static str,
) -> Result<Option<&'a T>, Error> {
    let named = |entry: &&NamedEntry<T>| present(&entry.name).unwrap_or("") == name;
    let mut found = entries.iter().filter(named);
    match (found.next(), found.next()) {
        (Some(entry), None) => Ok(entry.value.as_ref()),
        (Some(_), Some(_)) => Err(Error::Duplicate(what)),
        (None, _) => Err(Error::Undefined { by, what }),
    }
}

/// The user's token. `tokenFile` comes first, and `token` is used while that file is missing.
fn token(user: &UserEntry, files: &dyn FileReader) -> Result<Option<String>, Error> {
    let inline = present(&user.token).map(String::from);
    let Some(file) = present(&user.token_file) else { return Ok(inline) };
    match files.read(file) {
        Ok(bytes) => {
            let unreadable = |e: text::NotText| FileError::Unreadable(e.to_string());
            let text = text::decode(&bytes).map_err(|e| Error::File("tokenFile", unreadable(e)))?;
            Ok(present(&Some(text.into())).map(String::from).or(inline))
        }
        Err(FileError::NoSuchKey | FileError::Unreadable(_)) if inline.is_some() => Ok(inline),
        Err(error) => Err(Error::File("tokenFile", error)),
    }
}

fn credential_request(cluster: &ClusterEntry, user: &UserEntry) -> Option<CredentialRequest> {
    let Some(exec) = &user.exec else {
        return user.auth_provider.clone().map(CredentialRequest::AuthProvider);
    };
    let extensions = cluster.extensions.iter().filter_map(Value::as_array).flatten();
    let mut for_plugins = extensions.filter(|entry| entry["name"] == EXEC_EXTENSION);
    let cluster_config = for_plugins.next().map(|entry| entry["extension"].clone());
    Some(CredentialRequest::Exec(ExecConfig { cluster_config, ..ExecConfig::read(exec) }))
}

fn act_as(user: &UserEntry) -> Result<Option<Identity>, Error> {
    let identity = Identity {
        user: present(&user.as_user).unwrap_or_default().into(),
        uid: present(&user.as_uid).unwrap_or_default().into(),
        groups: user.as_groups.clone().unwrap_or_default(),
        extra: user.as_user_extra.clone().unwrap_or_default(),
    };
    match identity {
        identity if identity == Identity::default() => Ok(None),
        identity if identity.user.is_empty() => Err(Error::ActsAsNobody),
        identity => Ok(Some(identity)),
    }
}

fn resembles_kubeconfig(text: &str) -> bool {
    ["clusters:", "clusters\"", "apiVersion:", "apiVersion\""].iter().any(|key| text.contains(key))
}

fn is_encoded_kubeconfig(text: &str) -> bool {
    decode_base64(text)
        .is_some_and(|bytes| text::decode(&bytes).is_ok_and(|t| resembles_kubeconfig(&t)))
}
