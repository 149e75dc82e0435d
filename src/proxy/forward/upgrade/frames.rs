//! Follows the frames that a cluster sends on an upgraded connection, so that the proxy can add an
//! error of its own between two of them.
//!
//! Closing is not enough. kubectl takes an exec over SPDY that ends with no word on its error stream
//! for a success, and exits with 0.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;
use http::header::{SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_PROTOCOL, UPGRADE};

use crate::model::Refusal;
use crate::proxy::access::ApiRequest;

/// The largest frame that is held back until it is whole. Kubernetes writes 32 KiB at a time.
const MAX_HELD: usize = 33 << 10;

const SPDY_CONTROL: u8 = 0x80;
const SPDY_FIN: u8 = 1;
/// client-go opens the error stream first.
const SPDY_ERROR_STREAM: [u8; 4] = 1u32.to_be_bytes();

const WEBSOCKET_FIN: u8 = 0x80;
const WEBSOCKET_TEXT: u8 = 1;
const WEBSOCKET_BINARY: u8 = 2;
const WEBSOCKET_CLOSE: u8 = 8;
const ERROR_CHANNEL: u8 = 3;
const NORMAL_CLOSURE: u16 = 1000;
const INTERNAL_ERROR: u16 = 1011;
const MAX_CLOSE_REASON: usize = 123;

#[derive(Default)]
pub struct Frames {
    is_websocket: bool,
    /// `None` unless this is an exec or an attach.
    command: Option<CommandProtocol>,
    /// What is left of a frame that was too large to hold.
    passing: usize,
    /// A WebSocket message has begun and not ended, so no other can be sent.
    is_in_message: bool,
    /// The cluster has said how the command ended.
    has_outcome: bool,
    is_closed: bool,
}

/// A version of `channel.k8s.io`.
#[derive(Clone, Copy)]
struct CommandProtocol {
    /// From v4, every command ends with a `Status`. Before, only a failure was reported, as text.
    has_status: bool,
    is_base64: bool,
}

impl Frames {
    /// `None` for a protocol that has no way to report an error. `reply` has the headers of a 101.
    pub fn of(request: &ApiRequest, reply: &HeaderMap) -> Option<Self> {
        let upgrade = reply.get(UPGRADE)?.to_str().ok()?.to_ascii_lowercase();
        let is_websocket = upgrade == "websocket" && reply.contains_key(SEC_WEBSOCKET_ACCEPT);
        let protocol = match is_websocket {
            true => reply.get(SEC_WEBSOCKET_PROTOCOL),
            false => {
                reply.get("x-stream-protocol-version").filter(|_| upgrade.starts_with("spdy/"))
            }
        };
        // A port-forward uses the same names for channels of other meanings.
        let command = protocol
            .and_then(|name| CommandProtocol::named(name.to_str().ok()?))
            .filter(|_| !request.resource.ends_with("/portforward"));
        let can_report = is_websocket || command.is_some();
        can_report.then_some(Self { is_websocket, command, ..Self::default() })
    }

    /// How many of these bytes can be passed on. The next call must begin with the rest.
    pub fn take_whole(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        loop {
            let step = self.passing.min(bytes.len() - taken);
            self.passing -= step;
            taken += step;
            let rest = &bytes[taken..];
            let Some((header, payload)) = self.lengths(rest) else {
                return taken;
            };
            let length = header.saturating_add(payload);
            if length > rest.len() && length <= MAX_HELD {
                return taken;
            }
            self.note(&rest[..header], &rest[header..length.min(rest.len())]);
            self.passing = length;
        }
    }

    /// The frames that end the session with an error, or none if it has come to its own end.
    pub fn last_words(&mut self, why: &Refusal, is_ended_by_us: bool) -> Vec<u8> {
        if std::mem::replace(&mut self.is_closed, true) || self.passing > 0 || self.has_outcome {
            return Vec::new();
        }
        let why = why.failure.because(format!("the session was cut short: {}", why.message));
        let outcome = self.command.filter(|_| !self.is_in_message).map(|it| it.failure(&why));
        if !self.is_websocket {
            // In the old versions a command that succeeds ends in silence, just as a cut one does.
            let is_cut = is_ended_by_us || self.command.is_some_and(|it| it.has_status);
            return outcome.filter(|_| is_cut).map_or_else(Vec::new, |it| spdy_error(&it));
        }
        let reason = why.message_for_caller();
        let reason = &reason.as_bytes()[..reason.floor_char_boundary(MAX_CLOSE_REASON)];
        let close = |code: u16| websocket_frame(WEBSOCKET_CLOSE, &[&code.to_be_bytes(), reason]);
        let (Some(outcome), Some(protocol)) = (outcome, self.command) else {
            return close(INTERNAL_ERROR);
        };
        let report = match protocol.is_base64 {
            true => {
                let text = STANDARD.encode(outcome);
                websocket_frame(WEBSOCKET_TEXT, &[&[b'0' + ERROR_CHANNEL], text.as_bytes()])
            }
            false => websocket_frame(WEBSOCKET_BINARY, &[&[ERROR_CHANNEL], outcome.as_bytes()]),
        };
        // Close with the normal code. After any other, client-go reports the close and not the
        // error that was sent before it.
        [report, close(NORMAL_CLOSURE)].concat()
    }

    /// The lengths of the header and the payload of the frame at the start of `bytes`, once its
    /// header is whole. A server masks no WebSocket frame.
    fn lengths(&self, bytes: &[u8]) -> Option<(usize, usize)> {
        let number = |digits: &[u8]| digits.iter().fold(0, |sum, digit| sum << 8 | *digit as usize);
        if !self.is_websocket {
            return Some((8, number(bytes.get(5..8)?)));
        }
        Some(match bytes.get(1)? & 0x7f {
            126 => (4, number(bytes.get(2..4)?)),
            127 => (10, number(bytes.get(2..10)?)),
            short => (2, short.into()),
        })
    }

    fn note(&mut self, header: &[u8], payload: &[u8]) {
        if !self.is_websocket {
            let is_data = header[0] & SPDY_CONTROL == 0;
            self.has_outcome |= is_data && header[..4] == SPDY_ERROR_STREAM && !payload.is_empty();
            return;
        }
        let opcode = header[0] & 0x0f;
        self.is_closed |= opcode == WEBSOCKET_CLOSE;
        if opcode >= WEBSOCKET_CLOSE {
            return;
        }
        // A channel's first message may be empty, only to show that it is open.
        if let (Some(protocol), false, [channel, _, ..]) =
            (self.command, self.is_in_message, payload)
        {
            self.has_outcome |=
                *channel == ERROR_CHANNEL + if protocol.is_base64 { b'0' } else { 0 };
        }
        self.is_in_message = header[0] & WEBSOCKET_FIN == 0;
    }
}

impl CommandProtocol {
    fn named(name: &str) -> Option<Self> {
        let version = name.strip_suffix("channel.k8s.io")?;
        let is_base64 = version.ends_with("base64.");
        let has_status = !matches!(version.trim_end_matches("base64."), "" | "v2." | "v3.");
        Some(Self { has_status, is_base64 })
    }

    fn failure(self, why: &Refusal) -> String {
        match self.has_status {
            true => why.to_status(why.failure.code()).to_string(),
            false => why.message_for_caller(),
        }
    }
}

fn spdy_error(text: &str) -> Vec<u8> {
    let [_, length @ ..] = (text.len() as u32).to_be_bytes();
    [&SPDY_ERROR_STREAM[..], &[SPDY_FIN], &length, text.as_bytes()].concat()
}

/// The payload is a message of the proxy's own, which is far below 64 KiB.
fn websocket_frame(opcode: u8, payload: &[&[u8]]) -> Vec<u8> {
    let payload = payload.concat();
    let [high, low] = (payload.len() as u16).to_be_bytes();
    let length: &[u8] = if payload.len() < 126 { &[low] } else { &[126, high, low] };
    [&[WEBSOCKET_FIN | opcode], length, &payload].concat()
}

#[cfg(test)]
mod tests {
    use http::Method;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::model::Failure;

    fn frames(is_websocket: bool, protocol: &str) -> Frames {
        let headers = [
            ("upgrade", if is_websocket { "websocket" } else { "SPDY/3.1" }),
            ("sec-websocket-accept", "key"),
            ("sec-websocket-protocol", protocol),
            ("x-stream-protocol-version", protocol),
        ];
        let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let path = "/api/v1/namespaces/a/pods/p/exec";
        let request = ApiRequest::parse(&Method::GET, path, "", &HeaderMap::new()).unwrap();
        Frames::of(&request, &HeaderMap::from_iter(headers)).unwrap()
    }

    fn output(is_websocket: bool, size: usize) -> Vec<u8> {
        match is_websocket {
            true => websocket_frame(WEBSOCKET_BINARY, &[&[1], &vec![3; size]]),
            false => [&[0, 0, 0, 3][..], &(size as u32).to_be_bytes(), &vec![1; size]].concat(),
        }
    }

    fn last_words(frames: &mut Frames, is_ended_by_us: bool) -> String {
        let words = frames.last_words(&Failure::Forbidden.because("no grant"), is_ended_by_us);
        String::from_utf8_lossy(&words).into()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn wherever_the_output_is_cut_whole_frames_have_passed_and_the_error_can_follow(
            is_websocket: bool,
            sizes in vec(0..300usize, 1..8),
            chunk_size in 1..400usize,
            chunks in 1..20usize,
        ) {
            let sent = Vec::from_iter(sizes.iter().map(|size| output(is_websocket, *size)));
            let ends = Vec::from_iter((0..=sent.len()).map(|count| sent[..count].concat().len()));
            let sent = sent.concat();
            let fed = |count: usize| sent.len().min(count * chunk_size);
            let mut frames = frames(is_websocket, "v4.channel.k8s.io");
            let mut passed = 0;
            for count in 1..=chunks {
                passed += frames.take_whole(&sent[passed..fed(count)]);
                prop_assert_eq!(Some(&passed), ends.iter().rfind(|end| **end <= fed(count)));
            }
            prop_assert!(last_words(&mut frames, false).contains(r#""status":"Failure""#));
        }

        #[test]
        fn no_bytes_make_it_panic(is_websocket: bool, bytes in vec(any::<u8>(), 0..64)) {
            prop_assert!(frames(is_websocket, "channel.k8s.io").take_whole(&bytes) <= bytes.len());
        }
    }

    #[test]
    fn a_command_that_has_reported_its_own_end_gets_no_second() {
        let status = br#"{"status":"Success"}"#;
        let over_spdy = spdy_error(str::from_utf8(status).unwrap());
        let over_websocket = websocket_frame(WEBSOCKET_BINARY, &[&[ERROR_CHANNEL], status]);
        for (is_websocket, end) in [(false, over_spdy), (true, over_websocket)] {
            let mut frames = frames(is_websocket, "v5.channel.k8s.io");
            assert_eq!(frames.take_whole(&end), end.len());
            assert_eq!(last_words(&mut frames, true), "");
        }
    }

    #[test]
    fn silence_at_the_end_of_an_old_protocol_is_a_success_unless_the_proxy_caused_it() {
        assert_eq!(last_words(&mut frames(false, "v3.channel.k8s.io"), false), "");
        assert!(last_words(&mut frames(false, "v3.channel.k8s.io"), true).ends_with("no grant"));
    }
}
