//! Turns a cluster's answer to a read into one line. A cluster must not be able to forge another's line.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::{ClusterId, Failure, Refusal};
use crate::net::budget::{Charge, Need};
use crate::util::text::excerpt;

/// A page up to this size needs no permit, and is parsed on the data thread.
pub const SMALL: usize = 256 << 10;

/// A line's `error`, with the fields of a Kubernetes `Status`.
#[derive(Debug, Serialize)]
pub struct PageError {
    pub code: u16,
    pub reason: String,
    message: String,
    /// Whether the error is the cluster's or the proxy's.
    from: &'static str,
    /// The object that the cluster's error is about, which tells it from a missing resource.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
}

#[derive(Deserialize)]
struct List {
    metadata: PageMetadata,
}

#[derive(Deserialize)]
struct PageMetadata {
    r#continue: Option<String>,
}

pub fn prefix(cluster: &ClusterId) -> String {
    format!("{{\"cluster\":\"{cluster}\",\"result\":")
}

/// Makes a line of the prefix and the body from `start` on. Returns the next page's token.
pub fn finish(
    line: &mut Vec<u8>,
    start: usize,
    headers: &HeaderMap,
    charge: &mut Charge,
) -> Result<Option<String>, Refusal> {
    let body = &line[start..];
    let mut next = None;
    let content_type = headers.get(CONTENT_TYPE);
    if content_type.is_some_and(|kind| kind.as_bytes().starts_with(b"application/json")) {
        let text = str::from_utf8(body).map_err(|_| invalid())?;
        match serde_json::from_str::<List>(text) {
            Ok(list) => next = list.metadata.r#continue.filter(|token| !token.is_empty()),
            Err(_) => serde_json::from_str::<IgnoredAny>(text).map(drop).map_err(|_| invalid())?,
        }
        join_lines(line);
    } else {
        // Charge before escaping, since the body, its text and the JSON of that text all exist for
        // a moment.
        let longest = body.iter().map(longest_escape).sum::<usize>();
        charge.resize(line.len() + 2 * longest, Need::OpenRequest)?;
        let mut escaped = Vec::with_capacity(start + longest + "\"\"}\n".len());
        escaped.extend_from_slice(&line[..start]);
        serde_json::to_writer(&mut escaped, &String::from_utf8_lossy(body))
            .map_err(|error| Failure::BadUpstream.because(error.to_string()))?;
        *line = escaped;
    }
    line.extend_from_slice(b"}\n");
    charge.shrink_to(line.len());
    Ok(next)
}

/// Puts valid JSON on one line. A raw line break in it is only ever white space.
pub fn join_lines(json: &mut [u8]) {
    json.iter_mut().filter(|byte| matches!(byte, b'\n' | b'\r')).for_each(|byte| *byte = b' ');
}

pub fn invalid() -> Refusal {
    Failure::BadUpstream.because("the cluster's answer is not valid JSON")
}

/// The most that a byte can take in a JSON string.
fn longest_escape(byte: &u8) -> usize {
    match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        ..b' ' => "\\u0000".len(),
        0x80.. => char::REPLACEMENT_CHARACTER.len_utf8(),
        _ => 1,
    }
}

impl PageError {
    pub fn answered(code: StatusCode, body: &[u8]) -> Self {
        let body = &body[..body.len().min(SMALL)];
        let status: Value = serde_json::from_slice(body).unwrap_or_default();
        let field = |value: &Value, limit| value.as_str().map(|text| excerpt(text, limit));
        Self {
            code: code.as_u16(),
            reason: field(&status["reason"], 64)
                .unwrap_or_else(|| code.canonical_reason().unwrap_or_default().replace(' ', "")),
            message: field(&status["message"], 1000)
                .unwrap_or_else(|| excerpt(String::from_utf8_lossy(body).trim(), 1000)),
            from: "cluster",
            name: field(&status["details"]["name"], 253),
        }
    }
}

impl From<Refusal> for PageError {
    fn from(Refusal { failure, message }: Refusal) -> Self {
        let code = failure.code().as_u16();
        let reason = failure.reason().into();
        Self { code, reason, message, from: "fleetgate", name: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures;

    #[test]
    fn text_is_escaped_only_if_its_escapes_fit_the_budget() {
        let config = fixtures::config(&serde_json::json!({}));
        let account = fixtures::budget(&config).caller(&[0; 32]);
        let page_budget =
            (0..).map(|mib| mib << 20).find(|size| !account.has_room(*size, Need::OpenRequest));
        let _others = account.charge(page_budget.unwrap() - (2 << 20), Need::OpenRequest).unwrap();
        let finish = |byte| {
            finish(&mut vec![byte; 256 << 10], 0, &HeaderMap::new(), &mut account.empty_charge())
        };
        assert_eq!(finish(b'x'), Ok(None));
        assert_eq!(finish(0).unwrap_err().failure, Failure::TooManyRequests);
    }
}
