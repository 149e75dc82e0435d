//! Which agents may serve a cluster, and what is said about them.

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Labels, names};
use crate::util::digest::hex;

const MAX_HASHES: usize = 16;

/// The hashes in `fleetgate.dev/agent`. A value with a flaw admits no agent, and still keeps its
/// cluster from being dialled directly.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentTokens(Result<Vec<TokenHash>, AgentFlaw>);

/// `sha256:{hex}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenHash(String);

/// No message quotes the value, since it may be a token that was pasted in place of its hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AgentFlaw {
    #[error("it lists no hash; add one, or remove it to have the cluster dialled directly")]
    Empty,
    #[error("entry {0} is not sha256: followed by the 64 hex digits of a token's hash")]
    Entry(usize),
    #[error("it lists more than {MAX_HASHES} hashes; remove those that no agent uses")]
    TooMany,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentStatus {
    /// The tunnels that end at this replica. With none, it may still use another replica's.
    pub tunnels: usize,
    /// Since when this replica has found no tunnel anywhere.
    pub absent_since: Option<Timestamp>,
}

impl AgentTokens {
    /// `None` if the cluster is dialled directly.
    pub fn annotated(annotations: &Labels) -> Option<Self> {
        annotations.get(names::AGENT_TOKENS).map(|text| Self::parse(text))
    }

    pub fn parse(text: &str) -> Self {
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let hash = |(entry, number)| TokenHash::parse(entry).ok_or(AgentFlaw::Entry(number));
        Self(match entries.zip(1..).take(MAX_HASHES + 1).map(hash).collect::<Result<Vec<_>, _>>() {
            Ok(hashes) if hashes.is_empty() => Err(AgentFlaw::Empty),
            Ok(hashes) if hashes.len() > MAX_HASHES => Err(AgentFlaw::TooMany),
            outcome => outcome,
        })
    }

    pub fn flaw(&self) -> Option<AgentFlaw> {
        self.0.as_ref().err().copied()
    }

    pub fn admit(&self, hash: &TokenHash) -> bool {
        self.0.as_ref().is_ok_and(|hashes| hashes.contains(hash))
    }
}

impl TokenHash {
    pub fn of(token: &str) -> Self {
        Self(format!("sha256:{}", hex(digest(&SHA256, token.trim().as_bytes()).as_ref())))
    }

    /// The annotation's value with this hash in it, given its present value.
    pub fn added_to(&self, listed: &str) -> Result<String, AgentFlaw> {
        let tokens = AgentTokens::parse(listed);
        let value = match tokens.flaw() {
            Some(AgentFlaw::Empty) => self.0.clone(),
            _ if tokens.admit(self) => listed.into(),
            _ => format!("{},{}", listed.trim().trim_end_matches(','), self.0),
        };
        AgentTokens::parse(&value).0.map(|_| value)
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let digits = text.strip_prefix("sha256:")?;
        let is_hash = digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash.then_some(Self(text))
    }
}

impl AgentStatus {
    pub fn summary(&self) -> String {
        match (self.tunnels, self.absent_since) {
            (0, Some(since)) => format!("none since {since:.0}"),
            (0, None) => "through another replica".into(),
            (1, _) => "1 tunnel".into(),
            (count, _) => format!("{count} tunnels"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `printf abc | sha256sum` prints.
    const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn a_list_is_read_as_people_type_it() {
        let other = TokenHash::of("other").0;
        for text in [
            format!("sha256:{ABC}"),
            format!(" SHA256:{}\n", ABC.to_uppercase()),
            format!("{other},\n  sha256:{ABC},"),
        ] {
            let tokens = AgentTokens::parse(&text);
            assert!(tokens.admit(&TokenHash::of(" abc\r\n")), "{text}");
            assert!(!tokens.admit(&TokenHash::of("abcd")), "{text}");
        }
    }

    #[test]
    fn a_list_with_a_flaw_admits_nobody() {
        let good = format!("sha256:{ABC}");
        for (text, flaw) in [
            (" , ".into(), AgentFlaw::Empty),
            (ABC.into(), AgentFlaw::Entry(1)),
            (format!("{good},{good}  -"), AgentFlaw::Entry(2)),
            (format!("{good},{}", &good[..70]), AgentFlaw::Entry(2)),
            ([good.as_str(); 17].join(","), AgentFlaw::TooMany),
        ] {
            let tokens = AgentTokens::parse(&text);
            assert_eq!((tokens.flaw(), tokens.admit(&TokenHash::of("abc"))), (Some(flaw), false));
        }
    }

    #[test]
    fn adding_a_hash_keeps_the_others() {
        let [first, second] = ["first", "second"].map(TokenHash::of);
        let one = first.added_to("").unwrap();
        let both = second.added_to(&one).unwrap();
        assert_eq!(both, format!("{},{}", first.0, second.0));
        assert_eq!(first.added_to(&both), Ok(both));
        assert_eq!(second.added_to(&[one.as_str(); 16].join(",")), Err(AgentFlaw::TooMany));
        assert_eq!(second.added_to("a token"), Err(AgentFlaw::Entry(1)));
    }
}
