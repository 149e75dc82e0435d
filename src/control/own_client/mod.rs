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

use crate::cluster::credential::Impersonation;
use crate::cluster::kubeconfig::{CredentialRequest, Disk, Kubeconfig, MAX_OWN_SIZE, Profile};
use crate::net::tls::Trust;
use crate::net::upstream::{Connector, Endpoint, EndpointParts, Timeout};
use crate::util::text::excerpt;
use sign_in::SignIn;
use transport::Transport;

/// One context of a kubeconfig.
pub struct Context {
    pub profile: Profile,
    pub namespace: String,
}

impl Context {
    pub fn read(kubeconfig: &Kubeconfig, name: &str) -> Result<Self, String> {
        let quoted = excerpt(name, 253);
        let found = kubeconfig.contexts().find(|(known, _)| *known == name);
        let (_, namespace) = found.ok_or_else(|| format!("it has no context \"{quoted}\""))?;
        let profile = kubeconfig.profile(Some(name), &Disk::new(MAX_OWN_SIZE));
        let profile = profile.map_err(|error| format!("context \"{quoted}\": {error}"))?;
        Ok(Self { profile, namespace: namespace.unwrap_or("default").into() })
    }

    pub fn endpoint(&self) -> Result<Endpoint, String> {
        let profile = &self.profile;
        let trust = match &profile.ca {
            _ if profile.insecure => Trust::Anything,
            Some(pem) => Trust::Bundle(pem),
            None => Trust::System,
        };
        let endpoint = Endpoint::own(&EndpointParts {
            server: &profile.server,
            tls_server_name: profile.tls_server_name.as_deref(),
            proxy_url: profile.proxy_url.as_ref().map(ExposeSecret::expose_secret),
            follows_environment: true,
            trust,
            certificate: profile.key_pair()?.as_ref(),
        });
        endpoint.map_err(|error| error.to_string())
    }

    /// Makes a client, and runs any plugin, so that no call's deadline passes while a user signs in.
    pub async fn client(&self, timeout: Timeout) -> Result<kube::Client, String> {
        let endpoint = self.endpoint()?;
        self.client_with(Connector::new(endpoint.clone(), timeout), endpoint).await
    }

    async fn client_with(
        &self,
        connector: Connector,
        endpoint: Endpoint,
    ) -> Result<kube::Client, String> {
        let url =
            endpoint.server.to_string().parse().map_err(|_| "its server is not a valid URL")?;
        let acts_as = self.profile.act_as.as_ref().map(|identity| {
            Impersonation::of(identity).ok_or("a name under `as` holds a control character")
        });
        let sign_in = SignIn::of(&self.profile);
        let transport =
            Transport::start(sign_in, acts_as.transpose()?, connector, endpoint).await?;
        let service = ServiceBuilder::new()
            .layer(BaseUriLayer::new(url))
            .option_layer(self.provider_layer()?)
            .service(service_fn(move |request| transport.clone().send(request)));
        Ok(kube::Client::new(service, &self.namespace))
    }

    /// kube has the code for the `auth-provider`s that Kubernetes has retired.
    fn provider_layer(&self) -> Result<Option<AuthLayer>, &'static str> {
        const FAILED: &str = "its auth-provider gives no credential; see whether kubectl gets one";
        let Some(CredentialRequest::AuthProvider(provider)) = &self.profile.credential_request
        else {
            return Ok(None);
        };
        let mut config = kube::Config::new(http::Uri::default());
        config.auth_info.auth_provider =
            serde_json::from_value(provider.clone()).map_err(|_| FAILED)?;
        // kube's errors may quote a command's output.
        config.auth_layer().map_err(|_| FAILED)
    }
}
