//! What a cluster's owner says must be true of it.

use super::Labels;
use super::id::is_label;
use super::names;
use crate::util::text::excerpt;

/// The most required APIs. Each group and version costs a call in every probe.
const MAX_APIS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Expectations {
    /// The expected UID of `kube-system`. A value that is not a UID matches no cluster, so it fails
    /// closed.
    pub uid: Option<String>,
    pub apis: Vec<Api>,
    /// Why some of the required APIs are not checked.
    pub flaw: Option<String>,
}

/// A required API. Its parts are validated, so they are safe to put in a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{version}/{kind}")]
pub struct Api {
    /// `apps/v1`, or `v1` for the core group.
    pub version: String,
    pub kind: String,
}

impl Expectations {
    pub fn annotated(annotations: &Labels) -> Self {
        let text = |name| annotations.get(name).map_or("", String::as_str);
        Self::new(text(names::EXPECTED_UID), text(names::REQUIRED_APIS).split(','))
    }

    pub fn new<'a>(uid: &str, apis: impl Iterator<Item = &'a str>) -> Self {
        let uid = excerpt(uid.trim(), 64).to_ascii_lowercase();
        let mut this = Self { uid: Some(uid).filter(|uid| !uid.is_empty()), ..Self::default() };
        for text in apis.map(str::trim).filter(|text| !text.is_empty()) {
            match Api::parse(text) {
                Some(api) if this.apis.len() < MAX_APIS => this.apis.push(api),
                Some(_) => this.flaw = Some(format!("only the first {MAX_APIS} are checked")),
                None => {
                    let text = excerpt(text, 100);
                    this.flaw = Some(format!("\"{text}\" is not group/version/Kind, or v1/Kind"));
                }
            }
        }
        this.apis.sort();
        this.apis.dedup();
        this
    }
}

impl Api {
    fn parse(text: &str) -> Option<Self> {
        let (version, kind) = text.rsplit_once('/').filter(|_| text.len() <= 400)?;
        let (group, bare) = version.split_once('/').unwrap_or(("", version));
        let version = match group {
            "" | "core" => Some(bare).filter(|bare| *bare == "v1")?,
            group => Some(version).filter(|_| group.split('.').all(is_label) && is_label(bare))?,
        };
        let is_kind = is_label(&kind.to_ascii_lowercase());
        is_kind.then(|| Self { version: version.into(), kind: kind.into() })
    }

    /// Where the cluster lists the kinds of this group and version.
    pub fn discovery_path(&self) -> String {
        let root = if self.version.contains('/') { "apis" } else { "api" };
        format!("/{root}/{}", self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_cannot_lead_the_probe_to_another_path() {
        let path = |text| Api::parse(text).map(|api| api.discovery_path());
        assert_eq!(path("cert-manager.io/v1/Issuer").unwrap(), "/apis/cert-manager.io/v1");
        for core in ["v1/Pod", "/v1/Pod", "core/v1/Pod"] {
            assert_eq!(path(core).unwrap(), "/api/v1");
        }
        for text in ["Pod", "apps/Deployment", "a/v1/secrets/X", "../v1/X", "a/v1?x/X", "a/v1/"] {
            assert_eq!(path(text), None, "{text}");
        }
    }
}
