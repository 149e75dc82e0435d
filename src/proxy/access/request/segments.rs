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
        let is_encoded = path.contains('%');
        if is_encoded && !has_valid_escapes(path) {
            return Err("the path has a malformed percent-escape");
        }
        // Look for dot segments after decoding. A load balancer, or a server behind a proxy
        // subresource, may decode slashes and then resolve them.
        let decoded: Cow<'_, [u8]> = match is_encoded {
            true => percent_decode_str(path).into(),
            false => path.as_bytes().into(),
        };
        let is_slash = |byte: &u8| matches!(byte, b'/' | b'\\');
        let begins_dot_segment = |at: usize| {
            decoded[..at].last().is_none_or(is_slash)
                && matches!(decoded[at..].split(is_slash).next(), Some(b"." | b".."))
        };
        if memchr::memchr_iter(b'.', &decoded).any(begins_dot_segment) {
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
    pub fn next(&mut self) -> Result<Option<Cow<'a, str>>, &'static str> {
        let Some(path) = self.rest else {
            return Ok(None);
        };
        let (segment, rest) = split_at_first(path, b'/').unwrap_or((path, ""));
        self.rest = Some(rest).filter(|rest| !rest.is_empty());
        let decoded = match self.is_encoded {
            true => percent_decode_str(segment).decode_utf8(),
            false => Ok(segment.into()),
        };
        match decoded {
            Ok(segment) if segment.is_empty() => {
                Err("the path has an empty segment; remove the doubled slash")
            }
            Ok(segment) if self.is_encoded && segment.contains('/') => {
                Err("the path has an encoded slash; send / in place of %2F")
            }
            Ok(segment) if segment.len() > MAX_SEGMENT => Err("a path segment is over 1024 bytes"),
            Ok(segment) => Ok(Some(segment)),
            Err(_) => Err("the path is not UTF-8"),
        }
    }
}

pub fn has_valid_escapes(text: &str) -> bool {
    let is_escape = |after: &str| matches!(after.as_bytes(), [a, b, ..] if a.is_ascii_hexdigit() && b.is_ascii_hexdigit());
    text.split('%').skip(1).all(is_escape)
}
