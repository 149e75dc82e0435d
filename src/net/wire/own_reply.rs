//! The headers of a reply with which the proxy itself refuses a request.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, WARNING, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response, StatusCode};

use crate::model::{Refusal, names};

/// `body` is the refusal in JSON.
pub fn own_reply(refusal: &Refusal, code: StatusCode, body: Bytes) -> Response<Bytes> {
    let length = body.len();
    let mut reply = Response::new(body);
    *reply.status_mut() = code;
    let headers = reply.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(CONTENT_LENGTH, length.into());
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(names::ERROR_HEADER, HeaderValue::from_static(refusal.failure.reason()));
    // kubectl and Helm drop the body during discovery, but always print a warning.
    headers.extend(warning(&refusal.message_for_caller()).map(|warning| (WARNING, warning)));
    reply
}

fn warning(message: &str) -> Option<HeaderValue> {
    let plain = |c: char| if c.is_ascii() && !c.is_ascii_control() { c } else { '?' };
    let text: String = message.chars().take(2048).map(plain).collect();
    let quoted = text.replace('\\', "\\\\").replace('"', "\\\"");
    format!("299 - \"{quoted}\"").try_into().ok()
}
