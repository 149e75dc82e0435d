//! What a kubeconfig or an object asks for when it has no credential of its own.
//! `credential::Allowed` decides whether the request is granted.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::util::json::{each, scalar};

/// The application that every AKS cluster's tokens are for.
pub const AKS_SERVER_ID: &str = "6dae42f8-4368-4678-94ff-3960e28e3630";
/// `az aks get-credentials` names this public client, which stands for no identity.
const AKS_PUBLIC_CLIENT_ID: &str = "80faf920-1908-4b52-b5ef-a8e7bedfc67a";

pub enum CredentialRequest {
    Exec(ExecConfig),
    Cloud(Cloud),
    AuthProvider(Value),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cloud {
    Aws {
        cluster: String,
        region: Option<String>,
        role: Option<String>,
        external_id: Option<String>,
    },
    Azure {
        tenant: Option<String>,
        client: Option<String>,
    },
    Gcp,
}

pub struct ExecConfig {
    pub api_version: String,
    pub command: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub wants_cluster_info: bool,
    /// What the plugin gets as `spec.cluster.config`.
    pub cluster_config: Option<Value>,
    pub may_read_input: bool,
}

impl ExecConfig {
    /// Reads a kubeconfig's exec section, or Argo CD's, whose keys are in lower case and whose `env`
    /// is a map.
    pub fn read(fields: &Value) -> Self {
        let listed =
            each(&fields["env"]).map(|entry| (scalar(&entry["name"]), scalar(&entry["value"])));
        let mapped = fields["env"].as_object().into_iter().flatten();
        let field = |name: &str| fields.get(name).unwrap_or(&fields[name.to_lowercase()]);
        Self {
            api_version: scalar(field("apiVersion")),
            command: scalar(&fields["command"]),
            args: each(&fields["args"]).map(scalar).collect(),
            env: listed.chain(mapped.map(|(name, value)| (name.clone(), scalar(value)))).collect(),
            wants_cluster_info: field("provideClusterInfo") == true,
            cluster_config: fields.get("config").cloned(),
            may_read_input: field("interactiveMode") != "Never",
        }
    }

    /// The cloud token that the command would print, if it is one of the well-known ones.
    pub fn as_cloud(&self) -> Option<Cloud> {
        let program = self.command.rsplit(['/', '\\']).next()?.trim_end_matches(".exe");
        let has = |word: &str| self.args.iter().any(|arg| arg == word);
        match program {
            "aws" if has("eks") && has("get-token") => self.aws(),
            "aws-iam-authenticator" if has("token") => self.aws(),
            "argocd-k8s-auth" if has("aws") => self.aws(),
            "gke-gcloud-auth-plugin" => Some(Cloud::Gcp),
            "argocd-k8s-auth" if has("gcp") => Some(Cloud::Gcp),
            "argocd-k8s-auth" | "kubelogin" => {
                let server = self
                    .flag(&["--server-id"])
                    .or_else(|| self.variable("AAD_SERVER_APPLICATION_ID"));
                // Another program named kubelogin speaks plain OIDC, and has no such flag.
                let is_aks = match server {
                    Some(server) => server == AKS_SERVER_ID && (has("get-token") || has("azure")),
                    None => has("azure"),
                };
                is_aks.then(|| self.azure())
            }
            _ => None,
        }
    }

    fn aws(&self) -> Option<Cloud> {
        let region =
            || ["AWS_REGION", "AWS_DEFAULT_REGION"].iter().find_map(|name| self.env.get(*name));
        Some(Cloud::Aws {
            cluster: self.flag(&["--cluster-name", "--cluster-id", "-i"])?,
            region: self.flag(&["--region"]).or_else(|| region().cloned()),
            role: self.flag(&["--role-arn", "--role", "-r"]),
            external_id: self.flag(&["--external-id", "-e"]),
        })
    }

    /// As in kubelogin, variables beat flags.
    fn azure(&self) -> Cloud {
        let (clients, tenants): (&[_], &[_]) = if self.is_on("--disable-environment-override") {
            (&[], &[])
        } else if self.is_on("--use-azurerm-env-vars") {
            (&["ARM_CLIENT_ID"], &["ARM_TENANT_ID"])
        } else {
            (&["AZURE_CLIENT_ID", "AAD_SERVICE_PRINCIPAL_CLIENT_ID"], &["AZURE_TENANT_ID"])
        };
        let setting = |variables: &[&str], flags| {
            variables.iter().find_map(|name| self.variable(name)).or_else(|| self.flag(flags))
        };
        Cloud::Azure {
            tenant: setting(tenants, &["--tenant-id", "-t"]),
            client: setting(clients, &["--client-id"]).filter(|id| id != AKS_PUBLIC_CLIENT_ID),
        }
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.env.get(name).cloned().filter(|value| !value.is_empty())
    }

    fn is_on(&self, flag: &str) -> bool {
        self.args.iter().any(|arg| matches!(arg.strip_prefix(flag), Some("" | "=true")))
    }

    /// The last value of any of these flags, as `--flag value` or `--flag=value`.
    fn flag(&self, names: &[&str]) -> Option<String> {
        let value = |(at, arg): (usize, &String)| match arg.split_once('=') {
            Some((name, value)) => names.contains(&name).then(|| value.to_owned()),
            None => self.args.get(at + 1).filter(|_| names.contains(&arg.as_str())).cloned(),
        };
        self.args.iter().enumerate().filter_map(value).next_back().filter(|value| !value.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cloud(line: &str) -> Option<Cloud> {
        let words = Vec::from_iter(line.split(' '));
        ExecConfig::read(&serde_json::json!({"command": words[0], "args": words[1..]})).as_cloud()
    }

    #[test]
    fn the_common_stanzas_are_recognised() {
        let some = |text: &str| Some(text.to_owned());
        let aws = |region, role| {
            Some(Cloud::Aws { cluster: "c".into(), region, role, external_id: None })
        };
        let azure = |tenant, client| Some(Cloud::Azure { tenant, client });
        let kubelogin = format!("kubelogin get-token --server-id {AKS_SERVER_ID}");
        for (line, expected) in [
            ("aws --region r eks get-token --cluster-name c --output json", aws(some("r"), None)),
            ("/usr/bin/aws eks get-token --cluster-name=c --role-arn=a", aws(None, some("a"))),
            ("aws-iam-authenticator token -i c -r a", aws(None, some("a"))),
            ("argocd-k8s-auth aws --cluster-name c", aws(None, None)),
            ("gke-gcloud-auth-plugin.exe", Some(Cloud::Gcp)),
            ("argocd-k8s-auth gcp", Some(Cloud::Gcp)),
            ("argocd-k8s-auth azure", azure(None, None)),
            (&format!("{kubelogin} --client-id c --tenant-id t"), azure(some("t"), some("c"))),
            (&format!("{kubelogin} --client-id {AKS_PUBLIC_CLIENT_ID}"), azure(None, None)),
            ("kubelogin get-token --server-id another-application", None),
            ("kubelogin get-token --oidc-issuer-url=https://issuer.example", None),
            ("aws sts get-session-token --cluster-name c", None),
            ("aws eks get-token", None),
        ] {
            assert_eq!(cloud(line), expected, "{line}");
        }
    }

    #[test]
    fn kubelogins_variables_beat_its_flags_unless_that_is_turned_off() {
        for (flag, variables, expected) in [
            ("", &[][..], "flag"),
            ("", &["AAD_SERVICE_PRINCIPAL_CLIENT_ID"], "AAD_SERVICE_PRINCIPAL_CLIENT_ID"),
            ("", &["AAD_SERVICE_PRINCIPAL_CLIENT_ID", "AZURE_CLIENT_ID"], "AZURE_CLIENT_ID"),
            ("--disable-environment-override", &["AZURE_CLIENT_ID"], "flag"),
            ("--disable-environment-override=false", &["AZURE_CLIENT_ID"], "AZURE_CLIENT_ID"),
            ("--use-azurerm-env-vars", &["AZURE_CLIENT_ID", "ARM_CLIENT_ID"], "ARM_CLIENT_ID"),
        ] {
            let args = ["get-token", "--server-id", AKS_SERVER_ID, "--client-id", "flag", flag];
            let env = BTreeMap::from_iter(variables.iter().map(|name| (name, name)));
            let exec = serde_json::json!({"command": "kubelogin", "args": args, "env": env});
            let azure = Cloud::Azure { tenant: None, client: Some(expected.into()) };
            assert_eq!(ExecConfig::read(&exec).as_cloud(), Some(azure), "{flag} {variables:?}");
        }
    }
}
