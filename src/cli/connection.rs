//! Reaching a running proxy, with kubectl's flags or a kubeconfig context that points at it.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use http::header::ACCEPT;
use http::{Request, Response};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use kube::config::{
    AuthInfo, Cluster, Context, KubeConfigOptions, Kubeconfig, NamedAuthInfo, NamedCluster,
    NamedContext,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Fallible;
use crate::model::{ClusterId, names};
use crate::net::management::{client_config, read_trusted};
use crate::util::text::{excerpt, root_cause};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY: usize = 256 << 20;

#[derive(Args, Default)]
#[command(next_help_heading = "Reaching the proxy")]
pub struct Connection {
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
    context: Option<String>,
}

pub struct Client {
    kube: kube::Client,
    url: String,
    /// The context's namespace, or else `default`.
    pub namespace: String,
}

impl Connection {
    pub fn to(server: &str) -> Self {
        Self { server: Some(server.into()), ..Self::default() }
    }

    /// The client settings, with the proxy's own URL even if the context names one of its clusters.
    pub async fn settings(&self) -> Fallible<kube::Config> {
        let (mut cluster, mut user, namespace) = self.chosen_context()?;
        if self.token.is_some() && !self.is_surely_a_proxy()? {
            return Err("the current context may not be fleetgate, so it gets no token; give --server or --context".into());
        }
        let server = self.server.clone().or(cluster.server).unwrap_or_default();
        let server = if server.contains("://") { server } else { format!("https://{server}") };
        cluster.server =
            server.split("/clusters/").next().map(|url| url.trim_end_matches('/').into());
        cluster.tls_server_name = self.tls_server_name.clone().or(cluster.tls_server_name);
        let path = |path: &PathBuf| path.to_string_lossy().into_owned();
        if let Some(file) = &self.certificate_authority {
            cluster.certificate_authority = Some(path(file));
            cluster.certificate_authority_data = None;
        }
        if self.token.is_some() || self.client_certificate.is_some() {
            user = AuthInfo {
                token: self.token.as_deref().map(|token| token.trim().into()),
                client_certificate: self.client_certificate.as_ref().map(path),
                client_key: self.client_key.as_ref().map(path),
                ..AuthInfo::default()
            };
        }
        // Plain HTTP can only be the admin listener, which needs no credential and gets none.
        if !server.starts_with("https://") {
            user = AuthInfo::default();
        }
        let name = String::from("fleetgate");
        let context = Context {
            cluster: name.clone(),
            user: Some(name.clone()),
            namespace,
            ..Context::default()
        };
        let kubeconfig = Kubeconfig {
            clusters: vec![NamedCluster {
                name: name.clone(),
                cluster: Some(cluster),
                ..Default::default()
            }],
            auth_infos: vec![NamedAuthInfo {
                name: name.clone(),
                auth_info: Some(user),
                ..Default::default()
            }],
            contexts: vec![NamedContext {
                name: name.clone(),
                context: Some(context),
                ..Default::default()
            }],
            current_context: Some(name),
            ..Kubeconfig::default()
        };
        Ok(client_config(kubeconfig, &KubeConfigOptions::default()).await?)
    }

    /// Whether the user named the server, or its URL shows it. The current context may be any cluster.
    pub fn is_surely_a_proxy(&self) -> Fallible<bool> {
        if self.server.is_some() || self.context.is_some() {
            return Ok(true);
        }
        let server = self.chosen_context()?.0.server.unwrap_or_default();
        let id = server.trim_end_matches('/').split_once("/clusters/").map(|(_, id)| id);
        Ok(id.is_some_and(|id| ClusterId::parse(id).is_ok()))
    }

    /// Whether the flags give a CA, and no server or kubeconfig that it would be for.
    pub fn has_only_an_authority(&self) -> bool {
        let names_a_server =
            self.server.is_some() || self.context.is_some() || self.kubeconfig.is_some();
        self.certificate_authority.is_some() && !names_a_server
    }

    pub async fn client(&self) -> Fallible<Client> {
        let mut settings = self.settings().await?;
        settings.connect_timeout = Some(CONNECT_TIMEOUT);
        settings.default_retry = false;
        let url = url_of(&settings);
        let namespace = settings.default_namespace.clone();
        Ok(Client {
            kube: settings.try_into().map_err(|error| explain(&url, &error))?,
            url,
            namespace,
        })
    }

    /// The cluster, user and namespace to use. `--server` alone gets no credential from the current
    /// context, since that credential is for another server.
    fn chosen_context(&self) -> Fallible<(Cluster, AuthInfo, Option<String>)> {
        if self.server.is_some() && self.kubeconfig.is_none() && self.context.is_none() {
            return Ok(Default::default());
        }
        let all = load_kubeconfig(self.kubeconfig.clone())?;
        let name =
            self.context.as_ref().or(all.current_context.as_ref()).filter(|name| !name.is_empty());
        let name =
            name.ok_or("no proxy to talk to; give --server, or a --context that points at it")?;
        let missing = |what: &str| format!("the kubeconfig has no {what} \"{name}\"");
        let context = all.contexts.iter().find(|entry| entry.name == *name);
        let context =
            context.and_then(|entry| entry.context.clone()).ok_or_else(|| missing("context"))?;
        let cluster = all.clusters.iter().find(|entry| entry.name == context.cluster);
        let cluster = cluster
            .and_then(|entry| entry.cluster.clone())
            .ok_or_else(|| missing("cluster for context"))?;
        let user = all.auth_infos.iter().find(|entry| Some(&entry.name) == context.user.as_ref());
        Ok((
            cluster,
            user.and_then(|entry| entry.auth_info.clone()).unwrap_or_default(),
            context.namespace,
        ))
    }
}

impl Client {
    pub fn is_admin_listener(&self) -> bool {
        self.url.starts_with("http://")
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Fallible<T> {
        let body = read(self.open(path, "application/json").await?).await?;
        serde_json::from_slice(&body).map_err(|_| self.not_fleetgate().into())
    }

    /// Sends a request, and returns once the headers of a successful reply have come.
    pub async fn open(&self, path: &str, accept: &str) -> Fallible<Response<Body>> {
        let request = Request::get(path).header(ACCEPT, accept).body(Body::empty())?;
        let reply = self.kube.send(request).await.map_err(|error| explain(&self.url, &error))?;
        if path.starts_with("/fleet/") && reply.headers().contains_key(names::CLUSTER_HEADER) {
            return Err(format!(
                "{} is one cluster's host; give the proxy's own with --server",
                self.url
            )
            .into());
        }
        if reply.status().is_success() {
            return Ok(reply);
        }
        let is_ours = reply.headers().contains_key(names::ERROR_HEADER);
        let status: Value = serde_json::from_slice(&read(reply).await?).unwrap_or_default();
        let message =
            status["message"].as_str().filter(|_| is_ours).ok_or_else(|| self.not_fleetgate())?;
        Err(excerpt(message.trim_start_matches("fleetgate: "), 2000).into())
    }

    fn not_fleetgate(&self) -> String {
        format!(
            "{} is not fleetgate; give --server, or a --context that points at the proxy",
            self.url
        )
    }
}

pub fn url_of(settings: &kube::Config) -> String {
    settings.cluster_url.to_string().trim_end_matches('/').into()
}

pub fn authority_pem(settings: &kube::Config) -> Option<String> {
    let block = |der: &Vec<u8>| pem::Pem::new("CERTIFICATE", der.clone());
    let blocks = Vec::from_iter(settings.root_cert.as_ref()?.iter().map(block));
    Some(pem::encode_many_config(
        &blocks,
        pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
    ))
}

/// Loads the named kubeconfig, or else merges the user's default ones.
pub fn load_kubeconfig(named: Option<PathBuf>) -> Fallible<Kubeconfig> {
    let files = named.map_or_else(|| default_kubeconfigs(|_| true), |file| vec![file]);
    files.iter().try_fold(Kubeconfig::default(), |all, file| {
        let next = read_trusted(file).map_err(|cause| format!("{}: {cause}", file.display()))?;
        Ok(all.merge(next)?)
    })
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

async fn read(reply: Response<Body>) -> Fallible<bytes::Bytes> {
    let body = Limited::new(reply.into_body(), MAX_REPLY).collect().await;
    Ok(body.map_err(|error| format!("the reply was cut off: {}", root_cause(&*error)))?.to_bytes())
}

fn explain(url: &str, error: &kube::Error) -> String {
    match error {
        // A plugin's error quotes its output, which may hold a credential.
        kube::Error::Auth(_) => {
            "cannot get the kubeconfig's credential; see whether kubectl can".into()
        }
        error => match root_cause(error) {
            cause if cause.contains("UnknownIssuer") => {
                format!("the certificate of {url} is not trusted; give its --certificate-authority")
            }
            cause => format!("cannot reach {url}: {cause}"),
        },
    }
}
