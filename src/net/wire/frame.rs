//! Frames (RFC 9113): their header, and a reader that takes them in pieces of any size.

use h2::Reason;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PUSH_PROMISE: u8 = 5;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const END_STREAM: u8 = 0x01;
pub const ACK: u8 = 0x01;
pub const END_HEADERS: u8 = 0x04;
pub const PADDED: u8 = 0x08;
pub const PRIORITY: u8 = 0x20;

/// Stream ids and windows have 31 bits.
pub const MAX_U31: u32 = u32::MAX >> 1;
/// The largest frame that is sent. Every server accepts this size.
pub const MAX_SENT: usize = 16 << 10;
/// The largest frame that is accepted. It lets a server send a list in few writes, and bounds a
/// header block.
pub const MAX_RECEIVED: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct Header {
    pub length: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
}

/// Something that the server did which ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub Reason, pub &'static str);

/// Splits bytes into frames. It holds no buffer between frames, and none for DATA, which is nearly
/// all bytes.
#[derive(Default)]
pub struct FrameReader {
    /// The frame in progress, and how much of its payload is still to come.
    current: Option<(Header, usize)>,
    partial: Vec<u8>,
}

impl Header {
    pub const SIZE: usize = 9;

    pub fn new(kind: u8, flags: u8, stream: u32, length: usize) -> Self {
        Self { length, kind, flags, stream }
    }

    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let [_, a, b, c] = (self.length as u32).to_be_bytes();
        let [d, e, f, g] = self.stream.to_be_bytes();
        [a, b, c, self.kind, self.flags, d, e, f, g]
    }

    fn from_bytes([a, b, c, kind, flags, stream @ ..]: [u8; Self::SIZE]) -> Self {
        Self::new(kind, flags, u31(stream), u32::from_be_bytes([0, a, b, c]) as usize)
    }
}

impl FrameReader {
    pub fn buffered(&self) -> usize {
        self.partial.len()
    }

    /// Calls `deliver` with each whole frame. Unpadded DATA comes as it arrives, as if the server
    /// had sent several shorter frames.
    pub fn read(
        &mut self,
        mut input: &[u8],
        mut deliver: impl FnMut(Header, &[u8]) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        loop {
            let (header, missing) = match self.current.take() {
                Some(current) => current,
                None => match self.read_header(&mut input) {
                    Some(header) => (header, header.length),
                    None => return Ok(()),
                },
            };
            if header.length > MAX_RECEIVED {
                return Err(Violation(Reason::FRAME_SIZE_ERROR, "a frame is too large"));
            }
            let piece = take_up_to(&mut input, missing);
            if piece.len() < missing {
                self.current = Some((header, missing - piece.len()));
                if header.kind == DATA && !header.has(PADDED) {
                    return deliver(Header { flags: 0, ..header }, piece);
                }
                self.partial.extend_from_slice(piece);
                return Ok(());
            }
            if self.partial.is_empty() {
                deliver(header, piece)?;
            } else {
                self.partial.extend_from_slice(piece);
                deliver(header, &std::mem::take(&mut self.partial))?;
            }
        }
    }

    /// Returns `None` if `input` ends before the header does.
    fn read_header(&mut self, input: &mut &[u8]) -> Option<Header> {
        let piece = take_up_to(input, Header::SIZE - self.partial.len());
        if let Ok(whole) = piece.try_into() {
            return Some(Header::from_bytes(whole));
        }
        self.partial.extend_from_slice(piece);
        let whole = self.partial[..].try_into().ok()?;
        self.partial.clear();
        Some(Header::from_bytes(whole))
    }
}

pub fn take_up_to<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (taken, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    taken
}

pub fn write(out: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    out.extend_from_slice(&Header::new(kind, flags, stream, payload.len()).to_bytes());
    out.extend_from_slice(payload);
}

pub fn u31(bytes: [u8; 4]) -> u32 {
    u32::from_be_bytes(bytes) & MAX_U31
}

/// What a DATA or HEADERS frame carries, without its padding.
pub fn unpadded(header: Header, payload: &[u8]) -> Result<&[u8], Violation> {
    const TOO_LONG: Violation =
        Violation(Reason::PROTOCOL_ERROR, "a frame's padding is longer than the frame");
    if !header.has(PADDED) {
        return Ok(payload);
    }
    let (padding, rest) = payload.split_first().ok_or(TOO_LONG)?;
    let length = rest.len().checked_sub(usize::from(*padding)).ok_or(TOO_LONG)?;
    Ok(&rest[..length])
}
