//! Finds a created object's name in the reply, since the cluster may have generated it.

use std::io::Read;

use flate2::read::GzDecoder;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use crate::model::Encoding;
use crate::net::budget::{Charge, Need};

/// How much of a reply is searched. Only annotations and managed fields come before the name.
const MAX_SEARCHED: usize = 1 << 20;

pub struct Created {
    encoding: Encoding,
    is_compressed: bool,
    /// The reply so far, unless its first chunk had the name.
    body: Vec<u8>,
    charge: Charge,
}

impl Created {
    pub fn new(reply: &HeaderMap, charge: Charge) -> Option<Self> {
        let encoding = Encoding::of(reply.get(CONTENT_TYPE))?;
        let is_compressed = reply.get(CONTENT_ENCODING).is_some_and(|coding| coding == "gzip");
        Some(Self { encoding, is_compressed, body: Vec::new(), charge })
    }

    /// The name, if this is the first chunk and has it, as nearly every first chunk does.
    pub fn see(&mut self, chunk: &[u8]) -> Option<String> {
        let can_be_cut = matches!(self.encoding, Encoding::Json | Encoding::Protobuf);
        if self.body.is_empty()
            && can_be_cut
            && !self.is_compressed
            && let Some(name) = self.encoding.name_in(chunk)
        {
            return Some(name);
        }
        let chunk = &chunk[..chunk.len().min(MAX_SEARCHED - self.body.len())];
        if self.charge.resize(2 * (self.body.len() + chunk.len()), Need::Optional).is_ok() {
            self.body.extend_from_slice(chunk);
        }
        None
    }

    pub fn finish(mut self) -> Option<String> {
        if self.is_compressed {
            self.charge.resize(self.charge.bytes() + 2 * MAX_SEARCHED, Need::Optional).ok()?;
            let compressed = std::mem::take(&mut self.body);
            // What has been inflated before an error may still have the name.
            let _ = GzDecoder::new(&compressed[..])
                .take(MAX_SEARCHED as u64)
                .read_to_end(&mut self.body);
        }
        self.encoding.name_in(&self.body)
    }
}
