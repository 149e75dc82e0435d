//! The segments of a path.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::util::text::split_at_first;

/// Kubernetes names are at most 253 bytes; RBAC's and a proxy's `scheme:name:port` run longer.
pub const MAX_SEGMENT: usize = 1024;

pub struct Segments<'a> {
    rest: Option<&'a str>,
    is_encoded: bool,
}

impl<'a> Segments<'a> {
    pub fn new(path: &'a str) -> Result<Self, &'static str> {
        // Most paths have neither mark, and then need no closer look.
        let has_marks = memchr::memchr2(b'%', b'.', path.as_bytes()).is_some();
        let is_encoded = has_marks && path.contains('%');
        if is_encoded && !has_valid_escapes(path) {
            return Err("the path has a malformed percent-escape");
        }
        if has_marks && has_dot_segment(path, is_encoded) {
            return Err("the path has a . or .. segment; send the path that it stands for");
        }
        let path = path.trim_end_matches('/');
        let path = path.strip_prefix('/').unwrap_or(path);
        Ok(Self { rest: Some(path).filter(|path| !path.is_empty()), is_encoded })
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_none()
    }

    /// Skips an empty segment if exactly one more follows it, and returns whether it did.
    pub fn skip_empty_before_last(&mut self) -> bool {
        let last =
            self.rest.and_then(|rest| rest.strip_prefix('/')).filter(|last| !last.contains('/'));
        self.rest = last.or(self.rest);
        last.is_some()
    }

    /// The next segment, decoded. Only those that authorization reads come through here.
    #[inline]
    pub fn next(&mut self) -> Result<Option<Cow<'a, str>>, &'static str> {
        let Some(path) = self.rest else {
            return Ok(None);
        };
        let (segment, rest) = split_at_first(path, b'/').unwrap_or((path, ""));
        self.rest = Some(rest).filter(|rest| !rest.is_empty());
        let segment = if self.is_encoded { decode(segment)? } else { segment.into() };
        match segment.len() {
            0 => Err("the path has an empty segment; remove the doubled slash"),
            1..=MAX_SEGMENT => Ok(Some(segment)),
            _ => Err("a path segment is over 1024 bytes"),
        }
    }
}

fn decode(segment: &str) -> Result<Cow<'_, str>, &'static str> {
    match percent_decode_str(segment).decode_utf8() {
        Ok(decoded) if decoded.contains('/') => {
            Err("the path has an encoded slash; send / in place of %2F")
        }
        decoded => decoded.map_err(|_| "the path is not UTF-8"),
    }
}

/// Looks after decoding. A load balancer, or a server behind a proxy subresource, may decode slashes
/// and then resolve the segments.
fn has_dot_segment(path: &str, is_encoded: bool) -> bool {
    let decoded: Cow<'_, [u8]> =
        if is_encoded { percent_decode_str(path).into() } else { path.as_bytes().into() };
    let is_slash = |byte: &u8| matches!(byte, b'/' | b'\\');
    memchr::memchr_iter(b'.', &decoded).any(|at| {
        decoded[..at].last().is_none_or(is_slash)
            && matches!(decoded[at..].split(is_slash).next(), Some(b"." | b".."))
    })
}

pub fn has_valid_escapes(text: &str) -> bool {
    let is_escape = |after: &str| matches!(after.as_bytes(), [a, b, ..] if a.is_ascii_hexdigit() && b.is_ascii_hexdigit());
    text.split('%').skip(1).all(is_escape)
}
