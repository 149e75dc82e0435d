//! Cutting a watch into whole events, so that it can be ended between two of them.

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{Response, StatusCode};
use prost::Message;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::model::{Encoding, Refusal};
use crate::net::budget::{Charge, Need};
use crate::net::wire::Broken;
use crate::proxy::access::WatchStart;
use crate::util::protobuf;

/// A partial event beyond this size is held only while the account has room to spare.
const USUAL_EVENT: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    JsonLines,
    /// Protobuf, each event after its length in four bytes.
    LengthPrefixed {
        /// Bytes of the prefix seen so far, or 4 while inside an event.
        prefix_seen: u8,
        /// The prefix so far, and then what is left of the event.
        length: u32,
    },
}

pub struct WholeEvents {
    pub framing: Framing,
    /// The start of an event whose end has yet to come.
    partial: Vec<u8>,
    /// The charge for `partial`. When an event is put together from `partial`, its share of the
    /// charge moves to the event's buffer.
    charge: Charge,
    limit: u32,
    /// Part of the current event has been let through, because it is too large to hold.
    mid_event: bool,
    /// Only the initial ADDED events may have been relayed so far. They are not in the order of
    /// their versions, so a caller that resumed from one would skip the rest.
    is_in_initial_events: bool,
    pub is_streaming_list: bool,
}

#[derive(Deserialize)]
struct EventType<'a> {
    r#type: &'a str,
}

#[derive(Message)]
struct ProtobufEvent {
    #[prost(string, tag = "1")]
    r#type: String,
    #[prost(message, required, tag = "2")]
    object: RawExtension,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes, tag = "1")]
    raw: Vec<u8>,
}

impl Framing {
    const PROTOBUF: Self = Self::LengthPrefixed { prefix_seen: 0, length: 0 };

    /// The reply's framing, or `None` for an error, a compressed stream or an unknown format, which
    /// pass as bytes.
    pub fn of<B>(reply: &Response<B>) -> Option<Self> {
        if reply.status() != StatusCode::OK || reply.headers().contains_key(CONTENT_ENCODING) {
            return None;
        }
        match Encoding::of(Some(reply.headers().get(CONTENT_TYPE)?))? {
            Encoding::Json => Some(Self::JsonLines),
            Encoding::Protobuf => Some(Self::PROTOBUF),
            Encoding::Yaml | Encoding::Cbor => None,
        }
    }

    /// The whole events that `events` begins with, without their framing.
    pub fn split(self, mut events: &[u8]) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || {
            let event;
            (event, events) = match self {
                Self::JsonLines => events.split_at(memchr::memchr(b'\n', events)? + 1),
                Self::LengthPrefixed { .. } => {
                    let (length, rest) = events.split_first_chunk()?;
                    rest.split_at_checked(u32::from_be_bytes(*length) as usize)?
                }
            };
            Some(event)
        })
    }

    /// The event with which an API server ends a watch whose version it cannot serve.
    pub fn error_event(self, why: &Refusal) -> Bytes {
        if self == Self::JsonLines {
            return why.to_event().into();
        }
        let object = RawExtension { raw: why.to_protobuf_status() };
        let event = ProtobufEvent { r#type: "ERROR".into(), object }.encode_to_vec();
        [&(event.len() as u32).to_be_bytes()[..], &event].concat().into()
    }

    /// Whether any of these events shows that the initial ones are over. This is client-go's test.
    fn has_later_event(self, events: &[u8]) -> bool {
        let is_later = |kind: &[u8]| matches!(kind, b"MODIFIED" | b"DELETED" | b"BOOKMARK");
        self.split(events).any(|event| match self {
            // The API server writes the type first, which spares parsing each initial event.
            Self::JsonLines => {
                !event.starts_with(br#"{"type":"ADDED""#)
                    && serde_json::from_slice::<EventType<'_>>(event)
                        .is_ok_and(|event| is_later(event.r#type.as_bytes()))
            }
            Self::LengthPrefixed { .. } => protobuf::nested(event, &[1]).is_some_and(is_later),
        })
    }

    /// The offset just past the last event that ends in `chunk`.
    fn last_boundary(&mut self, chunk: &[u8]) -> Option<usize> {
        let Self::LengthPrefixed { prefix_seen, length } = self else {
            return memchr::memrchr(b'\n', chunk).map(|at| at + 1);
        };
        let mut at = 0;
        let mut boundary = None;
        while at < chunk.len() {
            if *prefix_seen < 4 {
                *length = *length << 8 | u32::from(chunk[at]);
                *prefix_seen += 1;
                at += 1;
            } else {
                let step = (chunk.len() - at).min(*length as usize);
                *length -= step as u32;
                at += step;
            }
            if (*prefix_seen, *length) == (4, 0) {
                *prefix_seen = 0;
                boundary = Some(at);
            }
        }
        boundary
    }
}

impl WholeEvents {
    pub fn new(framing: Framing, limit: usize, start: WatchStart, charge: Charge) -> Self {
        Self {
            framing,
            partial: Vec::new(),
            charge,
            limit: limit.try_into().unwrap_or(u32::MAX),
            mid_event: false,
            is_in_initial_events: start == WatchStart::CurrentState,
            is_streaming_list: start == WatchStart::StreamingList,
        }
    }

    /// Gives back the charge for returned chunks. Call it once they have been passed on.
    pub fn release_relayed(&mut self) {
        self.charge.shrink_to(self.partial.len());
    }

    /// Takes the next chunk, and returns the whole events that can be relayed now.
    pub fn push(&mut self, chunk: Bytes) -> Option<Bytes> {
        let starts_an_event = !self.mid_event;
        let ready = self.take_ready(chunk)?;
        if self.is_in_initial_events && starts_an_event {
            self.is_in_initial_events = !self.framing.has_later_event(&ready);
        }
        Some(ready)
    }

    fn take_ready(&mut self, mut chunk: Bytes) -> Option<Bytes> {
        let boundary = self.framing.last_boundary(&chunk);
        let is_whole = boundary == Some(chunk.len());
        if is_whole && self.partial.is_empty() {
            self.mid_event = false;
            return Some(chunk);
        }
        let held = self.partial.len() + chunk.len();
        let need = if held <= USUAL_EVENT { Need::OpenRequest } else { Need::Optional };
        let has_room = self.charge.resize(held, need).is_ok();
        let rest = match boundary {
            Some(boundary) if has_room || is_whole => {
                self.mid_event = false;
                chunk.split_off(boundary)
            }
            None if has_room && !self.mid_event && held <= self.limit as usize => {
                self.partial.extend_from_slice(&chunk);
                return None;
            }
            _ => {
                self.mid_event = true;
                Bytes::new()
            }
        };
        let mut partial = std::mem::replace(&mut self.partial, rest[..].into());
        if partial.is_empty() {
            return Some(chunk);
        }
        partial.extend_from_slice(&chunk);
        Some(self.charge.split_off(partial.len()).attach_to(partial))
    }

    /// Called after a clean end. Returns a last event that lacks only its newline, and fails on
    /// half an event.
    pub fn finish(&mut self) -> Result<Option<Bytes>, Broken> {
        let rest = Bytes::from(std::mem::take(&mut self.partial));
        if rest.is_empty() {
            return Ok(None);
        }
        let is_whole = self.framing == Framing::JsonLines
            && serde_json::from_slice::<IgnoredAny>(&rest).is_ok();
        if is_whole { Ok(Some(rest)) } else { Err(Broken) }
    }

    /// Whether a caller that resumes from the last relayed event would miss nothing.
    pub fn can_resume(&self) -> bool {
        !self.mid_event && !self.is_in_initial_events
    }

    /// Whether all that was relayed is whole events.
    pub fn is_at_boundary(&self) -> bool {
        !self.mid_event
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::net::budget::Account;
    use crate::testing::fixtures;

    fn events(framing: Framing, limit: usize, start: WatchStart) -> WholeEvents {
        WholeEvents::new(framing, limit, start, Account::unlimited().empty_charge())
    }

    #[test]
    fn an_event_that_was_put_together_is_charged_until_its_last_byte_is_dropped() {
        let budget = fixtures::budget(&fixtures::config(&serde_json::json!({})));
        let charge = budget.caller(&[0; 32]).empty_charge();
        let mut events =
            WholeEvents::new(Framing::JsonLines, 1 << 20, WatchStart::AfterVersion, charge);
        assert_eq!(events.push(vec![b'x'; 99_999].into()), None);
        let last_byte = events.push("\n".into()).unwrap().split_off(99_999);
        drop(events);
        assert_eq!(budget.shared.used(), 100_000);
        drop(last_byte);
        assert_eq!(budget.shared.used(), 0);
    }

    fn encode(framing: Framing, size: usize) -> Vec<u8> {
        match framing {
            Framing::JsonLines => [vec![b'x'; size], vec![b'\n']].concat(),
            _ => [(size as u32).to_be_bytes().into(), vec![b'\n'; size]].concat(),
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn each_event_is_relayed_whole_as_soon_as_it_is_complete(
            framing in prop_oneof![Just(Framing::JsonLines), Just(Framing::PROTOBUF)],
            sizes in vec(0..300usize, 1..12),
            chunk_size in 1..400usize,
        ) {
            let encoded: Vec<_> = sizes.iter().map(|size| encode(framing, *size)).collect();
            let ends: Vec<_> = (0..=encoded.len()).map(|n| encoded[..n].concat().len()).collect();
            let stream = encoded.concat();
            let mut events = events(framing, 1024, WatchStart::AfterVersion);
            let mut fed = 0;
            let mut relayed = Vec::new();
            for chunk in stream.chunks(chunk_size) {
                fed += chunk.len();
                relayed.extend(events.push(Bytes::copy_from_slice(chunk)).unwrap_or_default());
                prop_assert_eq!(Some(&relayed.len()), ends.iter().rfind(|end| **end <= fed));
            }
            prop_assert_eq!(relayed, stream);
        }
    }

    #[test]
    fn a_watch_from_the_current_state_can_resume_only_after_its_initial_events() {
        type Encoder = fn(&str) -> Vec<u8>;
        let encoders: [(Framing, Encoder); 3] = [
            (Framing::JsonLines, |kind| {
                format!("{{\"type\":\"{kind}\",\"object\":{{}}}}\n").into()
            }),
            (Framing::JsonLines, |kind| {
                format!("{{\"object\":{{\"type\":\"DELETED\"}}, \"type\": \"{kind}\"}}\n").into()
            }),
            (Framing::PROTOBUF, |kind| {
                let length = kind.len() as u8;
                [&[0, 0, 0, length + 2, 0x0a, length], kind.as_bytes()].concat()
            }),
        ];
        for (framing, encode) in encoders {
            for (last, expected) in [
                ("ADDED", false),
                ("ERROR", false),
                ("MODIFIED", true),
                ("DELETED", true),
                ("BOOKMARK", true),
            ] {
                let mut events = events(framing, 1024, WatchStart::CurrentState);
                assert!(!events.can_resume());
                events.push(["ADDED", last, "ADDED"].map(encode).concat().into());
                assert_eq!(events.can_resume(), expected, "{framing:?} {last}");
            }
        }
    }

    #[test]
    fn an_event_over_the_limit_passes_in_pieces() {
        let mut events = events(Framing::JsonLines, 4, WatchStart::AfterVersion);
        assert_eq!(events.push("abc".into()), None);
        assert_eq!(events.push("def".into()).unwrap(), "abcdef");
        assert!(!events.is_at_boundary());
        assert_eq!(events.push("g\nh".into()).unwrap(), "g\n");
        assert!(events.is_at_boundary());
    }
}
