//! From what fleet managers write to [`ClusterSpec`]s.
//!
//! Each manager is two pure functions (see [`manager`]). Around them, `catalog` follows the
//! management cluster, `file` follows the disk, and `offline` reads manifests for `check`.

mod catalog;
mod choice;
mod contexts;
mod feed;
mod file;
mod manager;
mod offline;
mod rules;
mod secret;
mod stamps;

use std::sync::Arc;

use tokio::sync::mpsc;

pub use contexts::cluster_names;
pub use file::resolve_once as resolve_file;
pub use manager::CUSTOM_RESOURCES;
pub use offline::Manifests;
pub use rules::SourceRules;

use crate::cluster::spec::Update;
use crate::config::Config;
use crate::model::{ClusterId, SourceKind};
use crate::net::management::Management;

/// Asks a cluster's source to read its Secret again, ahead of any watch or poll.
#[derive(Clone)]
pub struct Refresher {
    files: mpsc::UnboundedSender<ClusterId>,
    secrets: mpsc::UnboundedSender<ClusterId>,
}

impl Refresher {
    pub fn refresh(&self, id: &ClusterId) {
        let source = if id.source() == SourceKind::File { &self.files } else { &self.secrets };
        // The channel is closed only while the process exits.
        let _ = source.send(id.clone());
    }
}

/// Returns the future that follows every configured source. It ends only if a part has panicked.
pub fn follow(
    config: Arc<Config>,
    rules: SourceRules,
    management: Option<Management>,
    updates: mpsc::UnboundedSender<Update>,
) -> (Refresher, impl Future<Output = ()>) {
    let (files, file_requests) = mpsc::unbounded_channel();
    let (secrets, secret_requests) = mpsc::unbounded_channel();
    let task = async move {
        let rules = Arc::new(rules);
        let report = move |update| drop(updates.send(update));
        // Read the files first, so that the catalog's report of the sync covers them too.
        let Some(files) = file::FileClusters::start(&config, rules.clone(), report.clone()).await
        else {
            return;
        };
        let secrets = async {
            match management.filter(|_| config.sources.reads_secrets()) {
                Some(management) => {
                    catalog::run(management, &config, rules, secret_requests, report).await;
                }
                None => {
                    report(Update::Synced);
                    std::future::pending().await
                }
            }
        };
        tokio::select! {
            _ = files.follow(file_requests) => {}
            () = secrets => {}
        }
    };
    (Refresher { files, secrets }, task)
}
