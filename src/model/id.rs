//! How a cluster is named.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, IntoStaticStr, VariantNames};

use crate::util::digest::hex;
use crate::util::text::split_at_first;

/// `{source}/{namespace}/{name}`. It is safe to put in a URL, a header or a label as it is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{text}")]
pub struct ClusterId {
    text: Arc<str>,
    source: SourceKind,
    name_start: usize,
}

/// What enrolled a cluster.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Deserialize,
    Serialize,
    JsonSchema,
    Display,
    EnumIter,
    EnumString,
    IntoStaticStr,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum SourceKind {
    Capi,
    Sveltos,
    Kubermatic,
    KubermaticSeed,
    Argocd,
    Secret,
    File,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidId {
    #[error("a cluster id has three parts, {{source}}/{{namespace}}/{{name}}")]
    Shape,
    #[error("the source is not one of {}", SourceKind::VARIANTS.join(", "))]
    Source,
    #[error("a namespace is at most 63 lower-case letters, digits and dashes")]
    Namespace,
    #[error("a name is at most 253 lower-case letters, digits, dashes and dots")]
    Name,
}

impl ClusterId {
    pub fn new(source: SourceKind, namespace: &str, name: &str) -> Result<Self, InvalidId> {
        Self::parse(&format!("{source}/{namespace}/{name}"))
    }

    pub fn parse(text: &str) -> Result<Self, InvalidId> {
        let (source, rest) = split_at_first(text, b'/').ok_or(InvalidId::Shape)?;
        let (namespace, name) = split_at_first(rest, b'/').ok_or(InvalidId::Shape)?;
        let source = SourceKind::parse(source)?;
        if !is_namespace(namespace) {
            return Err(InvalidId::Namespace);
        }
        if name.len() > 253 || !name.split('.').all(is_label) {
            return Err(InvalidId::Name);
        }
        Ok(Self { text: text.into(), source, name_start: text.len() - name.len() })
    }

    /// Splits a cluster's URL at the proxy into the proxy's own and the cluster's id.
    pub fn split_url(url: &str) -> Option<(&str, Self)> {
        let (proxy, id) = url.trim_end_matches('/').split_once("/clusters/")?;
        Some((proxy, Self::parse(id).ok()?))
    }

    pub fn source(&self) -> SourceKind {
        self.source
    }

    pub fn namespace(&self) -> &str {
        &self.text[self.source.as_str().len() + 1..self.name_start - 1]
    }

    pub fn name(&self) -> &str {
        &self.text[self.name_start..]
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The cluster's DNS label under host routing, which a template can compute too.
    pub fn host_label(&self) -> String {
        let name = &self.name()[..self.name().len().min(30)];
        let hash = digest(&SHA256, self.text.as_bytes());
        format!("{}-{}", name.replace('.', "-"), hex(&hash.as_ref()[..16]))
    }
}

/// Whether `text` is a DNS label: lower-case letters and digits, with dashes only inside.
pub fn is_label(text: &str) -> bool {
    // A table, since every request has several names to check.
    static ALLOWED: [bool; 256] = {
        let mut table = [false; 256];
        let mut byte = 0u8;
        while byte.is_ascii() {
            table[byte as usize] = matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
            byte += 1;
        }
        table
    };
    let are_allowed = text.bytes().fold(true, |all, byte| all & ALLOWED[usize::from(byte)]);
    !text.is_empty() && are_allowed && !text.starts_with('-') && !text.ends_with('-')
}

/// Whether `text` can be a namespace's name.
pub fn is_namespace(text: &str) -> bool {
    text.len() <= 63 && is_label(text)
}

// Hashes as its text, which `Borrow<str>` requires.
impl Hash for ClusterId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl Borrow<str> for ClusterId {
    fn borrow(&self) -> &str {
        self.as_str()
    }
}

impl fmt::Debug for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl SourceKind {
    pub fn parse(text: &str) -> Result<Self, InvalidId> {
        text.parse().map_err(|_| InvalidId::Source)
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_splits_into_its_parts() {
        let id = ClusterId::parse("kubermatic-seed/team-a/eu.prod-1").unwrap();
        assert_eq!(
            (id.source(), id.namespace(), id.name()),
            (SourceKind::KubermaticSeed, "team-a", "eu.prod-1")
        );
    }

    #[test]
    fn a_host_label_is_the_start_of_the_name_and_of_the_ids_hash() {
        let label = |id| ClusterId::parse(id).unwrap().host_label();
        assert_eq!(label("capi/team-a/prod-1"), "prod-1-3c618df6ca1380d88018cb0f2c3b4d09");
        assert_eq!(
            label("secret/a/eu.west.production.cluster.number-one"),
            "eu-west-production-cluster-num-c01c259c9584e3c1606da61912efbd59"
        );
    }

    #[test]
    fn each_part_follows_kubernetes_naming() {
        for (text, error) in [
            ("capi/a", InvalidId::Shape),
            ("gardener/a/b", InvalidId::Source),
            ("capi//b", InvalidId::Namespace),
            ("capi/a.b/c", InvalidId::Namespace),
            ("capi/a/B", InvalidId::Name),
            ("capi/a/..", InvalidId::Name),
            ("capi/a/b/c", InvalidId::Name),
            ("capi/a/b-", InvalidId::Name),
        ] {
            assert_eq!(ClusterId::parse(text), Err(error), "{text}");
        }
    }
}
