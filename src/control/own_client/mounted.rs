//! A client for a server inside the pod's own cluster, whose CA and token are mounted files.

use std::path::{Path, PathBuf};

use super::{ClientError, OwnContext, endpoint_of};
use crate::cluster::kubeconfig::{MAX_OWN_SIZE, Profile};
use crate::net::upstream::{Connector, DialTimeout, Endpoint};
use crate::util::text::{self, BadFile};

pub struct Mounted {
    pub server: String,
    /// `None` stands for the system's roots.
    pub ca_file: Option<PathBuf>,
    pub token_file: PathBuf,
    pub namespace: String,
}

impl Mounted {
    /// The kubelet replaces the CA file as well as the token, so that is read again for each dial.
    pub async fn connect(
        self,
        timeout: DialTimeout,
    ) -> Result<(OwnContext, kube::Client), ClientError> {
        let Self { server, ca_file, token_file, namespace } = self;
        let token = text::read_token(&token_file, MAX_OWN_SIZE)?;
        let profile = Profile {
            server: server.clone(),
            ca: ca_file.as_deref().map(read).transpose()?,
            token: Some(token.into()),
            token_file: Some(token_file.to_string_lossy().into()),
            ..Profile::default()
        };
        let current = move || {
            let ca = ca_file.as_deref().map(read).transpose()?;
            let profile = Profile { server: server.clone(), ca, ..Profile::default() };
            // The server is inside the pod's cluster, whatever proxy leads outside.
            endpoint_of(&profile, false).map(Endpoint::without_proxy_advice)
        };
        let endpoint = current()?;
        let context = OwnContext { profile, namespace };
        let connector = Connector::changing(move || Ok(current()?), timeout);
        let client = context.client_with(connector, endpoint).await?;
        Ok((context, client))
    }
}

fn read(path: &Path) -> Result<Vec<u8>, BadFile> {
    text::read_named(path, MAX_OWN_SIZE)
}
