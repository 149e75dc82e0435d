//! One attempt to obtain a credential, of whatever kind.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::http::Http;
use super::{aws, azure, exec, gcp, registered};
use crate::cluster::credential::{Mint, Minted};
use crate::cluster::spec::Candidate;
use crate::config::{Credentials, Upstream};
use crate::net::management::Management;
use crate::net::upstream::DialTimeout;
use crate::util::text;

/// Calls for tokens that are in flight at once.
const MAX_CALLS: usize = 64;

pub struct Minter {
    pub(super) renew_within: Duration,
    timeout: Duration,
    http: Http,
    aws: aws::Sessions,
    plugins: Semaphore,
    calls: Semaphore,
    upstream: Arc<Upstream>,
    management: Option<Management>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MintReason {
    Due,
    /// A cluster answered 401, so any cached session behind the last credential may be bad too.
    Rejected,
    /// `check` is testing the mint, and will not use or store the result.
    Trial,
}

/// Why an attempt failed. The message holds no credential.
#[derive(Clone)]
pub struct MintFailure {
    pub why: String,
    pub retry_after: Duration,
}

impl Minter {
    pub fn new(settings: &Credentials, upstream: Upstream, management: Option<Management>) -> Self {
        Self {
            renew_within: settings.renew_within.get(),
            timeout: settings.timeout.get(),
            http: Http {
                max_size: settings.max_output_size.get(),
                follows_environment: upstream.proxy_from_environment,
                // Half is left for the answer, and a dial that hangs can then say why.
                connect_timeout: DialTimeout {
                    duration: settings.timeout.get() / 2,
                    name: "half of credentials.timeout",
                },
            },
            aws: aws::Sessions::new(),
            plugins: Semaphore::new(settings.max_concurrent_plugins.get().into()),
            calls: Semaphore::new(MAX_CALLS),
            upstream: Arc::new(upstream),
            management,
        }
    }

    pub(super) async fn mint(
        &self,
        mint: &Mint,
        candidate: &Candidate,
        reason: MintReason,
    ) -> Result<Minted, MintFailure> {
        // A registered cluster takes no turn, since it is a tenant's and may be slow on purpose.
        let _turn = match mint {
            Mint::Exec(_) => self.plugins.acquire().await.ok(),
            Mint::Registered(_) => None,
            _ => self.calls.acquire().await.ok(),
        };
        let attempt = async {
            match mint {
                Mint::Eks(eks) => self.aws.token(&self.http, eks, reason).await,
                Mint::Aks(identity) => azure::token(&self.http, identity).await,
                Mint::Gke => gcp::token(&self.http).await,
                Mint::Exec(plugin) => exec::run(plugin, self.http.max_size).await,
                Mint::Registered(registration) => {
                    let management =
                        self.management.as_ref().filter(|_| reason != MintReason::Trial);
                    registered::renew(registration, candidate, &self.upstream, management).await
                }
            }
        };
        let late = |_| format!("no answer within credentials.timeout of {:?}", self.timeout);
        let minted = Box::pin(timeout(self.timeout, attempt)).await.map_err(late)??;
        match minted.expires_at.is_some_and(|at| at <= Timestamp::now()) {
            true => Err("the new credential has expired already; check the clocks".into()),
            false => Ok(minted),
        }
    }
}

impl<T: Into<String>> From<T> for MintFailure {
    fn from(why: T) -> Self {
        Self { why: why.into(), retry_after: Duration::ZERO }
    }
}

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn required(name: &str) -> Result<String, MintFailure> {
    variable(name).ok_or_else(|| format!("{name} is not set in fleetgate's environment").into())
}

/// Reads an identity token. It is never cached, since the kubelet replaces it.
pub fn identity_file(path: &str) -> Result<String, MintFailure> {
    let bytes = text::read_file(path.as_ref(), 1 << 20);
    let bytes = bytes.map_err(|error| format!("cannot read {path}: {error}"))?;
    Ok(text::decode(&bytes).map_err(|error| format!("{path}: {error}"))?.trim().into())
}

pub fn bearer(token: Option<&str>, expires_at: Option<Timestamp>) -> Result<Minted, MintFailure> {
    Minted::new(token, None, expires_at).map_err(|_| "the answer has no usable token".into())
}
