//! Finds, in a reply on its way to the caller, the version from which that caller will resume.

use std::sync::Arc;

use memchr::memmem;
use serde::Deserialize;
use tokio::time::Instant;

use super::{Fact, Versions};
use crate::model::{Verb, wrapped_in_protobuf};
use crate::proxy::forward::InFlight;
use crate::proxy::forward::framing::Framing;
use crate::util::protobuf;

/// A list's metadata stands before its items or after them, so only its two ends are kept.
const LIST_END: usize = 256;
const KEY: &[u8] = b"resourceVersion";

/// Reads a reply as it is relayed. When dropped, it records the `resourceVersion` that it found as
/// one that this cluster has given out.
pub struct Tap {
    versions: &'static Versions,
    open: Arc<InFlight>,
    /// The replacement that the reply comes after. Its versions are void after another.
    replaced_at: Option<Instant>,
    seen: SeenVersions,
}

enum SeenVersions {
    List {
        head: Vec<u8>,
        tail: Vec<u8>,
    },
    /// A watch that is relayed in whole events, and the version of the last.
    Events(Framing, Option<u64>),
    Nothing,
}

#[derive(Deserialize)]
struct VersionedEvent<'a> {
    #[serde(borrow)]
    object: VersionedObject<'a>,
}

#[derive(Deserialize)]
struct VersionedObject<'a> {
    #[serde(borrow)]
    metadata: VersionedMetadata<'a>,
}

#[derive(Deserialize)]
struct VersionedMetadata<'a> {
    #[serde(rename = "resourceVersion")]
    version: &'a str,
}

impl Tap {
    pub(super) fn new(
        versions: &'static Versions,
        open: Arc<InFlight>,
        framing: Option<Framing>,
    ) -> Self {
        let seen = match (open.grant.request().verb, framing) {
            (Verb::List, _) => SeenVersions::List { head: Vec::new(), tail: Vec::new() },
            (_, Some(framing)) => SeenVersions::Events(framing, None),
            _ => SeenVersions::Nothing,
        };
        Self { replaced_at: open.cluster.replaced_at(), versions, open, seen }
    }

    pub fn see(&mut self, chunk: &[u8]) {
        match &mut self.seen {
            SeenVersions::List { head, tail } => {
                head.extend(chunk.iter().take(LIST_END - head.len()));
                tail.extend_from_slice(&chunk[chunk.len().saturating_sub(LIST_END)..]);
                tail.drain(..tail.len().saturating_sub(LIST_END));
            }
            SeenVersions::Events(framing, last) => *last = of_last_event(*framing, chunk).or(*last),
            SeenVersions::Nothing => {}
        }
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        let found = match &self.seen {
            SeenVersions::List { head, tail } => of_list(head, tail),
            SeenVersions::Events(_, last) => [*last, None],
            SeenVersions::Nothing => return,
        };
        if self.replaced_at == self.open.cluster.replaced_at() {
            for version in found.into_iter().flatten() {
                self.versions.note(&self.open, &Fact::Relayed(version));
            }
        }
    }
}

/// The first version in `head` and the last in `tail`. One of the two is the list's own. The other
/// is absent or an item's, and so is this cluster's too.
fn of_list(head: &[u8], tail: &[u8]) -> [Option<u64>; 2] {
    if let Some(list) = wrapped_in_protobuf(head) {
        return [protobuf::nested(list, &[1, 2]).and_then(number), None];
    }
    // JSON, YAML and CBOR all spell out the key, and differ only in the few bytes before its value.
    let after = |text: &[u8], at: usize| {
        let value = &text[at + KEY.len()..];
        let digits = &value[value.iter().take(5).position(u8::is_ascii_digit)?..];
        number(digits.split(|byte| !byte.is_ascii_digit()).next()?)
    };
    [
        memmem::find(head, KEY).and_then(|at| after(head, at)),
        memmem::rfind(tail, KEY).and_then(|at| after(tail, at)),
    ]
}

fn of_last_event(framing: Framing, events: &[u8]) -> Option<u64> {
    let event = framing.split(events).last()?;
    if framing == Framing::JsonLines {
        let event: VersionedEvent<'_> = serde_json::from_slice(event).ok()?;
        return event.object.metadata.version.parse().ok();
    }
    let object = wrapped_in_protobuf(protobuf::nested(event, &[2, 1])?)?;
    number(protobuf::nested(object, &[1, 6])?)
}

fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}
