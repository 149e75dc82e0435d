//! `fleetgate kubeconfig`.

use clap::{ArgGroup, Args, ValueEnum};
use http::Uri;
use serde_json::Value;

use super::connection::ConnectionFlags;
use super::filter::Filter;
use super::output::complain;
use super::{CommandResult, Fallible, local, succeed_with};
use crate::cluster::pointer::{self, Pointer, PointerReader};
use crate::config::Form;
use crate::model::{ClusterId, Domain, Labels, SourceKind, Status, names};
use crate::net::tls;
use crate::util::json::text;
use crate::util::text::yaml;

pub const EXAMPLES: &str = "\
The output holds no credential. A plain kubeconfig signs in as your context does, by its plugin or
its files. With --address, or in another form, the reader sends a token of its own, from --token-file.
A running proxy is asked only for what the flags do not say: --all, a cluster's host, its labels
and restrictions, or whether --name is a cluster's own. `fleetgate publish` keeps such objects current.

Examples:
  fleetgate kubeconfig --all --context fleet > ~/.kube/fleet
  fleetgate kubeconfig capi/team-a/prod-1 --server https://fleetgate.fleetgate.svc:8443 --certificate-authority ca.crt
  fleetgate kubeconfig --all -l env=prod -o sveltos --address https://fleetgate.fleetgate.svc:8443 | kubectl apply -f -
  fleetgate kubeconfig capi/team-a/prod-1 -o flux --service-account deployer";

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub struct KubeconfigCommand {
    /// The cluster, as {source}/{namespace}/{name}. Its name is enough if no other has it.
    #[arg(group = "which")]
    id: Option<String>,
    /// Every cluster that you may use, or those of them that -n and -l pick.
    #[arg(long, group = "which")]
    all: bool,
    #[command(flatten)]
    filter: Filter,
    #[arg(long, short, value_name = "FORM", default_value = "kubeconfig")]
    output: KubeconfigFormat,
    /// The proxy's URL as the reader will reach it, if that is not how this command does.
    #[arg(long, value_name = "URL")]
    address: Option<String>,
    /// Name each cluster by its host, for a client that drops the path of a URL.
    #[arg(long)]
    by_host: bool,
    /// The proxy's hostRouting.domain, to save asking it. Implies --by-host.
    #[arg(long, value_name = "DOMAIN", value_parser = |text: &str| Domain::try_from(text.to_owned()))]
    host_domain: Option<Domain>,
    /// Where the reader finds its token. Unless it signs in as you do, the default is where a pod has
    /// its ServiceAccount's.
    #[arg(long, value_name = "PATH")]
    token_file: Option<String>,
    /// Where the reader finds the proxy's CA, in place of a copy in the kubeconfig.
    #[arg(long, value_name = "PATH")]
    ca_file: Option<String>,
    /// The name of the objects. The default is the start of the cluster's host label.
    #[arg(long, conflicts_with = "all")]
    name: Option<String>,
    /// Copy none of the cluster's labels.
    #[arg(long)]
    without_labels: bool,
    /// Copy the labels of a cluster that has not been handed over, since the manager can match no
    /// original.
    #[arg(long, conflicts_with = "without_labels")]
    originals_ignored: bool,
    /// The namespace of the objects. The default is the cluster's, or argocd for that form.
    #[arg(long, value_name = "NAMESPACE")]
    into_namespace: Option<String>,
    /// The tenant's ServiceAccount, whose grant Flux will use in place of its own. Flux's
    /// controllers need --feature-gates=ObjectLevelWorkloadIdentity=true for that.
    #[arg(long, value_name = "NAME", required_if_eq("output", "flux"))]
    service_account: Option<String>,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum KubeconfigFormat {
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
    /// A Secret for multicluster-runtime's kubeconfig provider.
    MulticlusterRuntime,
}

impl KubeconfigCommand {
    pub async fn run(mut self) -> CommandResult {
        if self.connection.has_only_an_authority() {
            self.connection.server.clone_from(&self.address);
        }
        if let Some(file) = &self.token_file {
            self.connection.fall_back_on_token(file);
        }
        if self.ca_file.is_some()
            && matches!(self.output, KubeconfigFormat::Flux | KubeconfigFormat::Argocd)
        {
            return Err("that form can hold only a copy of the CA; leave out --ca-file".into());
        }
        let reader = self.reader()?;
        let clusters = self.clusters().await?;
        if clusters.is_empty() {
            return Err("no cluster that you may use matches".into());
        }
        let pointers = clusters.iter().map(|status| self.pointer(&reader, status));
        let pointers = pointers.collect::<Fallible<Vec<_>>>()?;
        let Some(form) = self.form() else {
            let mut kubeconfig = reader.kubeconfig(&pointers);
            if let Some(user) = self.own_sign_in()? {
                kubeconfig["users"][0]["user"] = user;
            }
            return match self.output {
                KubeconfigFormat::Json => succeed_with(&format!("{kubeconfig:#}")),
                _ => succeed_with(yaml::write(&kubeconfig)?.trim_end()),
            };
        };
        let mut objects = Vec::new();
        for pointer in &pointers {
            objects.extend(pointer::render(form, &reader, pointer)?);
        }
        if self.name.is_some() {
            self.refuse_originals(&objects, &clusters).await?;
        }
        let documents = objects.iter().map(yaml::write).collect::<Result<Vec<_>, _>>()?;
        succeed_with(documents.join("---\n").trim_end())
    }

    fn form(&self) -> Option<Form> {
        match self.output {
            KubeconfigFormat::Kubeconfig | KubeconfigFormat::Json => None,
            KubeconfigFormat::Secret => Some(Form::Secret),
            KubeconfigFormat::Sveltos => Some(Form::Sveltos),
            KubeconfigFormat::Flux => Some(Form::Flux),
            KubeconfigFormat::Argocd => Some(Form::Argocd),
            KubeconfigFormat::MulticlusterRuntime => Some(Form::MulticlusterRuntime),
        }
    }

    fn reader(&self) -> Fallible<PointerReader> {
        let settings = self.connection.server_settings()?;
        let address = self.address.clone().unwrap_or_else(|| settings.server.clone());
        let address = address.trim_end_matches('/').parse::<Uri>().ok();
        let address = address.filter(|uri| uri.scheme_str() == Some("https"));
        let address = address.ok_or("give the proxy's https:// URL with --address")?;
        let token_file = self.token_file.clone().or_else(|| self.local_token_file());
        Ok(PointerReader {
            ca: settings.ca.as_deref().map(tls::only_certificates),
            address,
            // Keep this command's TLS server name only if the reader will use the same address.
            tls_server_name: settings
                .tls_server_name
                .filter(|_| self.address.is_none() && !self.is_by_host()),
            ca_file: self.ca_file.clone(),
            token_file: token_file.unwrap_or(names::POD_TOKEN_FILE.into()),
            service_account: self.service_account.clone(),
        })
    }

    /// How the user signs in, unless the flags show that the kubeconfig is for another reader.
    fn own_sign_in(&self) -> Fallible<Option<Value>> {
        if self.token_file.is_some() || self.address.is_some() {
            return Ok(None);
        }
        let sign_in = self.connection.sign_in()?;
        if sign_in.is_none() && self.all {
            complain(
                "note",
                "no credential is copied, so the output reads a pod's token; --token-file names another",
            );
        }
        Ok(sign_in)
    }

    /// `serve --local` knows only its own token, and no pod can reach it.
    fn local_token_file(&self) -> Option<String> {
        let file = self.connection.token_file()?;
        (self.address.is_none() && local::owns(file.as_ref())).then_some(file)
    }

    async fn clusters(&self) -> Fallible<Vec<Status>> {
        let needs_host = self.is_by_host() && self.host_domain.is_none();
        // Asking also shows that a current context, whose URL and CA go into the output, is the proxy.
        let must_ask =
            self.describes_the_cluster() || needs_host || !self.connection.is_surely_a_proxy()?;
        match &self.id {
            Some(id) if ClusterId::parse(id).is_ok() && !must_ask => {
                Ok(vec![Status { id: id.clone(), ..Status::default() }])
            }
            Some(id) => Ok(vec![self.filter.one(&self.connection.client().await?, id).await?]),
            None => Ok(self.filter.list(&self.connection.client().await?).await?.items),
        }
    }

    /// Fails if an object would replace one by which any cluster is enrolled or reached.
    async fn refuse_originals(&self, objects: &[Value], named: &[Status]) -> Fallible<()> {
        let refuse = |clusters: &[Status]| {
            for object in objects {
                if let Some(cluster) = clusters.iter().find(|its| pointer::replaced_by(object, its))
                {
                    let (kind, name) = (text(&object["kind"]), text(&object["metadata"]["name"]));
                    return Err(format!(
                        "applying this would replace the {kind} {name}, which is cluster {}'s own, \
                         and so destroy its credential; choose another --name or --into-namespace",
                        cluster.id
                    ));
                }
            }
            Ok(())
        };
        refuse(named)?;
        match async { Filter::default().list(&self.connection.client().await?).await }.await {
            Ok(all) => refuse(&all.items)?,
            Err(error) => complain(
                "warning",
                &format!("--name was compared only with this cluster's own names, since {error}"),
            ),
        }
        Ok(())
    }

    fn is_by_host(&self) -> bool {
        self.by_host || self.host_domain.is_some() || self.output == KubeconfigFormat::Flux
    }

    /// Whether the form carries the cluster's labels and restrictions.
    fn describes_the_cluster(&self) -> bool {
        self.form().is_some_and(Form::is_selected_by_label)
    }

    fn pointer(&self, reader: &PointerReader, status: &Status) -> Fallible<Pointer> {
        let id = ClusterId::parse(&status.id)?;
        let server = if self.is_by_host() {
            let host = self.host_domain.as_ref().map(|domain| domain.host_of(&id));
            reader.server_by_host(host.as_deref().or(status.host.as_deref()))?
        } else {
            reader.server_by_path(&id)
        };
        let usual_namespace =
            if self.output == KubeconfigFormat::Argocd { "argocd" } else { id.namespace() };
        let namespace = self.into_namespace.clone().unwrap_or(usual_namespace.into());
        let name = self.name.clone().unwrap_or_else(|| {
            pointer::name(self.form().unwrap_or(Form::Secret), &id, pointer::USUAL_DIGITS)
        });
        ClusterId::new(SourceKind::Secret, &namespace, &name)?;
        let sees_original = self.form().is_some_and(|form| form.sees_originals_of(id.source()));
        let labels = self.labels(&id, status, sees_original);
        if sees_original && status.restrictions.is_none() {
            return Err(format!("{id}: {}", pointer::UNKNOWN_RESTRICTIONS).into());
        }
        let restrictions = status.restrictions.as_deref().cloned().unwrap_or_default();
        Ok(Pointer { id, server, namespace, name, labels, restrictions })
    }

    /// As in the publisher, a pointer gets no label while its manager may still act on the original.
    fn labels(&self, id: &ClusterId, status: &Status, sees_original: bool) -> Labels {
        if self.without_labels || !self.describes_the_cluster() {
            return Labels::new();
        }
        let labels = pointer::portable(status.labels.clone());
        if labels.is_empty() || !sees_original || self.originals_ignored || status.is_handed_over()
        {
            return labels;
        }
        let label = names::HANDED_OVER;
        let when = format!("once it has {label}=true, or with --originals-ignored");
        complain("note", &format!("the pointer at {id} gets the cluster's labels only {when}"));
        Labels::new()
    }
}
