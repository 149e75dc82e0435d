//! How much of a reply the server may send ahead of the caller, and the charge for it.
//!
//! A window starts as large as the link calls for and the budget can spare. It grows while the caller keeps
//! up, and halves when the caller's account is short of room.
//!
//! A reserved window is charged in advance, so it can always be received. Watches are too many and too quiet
//! for that: one is charged only for what it holds, and is ended if that is refused. On a far link its
//! window is reserved while it is busy, and settles when it has gone quiet.

use std::sync::Arc;

use crate::net::budget::{Account, Charge, Need, OverBudget};

/// Each stream's window when it opens, and the least that it shrinks to.
pub const SMALLEST: u32 = 32 << 10;
/// All but the largest replies fit in this, since those over 128 KiB are compressed.
const MODEST: u32 = 256 << 10;
/// A window may grow to this on any link.
pub const USUAL: u32 = 1 << 20;
/// The window of Go's client. A connection in a tunnel has at least this, so that the tunnel is not what
/// slows a list.
pub const WIDE: u32 = 4 << 20;
pub const LARGEST: u32 = 32 << 20;
const GROWTH: u32 = 4;
/// A connection in a tunnel that holds more than this has a stalled reader. Those are the first to
/// break when their account runs short.
const BACKLOG: u32 = 512 << 10;

pub struct Window {
    charge: Charge,
    kind: WindowKind,
    /// Whether the charge is for all of `size`, and not only for `held`.
    is_reserved: bool,
    /// Whether it has been widened or replenished since the last call of [`Self::settle`].
    is_busy: bool,
    /// The window's target size, which `open` and `held` are topped up to.
    size: u32,
    /// What the server may still send.
    open: u32,
    /// Bytes that have been received and not yet passed on.
    held: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WindowKind {
    /// An ordinary reply, whose window is always reserved.
    Reply,
    /// Reserved too, but on a near link it starts small: a followed log may stay open and quiet for hours.
    Workload,
    Watch,
    /// A watch that begins with an event for each object. It starts wider than others.
    ListingWatch,
    /// A connection in a tunnel. It is charged only for what it holds.
    Tunnelled,
    /// A window that never grows, for probes. It is part of each cluster's fixed cost.
    Fixed,
}

/// What a connection's link calls for.
#[derive(Clone, Copy)]
pub struct LinkFit {
    pub largest: u32,
    pub is_far: bool,
}

pub enum Overflow {
    /// The server sent more than it was allowed to.
    Window,
    Budget,
}

impl Window {
    pub fn new(kind: WindowKind, account: &Arc<Account>) -> Result<Self, OverBudget> {
        let is_reserved = matches!(kind, WindowKind::Reply | WindowKind::Workload);
        let charge =
            account.charge(if is_reserved { SMALLEST as usize } else { 0 }, Need::NewWork)?;
        Ok(Self {
            charge,
            kind,
            is_reserved,
            is_busy: false,
            size: SMALLEST,
            open: SMALLEST,
            held: 0,
        })
    }

    /// The first credit, so that a large reply need not wait for its window to grow.
    pub fn widen(&mut self, link: LinkFit) -> Option<u32> {
        // A window of twice `WIDE` needs room for two such, and one of four times for four, so that the first
        // request does not take all that is spare.
        let is_spare = |size: u32| {
            let room = size as usize * size.div_ceil(WIDE) as usize;
            size <= WIDE || self.charge.account().has_room(room, Need::Speculative)
        };
        // A watch keeps its credit after it has settled, and so gets no more than it is likely to use.
        let mut first = match self.kind {
            WindowKind::Watch => USUAL,
            WindowKind::ListingWatch => link.largest.min(WIDE),
            _ => link.largest,
        };
        while !is_spare(first) {
            first = WIDE.max(first / 2);
        }
        match self.kind {
            WindowKind::Tunnelled if self.has_room(WIDE) => self.size = first.max(WIDE),
            WindowKind::Tunnelled | WindowKind::Fixed => {}
            kind if kind != WindowKind::Reply && !link.is_far => {}
            _ => {
                let is_wider =
                    self.reserve(first, Need::Speculative) || self.reserve(MODEST, Need::Likely);
                self.is_busy = is_wider && self.is_watch();
            }
        }
        self.top_up()
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Gives up the reservation of a watch that has gone quiet. Returns whether to call this again.
    pub fn settle(&mut self) -> bool {
        let was_busy = std::mem::take(&mut self.is_busy);
        if self.is_watch() && !was_busy {
            self.is_reserved = false;
            self.charge.shrink_to(self.held as usize);
        }
        was_busy
    }

    pub fn open(&self) -> u32 {
        self.open
    }

    pub fn receive(&mut self, bytes: usize) -> Result<(), Overflow> {
        self.open = self.open.checked_sub(bytes as u32).ok_or(Overflow::Window)?;
        self.held += bytes as u32;
        let need = match self.kind {
            _ if self.is_reserved => return Ok(()),
            _ if self.is_watch() => Need::OpenRequest,
            WindowKind::Tunnelled if self.held > BACKLOG => Need::Optional,
            WindowKind::Tunnelled => Need::OpenConnection,
            _ => return Ok(()),
        };
        if self.charge.resize(self.held as usize, need).is_err() {
            self.charge.account().count_drop();
            return Err(Overflow::Budget);
        }
        Ok(())
    }

    pub fn release(&mut self, bytes: usize) {
        self.held -= bytes as u32;
        if !self.is_reserved {
            self.charge.shrink_to(self.held as usize);
        }
    }

    /// Credit for the server, once half of the window has been used and passed on.
    pub fn replenish(&mut self, link: impl FnOnce() -> LinkFit) -> Option<u32> {
        if self.open + self.held > self.size / 2 {
            return None;
        }
        let link = link();
        let was_busy = self.is_busy;
        self.is_busy = link.is_far && self.is_watch();
        match self.kind {
            WindowKind::Fixed => {}
            _ if self.is_reserved || was_busy => self.resize_reserved(link.largest),
            WindowKind::Tunnelled => self.resize_unreserved(link.largest.max(WIDE)),
            _ => self.resize_unreserved(self.size.max(USUAL)),
        }
        self.top_up()
    }

    /// Credit for all of the window that is neither open nor held.
    fn top_up(&mut self) -> Option<u32> {
        let credit = self.size - self.open - self.held;
        self.open += credit;
        (credit > 0).then_some(credit)
    }

    fn resize_reserved(&mut self, largest: u32) {
        let most = if self.has_room(0) { largest } else { 0 };
        let size = most.min(self.grown(GROWTH)).max(self.halved());
        if !self.reserve(size, Need::Optional) && !self.is_reserved {
            self.size = self.halved();
        }
    }

    /// It only doubles, since many streams may each be told that the same room is free.
    fn resize_unreserved(&mut self, largest: u32) {
        let size = largest.min(self.grown(2)).max(self.halved());
        self.size = if self.has_room(size) { size } else { self.halved() };
    }

    fn reserve(&mut self, size: u32, need: Need) -> bool {
        let is_granted = self.charge.resize(size as usize, need).is_ok();
        if is_granted {
            (self.size, self.is_reserved) = (size, true);
        }
        is_granted
    }

    /// A wider window would only hold more for a caller that is behind.
    fn grown(&self, factor: u32) -> u32 {
        if self.held > self.size / 4 { self.size } else { self.size * factor }
    }

    fn is_watch(&self) -> bool {
        matches!(self.kind, WindowKind::Watch | WindowKind::ListingWatch)
    }

    fn halved(&self) -> u32 {
        SMALLEST.max(self.size / 2)
    }

    fn has_room(&self, bytes: u32) -> bool {
        self.charge.account().has_room(bytes as usize, Need::Optional)
    }
}

#[cfg(test)]
mod tests;
