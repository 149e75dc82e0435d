//! An agent's objects in the managed cluster. They are those of the chart `fleetgate-agent`.

use std::cell::Cell;

use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Container, Namespace, Secret};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::flags::Flags;
use crate::cli::Fallible;
use crate::cli::writer::{MANAGED_BY, MANAGER, ObjectWriter, explain};
use crate::cluster::kubeconfig::MAX_OWN_SIZE;
use crate::model::{ClusterId, TokenHash, names};
use crate::net::tls;
use crate::util::digest::random_hex;
use crate::util::text::{self, excerpt, yaml};

const PLACE: &str = "managed cluster";
const NAME: &str = "fleetgate-agent";
const NAME_LABEL: &str = "app.kubernetes.io/name";
const FOLDER: &str = "/etc/fleetgate-agent";
const ADMIN_FLAG: &str = "--admin-listen=0.0.0.0:8080";

pub struct Installation {
    id: ClusterId,
    flags: Flags,
    ca: Option<String>,
}

impl Installation {
    pub fn new(id: &ClusterId, flags: Flags) -> Fallible<Self> {
        let mut ca = None;
        if let Some(path) = &flags.certificate_authority {
            let bundle = text::read_named(path, MAX_OWN_SIZE)?;
            let pem = Some(tls::only_certificates(&bundle)).filter(|pem| !pem.is_empty());
            ca = Some(pem.ok_or_else(|| format!("{} holds no PEM certificate", path.display()))?);
        }
        Ok(Self { id: id.clone(), flags, ca })
    }

    /// The objects as YAML, with a new token.
    pub fn manifests(&self) -> Fallible<(String, TokenHash)> {
        let mut secret =
            Secret { metadata: serde_json::from_value(self.metadata())?, ..Secret::default() };
        let token = self.fill(&mut secret)?;
        let objects = [
            self.namespace(),
            serde_json::to_value(secret)?,
            self.deployment()?,
            self.disruption_budget(),
        ];
        let documents = objects.iter().map(yaml::write).collect::<Result<Vec<_>, _>>()?;
        Ok((documents.join("---\n"), token))
    }

    /// Keeps an installed token and CA, and whatever was added to the Deployment, such as
    /// `HTTPS_PROXY` or a flag.
    pub async fn install(&self, client: &kube::Client, is_dry: bool) -> Fallible<TokenHash> {
        let writer = ObjectWriter::new(PLACE, is_dry);
        let namespace = &self.flags.agent_namespace;
        let namespaces = Api::<Namespace>::all(client.clone());
        if namespaces.get_opt(namespace).await.map_err(|error| explain(PLACE, &error))?.is_none() {
            let params = PostParams { dry_run: is_dry, ..PostParams::default() };
            let created =
                namespaces.create(&params, &serde_json::from_value(self.namespace())?).await;
            created.map_err(|error| explain(PLACE, &error))?;
            writer.say::<Namespace>(namespace, "created")?;
            // The API server cannot try out objects in a namespace that is not there.
            if is_dry {
                writer.say::<Secret>(NAME, "created")?;
                writer.say::<Deployment>(NAME, "created")?;
                writer.say::<PodDisruptionBudget>(NAME, "created")?;
                return self.fill(&mut Secret::default());
            }
        }

        let deployments = Api::<Deployment>::namespaced(client.clone(), namespace);
        // Look first, so that no Secret is left beside a Deployment that is somebody else's.
        writer.find(&deployments, NAME).await?;
        let token = Cell::new(None);
        let fill = async |secret: &mut Secret| self.fill(secret).map(|hash| token.set(Some(hash)));
        writer.ensure(&Api::namespaced(client.clone(), namespace), NAME, fill).await?;
        writer.ensure(&deployments, NAME, async |found| self.update(found)).await?;
        let keep = async |found: &mut PodDisruptionBudget| {
            if found.spec.is_none() {
                *found = serde_json::from_value(self.disruption_budget())?;
            }
            Ok(())
        };
        writer.ensure(&Api::namespaced(client.clone(), namespace), NAME, keep).await?;
        Ok(token.take().ok_or("the agent's Secret was not written")?)
    }

    /// Gives the Secret the CA, and a token if it has none.
    fn fill(&self, secret: &mut Secret) -> Fallible<TokenHash> {
        let id = self.id.to_string();
        let served = secret.annotations_mut().entry(names::CLUSTER_ID.into()).or_insert(id.clone());
        if *served != id {
            return Err(format!(
                "the agent in that cluster's namespace {} is for {}; check --context, or give a \
                 second agent another --agent-namespace",
                self.flags.agent_namespace,
                excerpt(served, 400)
            )
            .into());
        }
        secret.labels_mut().insert(NAME_LABEL.into(), NAME.into());
        let data = secret.data.get_or_insert_default();
        data.extend(self.ca.clone().map(|pem| ("ca.crt".into(), ByteString(pem.into()))));
        let token = data.entry("token".into()).or_default();
        if token.0.trim_ascii().is_empty() {
            token.0 = random_hex::<32>()?.into();
        }
        Ok(TokenHash::of(&text::decode(&token.0)?))
    }

    fn update(&self, found: &mut Deployment) -> Fallible<()> {
        let mut wanted: Deployment = serde_json::from_value(self.deployment()?)?;
        match (container(found), container(&mut wanted)) {
            (Some(old), Some(new)) => {
                old.image = new.image.take();
                set_flags(old.args.get_or_insert_default(), new.args.iter().flatten());
            }
            _ => *found = wanted,
        }
        Ok(())
    }

    fn metadata(&self) -> Value {
        json!({
            "name": NAME,
            "namespace": self.flags.agent_namespace,
            "labels": {NAME_LABEL: NAME, MANAGED_BY: MANAGER},
        })
    }

    fn namespace(&self) -> Value {
        let mut metadata = json!({"name": self.flags.agent_namespace});
        // Another namespace may have pods that the profile would refuse.
        if self.flags.agent_namespace == NAME {
            metadata["labels"] = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        }
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    }

    /// Without one, a drain would evict both agents at once.
    fn disruption_budget(&self) -> Value {
        let spec = json!({
            "maxUnavailable": 1,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            "selector": {"matchLabels": {NAME_LABEL: NAME}},
        });
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": self.metadata(), "spec": spec})
    }

    fn deployment(&self) -> Fallible<Value> {
        let Flags { server, image, target, .. } = &self.flags;
        let mut args = vec![
            "agent".into(),
            format!("--server={server}"),
            format!("--cluster={}", self.id),
            format!("--token-file={FOLDER}/token"),
            ADMIN_FLAG.into(),
        ];
        args.extend(self.ca.as_ref().map(|_| format!("--certificate-authority={FOLDER}/ca.crt")));
        args.extend(target.as_ref().map(|target| format!("--target={target}")));
        let mut deployment: Value = serde_json::from_str(include_str!("deployment.json"))?;
        deployment["metadata"] = self.metadata();
        let container = &mut deployment["spec"]["template"]["spec"]["containers"][0];
        container["image"] = image.as_str().into();
        container["args"] = args.into();
        Ok(deployment)
    }
}

/// Removes the agents that were installed for `id`, and leaves their namespaces.
pub async fn uninstall(client: &kube::Client, id: &ClusterId, is_dry: bool) -> Fallible<()> {
    let ours = ListParams::default().labels(&format!("{NAME_LABEL}={NAME},{MANAGED_BY}={MANAGER}"));
    let secrets = Api::<Secret>::all(client.clone()).list_metadata(&ours).await;
    let writer = ObjectWriter::new(PLACE, is_dry);
    for secret in secrets.map_err(|error| explain(PLACE, &error))? {
        if secret.annotations().get(names::CLUSTER_ID).is_some_and(|served| served == id.as_str()) {
            let namespace = secret.namespace().unwrap_or_default();
            writer.remove(&Api::<Deployment>::namespaced(client.clone(), &namespace), NAME).await?;
            writer
                .remove(&Api::<PodDisruptionBudget>::namespaced(client.clone(), &namespace), NAME)
                .await?;
            writer.remove(&Api::<Secret>::namespaced(client.clone(), &namespace), NAME).await?;
        }
    }
    Ok(())
}

/// Gives each `--name=value` of `wanted` that value in `args`. The admin address is left as it is,
/// since the pod's port goes with it.
fn set_flags<'a>(args: &mut Vec<String>, wanted: impl Iterator<Item = &'a String>) {
    let name = |flag: &str| flag.split('=').next().map(String::from);
    for flag in wanted.filter(|flag| *flag != ADMIN_FLAG) {
        match args.iter().position(|old| name(old) == name(flag)) {
            // The value is the next argument.
            Some(at) if flag.contains('=') && !args[at].contains('=') => {
                args.splice(at..args.len().min(at + 2), [flag.clone()]);
            }
            Some(at) => args[at].clone_from(flag),
            None => args.push(flag.clone()),
        }
    }
}

fn container(deployment: &mut Deployment) -> Option<&mut Container> {
    let pod = deployment.spec.as_mut()?.template.spec.as_mut()?;
    pod.containers.iter_mut().find(|container| container.name == "agent")
}
