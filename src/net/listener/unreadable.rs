//! Requests that hyper or h2 refuses before the proxy sees them. hyper answers with an empty body,
//! and h2 with that or with a reset, which Go's client tries again for a minute. Neither can be given
//! a reply to send, so the listener takes theirs out of the stream, and puts a `Status` in its place.

use bytes::Bytes;
use http::{Response, StatusCode};

use crate::model::{Failure, Refusal};
use crate::net::wire::frame::{self, DATA, END_HEADERS, END_STREAM, HEADERS, Header, RST_STREAM};
use crate::net::wire::own_reply;

const URL_LIMIT: &str = "the request's URL is over 65,534 bytes, which no setting raises";
const BAD_CHARACTER: &str = "its URL or a header has a character that must be percent-encoded";

const PROTOCOL_ERROR: [u8; 4] = 1u32.to_be_bytes();
const NO_ERROR: [u8; 4] = [0; 4];
/// `:status: 400`, from HPACK's static table.
const STATUS_400: u8 = 0x8c;

/// What stands in for hyper's own reply, which is `replaced`.
pub fn over_http1(replaced: &[u8], max_header_size: usize) -> Vec<u8> {
    let code = replaced.get(9..12).and_then(|digits| StatusCode::from_bytes(digits).ok());
    let reply = reply(&match code {
        Some(StatusCode::URI_TOO_LONG) => Failure::UrlTooLong.because(URL_LIMIT),
        Some(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE) => too_large(max_header_size),
        _ => {
            Failure::BadRequest.because(format!("the request is not HTTP/1.1, or {BAD_CHARACTER}"))
        }
    });
    let mut text = format!("HTTP/1.1 {}\r\nconnection: close\r\n", reply.status()).into_bytes();
    for (name, value) in reply.headers() {
        text.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    [&text[..], b"\r\n", reply.body()].concat()
}

/// Follows the frames that h2 writes, to find those of streams that it never handed over.
pub struct Http2Refusals {
    max_header_size: usize,
    /// What is still to come of the current frame. h2 splits a frame only after its header.
    payload_left: usize,
    /// The newest stream that the proxy has been given.
    pub last_accepted: u32,
    /// The newest stream that has been answered from here, or zero.
    pub last_answered: u32,
}

impl Http2Refusals {
    pub fn new(max_header_size: usize) -> Self {
        Self { max_header_size, payload_left: 0, last_accepted: 0, last_answered: 0 }
    }

    /// The bytes to write in place of `written`, if it holds a refusal.
    pub fn replace_in(&mut self, written: &[u8]) -> Option<Vec<u8>> {
        let mut replaced: Option<Vec<u8>> = None;
        let (mut at, mut copied) = (self.payload_left, 0);
        while let Some(&[a, b, c, kind, _, s, t, u, v]) = written.get(at..at + Header::SIZE) {
            let end = at + Header::SIZE + u32::from_be_bytes([0, a, b, c]) as usize;
            let stream = u32::from_be_bytes([s, t, u, v]);
            if stream > self.last_accepted
                && let Some(payload) = written.get(at + Header::SIZE..end)
                && let Some(frames) = self.in_place_of(kind, stream, payload)
            {
                replaced.get_or_insert_default().extend([&written[copied..at], &frames].concat());
                copied = end;
            }
            at = end;
        }
        self.payload_left = at.saturating_sub(written.len());
        replaced.map(|replaced| [&replaced, &written[copied..]].concat())
    }

    fn in_place_of(&mut self, kind: u8, stream: u32, payload: &[u8]) -> Option<Vec<u8>> {
        // The only headers that h2 writes by itself are a 431's. Keep their HPACK block, since
        // encoding it has changed the dynamic table that both sides share.
        let (refusal, status) = match kind {
            HEADERS => (too_large(self.max_header_size), payload),
            RST_STREAM if stream == self.last_answered => return Some(Vec::new()),
            RST_STREAM if payload == PROTOCOL_ERROR => {
                let why = format!("either {URL_LIMIT}, or {BAD_CHARACTER}");
                (Failure::BadRequest.because(why), &[STATUS_400][..])
            }
            _ => return None,
        };
        self.last_answered = stream;
        let reply = reply(&refusal);
        let mut block = status.to_vec();
        for (name, value) in reply.headers() {
            // A literal that is not indexed leaves the table as it is.
            block.push(0);
            block.extend([name.as_ref(), value.as_bytes()].into_iter().flat_map(hpack_string));
        }
        let mut frames = Vec::new();
        frame::write(&mut frames, HEADERS, END_HEADERS, stream, &block);
        frame::write(&mut frames, DATA, END_STREAM, stream, reply.body());
        frame::write(&mut frames, RST_STREAM, 0, stream, &NO_ERROR);
        Some(frames)
    }
}

fn too_large(max_header_size: usize) -> Refusal {
    Failure::HeadersTooLarge.because(format!(
        "the request's path and headers are over limits.maxHeaderSize of {max_header_size} bytes"
    ))
}

fn reply(refusal: &Refusal) -> Response<Bytes> {
    let code = refusal.failure.code();
    own_reply(refusal, code, format!("{}\n", refusal.to_status(code)).into())
}

/// Plain text after its length, which is an integer with a prefix of seven bits.
fn hpack_string(text: &[u8]) -> Vec<u8> {
    let mut string = vec![text.len().min(127) as u8];
    if let Some(rest) = text.len().checked_sub(127) {
        // What follows the prefix is coded as protobuf codes a length.
        let _ = prost::encode_length_delimiter(rest, &mut string);
    }
    [&string, text].concat()
}
