//! Handles the server's frames. The server is a tenant's, so nothing that it sends is trusted.

use h2::Reason;

use super::flow::LINK_PING;
use super::{
    ALLOWANCE_UNIT, HEADER_TABLE_SIZE, INITIAL_WINDOW_SIZE, MAX_BACKLOG, MAX_CONCURRENT_STREAMS,
    Session,
};
use crate::net::http2::hpack::Undecodable;
use crate::net::http2::window::Overflow;
use crate::net::request::SendError;
use crate::net::wire::frame::{self, Header, Violation};

const WRONG_SIZE: Violation = Violation(Reason::FRAME_SIZE_ERROR, "a frame has the wrong size");
const OUT_OF_PLACE: Violation = Violation(Reason::PROTOCOL_ERROR, "a frame is out of place");
const BAD_WINDOW: Violation = Violation(Reason::FLOW_CONTROL_ERROR, "a window is out of range");
const FLOOD: Violation = Violation(Reason::ENHANCE_YOUR_CALM, "it sends a flood of frames");
/// The stream dependency and weight that a HEADERS frame may start with.
const PRIORITY_SIZE: usize = 5;

impl Session {
    pub fn receive(&mut self, header: Header, payload: &[u8]) -> Result<(), Violation> {
        let id = header.stream;
        let was_opened = id % 2 == 1 && id < self.next_id;
        if !self.has_settings() && header.kind != frame::SETTINGS {
            return Err(Violation(Reason::PROTOCOL_ERROR, "it did not begin with its settings"));
        }
        if self.output.len() > 2 * MAX_BACKLOG {
            return Err(Violation(Reason::ENHANCE_YOUR_CALM, "it sends, and does not read"));
        }
        if header.kind != frame::DATA {
            self.spend_allowance(header)?;
        }
        if let Some((first, block)) = self.continued.take() {
            return match header.kind == frame::CONTINUATION && id == first.stream {
                true => self.continuation(first, block, header, payload),
                false => Err(OUT_OF_PLACE),
            };
        }
        match header.kind {
            frame::DATA if was_opened => self.data(header, payload),
            frame::HEADERS if was_opened => self.headers(header, payload),
            frame::RST_STREAM if was_opened => self.reset_by_server(id, payload),
            frame::WINDOW_UPDATE if was_opened || id == 0 => self.window_update(id, payload),
            frame::SETTINGS if id == 0 => self.settings(header, payload),
            frame::PING if id == 0 => self.pinged(header, payload),
            frame::GOAWAY if id == 0 => self.go_away(payload),
            frame::DATA | frame::HEADERS | frame::RST_STREAM | frame::WINDOW_UPDATE => {
                Err(OUT_OF_PLACE)
            }
            frame::SETTINGS | frame::PING | frame::GOAWAY => Err(OUT_OF_PLACE),
            frame::PUSH_PROMISE | frame::CONTINUATION => Err(OUT_OF_PLACE),
            _priority_or_extension => Ok(()),
        }
    }

    fn data(&mut self, header: Header, payload: &[u8]) -> Result<(), Violation> {
        let id = header.stream;
        let data = frame::unpadded(header, payload)?;
        // Count only frames that are really empty. An unpadded frame comes in pieces, of which one
        // may be empty.
        if header.length == 0 || (header.has(frame::PADDED) && data.is_empty()) {
            self.spend_allowance(header)?;
        }
        self.note_data(payload.len());
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.is_receiving()) else {
            return self.discard_late(payload.len());
        };
        match stream.window.receive(payload.len()) {
            Ok(()) => {}
            Err(Overflow::Window) => return Err(BAD_WINDOW),
            Err(Overflow::Budget) => {
                stream.discard_unread();
                let why = || {
                    SendError::Lost(
                        "what is unread is over its share of limits.memoryBudget".into(),
                    )
                };
                self.reset(id, Reason::CANCEL, why);
                return Ok(());
            }
        }
        match stream.receive_data(data, header.length, header.has(frame::END_STREAM)) {
            Ok(()) if data.len() < payload.len() => {
                if let Some(credit) = stream.release(payload.len() - data.len(), &self.link) {
                    self.grant(id, credit);
                }
            }
            Ok(()) => {}
            Err(why) => self.reject(id, why),
        }
        Ok(())
    }

    fn headers(&mut self, header: Header, payload: &[u8]) -> Result<(), Violation> {
        let skipped = if header.has(frame::PRIORITY) { PRIORITY_SIZE } else { 0 };
        let block = frame::unpadded(header, payload)?.get(skipped..).ok_or(WRONG_SIZE)?;
        if header.has(frame::END_HEADERS) {
            return self.header_block(header, block);
        }
        self.continued = Some((header, block.into()));
        Ok(())
    }

    fn continuation(
        &mut self,
        first: Header,
        mut block: Vec<u8>,
        header: Header,
        payload: &[u8],
    ) -> Result<(), Violation> {
        if block.len() + payload.len() > frame::MAX_RECEIVED {
            return Err(Violation(Reason::ENHANCE_YOUR_CALM, "its headers are too large"));
        }
        block.extend_from_slice(payload);
        if header.has(frame::END_HEADERS) {
            return self.header_block(first, &block);
        }
        self.continued = Some((first, block));
        Ok(())
    }

    /// Decodes a header block, even for a cancelled stream, since each block changes the table.
    fn header_block(&mut self, header: Header, block: &[u8]) -> Result<(), Violation> {
        let undecodable =
            |Undecodable| Violation(Reason::COMPRESSION_ERROR, "its headers cannot be decoded");
        let head = self.decoder.decode(block, self.max_head).map_err(undecodable)?;
        self.doubt.is_raised |=
            matches!(&head, Ok(it) if matches!(it.status().as_u16(), 429 | 500..));
        let stream = self.streams.get_mut(&header.stream).filter(|stream| stream.is_receiving());
        let Some(stream) = stream else {
            return self.discard_late(block.len());
        };
        if let Err(why) = stream.receive_headers(head, header.has(frame::END_STREAM)) {
            stream.head = None;
            self.reject(header.stream, why);
        }
        Ok(())
    }

    fn reset_by_server(&mut self, id: u32, payload: &[u8]) -> Result<(), Violation> {
        let code = Reason::from(u32::from_be_bytes(exactly(payload)?));
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.close(match code {
                Reason::REFUSED_STREAM => SendError::Unprocessed("it refused the stream".into()),
                code => SendError::Lost(format!("it reset the stream ({code:?})")),
            });
        }
        Ok(())
    }

    fn window_update(&mut self, id: u32, payload: &[u8]) -> Result<(), Violation> {
        let credit = i64::from(frame::u31(exactly(payload)?));
        let window = match id {
            0 => Some(&mut self.send_window),
            _ => self.streams.get_mut(&id).and_then(|stream| stream.send_window.as_mut()),
        };
        if let Some(window) = window {
            *window = in_range(*window + credit)?;
            self.wake_writers();
        }
        Ok(())
    }

    fn settings(&mut self, header: Header, payload: &[u8]) -> Result<(), Violation> {
        let (settings, []) = payload.as_chunks::<6>() else {
            return Err(WRONG_SIZE);
        };
        if header.has(frame::ACK) {
            return Ok(());
        }
        let was_usable = self.max_streams() > 0;
        let most = self.stream_limit;
        self.max_streams.get_or_insert(most);
        let mut initial_window = self.initial_send_window;
        for &[a, b, ref value @ ..] in settings {
            let value = u32::from_be_bytes(*value);
            match u16::from_be_bytes([a, b]) {
                HEADER_TABLE_SIZE => self.encoder.shrink_to(value as usize),
                MAX_CONCURRENT_STREAMS => self.max_streams = Some(most.min(value as usize)),
                INITIAL_WINDOW_SIZE => initial_window = in_range(value.into())?,
                _ => {}
            }
        }
        for window in self.streams.values_mut().filter_map(|stream| stream.send_window.as_mut()) {
            *window = in_range(*window + initial_window - self.initial_send_window)?;
        }
        self.initial_send_window = initial_window;
        // Retire a connection whose stream limit drops to zero, or unusable connections would pile
        // up.
        if was_usable && self.max_streams() == 0 {
            self.retire();
        }
        self.wake_writers();
        self.queue(frame::SETTINGS, frame::ACK, 0, &[]);
        Ok(())
    }

    fn pinged(&mut self, header: Header, payload: &[u8]) -> Result<(), Violation> {
        let payload: [u8; 8] = exactly(payload)?;
        if !header.has(frame::ACK) {
            self.queue(frame::PING, frame::ACK, 0, &payload);
        } else if payload == LINK_PING {
            self.note_link_pong();
        }
        Ok(())
    }

    fn go_away(&mut self, payload: &[u8]) -> Result<(), Violation> {
        let [a, b, c, d, code @ ..] = *payload.first_chunk::<8>().ok_or(WRONG_SIZE)?;
        let last_taken = frame::u31([a, b, c, d]);
        let why =
            format!("it is closing the connection ({:?})", Reason::from(u32::from_be_bytes(code)));
        let untaken = self.streams.iter_mut().filter(|(id, s)| **id > last_taken && s.is_open());
        for (_, stream) in untaken {
            stream.close(SendError::Unprocessed(why.clone()));
        }
        self.refuse(why);
        Ok(())
    }

    fn spend_allowance(&mut self, header: Header) -> Result<(), Violation> {
        let cost = 1 + header.length / ALLOWANCE_UNIT;
        self.allowance = self.allowance.checked_sub(cost).ok_or(FLOOD)?;
        Ok(())
    }

    /// Counts bytes on a stream that has ended, and fails the connection once there are too many.
    fn discard_late(&mut self, bytes: usize) -> Result<(), Violation> {
        self.late_bytes = self.late_bytes.checked_sub(bytes).ok_or(FLOOD)?;
        Ok(())
    }

    /// Fails the stream of a malformed reply, and leaves the other streams alone.
    fn reject(&mut self, id: u32, why: &'static str) {
        self.reset(id, Reason::PROTOCOL_ERROR, || SendError::Malformed(why.into()));
    }
}

fn exactly<const N: usize>(payload: &[u8]) -> Result<[u8; N], Violation> {
    payload.try_into().map_err(|_| WRONG_SIZE)
}

fn in_range(window: i64) -> Result<i64, Violation> {
    if window <= frame::MAX_U31.into() { Ok(window) } else { Err(BAD_WINDOW) }
}
