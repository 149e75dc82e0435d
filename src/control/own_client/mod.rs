//! kube's client, on the reader, verifier and dialler that serve Secrets.
//!
//! It is for a kubeconfig that the operator or the user vouches for, so files are followed and
//! plugins are run.

mod management;
mod sign_in;

use std::sync::Arc;

use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::middleware::BaseUriLayer;
use kube::client::{Body, ConfigExt};
use secrecy::ExposeSecret;
use tokio::sync::Mutex;
use tower::{BoxError, ServiceBuilder, service_fn};

pub use management::{Error, check_management, connect_management};

use crate::cluster::credential::Impersonation;
use crate::cluster::kubeconfig::{CredentialRequest, Disk, Kubeconfig, MAX_OWN_SIZE, Profile};
use crate::net::tls::Trust;
use crate::net::upstream::{Connector, Endpoint, EndpointParts, Timeout};
use crate::util::text::excerpt;
use sign_in::{Proof, SignIn};

/// One context of a kubeconfig.
pub struct Context {
    pub profile: Profile,
    pub namespace: String,
}

/// The service under kube's client.
struct Transport {
    sign_in: SignIn,
    endpoint: Endpoint,
    timeout: Timeout,
    acts_as: Option<Impersonation>,
    session: Mutex<Session>,
}

/// The credential in use, and the connections that were made with it.
struct Session {
    proof: Option<Proof>,
    client: Client<Connector, Body>,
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
        self.client_with(Connector::new(endpoint.clone(), timeout), endpoint, timeout).await
    }

    async fn client_with(
        &self,
        connector: Connector,
        endpoint: Endpoint,
        timeout: Timeout,
    ) -> Result<kube::Client, String> {
        let url =
            endpoint.server.to_string().parse().map_err(|_| "its server is not a valid URL")?;
        let acts_as = self.profile.act_as.as_ref().map(|identity| {
            Impersonation::of(identity).ok_or("a name under `as` holds a control character")
        });
        let transport = Arc::new(Transport {
            sign_in: SignIn::of(&self.profile),
            endpoint,
            timeout,
            acts_as: acts_as.transpose()?,
            session: Mutex::new(Session { proof: None, client: pooled(connector) }),
        });
        transport.prepare(&mut Request::new(())).await?;
        let service = ServiceBuilder::new()
            .layer(BaseUriLayer::new(url))
            .option_layer(self.provider_layer()?)
            .service(service_fn(move |request| transport.clone().send(request)));
        Ok(kube::Client::new(service, &self.namespace))
    }

    /// kube has the code for the `auth-provider`s that Kubernetes has retired.
    fn provider_layer(&self) -> Result<Option<kube::client::middleware::AuthLayer>, &'static str> {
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

impl Transport {
    async fn send(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, BoxError> {
        let reply = self.prepare(&mut request).await?.request(request).await?;
        // As in client-go, a 401 makes the next call get a new credential.
        if reply.status() == StatusCode::UNAUTHORIZED {
            self.session.lock().await.proof = None;
        }
        Ok(reply)
    }

    /// Adds the credential to a request, and returns the client to send it with.
    async fn prepare<B>(
        &self,
        request: &mut Request<B>,
    ) -> Result<Client<Connector, Body>, String> {
        let mut session = self.session.lock().await;
        let proof = match session.proof.take().filter(Proof::is_fresh) {
            Some(proof) => proof,
            None => {
                let proof = self.sign_in.proof().await?;
                if let Some(pair) = &proof.certificate {
                    session.client =
                        pooled(Connector::new(self.endpoint.with_certificate(pair), self.timeout));
                }
                proof
            }
        };
        let headers = request.headers_mut();
        headers
            .extend(proof.authorization.clone().map(|value| (http::header::AUTHORIZATION, value)));
        for (name, value) in self.acts_as.iter().flat_map(Impersonation::headers) {
            headers.append(name, value.clone());
        }
        session.proof = Some(proof);
        Ok(session.client.clone())
    }
}

fn pooled(connector: Connector) -> Client<Connector, Body> {
    Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector)
}
