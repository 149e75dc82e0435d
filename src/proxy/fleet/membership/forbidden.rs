//! The clusters that a watch's caller may not use.
//!
//! Each costs a review to ask about again, and a tenant may be refused thousands. So they are not
//! looked at when they change, but take turns.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use super::ENTRY_COST;
use crate::model::ClusterId;
use crate::net::budget::{Account, Charge, Need, OverBudget};

pub struct ForbiddenClusters {
    ids: HashSet<ClusterId>,
    turns: VecDeque<ClusterId>,
    charge: Charge,
}

impl ForbiddenClusters {
    pub fn new(account: &Arc<Account>) -> Self {
        Self { ids: HashSet::new(), turns: VecDeque::new(), charge: account.empty_charge() }
    }

    pub fn len(&self) -> usize {
        self.turns.len()
    }

    pub fn contains(&self, id: &ClusterId) -> bool {
        self.ids.contains(id)
    }

    /// Gives the cluster the next turn, since a new cluster's grant often comes just after it.
    pub fn add_first(&mut self, id: ClusterId) -> Result<(), OverBudget> {
        self.add_last(id)?;
        self.turns.rotate_right(1);
        Ok(())
    }

    pub fn add_last(&mut self, id: ClusterId) -> Result<(), OverBudget> {
        self.charge.resize((self.len() + 1) * ENTRY_COST, Need::NewWork)?;
        self.ids.insert(id.clone());
        self.turns.push_back(id);
        Ok(())
    }

    pub fn remove(&mut self, id: &ClusterId) {
        if self.ids.remove(id) {
            self.turns.retain(|other| other != id);
            self.charge.shrink_to(self.len() * ENTRY_COST);
        }
    }

    pub fn take_next(&mut self) -> Option<ClusterId> {
        let id = self.turns.pop_front()?;
        self.ids.remove(&id);
        self.charge.shrink_to(self.len() * ENTRY_COST);
        Some(id)
    }
}
