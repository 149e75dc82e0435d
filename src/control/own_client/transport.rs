//! The service under kube's client, which adds the credential and keeps the connections.

use std::sync::Arc;
use std::time::Duration;

use http::header::{AUTHORIZATION, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use jiff::Timestamp;
use kube::client::Body;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::timeout;
use tower::BoxError;

use super::ClientError;
use super::sign_in::SignIn;
use crate::cluster::credential::{Impersonation, Minted};
use crate::net::upstream::{Connector, DialTimeout, Endpoint};

/// A plugin may wait for its user to sign in.
const LONGEST_SIGN_IN: Duration = Duration::from_mins(10);

pub struct Transport {
    sign_in: SignIn,
    acts_as: Option<Impersonation>,
    /// The endpoint without the certificate that a plugin may give.
    endpoint: Endpoint,
    connect_timeout: DialTimeout,
    session: Arc<Mutex<SignedIn>>,
}

/// The credential in use, and the connections that were made with it.
struct SignedIn {
    proof: Option<Minted>,
    client: Client<Connector, Body>,
}

impl Transport {
    /// Signs in at once, so that a fault shows before the first call.
    pub async fn start(
        sign_in: SignIn,
        acts_as: Option<Impersonation>,
        connector: Connector,
        endpoint: Endpoint,
    ) -> Result<Arc<Self>, ClientError> {
        let connect_timeout = connector.timeout;
        let session = Arc::new(Mutex::new(SignedIn { proof: None, client: pooled(connector) }));
        let this = Arc::new(Self { sign_in, acts_as, endpoint, connect_timeout, session });
        this.current().await?;
        Ok(this)
    }

    pub async fn send(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, BoxError> {
        let (authorization, client) = self.current().await?;
        let headers = request.headers_mut();
        headers.extend(authorization.map(|value| (AUTHORIZATION, value)));
        headers
            .extend(self.endpoint.proxy_authorization().map(|value| (PROXY_AUTHORIZATION, value)));
        for (name, value) in self.acts_as.iter().flat_map(Impersonation::headers) {
            headers.append(name, value.clone());
        }
        let reply = client.request(request).await?;
        // As in client-go, a 401 makes the next call get a new credential.
        if reply.status() == StatusCode::UNAUTHORIZED {
            self.session.lock().await.proof = None;
        }
        Ok(reply)
    }

    async fn current(
        self: &Arc<Self>,
    ) -> Result<(Option<HeaderValue>, Client<Connector, Body>), ClientError> {
        let mut session = self.session.clone().lock_owned().await;
        let is_fresh = |proof: &Minted| proof.expires_at.is_none_or(|at| Timestamp::now() < at);
        if !session.proof.as_ref().is_some_and(is_fresh) {
            // A task of its own lets a slow plugin finish, although the call that needed it gives up.
            let renewal = tokio::spawn(self.clone().renew(session)).await;
            session =
                renewal.map_err(|_| ClientError::Plugin("signing in was cancelled".into()))??;
        }
        let authorization = session.proof.as_ref().and_then(|proof| proof.authorization.clone());
        Ok((authorization, session.client.clone()))
    }

    async fn renew(
        self: Arc<Self>,
        mut session: OwnedMutexGuard<SignedIn>,
    ) -> Result<OwnedMutexGuard<SignedIn>, ClientError> {
        let late = |_| ClientError::Plugin("the plugin gave no answer within ten minutes".into());
        let proof = timeout(LONGEST_SIGN_IN, self.sign_in.proof()).await.map_err(late)??;
        if let Some(pair) = &proof.certificate {
            session.client =
                pooled(Connector::new(self.endpoint.with_certificate(pair), self.connect_timeout));
        }
        session.proof = Some(proof);
        Ok(session)
    }
}

fn pooled(connector: Connector) -> Client<Connector, Body> {
    Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector)
}
