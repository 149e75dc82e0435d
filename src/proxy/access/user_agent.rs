//! The `User-Agent` that names a caller in a managed cluster's own audit log.

use http::HeaderValue;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::model::names;

/// An audit log keeps 1,024 bytes of the header, and the name must be among them.
const MAX_OWN: usize = 600;
const MAX_NAME: usize = 400;
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// The last header that a caller sent, and what it became. A caller seldom has more than one.
#[derive(Default)]
pub struct UserAgent(Mutex<Option<(Box<[u8]>, HeaderValue)>>);

impl UserAgent {
    pub fn naming(&self, user: &str, own: &[u8]) -> HeaderValue {
        let own = &own[..own.len().min(MAX_OWN)];
        match &mut *self.0.lock() {
            Some((sent, named)) if **sent == *own => named.clone(),
            last => last.insert((own.into(), with_name(own, user))).1.clone(),
        }
    }
}

fn with_name(own: &[u8], user: &str) -> HeaderValue {
    // The default field manager is all that comes before the first slash, and must not change.
    let slash = if own.contains(&b'/') { "" } else { "/" };
    let mut name = utf8_percent_encode(user, ESCAPED).to_string();
    name.truncate(MAX_NAME);
    let named = [own, format!("{slash} fleetgate-caller/{name}").as_bytes()].concat();
    // `own` came from a header and the name is escaped, so this does not fail.
    named.try_into().unwrap_or(HeaderValue::from_static(names::AGENT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_comes_last_as_one_word_within_what_an_audit_log_keeps() {
        let agent = UserAgent::default();
        let named = |user: &str, own: &str| agent.naming(user, own.as_bytes());
        assert_eq!(named("a", "kubectl/v1 (linux)"), "kubectl/v1 (linux) fleetgate-caller/a");
        assert_eq!(named("é b\n", "bare"), "bare/ fleetgate-caller/%C3%A9%20b%0A");
        assert!(named(&"u".repeat(5000), &"x".repeat(5000)).len() <= 1024);
    }
}
