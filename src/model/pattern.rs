//! The servers to which an identity's tokens may be sent.

use super::InvalidValue;
use http::Uri;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `[https://][*.]host[:port][/path]`. The port is 443 unless it is given.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct ServerPattern {
    has_wildcard: bool,
    host: String,
    port: u16,
    path: String,
}

impl ServerPattern {
    /// `host` is in lower case, and `path` has no trailing slash.
    pub fn matches(&self, host: &str, port: u16, path: &str) -> bool {
        let is_host = match host.strip_suffix(&self.host) {
            Some(front) if self.has_wildcard => front.len() > 1 && front.ends_with('.'),
            front => front == Some(""),
        };
        is_host && (port, path) == (self.port, &self.path)
    }

    fn parse(text: &str) -> Option<Self> {
        let bare = text.strip_prefix("https://").unwrap_or(text);
        let has_wildcard = bare.starts_with('*');
        let rest = bare.strip_prefix("*.").unwrap_or(bare);
        if rest.contains(['*', '@', '?', '#']) {
            return None;
        }
        let uri: Uri = format!("https://{rest}").parse().ok()?;
        let (authority, host) = (uri.authority()?, uri.host()?);
        let port = if authority.as_str() == host { 443 } else { authority.port_u16()? };
        let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
        let path = uri.path().trim_end_matches('/').into();
        // Refuse a wildcard over the end of an IP address, since anyone can get an address with
        // that ending.
        let is_domain = host.rsplit('.').next()?.starts_with(char::is_alphabetic);
        let is_sound = !host.is_empty() && (is_domain || !has_wildcard);
        is_sound.then_some(Self { has_wildcard, host, port, path })
    }
}

impl TryFrom<String> for ServerPattern {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        const EXPECTED: &str = "a server such as https://10.0.0.1:6443 or https://*.example.com";
        Self::parse(&text).ok_or_else(|| InvalidValue::new(&text, EXPECTED))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<ServerPattern, InvalidValue> {
        text.to_owned().try_into()
    }

    #[test]
    fn a_wildcard_covers_subdomains_and_nothing_that_only_looks_like_one() {
        let pattern = parse("https://*.EKS.example").unwrap();
        assert!(pattern.matches("a.gr7.eks.example", 443, ""));
        for host in ["eks.example", ".eks.example", "aeks.example", "a.eks.example.org"] {
            assert!(!pattern.matches(host, 443, ""), "{host}");
        }
        assert!(!pattern.matches("a.eks.example", 8443, ""));
        assert!(!pattern.matches("a.eks.example", 443, "/api/v1/pods/mine/proxy"));
        let exact = parse("[2001:db8::1]:6443/k8s/").unwrap();
        assert!(
            exact.matches("2001:db8::1", 6443, "/k8s") && !exact.matches("2001:db8::1", 6443, "")
        );
    }

    #[test]
    fn a_pattern_that_would_cover_strangers_is_refused() {
        for text in ["", "*", "*.", "a*.example", "*.0.0.1", "http://a.example", "a:b@c", "a:99999"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
