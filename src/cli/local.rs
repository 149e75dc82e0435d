//! `fleetgate serve --local`: a configuration, a CA and a token, made from the user's own kubeconfig.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{env, path, slice};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

use super::Fallible;
use super::connection::default_kubeconfigs;
use super::output::{print, table};
use crate::cluster::kubeconfig::{Disk, Kubeconfig, MAX_OWN_SIZE};
use crate::config::{Config, ConfigFile};
use crate::control::source::cluster_names;
use crate::serve::Addresses;
use crate::util::digest::random_hex;
use crate::util::text::yaml;

const WRITTEN: &str = "kubeconfig";
/// This file marks the folder as one that may be overwritten. It is locked while a proxy uses it.
const MARKER: &str = ".fleetgate-local";

pub struct Local {
    folder: PathBuf,
    files: Vec<PathBuf>,
    contexts: Vec<LocalContext>,
    current: String,
    ca: String,
    /// The lock on the marker, which stops a second proxy from replacing this one's files.
    _lock: File,
}

struct LocalContext {
    /// The context's name, which the proxy's kubeconfig keeps.
    name: String,
    /// The cluster is `file/default/{cluster}`.
    cluster: String,
    namespace: String,
    file: PathBuf,
}

impl Local {
    pub fn prepare(kubeconfig: Option<PathBuf>, folder: Option<PathBuf>) -> Fallible<Self> {
        let folder = path::absolute(folder.or_else(default_folder).ok_or("give --state-dir")?)?;
        // A shell that points at the last run's kubeconfig must not make the proxy serve itself.
        let is_ours = |path: &PathBuf| is_same_file(path, &folder.join(WRITTEN));
        let shown = folder.display();
        let has_files = folder.read_dir().is_ok_and(|mut all| all.next().is_some());
        if has_files && !folder.join(MARKER).exists() {
            return Err(format!("{shown} holds other files; give an empty --state-dir").into());
        }
        let files = match kubeconfig {
            Some(path) if is_ours(&path) => return Err("that kubeconfig is fleetgate's own".into()),
            Some(path) => vec![path],
            None => default_kubeconfigs(|path| !is_ours(path)),
        };
        let files = files.iter().map(path::absolute).collect::<Result<Vec<_>, _>>()?;
        let (contexts, current) = read_contexts(&files)?;

        let cannot = |error| format!("cannot use {shown}: {error}");
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).map_err(cannot)?;
        let lock = File::create(folder.join(MARKER)).map_err(cannot)?;
        lock.try_lock().map_err(|_| {
            format!("another fleetgate is using {shown}; give this one a --state-dir")
        })?;
        let mut this = Self { folder, files, contexts, current, ca: String::new(), _lock: lock };
        this.ca = this.write_certificate()?;
        let token = random_hex::<32>()?;
        this.write("tokens.csv", &format!("{token},local,local,local\n"))?;
        this.write("token", &token)?;
        Ok(this)
    }

    /// Writes the configuration and loads it back, so that it is validated like any other and can
    /// be copied as a start.
    pub fn config(&self) -> Fallible<Config> {
        let file = |context: &LocalContext| json!({"name": context.cluster, "path": context.file, "context": context.name});
        let config = json!({
            "apiVersion": "fleetgate.dev/v1",
            "kind": "ProxyConfig",
            "listen": "127.0.0.1:0",
            "adminListen": "127.0.0.1:0",
            "threads": 1,
            "tls": {"certFile": "tls.crt", "keyFile": "tls.key"},
            "authentication": {"tokenFile": "tokens.csv"},
            "authorization": {"allowGroups": ["local"]},
            "upstream": {"allowInsecureTLS": true, "proxyFromEnvironment": true},
            // A plugin may wait for its user to sign in.
            "credentials": {"timeout": "2m"},
            "limits": {"maxKubeconfigSize": MAX_OWN_SIZE.to_string()},
            "sources": {"file": Vec::from_iter(self.contexts.iter().map(file))},
        });
        let mut config = Config::load(&self.write("fleetgate.yaml", &yaml::write(&config)?)?)?;
        config.credentials.runs_own_plugins = true;
        for source in &mut config.sources.file {
            source.merged_from.clone_from(&self.files);
        }
        Ok(config)
    }

    pub fn announce(&self, addresses: Addresses) -> io::Result<()> {
        let kubeconfig = yaml::write(&self.kubeconfig(addresses))
            .map_err(|e| io::Error::other(e.to_string()))?;
        let path = self.write(WRITTEN, &kubeconfig)?;
        let row = |context: &LocalContext| vec![context.name.clone(), context.id()];
        let heading = vec!["CONTEXT".into(), "CLUSTER".into()];
        let rows = Vec::from_iter([heading].into_iter().chain(self.contexts.iter().map(row)));
        print(&format!(
            "{}\n\nServing on https://{}, with health at http://{}/. In another terminal:\n\n  \
             export KUBECONFIG={}\n  kubectl get namespaces\n  fleetgate clusters\n",
            table(&rows),
            addresses.proxy,
            addresses.admin,
            shell_word(&path.to_string_lossy()),
        ))
    }

    fn kubeconfig(&self, addresses: Addresses) -> Value {
        let cluster = |context: &LocalContext| {
            json!({"name": context.id(), "cluster": {
                "server": format!("https://{}/clusters/{}", addresses.proxy, context.id()),
                "tls-server-name": "localhost",
                "certificate-authority-data": STANDARD.encode(&self.ca),
            }})
        };
        let context = |context: &LocalContext| {
            let LocalContext { name, namespace, .. } = context;
            let fields = json!({"cluster": context.id(), "user": "local", "namespace": namespace});
            json!({"name": name, "context": fields})
        };
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": self.current,
            "clusters": Vec::from_iter(self.contexts.iter().map(cluster)),
            "contexts": Vec::from_iter(self.contexts.iter().map(context)),
            "users": [{"name": "local", "user": {"tokenFile": self.folder.join("token")}}],
        })
    }

    /// Writes a serving certificate, and returns its CA. The CA's key is never stored.
    fn write_certificate(&self) -> Fallible<String> {
        let mut authority = CertificateParams::default();
        let name = format!("fleetgate local CA {}", random_hex::<4>()?);
        authority.distinguished_name.push(DnType::CommonName, name);
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
        let issuer = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let mut serving =
            CertificateParams::new(["localhost", "127.0.0.1", "::1"].map(String::from))?;
        serving.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        self.write("tls.crt", &serving.signed_by(&key, &issuer)?.pem())?;
        self.write("tls.key", &key.serialize_pem())?;
        self.write("ca.crt", &issuer.pem())?;
        Ok(issuer.pem())
    }

    /// Writes a file atomically, readable only by the user.
    fn write(&self, name: &str, content: &str) -> io::Result<PathBuf> {
        let draft = self.folder.join(".draft");
        let path = self.folder.join(name);
        let _ = fs::remove_file(&draft);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        file.write_all(content.as_bytes())?;
        fs::rename(draft, &path).map(|()| path)
    }
}

impl LocalContext {
    fn id(&self) -> String {
        format!("file/default/{}", self.cluster)
    }
}

/// Whether `serve --local` wrote the file.
pub fn owns(file: &Path) -> bool {
    file.with_file_name(MARKER).exists()
}

fn read_contexts(files: &[PathBuf]) -> Fallible<(Vec<LocalContext>, String)> {
    let disk = Disk::new(MAX_OWN_SIZE);
    let current = Kubeconfig::merge(files, &disk)?.current_context().map(String::from);
    // Each file is also read alone, so that a cluster's status can name the file of its context.
    let mut contexts = Vec::<LocalContext>::new();
    for file in files {
        let alone = Kubeconfig::merge(slice::from_ref(file), &disk);
        for (name, namespace) in alone.iter().flat_map(Kubeconfig::contexts) {
            if contexts.iter().all(|known| known.name != name) {
                contexts.push(LocalContext {
                    name: name.into(),
                    cluster: String::new(),
                    namespace: namespace.unwrap_or("default").into(),
                    file: file.clone(),
                });
            }
        }
    }
    let names = cluster_names(&Vec::from_iter(contexts.iter().map(|context| &*context.name)));
    contexts.iter_mut().zip(names).for_each(|(context, name)| context.cluster = name);
    let first = contexts.first().ok_or("found no context; name a kubeconfig after --local")?;
    let current = current.filter(|name| contexts.iter().any(|context| context.name == *name));
    // Default to a context only if it is the only one, since a guess could be a write to the wrong
    // cluster.
    let only = Some(first.name.clone()).filter(|_| contexts.len() == 1);
    Ok((contexts, current.or(only).unwrap_or_default()))
}

fn default_folder() -> Option<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("fleetgate"))
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    matches!((a.canonicalize(), b.canonicalize()), (Ok(a), Ok(b)) if a == b)
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', "'\\''")) }
}
