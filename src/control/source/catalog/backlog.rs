//! The clusters that wait to be resolved. Namespaces take turns, so that one tenant's costly or
//! restless Secrets delay only that tenant's rotations.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::model::ClusterId;

#[derive(Default)]
pub struct Backlog {
    turns: VecDeque<String>,
    by_namespace: HashMap<String, VecDeque<ClusterId>>,
    waiting: HashSet<ClusterId>,
}

impl Backlog {
    pub fn push(&mut self, id: &ClusterId) {
        if self.waiting.insert(id.clone()) {
            let queue = self.by_namespace.entry(id.namespace().into()).or_default();
            if queue.is_empty() {
                self.turns.push_back(id.namespace().into());
            }
            queue.push_back(id.clone());
        }
    }

    pub fn pop(&mut self) -> Option<ClusterId> {
        let namespace = self.turns.pop_front()?;
        let queue = self.by_namespace.get_mut(&namespace)?;
        let id = queue.pop_front()?;
        match queue.is_empty() {
            true => drop(self.by_namespace.remove(&namespace)),
            false => self.turns.push_back(namespace),
        }
        self.waiting.remove(&id);
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn namespaces_take_turns_and_a_cluster_waits_only_once() {
        let mut backlog = Backlog::default();
        for id in ["capi/a/1", "capi/a/2", "capi/a/1", "capi/a/3", "capi/b/1"] {
            backlog.push(&ClusterId::parse(id).unwrap());
        }
        let order: Vec<_> = std::iter::from_fn(|| backlog.pop()).map(|id| id.to_string()).collect();
        assert_eq!(order, ["capi/a/1", "capi/b/1", "capi/a/2", "capi/a/3"]);
    }
}
