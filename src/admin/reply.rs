//! Replies that any admin listener gives.

use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Response, StatusCode};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};

pub fn scrape(registry: &Registry) -> Response<String> {
    match TextEncoder::new().encode_to_string(&registry.gather()) {
        Ok(text) => reply(StatusCode::OK, TEXT_FORMAT, text),
        Err(error) => internal_error(&error),
    }
}

pub fn internal_error(error: &dyn std::error::Error) -> Response<String> {
    plain(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string())
}

/// A reply of one line.
pub fn plain(code: StatusCode, line: &str) -> Response<String> {
    reply(code, "text/plain; charset=utf-8", format!("{line}\n"))
}

pub fn reply(code: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut reply = Response::new(body);
    *reply.status_mut() = code;
    let headers = reply.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    reply
}
