//! How much of a reply the server may send ahead of the caller, and the charge for it.
//!
//! A window starts small, doubles while the caller keeps up, and halves again when the caller's
//! account is short of room. An ordinary reply's whole window is charged in advance, so it can
//! always be received. Watches are too many and too quiet for that: one is charged only for what it
//! holds, and is ended if that is refused.

use std::sync::Arc;

use crate::net::budget::{Account, Charge, Need, OverBudget};

/// Each stream's window when it opens, and the least that it shrinks to.
pub const SMALLEST: u32 = 32 << 10;
pub const LARGEST: u32 = 1 << 20;
/// It is well above a reply's own window inside the tunnel, so the tunnel is not what slows a list.
pub const LARGEST_IN_TUNNEL: u32 = 4 << 20;
/// A connection in a tunnel that holds more than this has a stalled reader. Those are the first to
/// break when their account runs short.
const BACKLOG: u32 = 512 << 10;

pub struct Window {
    charge: Charge,
    kind: WindowKind,
    /// The window's target size, which `open` and `held` are topped up to.
    size: u32,
    /// What the server may still send.
    open: u32,
    /// Bytes that have been received and not yet passed on.
    held: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WindowKind {
    Reserved,
    /// Reserved too, but it starts small: a followed log may stay open and quiet for hours.
    Workload,
    Watch,
    /// A connection in a tunnel. Like a watch, it is charged only for what it holds.
    Tunnelled,
    /// A window that never grows, for probes. It is part of each cluster's fixed cost.
    Fixed,
}

pub enum Overflow {
    /// The server sent more than it was allowed to.
    Window,
    Budget,
}

impl Window {
    pub fn new(kind: WindowKind, account: &Arc<Account>) -> Result<Self, OverBudget> {
        let mut window =
            Self { charge: account.empty_charge(), kind, size: SMALLEST, open: SMALLEST, held: 0 };
        if matches!(kind, WindowKind::Reserved | WindowKind::Workload) {
            // With room to spare, a large reply need not wait for its window to grow.
            if kind == WindowKind::Reserved
                && window.charge.resize(LARGEST as usize, Need::Speculative).is_ok()
            {
                window.size = LARGEST;
            } else {
                window.charge.resize(SMALLEST as usize, Need::NewWork)?;
            }
        } else if kind == WindowKind::Tunnelled
            && account.has_room(LARGEST_IN_TUNNEL as usize, Need::Optional)
        {
            window.size = LARGEST_IN_TUNNEL;
        }
        Ok(window)
    }

    pub fn open(&self) -> u32 {
        self.open
    }

    pub fn receive(&mut self, bytes: usize) -> Result<(), Overflow> {
        self.open = self.open.checked_sub(bytes as u32).ok_or(Overflow::Window)?;
        self.held += bytes as u32;
        let need = match self.kind {
            WindowKind::Watch => Need::OpenRequest,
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
        if matches!(self.kind, WindowKind::Watch | WindowKind::Tunnelled) {
            self.charge.shrink_to(self.held as usize);
        }
    }

    /// Credit for the server, once half of the window has been used and passed on.
    pub fn replenish(&mut self) -> Option<u32> {
        if self.open + self.held > self.size / 2 {
            return None;
        }
        self.size = self.next_size();
        self.top_up()
    }

    /// Credit for all of the window that is neither open nor held.
    pub fn top_up(&mut self) -> Option<u32> {
        let credit = self.size - self.open - self.held;
        self.open += credit;
        (credit > 0).then_some(credit)
    }

    fn next_size(&mut self) -> u32 {
        let largest = if self.kind == WindowKind::Tunnelled { LARGEST_IN_TUNNEL } else { LARGEST };
        let larger = largest.min(self.size * 2);
        let smaller = SMALLEST.max(self.size / 2);
        let has_room = |bytes: u32| self.charge.account().has_room(bytes as usize, Need::Optional);
        match self.kind {
            WindowKind::Fixed => self.size,
            WindowKind::Watch | WindowKind::Tunnelled if has_room(larger) => larger,
            WindowKind::Watch | WindowKind::Tunnelled => smaller,
            WindowKind::Reserved | WindowKind::Workload if !has_room(0) => {
                self.charge.shrink_to(smaller as usize);
                smaller
            }
            WindowKind::Reserved | WindowKind::Workload => {
                match self.charge.resize(larger as usize, Need::Optional) {
                    Ok(()) => larger,
                    Err(_) => self.size,
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Limits;
    use crate::net::budget::{Budget, Capacity};

    fn budget() -> Budget {
        Budget::new(Capacity { memory: 64 << 20, descriptors: 1024 }, &Limits::default())
    }

    fn fill(account: &Arc<Account>, need: Need) -> Vec<Charge> {
        std::iter::from_fn(|| account.charge(4096, need).ok()).collect()
    }

    /// The window, in KiB, after each of six rounds in which the caller takes all that may come.
    fn rounds(window: &mut Window) -> [u32; 6] {
        [(); 6].map(|()| {
            let all = window.open() as usize;
            assert!(window.receive(all).is_ok());
            window.release(all);
            window.replenish().unwrap() >> 10
        })
    }

    #[test]
    fn a_window_grows_while_there_is_room_and_shrinks_while_there_is_not() {
        for kind in [WindowKind::Reserved, WindowKind::Watch] {
            let budget = budget();
            let account = budget.caller(&[1; 32]);
            let _busy = fill(&account, Need::Speculative);
            let mut window = Window::new(kind, &account).unwrap();
            assert_eq!(rounds(&mut window), [64, 128, 256, 512, 1024, 1024]);
            let _full = fill(&account, Need::NewWork);
            assert_eq!(rounds(&mut window), [512, 256, 128, 64, 32, 32]);
        }
    }

    #[test]
    fn a_reply_is_charged_in_advance_and_a_watch_only_for_what_it_holds() {
        let budget = budget();
        let account = budget.caller(&[1; 32]);
        let mut watch = Window::new(WindowKind::Watch, &account).unwrap();
        assert_eq!(budget.shared.used(), 0);
        let mut reply = Window::new(WindowKind::Reserved, &account).unwrap();
        assert_eq!((reply.top_up(), budget.shared.used()), (Some(LARGEST - SMALLEST), 1 << 20));

        let _full = fill(&account, Need::OpenRequest);
        assert!(Window::new(WindowKind::Reserved, &account).is_err());
        assert!(reply.receive(LARGEST as usize).is_ok());
        assert!(matches!(watch.receive(8192), Err(Overflow::Budget)));
    }
}
