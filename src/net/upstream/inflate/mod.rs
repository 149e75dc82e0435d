//! A reply in gzip, inflated no faster than its caller reads it.
//!
//! kube-apiserver ends a gzip member at each flush of a watch, so an idle watch holds no inflater.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use flate2::{Decompress, FlushDecompress, Status};
use tokio::task::yield_now;

use super::UpstreamBody;
use crate::net::budget::{Account, Charge, Need, OverBudget, costs};
use crate::net::wire::Broken;

const CHUNK: usize = 64 << 10;
/// The charge while a member is being inflated, or its last chunk passed on.
const COST: usize = costs::INFLATER + CHUNK;
const WINDOW_BITS: u8 = 15;
/// After this much work, other requests get a turn, as they do after as many plain bytes. A byte that
/// comes out counts as one, and a byte that goes in as several, since it may begin a Huffman table.
const WORK_PER_TURN: usize = 128 << 10;
const WORK_PER_INPUT_BYTE: usize = 8;
const WORK_PER_MEMBER: usize = 2 << 10;
const INPUT_PER_STEP: usize = 4 << 10;
/// A reply is cut off after this many bytes in a row that give less than half their number. No
/// caller could slow those down by not reading.
const MAX_WASTE: usize = 16 << 10;

/// The memory to inflate one reply. It is taken before gzip is asked for, so a reply of one member is
/// never cut off for want of it. A watch must find it anew after each pause, as it must for plain events.
pub struct InflaterRoom(Charge);

pub(super) struct Inflater {
    compressed: UpstreamBody,
    input: Bytes,
    /// `None` between two members.
    member: Option<Box<Decompress>>,
    charge: Charge,
    has_begun: bool,
    /// The last chunk was full, so the member may have more with no further input.
    has_more: bool,
    work: usize,
    waste: usize,
}

impl InflaterRoom {
    pub fn take(account: &Arc<Account>) -> Result<Self, OverBudget> {
        account.charge(COST, Need::Optional).map(Self)
    }
}

impl Inflater {
    pub fn new(compressed: UpstreamBody, InflaterRoom(charge): InflaterRoom) -> Self {
        Self {
            compressed,
            input: Bytes::new(),
            member: None,
            charge,
            has_begun: false,
            has_more: false,
            work: 0,
            waste: 0,
        }
    }

    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Broken>>> {
        loop {
            if self.work >= WORK_PER_TURN {
                self.work = 0;
                ready!(pin!(yield_now()).poll(cx));
            }
            if self.needs_input() {
                // Free the last chunk before its window and its charge are given back.
                self.input = Bytes::new();
                if self.has_begun && self.member.is_none() {
                    self.charge.shrink_to(0);
                }
                match ready!(self.compressed.poll_chunk(cx)) {
                    Some(chunk) => self.input = chunk?,
                    None => return Poll::Ready(self.member.is_some().then_some(Err(Broken))),
                }
            }
            let chunk = self.inflate_chunk()?;
            if !chunk.is_empty() {
                return Poll::Ready(Some(Ok(chunk)));
            }
        }
    }

    pub fn is_end(&self) -> bool {
        self.needs_input() && self.member.is_none() && self.compressed.is_end()
    }

    fn needs_input(&self) -> bool {
        self.input.is_empty() && !self.has_more
    }

    fn inflate_chunk(&mut self) -> Result<Bytes, Broken> {
        if self.charge.resize(COST, Need::OpenRequest).is_err() {
            self.charge.account().count_drop();
            return Err(Broken);
        }
        self.has_begun = true;
        let mut chunk = Vec::with_capacity(CHUNK);
        while !self.needs_input() && chunk.len() < CHUNK && self.work < WORK_PER_TURN {
            self.step(&mut chunk)?;
        }
        // Copy a chunk that is mostly empty, since only its bytes are counted from here on.
        Ok(if chunk.len() < CHUNK / 2 { Bytes::copy_from_slice(&chunk) } else { chunk.into() })
    }

    fn step(&mut self, chunk: &mut Vec<u8>) -> Result<(), Broken> {
        let member = self.member.get_or_insert_with(|| Decompress::new_gzip(WINDOW_BITS).into());
        let input = &self.input[..self.input.len().min(INPUT_PER_STEP)];
        let (taken_before, given_before) = (member.total_in(), chunk.len());
        let status = member.decompress_vec(input, chunk, FlushDecompress::None);
        let (taken, given) =
            ((member.total_in() - taken_before) as usize, chunk.len() - given_before);

        self.input.advance(taken);
        self.work += WORK_PER_INPUT_BYTE * taken + given;
        self.waste = (self.waste + taken).saturating_sub(2 * given);
        if status.map_err(|_| Broken)? == Status::StreamEnd {
            self.member = None;
            self.work += WORK_PER_MEMBER;
        }
        self.has_more = self.member.is_some() && chunk.len() == CHUNK;
        if self.waste > MAX_WASTE { Err(Broken) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests;
