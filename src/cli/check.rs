//! `fleetgate check`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, ValueEnum};
use futures_util::future::join_all;
use jiff::Timestamp;

use super::output::{complain, print};
use super::{CommandResult, Fallible, describe};
use crate::config::{AnyConfig, Config, ManagementSettings, PublishConfig, Sources};
use crate::control::own_client::check_management;
use crate::control::renewal::{Minter, mint_once};
use crate::control::source::{self, Manifests, SourceRules};
use crate::model::{State, Status, StatusList};
use crate::publish::read_ca;
use crate::serve;
use crate::util::text;

pub const EXAMPLES: &str = "\
Exits 1 if the configuration or any cluster is invalid, or if it finds nothing it understands.

Examples:
  fleetgate check --config fleetgate.yaml
  fleetgate check --all-contexts ~/.kube/config
  helm template fleetgate deploy/helm/fleetgate -n fleetgate -f values.yaml --dry-run=server | fleetgate check -
  kubectl -n team-a get clusters,secrets -o yaml | fleetgate check -";

const MAX_INPUT: usize = 256 << 20;
/// The name that messages give to `-`.
const STDIN: &str = "stdin";

#[derive(Args)]
pub struct CheckCommand {
    /// Validate this ProxyConfig or PublishConfig. The files are judged by the first kind; without
    /// one, every source is on.
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: CheckFormat,
    /// Go online, and try once to obtain each cloud token, plugin credential or registered token.
    #[arg(long)]
    mint: bool,
    /// Check each context of a kubeconfig, and not only the current one.
    #[arg(long)]
    all_contexts: bool,
    /// Kubeconfigs, manifests of clusters and their Secrets, or a rendered chart. `-` is standard input.
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum CheckFormat {
    Text,
    Json,
}

/// The configurations that were checked.
#[derive(Default)]
struct Configurations {
    /// The first of these judges the other inputs.
    proxies: Vec<Config>,
    errors: Vec<String>,
}

impl CheckCommand {
    pub async fn run(mut self) -> CommandResult {
        if self.config.is_none() && self.files.is_empty() {
            if io::stdin().is_terminal() {
                return Err(
                    "nothing to check; give --config, files, or - for standard input".into()
                );
            }
            self.files.push("-".into());
        }
        let mut configurations = Configurations::default();
        if let Some(path) = &self.config {
            configurations.add_file(path, AnyConfig::load(path)?);
        }
        let mut manifests = Manifests::default();
        manifests.all_contexts = self.all_contexts;
        let mut unreadable = Vec::new();
        for path in &self.files {
            let mut add = || -> Fallible<()> { Ok(manifests.add(name(path), read(path)?)?) };
            if let Err(cause) = add() {
                unreadable.push(format!("{}: {cause}", name(path).display()));
            }
        }
        configurations.add_those_of(&manifests);
        let Configurations { proxies, mut errors } = configurations;
        errors.extend(unreadable);

        let rules = proxies.first().map(SourceRules::new).unwrap_or_default();
        let sources = proxies.first().map_or_else(Sources::all, |config| config.sources.clone());
        let mut specs = manifests.specs(&sources, &rules);
        if specs.is_empty()
            && manifests.in_config_maps.is_empty()
            && errors.is_empty()
            && self.files.len() > manifests.configurations.len()
        {
            errors.push(
                "the input holds no kubeconfig, and no cluster that a source would serve".into(),
            );
        }
        for config in &proxies {
            let rules = SourceRules::new(config);
            specs.extend(config.sources.file.iter().map(|file| source::resolve_file(file, &rules)));
        }
        if self.mint {
            let (settings, upstream) =
                proxies.into_iter().next().map(|c| (c.credentials, c.upstream)).unwrap_or_default();
            let minter = Minter::new(&settings, upstream, None);
            specs = join_all(specs.iter().map(|spec| mint_once(&minter, spec))).await;
        } else if specs.iter().flat_map(|spec| spec.candidates()).any(|c| c.mint.is_some()) {
            complain(
                "note",
                "fleetgate obtains some of these credentials itself; --mint tries that",
            );
        }
        let now = Timestamp::now();
        let mut items = Vec::from_iter(specs.iter().map(|spec| spec.status(0, now)));
        items.sort_by(|a, b| a.id.cmp(&b.id));

        let is_bad =
            |item: &Status| item.state != State::Pending || item.credential.renewal_error.is_some();
        let bad = Vec::from_iter(items.iter().filter(|item| is_bad(item)).map(|item| &*item.id));
        if items.len() > 1 && !bad.is_empty() {
            let (count, all, ids) = (bad.len(), items.len(), text::excerpt(&bad.join(", "), 400));
            errors.push(format!("{count} of {all} clusters cannot be used: {ids}"));
        }
        let failed = !errors.is_empty() || !bad.is_empty();
        match self.output {
            CheckFormat::Json => print(&serde_json::to_string_pretty(&StatusList {
                items,
                ..StatusList::default()
            })?)?,
            CheckFormat::Text => items.iter().try_for_each(|item| {
                // `check` contacts no cluster, so a pending one is as usable as it can tell.
                let verdict = match item.state {
                    State::Pending => "usable".into(),
                    state => state.to_string(),
                };
                print(&describe::status(item, &verdict, now))
            })?,
        }
        manifests.notes.sort();
        manifests.notes.dedup();
        manifests.notes.iter().for_each(|note| complain("note", note));
        errors.iter().for_each(|error| complain("error", error));
        Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

impl Configurations {
    /// Checks the files that the configuration names too.
    fn add_file(&mut self, path: &Path, config: AnyConfig) {
        let errors = match &config {
            AnyConfig::Proxy(config) => check_proxy_files(config),
            AnyConfig::Publish(config) => check_publisher_files(config),
        };
        if errors.is_empty() {
            note_valid(path);
        }
        self.errors.extend(errors);
        if let AnyConfig::Proxy(config) = config {
            self.proxies.push(*config);
        }
    }

    /// One from a ConfigMap or from standard input is only parsed, since its files are elsewhere.
    fn add_those_of(&mut self, manifests: &Manifests) {
        let files =
            manifests.configurations.iter().map(|found| (found, found.0 != Path::new(STDIN)));
        let embedded = manifests.in_config_maps.iter().map(|found| (found, false));
        for ((place, text), is_file) in files.chain(embedded) {
            match AnyConfig::parse(place, text) {
                Ok(config) if is_file => self.add_file(place, config),
                Ok(_) => note_valid(place),
                Err(error) => self.errors.push(error.to_string()),
            }
        }
    }
}

fn check_proxy_files(config: &Config) -> Vec<String> {
    let (faults, missing) = serve::check_files(config);
    missing.iter().for_each(|path| note_missing(path));
    faults.iter().map(ToString::to_string).chain(check_kubeconfig(&config.management)).collect()
}

fn check_publisher_files(config: &PublishConfig) -> Vec<String> {
    let ca = config.proxy.ca_file.as_deref().filter(|path| is_here(path));
    let fault =
        ca.and_then(|path| read_ca(path).err()).map(|cause| format!("proxy.caFile {cause}"));
    fault.into_iter().chain(check_kubeconfig(&config.management)).collect()
}

fn check_kubeconfig(management: &ManagementSettings) -> Option<String> {
    let path = management.kubeconfig.as_deref().filter(|path| is_here(path))?;
    check_management(path, management.context.as_deref()).err().map(|error| error.to_string())
}

fn is_here(path: &Path) -> bool {
    if !path.exists() {
        note_missing(path);
    }
    path.exists()
}

fn note_valid(place: &Path) {
    complain("ok", &format!("{} is a valid configuration", place.display()));
}

fn note_missing(path: &Path) {
    complain("note", &format!("{} is not here to check; it is needed at start", path.display()));
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let is_stdin = path == Path::new("-");
    if is_stdin { text::read(io::stdin(), MAX_INPUT) } else { text::read_file(path, MAX_INPUT) }
}

fn name(path: &Path) -> &Path {
    if path == Path::new("-") { Path::new(STDIN) } else { path }
}
