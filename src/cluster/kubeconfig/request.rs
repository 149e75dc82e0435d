//! What a kubeconfig or an object asks for when it has no credential of its own.
//! `credential::Allowed` decides whether the request is granted.

use std::collections::BTreeMap;

use serde_json::Value;

/// The application that every AKS cluster's tokens are for.
pub const AKS_SERVER_ID: &str = "6dae42f8-4368-4678-94ff-3960e28e3630";
/// `az aks get-credentials` names this public client, which stands for no identity.
const AKS_PUBLIC_CLIENT_ID: &str = "80faf920-1908-4b52-b5ef-a8e7bedfc67a";

pub enum CredentialRequest {
    Exec(ExecConfig),
    Cloud(Cloud),
    AuthProvider,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cloud {
    Aws { cluster: String, region: Option<String>, role: Option<String> },
    Azure { tenant: Option<String>, client: Option<String> },
    Gcp,
}

pub struct ExecConfig {
    pub api_version: String,
    pub command: String,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub wants_cluster_info: bool,
}

impl ExecConfig {
    /// Reads an exec section. `env` may be a kubeconfig's list or Argo CD's map.
    pub fn read(fields: &Value) -> Self {
        let text = |value: &Value| match value {
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            other => other.to_string(),
        };
        let list = |name| fields[name].as_array().into_iter().flatten();
        let listed = list("env").map(|entry| (text(&entry["name"]), text(&entry["value"])));
        let mapped = fields["env"].as_object().into_iter().flatten();
        Self {
            api_version: text(fields.get("apiVersion").unwrap_or(&fields["apiversion"])),
            command: text(&fields["command"]),
            args: list("args").map(text).collect(),
            env: listed.chain(mapped.map(|(name, value)| (name.clone(), text(value)))).collect(),
            wants_cluster_info: fields["provideClusterInfo"] == true,
        }
    }

    /// The cloud token that the command would print, if it is one of the well-known ones.
    pub fn as_cloud(&self) -> Option<Cloud> {
        let program = self.command.rsplit(['/', '\\']).next()?.trim_end_matches(".exe");
        let has = |word: &str| self.args.iter().any(|arg| arg == word);
        let env = |name: &str| self.env.get(name).cloned().filter(|value| !value.is_empty());
        match program {
            "aws" if has("eks") && has("get-token") => self.aws(),
            "aws-iam-authenticator" if has("token") => self.aws(),
            "argocd-k8s-auth" if has("aws") => self.aws(),
            "gke-gcloud-auth-plugin" => Some(Cloud::Gcp),
            "argocd-k8s-auth" if has("gcp") => Some(Cloud::Gcp),
            "argocd-k8s-auth" | "kubelogin" => {
                let server =
                    self.flag(&["--server-id"]).or_else(|| env("AAD_SERVER_APPLICATION_ID"));
                // Another program named kubelogin speaks plain OIDC, and has no such flag.
                let is_aks = match server {
                    Some(server) => server == AKS_SERVER_ID && (has("get-token") || has("azure")),
                    None => has("azure"),
                };
                let client = self.flag(&["--client-id"]).or_else(|| env("AZURE_CLIENT_ID"));
                is_aks.then(|| Cloud::Azure {
                    tenant: self.flag(&["--tenant-id", "-t"]).or_else(|| env("AZURE_TENANT_ID")),
                    client: client.filter(|client| client != AKS_PUBLIC_CLIENT_ID),
                })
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
        })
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
        let aws = |region, role| Some(Cloud::Aws { cluster: "c".into(), region, role });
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
}
