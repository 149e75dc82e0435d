//! The DNS domain under which each cluster has a host of its own.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::InvalidValue;
use super::id::{ClusterId, is_label};

/// The longest domain, which leaves room for a 63-byte label in a host name's 253 bytes.
const MAX_LENGTH: usize = 189;

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline)]
pub struct Domain(String);

impl Domain {
    pub fn host_of(&self, id: &ClusterId) -> String {
        format!("{}.{}", id.host_label(), self.0)
    }

    /// What precedes the domain in `host`, in lower case.
    pub fn label_in(&self, host: &str) -> Option<String> {
        let host = host.strip_suffix('.').unwrap_or(host);
        let (label, domain) = host.split_at_checked(host.len().checked_sub(self.0.len())?)?;
        let label = label.strip_suffix('.').filter(|_| domain.eq_ignore_ascii_case(&self.0));
        label.map(str::to_ascii_lowercase)
    }
}

impl TryFrom<String> for Domain {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        let name = text.trim_end_matches('.').to_ascii_lowercase();
        let is_valid = name.split('.').all(|label| is_label(label) && label.len() <= 63);
        match is_valid && name.len() <= MAX_LENGTH {
            true => Ok(Self(name)),
            false => Err(InvalidValue::new(
                &text,
                format!(
                    "a domain such as clusters.example.internal, with no wildcard or \
                 port and at most {MAX_LENGTH} characters"
                ),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_under_the_domain_has_a_label() {
        let domain = Domain::try_from("Fleet.Example.".to_owned()).unwrap();
        assert_eq!(domain.label_in("A.FLEET.example.").unwrap(), "a");
        for host in ["fleet.example", "afleet.example", "a.fleet.example.org", "é", ""] {
            assert_eq!(domain.label_in(host), None, "{host}");
        }
        for text in ["", "*.fleet.example", "fleet.example:8443", "https://fleet.example"] {
            assert!(Domain::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
