//! Which cluster an id has led to, and when that last changed. It outlives the id's removal, since
//! a cluster is often rebuilt by deleting its object and making it again.

use tokio::time::Instant;

use crate::util::digest::Digest;

#[derive(Clone, Default)]
pub struct Lineage {
    uid: Option<String>,
    /// A digest of the CAs that were trusted at the last check.
    authority: Option<Digest>,
    pub replaced_at: Option<Instant>,
}

impl Lineage {
    /// Takes the outcome of a check of the UID, which is `None` if the credential may not read it.
    /// Without two UIDs to compare, another CA counts as another cluster, as it would for a client
    /// that connects directly. Returns whether the cluster has been replaced.
    pub fn observe(&mut self, uid: Option<&str>, authority: Digest, now: Instant) -> bool {
        let former_authority = self.authority.replace(authority);
        let is_replaced = match (self.uid.as_deref(), uid) {
            (Some(former), Some(uid)) => former != uid,
            _ => former_authority.is_some_and(|former| former != authority),
        };
        if is_replaced {
            self.replaced_at = Some(now);
        }
        if is_replaced || uid.is_some() {
            self.uid = uid.map(Into::into);
        }
        is_replaced
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_uid_decides_wherever_there_are_two_and_the_ca_elsewhere() {
        let mut lineage = Lineage::default();
        let steps = [
            (Some("a"), 1, false),
            (Some("a"), 2, false),
            (Some("b"), 2, true),
            (None, 2, false),
            (Some("c"), 2, true),
            (None, 3, true),
            (Some("d"), 3, false),
        ];
        for (step, (uid, ca, is_replaced)) in steps.into_iter().enumerate() {
            assert_eq!(lineage.observe(uid, [ca; 32], Instant::now()), is_replaced, "step {step}");
        }
    }
}
