//! Telling whether a server is the management cluster itself.

use std::time::Duration;

use tokio::sync::SetOnce;
use tokio::time::timeout;

use crate::model::SourceKind;
use crate::util::digest::Digest;

/// How long a file's cluster waits for the management cluster's UID. Unlike any other, it can be
/// served by a replica that starts while the management cluster is down.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct OwnCluster {
    /// The UID of its `kube-system` namespace, once that has been read.
    pub uid: SetOnce<String>,
    authority: Digest,
}

impl OwnCluster {
    pub fn new(authority: Digest) -> Self {
        Self { uid: SetOnce::new(), authority }
    }

    /// `uid` is `None` if the server's credential may not read it. Without two UIDs to compare, the
    /// same CA counts as the same cluster.
    pub(super) async fn is(
        &self,
        uid: Option<&str>,
        authority: Digest,
        source: SourceKind,
    ) -> bool {
        let own = match (uid, source) {
            (None, _) => None,
            (_, SourceKind::File) => timeout(PATIENCE, self.uid.wait()).await.ok(),
            _ => Some(self.uid.wait().await),
        };
        uid.zip(own).map_or(authority == self.authority, |(uid, own)| uid == own)
    }
}
