//! Makes one cluster's writes, or only lists them, and keeps the risky ones within the budget.

use std::cell::Cell;

use tracing::info;

use super::Publisher;
use super::objects::PointerChange;
use crate::config::PublishTarget;
use crate::model::ClusterId;
use crate::net::management::CallError;

pub enum Mode {
    Live,
    /// Nothing is written, and evidence is taken to have lasted.
    DryRun {
        allowance: Cell<usize>,
    },
}

pub struct PointerWriter<'a> {
    pub publisher: &'a Publisher,
    pub mode: &'a Mode,
    pub id: &'a ClusterId,
    /// The writes so far, in words.
    pub done: Vec<String>,
}

impl PointerWriter<'_> {
    pub async fn write(
        &mut self,
        target: &PublishTarget,
        writes: &[PointerChange],
    ) -> Result<(), CallError> {
        for write in writes {
            if let Mode::Live = self.mode {
                write.send(&self.publisher.management).await?;
                info!(target = target.name, cluster = %self.id, write = write.to_string(), "wrote a pointer");
                self.publisher.report.count_write(target, write.into());
            }
            self.done.push(write.to_string());
        }
        Ok(())
    }

    /// Counts the writes as one change. Returns false, and makes none, if the budget has no room.
    pub async fn write_within_budget(
        &mut self,
        target: &PublishTarget,
        writes: &[PointerChange],
    ) -> Result<bool, CallError> {
        let Publisher { lease, management, .. } = self.publisher;
        let has_room = match self.mode {
            Mode::DryRun { allowance } => allowance.replace(allowance.get().saturating_sub(1)) > 0,
            Mode::Live if lease.allowance().await? == 0 => false,
            Mode::Live => {
                // Try them first, so that a write which is always refused cannot use up the budget.
                for write in writes {
                    write.rehearse(management).await?;
                }
                lease.spend().await?
            }
        };
        if has_room {
            self.write(target, writes).await?;
        }
        Ok(has_room)
    }
}
