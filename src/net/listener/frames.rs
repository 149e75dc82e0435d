//! Following the frame boundaries in what an HTTP/2 caller sends. h2 does the parsing, but does not
//! say how much it holds of a header block that is not finished.

use smart_default::SmartDefault;

use crate::net::wire::frame::{CONTINUATION, END_HEADERS, HEADERS, Header, take_up_to};

const PREFACE: usize = 24;

#[derive(SmartDefault)]
pub struct FrameTracker {
    header: [u8; Header::SIZE],
    header_filled: usize,
    #[default(PREFACE)]
    payload_left: usize,
    ends_block: bool,
    /// The bytes so far of a header block that spans several frames.
    unfinished_block: usize,
}

impl FrameTracker {
    /// The bytes up to the end of the current frame, or of its header while that is incomplete.
    pub fn until_boundary(&self) -> usize {
        match self.payload_left {
            0 => Header::SIZE - self.header_filled,
            left => left,
        }
    }

    pub fn unfinished_block(&self) -> usize {
        self.unfinished_block
    }

    /// Returns how many header blocks ended in `bytes`.
    pub fn advance(&mut self, mut bytes: &[u8]) -> usize {
        let mut blocks_ended = 0;
        while !bytes.is_empty() {
            let step = take_up_to(&mut bytes, self.until_boundary());
            if self.payload_left > 0 {
                self.payload_left -= step.len();
            } else {
                self.header[self.header_filled..][..step.len()].copy_from_slice(step);
                self.header_filled += step.len();
                if self.header_filled < Header::SIZE {
                    break;
                }
                self.begin_frame();
            }
            if self.payload_left == 0 && std::mem::take(&mut self.ends_block) {
                self.unfinished_block = 0;
                blocks_ended += 1;
            }
        }
        blocks_ended
    }

    fn begin_frame(&mut self) {
        let [a, b, c, kind, flags, ..] = self.header;
        self.header_filled = 0;
        self.payload_left = u32::from_be_bytes([0, a, b, c]) as usize;
        if matches!(kind, HEADERS | CONTINUATION) {
            self.ends_block = flags & END_HEADERS != 0;
            if !self.ends_block {
                self.unfinished_block += self.payload_left;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, length: u8) -> Vec<u8> {
        [vec![0, 0, length, kind, flags, 0, 0, 0, 1], vec![HEADERS; length.into()]].concat()
    }

    #[test]
    fn a_block_counts_until_its_last_byte_however_it_is_cut_up() {
        let opening =
            [vec![0; PREFACE], frame(4, 0, 0), frame(HEADERS, 0, 100), frame(CONTINUATION, 0, 50)];
        let closing = frame(CONTINUATION, END_HEADERS, 20);
        let all = [opening.concat(), closing].concat();
        for size in [1, 7, 1000] {
            let mut tracker = FrameTracker::default();
            let (last, before) = all.split_last().unwrap();
            assert!(before.chunks(size).all(|piece| tracker.advance(piece) == 0));
            assert_eq!((tracker.unfinished_block(), tracker.until_boundary()), (150, 1));
            assert_eq!(tracker.advance(&[*last]), 1);
            assert_eq!(tracker.unfinished_block(), 0);
            assert_eq!(tracker.advance(&frame(HEADERS, END_HEADERS, 0).repeat(2)), 2);
        }
    }
}
