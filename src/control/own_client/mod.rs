//! kube's client, on the reader, verifier and dialler that serve Secrets.
//!
//! It is for a kubeconfig that the operator or the user vouches for, so files are followed and
//! plugins are run.

mod management;
mod mounted;
mod sign_in;
mod transport;

use kube::client::ConfigExt;
use kube::client::middleware::{AuthLayer, BaseUriLayer};
use secrecy::ExposeSecret;
use tower::{ServiceBuilder, service_fn};

pub use management::{Error, check_management, connect_management};
pub use mounted::Mounted;

use crate::cluster::credential::{self, Impersonation};
use crate::cluster::kubeconfig::{
    self, CredentialRequest, Disk, Kubeconfig, MAX_OWN_SIZE, Profile,
};
use crate::net::tls::Trust;
use crate::net::upstream::{Connector, DialTimeout, Endpoint, EndpointError, EndpointParts};
use crate::util::text::{BadFile, excerpt};
use sign_in::SignIn;
use transport::Transport;

/// Why no client can be made from a kubeconfig. No message holds a credential.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("it has no context \"{0}\"")]
    NoContext(String),
    #[error("context \"{0}\": {1}")]
    Context(String, kubeconfig::Error),
    #[error(transparent)]
    File(#[from] BadFile),
    #[error(transparent)]
    Endpoint(#[from] EndpointError),
    #[error(transparent)]
    KeyPair(#[from] kubeconfig::KeyPairError),
    #[error(transparent)]
    Credential(#[from] credential::Error),
    #[error("its server is not a valid URL")]
    Server,
    #[error("{0}")]
    Plugin(String),
    /// kube's own errors may quote a command's output.
    #[error("its auth-provider gives no credential; see whether kubectl gets one")]
    AuthProvider,
}

/// One context of a kubeconfig.
pub struct OwnContext {
    pub profile: Profile,
    pub namespace: String,
}

impl OwnContext {
    pub fn read(kubeconfig: &Kubeconfig, name: &str) -> Result<Self, ClientError> {
        let quoted = excerpt(name, 253);
        let found = kubeconfig.contexts().find(|(known, _)| *known == name);
        let (_, namespace) = found.ok_or_else(|| ClientError::NoContext(quoted.clone()))?;
        let profile = kubeconfig.profile(Some(name), &Disk::new(MAX_OWN_SIZE));
        let profile = profile.map_err(|error| ClientError::Context(quoted, error))?;
        Ok(Self { profile, namespace: namespace.unwrap_or("default").into() })
    }

    /// Makes a client, and runs any plugin, so that no call's deadline passes while a user signs in.
    pub async fn client(&self, timeout: DialTimeout) -> Result<kube::Client, ClientError> {
        let endpoint = endpoint_of(&self.profile, true)?;
        self.client_with(Connector::new(endpoint.clone(), timeout), endpoint).await
    }

    async fn client_with(
        &self,
        connector: Connector,
        endpoint: Endpoint,
    ) -> Result<kube::Client, ClientError> {
        let url = endpoint.server.to_string().parse().map_err(|_| ClientError::Server)?;
        let impersonate = |identity| Impersonation::of(identity).ok_or(credential::Error::ActAs);
        let acts_as = self.profile.act_as.as_ref().map(impersonate);
        let sign_in = SignIn::of(&self.profile)?;
        let transport =
            Transport::start(sign_in, acts_as.transpose()?, connector, endpoint).await?;
        let service = ServiceBuilder::new()
            .layer(BaseUriLayer::new(url))
            .option_layer(self.provider_layer()?)
            .service(service_fn(move |request| transport.clone().send(request)));
        Ok(kube::Client::new(service, &self.namespace))
    }

    /// kube has the code for the `auth-provider`s that Kubernetes has retired.
    fn provider_layer(&self) -> Result<Option<AuthLayer>, ClientError> {
        let Some(CredentialRequest::AuthProvider(provider)) = &self.profile.credential_request
        else {
            return Ok(None);
        };
        let mut config = kube::Config::new(http::Uri::default());
        config.auth_info.auth_provider =
            serde_json::from_value(provider.clone()).map_err(|_| ClientError::AuthProvider)?;
        config.auth_layer().map_err(|_| ClientError::AuthProvider)
    }
}

fn endpoint_of(profile: &Profile, follows_environment: bool) -> Result<Endpoint, ClientError> {
    let trust = match &profile.ca {
        _ if profile.insecure => Trust::Anything,
        Some(pem) => Trust::Bundle(pem),
        None => Trust::System,
    };
    Ok(Endpoint::own(&EndpointParts {
        server: &profile.server,
        tls_server_name: profile.tls_server_name.as_deref(),
        proxy_url: profile.proxy_url.as_ref().map(ExposeSecret::expose_secret),
        follows_environment,
        trust,
        certificate: profile.key_pair()?.as_ref(),
    })?)
}
