//! The rules of a ProxyConfig that deserialization does not check, and where its paths lead.

use std::collections::BTreeSet;
use std::path::Path;

use super::InvalidSetting;
use super::load::ConfigFile;
use super::{Config, Limits, ManagementSettings};
use crate::model::{ClusterId, SourceKind};

const LARGEST_REPLY_HEADER_SIZE: usize = 256 << 10;

impl ConfigFile for Config {
    const KIND: &str = "ProxyConfig";

    fn validate(&self) -> Result<(), InvalidSetting> {
        let sources = &self.sources;
        if !sources.reads_secrets() && sources.file.is_empty() {
            return Err("sources lists no source, so there would be no cluster to serve".into());
        }
        let overridden = self.identity.overrides.iter().flat_map(|entry| &entry.namespaces);
        let allowed = self.credentials.allow.iter().flat_map(|entry| &entry.namespaces);
        sources.validate()?;
        let own = self.locks.iter().map(|locks| &locks.namespace);
        let listed = sources.named_namespaces().chain(overridden).chain(own);
        for (entry, number) in self.credentials.allow.iter().zip(1..) {
            entry.validate().map_err(|why| format!("entry {number} of credentials.allow {why}"))?;
        }
        for namespace in listed.chain(allowed.filter(|namespace| *namespace != "*")) {
            ClusterId::new(SourceKind::Secret, namespace, "any")
                .map_err(|error| format!("namespace {namespace:?}: {error}"))?;
        }
        let templates = sources.secret.iter().flat_map(|it| [&it.server, &it.tls_server_name]);
        for template in templates.flatten() {
            if template.replace("{name}", "").replace("{namespace}", "").contains(['{', '}']) {
                let why = "has a placeholder other than {name} and {namespace}";
                return Err(format!("{template:?} {why}").into());
            }
        }
        self.authorization.validate()?;
        for (entry, number) in self.limits.overrides.iter().zip(1..) {
            if entry.users.is_empty() && entry.groups.is_empty() {
                let why = "names no users and no groups";
                return Err(format!("entry {number} of limits.overrides {why}").into());
            }
        }
        let mut ids = BTreeSet::new();
        if let Some(file) = sources.file.iter().find(|file| !ids.insert(&file.id)) {
            return Err(format!("sources.file lists {} twice", file.id).into());
        }
        if self.shutdown.drain.get() > self.shutdown.timeout.get() {
            return Err("shutdown.drain is longer than shutdown.timeout".into());
        }
        if self.limits.memory_budget.is_some_and(|size| size.get() < Limits::MIN_MEMORY_BUDGET) {
            return Err(
                "limits.memoryBudget is under 16Mi; write it with a unit, such as 512Mi".into()
            );
        }
        if let Some(budget) = self.limits.memory_budget {
            self.document_cache.size_within(budget.get())?;
        }
        if self.upstream.max_reply_header_size.get() > LARGEST_REPLY_HEADER_SIZE {
            return Err("upstream.maxReplyHeaderSize is over 256Ki".into());
        }
        self.management.validate()
    }

    fn anchor_paths(&mut self, folder: &Path) {
        let audit = self.audit.path.as_mut();
        let plugins = self.credentials.allow.iter_mut().filter_map(|entry| entry.exec.as_mut());
        let commands = plugins.map(|plugin| &mut plugin.command);
        let optional = [
            self.tls.client_ca_file.as_mut(),
            self.management.kubeconfig.as_mut(),
            self.authentication.token_file.as_mut(),
            audit.filter(|path| *path != Path::new("-")),
        ];
        let for_agents = self.agents.iter_mut().flat_map(|agents| &mut agents.tls);
        let paths = [&mut self.tls.cert_file, &mut self.tls.key_file]
            .into_iter()
            .chain(for_agents.flat_map(|tls| [&mut tls.cert_file, &mut tls.key_file]))
            .chain(optional.into_iter().flatten())
            .chain(self.sources.file.iter_mut().map(|file| &mut file.path))
            .chain(commands.filter(|command| command.components().count() > 1));
        for path in paths {
            *path = folder.join(&path);
        }
    }
}

impl ManagementSettings {
    pub(super) fn validate(&self) -> Result<(), InvalidSetting> {
        if self.context.is_some() && self.kubeconfig.is_none() {
            return Err("management.context needs management.kubeconfig".into());
        }
        Ok(())
    }
}
