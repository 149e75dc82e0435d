//! `fleetgate kubeconfig`.

use clap::{ArgGroup, Args, ValueEnum};
use http::Uri;

use super::clusters::Filter;
use super::connection::{Connection, authority_pem};
use super::{Fallible, Outcome, succeed_with};
use crate::cluster::pointer::{Pointer, Shared, portable};
use crate::model::{ClusterId, Domain, SourceKind, Status};
use crate::util::text::yaml;

pub const EXAMPLES: &str = "\
The output holds no credential: its reader sends a token of its own, from --token-file.
A running proxy is asked only for what the flags do not say: --all, a cluster's host, or its labels.

Examples:
  fleetgate kubeconfig capi/team-a/prod-1 --server https://fleetgate.fleetgate.svc:8443 --certificate-authority ca.crt
  fleetgate kubeconfig --all -l env=prod -o sveltos --address https://fleetgate.fleetgate.svc:8443 | kubectl apply -f -
  fleetgate kubeconfig capi/team-a/prod-1 -o flux --service-account deployer";

const POD_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub struct Kubeconfig {
    /// The cluster, as {source}/{namespace}/{name}. Its name is enough if no other has it.
    #[arg(group = "which")]
    id: Option<String>,
    /// Every cluster that you may use, or those of them that -n and -l pick.
    #[arg(long, group = "which")]
    all: bool,
    #[command(flatten)]
    filter: Filter,
    #[arg(long, short, value_name = "FORM", default_value = "kubeconfig")]
    output: Form,
    /// The proxy's URL as the reader will reach it, if that is not how this command does.
    #[arg(long, value_name = "URL")]
    address: Option<String>,
    /// Name each cluster by its host, for a client that drops the path of a URL.
    #[arg(long)]
    by_host: bool,
    /// The proxy's hostRouting.domain, to save asking it. Implies --by-host.
    #[arg(long, value_name = "DOMAIN", value_parser = |text: &str| Domain::try_from(text.to_owned()))]
    host_domain: Option<Domain>,
    /// Where the reader finds its token.
    #[arg(long, value_name = "PATH", default_value = POD_TOKEN)]
    token_file: String,
    /// Where the reader finds the proxy's CA, in place of a copy in the kubeconfig.
    #[arg(long, value_name = "PATH")]
    ca_file: Option<String>,
    /// The name of the objects. The default is the start of the cluster's host label.
    #[arg(long, conflicts_with = "all")]
    name: Option<String>,
    /// The namespace of the objects. The default is the cluster's, or argocd for that form.
    #[arg(long, value_name = "NAMESPACE")]
    into_namespace: Option<String>,
    /// The tenant's ServiceAccount, whose grant Flux will use in place of its own.
    #[arg(long, value_name = "NAME", required_if_eq("output", "flux"))]
    service_account: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Form {
    /// A plain kubeconfig, with a context for each cluster.
    #[value(alias = "yaml")]
    Kubeconfig,
    /// The same in JSON.
    Json,
    /// A Secret for each cluster, with the kubeconfig under `value`.
    Secret,
    /// A SveltosCluster and its Secret.
    Sveltos,
    /// A ConfigMap for `kubeConfig.configMapRef`. It needs host routing.
    Flux,
    /// An Argo CD cluster Secret.
    Argocd,
}

impl Kubeconfig {
    pub async fn run(mut self) -> Outcome {
        if self.connection.has_only_an_authority() {
            self.connection.server.clone_from(&self.address);
        }
        if self.ca_file.is_some() && matches!(self.output, Form::Flux | Form::Argocd) {
            return Err("that form can hold only a copy of the CA; leave out --ca-file".into());
        }
        let shared = self.shared()?;
        let pointers = self.clusters().await?.into_iter().map(|found| self.pointer(&shared, found));
        let pointers = pointers.collect::<Fallible<Vec<_>>>()?;
        if pointers.is_empty() {
            return Err("no cluster that you may use matches".into());
        }
        let account = self.service_account.as_deref().unwrap_or_default();
        let mut documents = Vec::new();
        match self.output {
            Form::Json => return succeed_with(&format!("{:#}", shared.kubeconfig(&pointers))),
            Form::Kubeconfig => documents.push(shared.kubeconfig(&pointers)),
            form => {
                for pointer in &pointers {
                    match form {
                        Form::Sveltos => documents.extend(shared.sveltos(pointer)?),
                        Form::Flux => documents.push(shared.flux(pointer, account)),
                        Form::Argocd => documents.push(shared.argocd(pointer)),
                        _ => documents.push(shared.secret(pointer)?),
                    }
                }
            }
        }
        let documents = documents.iter().map(yaml::write).collect::<Result<Vec<_>, _>>()?;
        succeed_with(documents.join("---\n").trim_end())
    }

    fn shared(&self) -> Fallible<Shared> {
        let settings = self.connection.server_settings()?;
        let address = self.address.clone().unwrap_or_else(|| settings.server.clone());
        let address = address.trim_end_matches('/').parse::<Uri>().ok();
        let address = address.filter(|uri| uri.scheme_str() == Some("https"));
        Ok(Shared {
            ca: authority_pem(&settings),
            address: address.ok_or("give the proxy's https:// URL with --address")?,
            // Keep this command's TLS server name only if the reader will use the same address.
            tls_server_name: settings
                .tls_server_name
                .filter(|_| self.address.is_none() && !self.is_by_host()),
            ca_file: self.ca_file.clone(),
            token_file: self.token_file.clone(),
        })
    }

    async fn clusters(&self) -> Fallible<Vec<Status>> {
        let needs_labels = matches!(self.output, Form::Sveltos | Form::Argocd);
        let needs_host = self.is_by_host() && self.host_domain.is_none();
        // Asking also shows that a current context, whose URL and CA go into the output, is the proxy.
        let must_ask = needs_labels || needs_host || !self.connection.is_surely_a_proxy()?;
        match &self.id {
            Some(id) if id.contains('/') && !must_ask => {
                Ok(vec![Status { id: id.clone(), ..Status::default() }])
            }
            Some(id) => Ok(vec![self.filter.one(&self.connection.client().await?, id).await?]),
            None => self.filter.all(&self.connection.client().await?).await,
        }
    }

    fn is_by_host(&self) -> bool {
        self.by_host || self.host_domain.is_some() || self.output == Form::Flux
    }

    fn pointer(&self, shared: &Shared, status: Status) -> Fallible<Pointer> {
        let id = ClusterId::parse(&status.id)?;
        let server = if self.is_by_host() {
            let host = self.host_domain.as_ref().map(|domain| domain.host_of(&id)).or(status.host);
            let host = host.ok_or("the proxy has no hostRouting.domain, which this needs")?;
            let port = shared.address.port().map(|port| format!(":{port}")).unwrap_or_default();
            format!("https://{host}{port}")
        } else {
            format!("{}/clusters/{id}", shared.address.to_string().trim_end_matches('/'))
        };
        let usual_namespace = if self.output == Form::Argocd { "argocd" } else { id.namespace() };
        let namespace = self.into_namespace.clone().unwrap_or(usual_namespace.into());
        let label = id.host_label();
        let name = self.name.clone().unwrap_or(label[..label.len() - 20].into());
        ClusterId::new(SourceKind::Secret, &namespace, &name)?;
        Ok(Pointer { id, server, namespace, name, labels: portable(status.labels) })
    }
}
