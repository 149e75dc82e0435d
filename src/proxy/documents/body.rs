//! A document's body, once it is known to be whole.
//!
//! A gateway that speaks HTTP/1.0 to the API server ends a cut reply as if it were complete. The
//! ETag is still the whole document's, so the cluster would confirm the stump for ever.

use std::io::{self, BufReader, Read};

use bytes::{Buf, Bytes};
use flate2::read::MultiGzDecoder;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use serde::de::IgnoredAny;
use serde_json::error::Category;

use crate::model::PROTOBUF_MAGIC;
use crate::util::digest::{Digest, sha256};
use crate::util::protobuf;

/// No more of a compressed document is looked at, so a larger one counts as cut.
const MAX_INFLATED: u64 = 256 << 20;
/// A field's key and its length take no more than this.
const FIELD_HEADER: u64 = 20;

pub struct DocumentBody {
    pub bytes: Bytes,
    pub(super) digest: Digest,
}

impl DocumentBody {
    /// Gives `bytes` back if they may have been cut short. This reads them all, so it blocks.
    pub fn check(bytes: Vec<u8>, headers: &HeaderMap) -> Result<Self, Bytes> {
        let bytes = Bytes::from(bytes.into_boxed_slice());
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let plain: Box<dyn Read> = match header(CONTENT_ENCODING) {
            None | Some("identity") => Box::new(bytes.clone().reader()),
            Some("gzip") => Box::new(MultiGzDecoder::new(bytes.clone().reader())),
            Some(_) => return Err(bytes),
        };
        let mut plain = BufReader::new(Read::take(plain, MAX_INFLATED));
        let is_whole = match header(CONTENT_TYPE).is_some_and(|it| it.contains("json")) {
            true => is_whole_json(&mut plain),
            false => is_whole_protobuf(&mut plain).unwrap_or(false),
        };
        let is_usable = is_whole && plain.get_ref().limit() > 0 && !bytes.is_empty();
        if is_usable { Ok(Self { digest: sha256([&bytes[..]]), bytes }) } else { Err(bytes) }
    }
}

/// Text that is no JSON at all was not cut from a document, and the cluster gives it to everyone.
fn is_whole_json(text: impl Read) -> bool {
    let error = serde_json::from_reader::<_, IgnoredAny>(text).err();
    !error.is_some_and(|error| matches!(error.classify(), Category::Eof | Category::Io))
}

/// Whether the message ends where a field does.
fn is_whole_protobuf(mut message: impl Read) -> io::Result<bool> {
    let mut ahead = Vec::new();
    message.by_ref().take(4).read_to_end(&mut ahead)?;
    if ahead == PROTOBUF_MAGIC {
        ahead.clear();
    }
    loop {
        message.by_ref().take(FIELD_HEADER - ahead.len() as u64).read_to_end(&mut ahead)?;
        let mut rest = &ahead[..];
        let Some((_, length)) = protobuf::field_header(&mut rest) else {
            return Ok(ahead.is_empty());
        };
        let mut field = Read::chain(&mut rest, &mut message).take(length as u64);
        if io::copy(&mut field, &mut io::sink())? < length as u64 {
            return Ok(false);
        }
        ahead = rest.to_vec();
    }
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::read::GzEncoder;

    use super::*;

    fn gzip(plain: &[u8]) -> Vec<u8> {
        let mut compressed = Vec::new();
        GzEncoder::new(plain, Compression::fast()).read_to_end(&mut compressed).unwrap();
        compressed
    }

    fn is_whole(body: &[u8], content_type: &str, encoding: &str) -> bool {
        let headers = [(CONTENT_TYPE, content_type), (CONTENT_ENCODING, encoding)];
        let headers = headers.into_iter().map(|(name, value)| (name, value.parse().unwrap()));
        DocumentBody::check(body.into(), &headers.collect()).is_ok()
    }

    #[test]
    fn a_body_that_was_cut_before_or_after_compression_is_not_whole() {
        let message = [&b"k8s\0\x12\x80\x01"[..], &[7; 128]].concat();
        let json = br#"{"paths": {"/api": [1, true, null, "\u00e9"]}}"#;
        for (whole, kind) in [(&json[..], "application/json"), (&message, "application/protobuf")] {
            let compressed = gzip(whole);
            assert!(is_whole(whole, kind, "identity") && is_whole(&compressed, kind, "gzip"));
            assert!(!is_whole(whole, kind, "br"));
            for end in 5..whole.len() {
                assert!(!is_whole(&whole[..end], kind, "identity"), "{kind} at {end}");
                assert!(!is_whole(&gzip(&whole[..end]), kind, "gzip"), "{kind} at {end}");
            }
            for end in 0..compressed.len() {
                assert!(!is_whole(&compressed[..end], kind, "gzip"), "{kind} at {end}");
            }
        }
    }
}
