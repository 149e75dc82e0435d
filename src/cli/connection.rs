//! Reaching a running proxy, with kubectl's flags or a kubeconfig context that points at it.

use std::collections::HashMap;
use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use http::header::ACCEPT;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::timeout;

use super::Fallible;
use crate::cluster::kubeconfig::{Disk, Kubeconfig, MAX_OWN_SIZE, Profile};
use crate::config::Grace;
use crate::control::own_client::OwnContext;
use crate::model::{ClusterId, InvalidValue, names};
use crate::net::request::DialError;
use crate::net::tls::{self, Rejection};
use crate::net::upstream::{DialTimeout, Server};
use crate::util::text::{self, excerpt};

pub const CONNECT_TIMEOUT: DialTimeout =
    DialTimeout { duration: Duration::from_secs(10), name: "10 seconds" };
const MAX_REPLY: usize = 256 << 20;

#[derive(Args, Default)]
#[command(next_help_heading = "Reaching the proxy")]
pub struct ConnectionFlags {
    /// The proxy's URL. The default is that of a kubeconfig context which points at it.
    #[arg(long, short, value_name = "URL")]
    pub server: Option<String>,
    /// The CA of the proxy's certificate.
    #[arg(long, value_name = "FILE")]
    certificate_authority: Option<PathBuf>,
    /// The name that the proxy's certificate has, if it is not the URL's.
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// A bearer token.
    #[arg(long, env = "FLEETGATE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    #[arg(long, value_name = "FILE", requires = "client_key")]
    client_certificate: Option<PathBuf>,
    #[arg(long, value_name = "FILE", requires = "client_certificate")]
    client_key: Option<PathBuf>,
    /// The default is $KUBECONFIG, or else ~/.kube/config.
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The default is the current one. With --server, none is read unless one is named.
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// How long to wait for the proxy, and for each cluster, such as 5s. Zero sets no limit here, but
    /// the proxy never gives a cluster longer than its own timeouts.query.
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub request_timeout: Option<Duration>,
}

pub struct Client {
    kube: kube::Client,
    url: String,
    /// The context's namespace, or else `default`.
    pub namespace: String,
    /// The kubeconfig's contexts that point at a cluster of this proxy, each with that cluster.
    pub contexts: HashMap<String, ClusterId>,
    pub timeout: Option<Duration>,
}

impl ConnectionFlags {
    pub fn to_admin(url: &str) -> Self {
        let scheme = if url.contains("://") { "" } else { "http://" };
        Self { server: Some(format!("{scheme}{url}")), ..Self::default() }
    }

    /// Where the proxy is, and how to trust it.
    pub fn server_settings(&self) -> Fallible<Profile> {
        Ok(self.settings(false)?.profile)
    }

    /// The client settings, with the proxy's own URL even if the context names one of its clusters.
    fn settings(&self, signs_in: bool) -> Fallible<OwnContext> {
        let has_own_credential = self.token.is_some() || self.client_certificate.is_some();
        let OwnContext { mut profile, namespace } =
            self.chosen_context(signs_in && !has_own_credential)?;
        if self.token.is_some() && !self.is_surely_a_proxy()? {
            return Err("the current context may not be fleetgate, so it gets no token; give --server or --context".into());
        }
        let url = self.server.as_ref().unwrap_or(&profile.server);
        let url = url.split("/clusters/").next().unwrap_or_default();
        profile.server = Server::parse_own(url)
            .map_err(|why| format!("cannot use the proxy's address: {why}"))?
            .to_string();
        profile.tls_server_name = self.tls_server_name.clone().or(profile.tls_server_name);
        let read = |file: &Option<PathBuf>| {
            file.as_ref().map(|file| text::read_named(file, MAX_OWN_SIZE)).transpose()
        };
        profile.ca = read(&self.certificate_authority)?.or(profile.ca);
        // Plain HTTP can only be the admin listener, which needs no credential and gets none.
        if !profile.server.starts_with("https://") {
            profile = profile.without_user();
        } else if signs_in && has_own_credential {
            profile = Profile {
                token: self.token.as_deref().map(|token| token.trim().into()),
                certificate: read(&self.client_certificate)?,
                key: read(&self.client_key)?.map(Into::into),
                ..profile
            };
        }
        Ok(OwnContext { profile, namespace })
    }

    /// Whether the user named the server, or its URL shows it. The current context may be any cluster.
    pub fn is_surely_a_proxy(&self) -> Fallible<bool> {
        if self.server.is_some() || self.context.is_some() {
            return Ok(true);
        }
        let server = self.chosen_context(false)?.profile.server;
        Ok(ClusterId::split_url(&server).is_some())
    }

    /// The file from which the context reads its token.
    pub fn token_file(&self) -> Option<String> {
        self.chosen_context(true).ok()?.profile.token_file
    }

    /// How the context signs in, if that can be written down without a credential.
    pub fn sign_in(&self) -> Fallible<Option<Value>> {
        Ok(self.read_kubeconfig()?.and_then(|all| all.sign_in(self.context.as_deref())))
    }

    /// Signs in with the token in this file, if the flags give a server and no way to sign in.
    pub fn fall_back_on_token(&mut self, file: &str) {
        let has_user = self.kubeconfig.is_some()
            || self.context.is_some()
            || self.client_certificate.is_some();
        if self.server.is_some() && !has_user && self.token.is_none() {
            self.token = std::fs::read_to_string(file).ok();
        }
    }

    /// Whether the flags give a CA, and no server or kubeconfig that it would be for.
    pub fn has_only_an_authority(&self) -> bool {
        let names_a_server =
            self.server.is_some() || self.context.is_some() || self.kubeconfig.is_some();
        self.certificate_authority.is_some() && !names_a_server
    }

    pub async fn client(&self) -> Fallible<Client> {
        let context = self.settings(true)?;
        let kube = context.client(CONNECT_TIMEOUT).await;
        let url = context.profile.server;
        let kube = kube.map_err(|cause| format!("cannot use the settings for {url}: {cause}"))?;
        let contexts = self.contexts_of(&url)?;
        let timeout = self.request_timeout.filter(|timeout| !timeout.is_zero());
        Ok(Client { kube, url, namespace: context.namespace, contexts, timeout })
    }

    fn contexts_of(&self, proxy: &str) -> Fallible<HashMap<String, ClusterId>> {
        let Some(all) = self.read_kubeconfig()? else { return Ok(HashMap::new()) };
        let cluster_of = |(name, _): (&str, _)| {
            let (url, id) = ClusterId::split_url(all.server(Some(name))?)?;
            (Server::parse_own(url).ok()?.to_string() == proxy).then(|| (name.to_owned(), id))
        };
        Ok(all.contexts().filter_map(cluster_of).collect())
    }

    /// `--server` alone gets no credential from the current context, since that credential is for
    /// another server.
    fn read_kubeconfig(&self) -> Fallible<Option<Kubeconfig>> {
        if self.server.is_some() && self.kubeconfig.is_none() && self.context.is_none() {
            return Ok(None);
        }
        load_kubeconfig(self.kubeconfig.clone()).map(Some)
    }

    fn chosen_context(&self, needs_user: bool) -> Fallible<OwnContext> {
        let Some(mut all) = self.read_kubeconfig()? else {
            return Ok(OwnContext { profile: Profile::default(), namespace: "default".into() });
        };
        // What is not needed is not read, since it may name a file that only a pod has.
        if !needs_user {
            all.forget_credentials();
        }
        if self.certificate_authority.is_some() {
            all.forget_authorities();
        }
        let missing = "no proxy to talk to; give --server, or a --context that points at it";
        let name =
            self.context.as_deref().or(all.current_context()).or_else(|| any_of_one_proxy(&all));
        named_or_current(&all, name)?.ok_or_else(|| missing.into())
    }
}

impl Client {
    pub fn is_admin_listener(&self) -> bool {
        self.url.starts_with("http://")
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Fallible<T> {
        self.get_as(path, "application/json").await
    }

    pub async fn get_as<T: DeserializeOwned>(&self, path: &str, accept: &str) -> Fallible<T> {
        let body = self.read(self.open(path, accept).await?).await?;
        serde_json::from_slice(&body).map_err(|_| self.not_fleetgate().into())
    }

    /// Sends a request, and returns once the headers of a successful reply have come.
    pub async fn open(&self, path: &str, accept: &str) -> Fallible<Response<Body>> {
        let request = Request::get(path).header(ACCEPT, accept).body(Body::empty())?;
        let url = &self.url;
        let reply =
            self.wait(self.kube.send(request)).await?.map_err(|error| explain(url, &error))?;
        if path.starts_with("/fleet/") && reply.headers().contains_key(names::CLUSTER_HEADER) {
            return Err(
                format!("{url} is one cluster's host; give the proxy's own with --server").into()
            );
        }
        if reply.status().is_success() {
            return Ok(reply);
        }
        let is_forbidden = reply.status() == StatusCode::FORBIDDEN;
        let is_ours = reply.headers().contains_key(names::ERROR_HEADER);
        let body = self.read(reply).await?;
        if self.is_admin_listener() && is_forbidden {
            return Err(excerpt(String::from_utf8_lossy(&body).trim(), 200).into());
        }
        let status: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message =
            status["message"].as_str().filter(|_| is_ours).ok_or_else(|| self.not_fleetgate())?;
        Err(excerpt(message.trim_start_matches("fleetgate: "), 2000).into())
    }

    /// Waits for the proxy. It gets twice the timeout, so that it can report a cluster that is late.
    pub async fn wait<T>(&self, work: impl Future<Output = T>) -> Fallible<T> {
        let outcome = timeout(self.timeout.map_or(Duration::MAX, |span| 2 * span), work).await;
        Ok(outcome.map_err(|_| format!("{} did not answer within --request-timeout", self.url))?)
    }

    async fn read(&self, reply: Response<Body>) -> Fallible<bytes::Bytes> {
        let body = self.wait(Limited::new(reply.into_body(), MAX_REPLY).collect()).await?;
        let cut_off =
            |error: tower::BoxError| format!("the reply was cut off: {}", tls::explain(&*error));
        Ok(body.map_err(cut_off)?.to_bytes())
    }

    fn not_fleetgate(&self) -> String {
        let url = &self.url;
        format!("{url} is not fleetgate; give --server, or a --context that points at the proxy")
    }
}

/// Loads the named kubeconfig, or else merges the user's default ones.
pub fn load_kubeconfig(named: Option<PathBuf>) -> Fallible<Kubeconfig> {
    let files = named.map_or_else(|| default_kubeconfigs(|_| true), |file| vec![file]);
    Ok(Kubeconfig::merge(&files, &Disk::new(MAX_OWN_SIZE))?)
}

/// The first context, if all lead through one proxy, as those of `fleetgate kubeconfig --all` do.
fn any_of_one_proxy(all: &Kubeconfig) -> Option<&str> {
    let proxy_of = |name| Some(ClusterId::split_url(all.server(Some(name))?)?.0);
    let first = all.contexts().next()?.0;
    let proxy = proxy_of(first)?;
    let is_one = all.contexts().all(|(name, _)| proxy_of(name) == Some(proxy));
    (is_one && all.has_one_user()).then_some(first)
}

/// `None` if no context is named, and none is current.
pub fn named_or_current(all: &Kubeconfig, name: Option<&str>) -> Fallible<Option<OwnContext>> {
    let name = name.filter(|name| !name.is_empty()).or(all.current_context());
    let context = name.map(|name| OwnContext::read(all, name)).transpose();
    Ok(context.map_err(|cause| format!("cannot use the kubeconfig: {cause}"))?)
}

/// The files of `KUBECONFIG` that exist and are `wanted`, or failing those `~/.kube/config`.
pub fn default_kubeconfigs(wanted: impl Fn(&PathBuf) -> bool) -> Vec<PathBuf> {
    let listed = env::var_os("KUBECONFIG").unwrap_or_default();
    let listed =
        env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty() && wanted(path));
    let mut files = Vec::from_iter(listed);
    if files.is_empty() {
        files.extend(env::home_dir().map(|home| home.join(".kube/config")).filter(&wanted));
    }
    files.retain(|path| path.exists());
    files
}

/// As in kubectl, a bare number is in seconds.
fn duration(text: &str) -> Result<Duration, InvalidValue> {
    let unit = if text.parse::<u64>().is_ok() { "s" } else { "" };
    Grace::try_from(format!("{text}{unit}")).map(Grace::get)
}

/// The first of an error's causes that has this type.
fn cause_of<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    error.downcast_ref().or_else(|| cause_of(error.source()?))
}

fn explain(url: &str, error: &kube::Error) -> String {
    let is_not_http = cause_of(error).is_some_and(hyper::Error::is_parse);
    let rejection = cause_of(error).and_then(|dial: &DialError| dial.rejection.as_deref());
    match error {
        // An auth-provider's error quotes its output, which may hold a credential.
        kube::Error::Auth(_) => {
            "cannot get the kubeconfig's credential; see whether kubectl can".into()
        }
        _ if url.starts_with("http://") && is_not_http => {
            format!("{url} is not an admin listener; it may be the proxy's own port, which has TLS")
        }
        _ if rejection == Some(&Rejection::NoAuthority) => {
            format!("the certificate of {url} is not trusted; give its --certificate-authority")
        }
        _ => format!("cannot reach {url}: {}", tls::explain(error)),
    }
}
