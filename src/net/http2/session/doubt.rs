//! The signs that a connection's server may be sick: an error, or a request with no answer.
//!
//! A webhook, an aggregated API or one caller's flood gives the same signs. So they only lead to a
//! check, which the pool makes.

use h2::Reason;

use super::Session;
use super::stream::ReplyProgress;
use crate::net::request::SendError;

#[derive(Default)]
pub struct Doubt {
    pub is_raised: bool,
    is_being_checked: bool,
    /// The streams that the last scan was the first to see.
    last_seen: std::ops::Range<u32>,
    were_any_awaited: bool,
}

impl Session {
    pub fn needs_scan(&self) -> bool {
        let doubt = &self.doubt;
        self.next_id > doubt.last_seen.end
            || doubt.were_any_awaited
            || self.has_busy_windows
            || (doubt.is_raised && !doubt.is_being_checked)
    }

    /// Returns whether a check should begin.
    pub fn scan(&mut self) -> bool {
        self.settle_windows();
        let doubt = &mut self.doubt;
        let awaited =
            Vec::from_iter(self.streams.iter().filter(|(_, it)| it.is_awaited()).map(|(id, _)| id));
        doubt.is_raised |= awaited.iter().any(|id| doubt.last_seen.contains(id));
        doubt.last_seen = doubt.last_seen.end..self.next_id;
        doubt.were_any_awaited = awaited.iter().any(|id| doubt.last_seen.contains(id));
        let begins = doubt.is_raised && !doubt.is_being_checked;
        if begins {
            (doubt.is_raised, doubt.is_being_checked) = (false, true);
        }
        begins
    }

    pub fn raise_doubt(&mut self) {
        self.doubt.is_raised = true;
        super::wake(&mut self.driver);
    }

    pub fn end_check(&mut self) {
        self.doubt.is_being_checked = false;
        super::wake(&mut self.driver);
    }

    /// Fails the reads that have no answer yet, so that they are sent again on another connection.
    pub fn give_up_reads(&mut self, why: &SendError) {
        let reads = self.streams.iter().filter(|(_, stream)| {
            matches!(stream.reply, ReplyProgress::Awaited { is_read: true, .. })
        });
        for id in Vec::from_iter(reads.map(|(id, _)| *id)) {
            self.reset(id, Reason::CANCEL, || why.clone());
        }
    }
}
