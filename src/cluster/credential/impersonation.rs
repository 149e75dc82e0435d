//! `Impersonate-*` headers.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::model::Identity;

/// This prefix keeps callers apart from a managed cluster's own users, and out of `system:masters`.
const CALLER_PREFIX: &str = "fleetgate:";
const EXTRA_KEY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// The headers that make a request act as somebody else.
#[derive(Clone, Debug, PartialEq)]
pub struct Impersonation(Arc<[(HeaderName, HeaderValue)]>);

impl Impersonation {
    pub const PREFIX: &str = "impersonate-";
    pub const USER: HeaderName = HeaderName::from_static("impersonate-user");
    pub const GROUP: HeaderName = HeaderName::from_static("impersonate-group");
    pub const UID: HeaderName = HeaderName::from_static("impersonate-uid");
    pub const EXTRA_PREFIX: &str = "impersonate-extra-";

    /// The headers for `identity`, or `None` if one of its names is not a valid header value.
    pub fn of(identity: &Identity) -> Option<Self> {
        let mut headers = vec![(Self::USER, &identity.user)];
        if !identity.uid.is_empty() {
            headers.push((Self::UID, &identity.uid));
        }
        headers.extend(identity.groups.iter().map(|group| (Self::GROUP, group)));
        for (key, values) in &identity.extra {
            let key = utf8_percent_encode(key, EXTRA_KEY);
            let name = HeaderName::try_from(format!("{}{key}", Self::EXTRA_PREFIX)).ok()?;
            headers.extend(values.iter().map(|value| (name.clone(), value)));
        }
        // Refuse names with outer spaces. A server trims headers, which would turn "admin " into
        // "admin".
        if headers.iter().any(|(_, text)| text.trim() != *text) {
            return None;
        }
        let header = |(name, text)| Some((name, HeaderValue::try_from(text).ok()?));
        headers.into_iter().map(header).collect::<Option<_>>().map(Self)
    }

    /// How a caller appears in a managed cluster under `identity.mode: impersonate`.
    pub fn of_caller(caller: &Identity) -> Option<Self> {
        let prefixed = |name: &String| format!("{CALLER_PREFIX}{name}");
        Self::of(&Identity {
            user: prefixed(&caller.user),
            groups: caller.groups.iter().map(prefixed).collect(),
            ..Identity::default()
        })
    }

    /// The headers that a caller sent itself, if any.
    pub fn requested(headers: &HeaderMap) -> Option<Self> {
        let is_ours = |name: &HeaderName| name.as_str().starts_with(Self::PREFIX);
        if !headers.keys().any(is_ours) {
            return None;
        }
        let ours = headers.iter().filter(|(name, _)| is_ours(name));
        Some(Self(ours.map(|(name, value)| (name.clone(), value.clone())).collect()))
    }

    pub fn headers(&self) -> &[(HeaderName, HeaderValue)] {
        &self.0
    }

    pub fn names(&self) -> impl Iterator<Item = &HeaderName> {
        self.0.iter().map(|(name, _)| name)
    }

    pub fn user(&self) -> Option<String> {
        let (_, user) = self.0.iter().find(|(name, _)| name == Self::USER)?;
        Some(String::from_utf8_lossy(user.as_bytes()).into_owned())
    }
}
