//! Reads a bearer token's expiry from the token itself.
//!
//! Nothing here verifies a token. A forged expiry can only shorten a cache entry or raise a
//! warning.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

/// EKS accepts a presigned URL for this long, whatever its `X-Amz-Expires` says.
const EKS_LIFETIME: SignedDuration = SignedDuration::from_mins(15);

pub fn token_expiry(token: &str) -> Option<Timestamp> {
    match token.strip_prefix("k8s-aws-v1.") {
        Some(url) => eks_expiry(url),
        None => Timestamp::from_second(jwt_claims(token)?["exp"].as_f64()? as i64).ok(),
    }
}

pub fn jwt_claims(token: &str) -> Option<Value> {
    let mut parts = token.split('.');
    match [(); 4].map(|()| parts.next()) {
        [Some(_), Some(claims), Some(_), None] => serde_json::from_slice(&decode(claims)?).ok(),
        _ => None,
    }
}

fn eks_expiry(encoded_url: &str) -> Option<Timestamp> {
    let url = String::from_utf8(decode(encoded_url)?).ok()?;
    let (_, query) = url.split_once('?')?;
    let (_, date) = form_urlencoded::parse(query.as_bytes())
        .find(|(name, _)| name.eq_ignore_ascii_case("X-Amz-Date"))?;
    let signed = DateTime::strptime("%Y%m%dT%H%M%SZ", date.as_bytes()).ok()?;
    let signed = Offset::UTC.to_timestamp(signed).ok()?;
    signed.checked_add(EKS_LIFETIME).ok()
}

fn decode(part: &str) -> Option<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(part.trim_end_matches('=')).ok()
}
