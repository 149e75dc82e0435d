//! Which clusters a list or a query is about.

use std::fmt::Display;
use std::sync::Arc;

use crate::config::Authorization;
use crate::model::{ClusterId, Failure, Refusal, Selector, SourceKind};
use crate::util::text::excerpt;

pub struct Selection {
    pub labels: Selector,
    pub source: Option<SourceKind>,
    pub namespace: Option<String>,
    /// The sets that hold every cluster that `labels` matches.
    pub within_sets: Vec<Arc<str>>,
}

impl Selection {
    /// The names of the parameters, in the order of the fields.
    pub const OF_LIST: [&str; 3] = ["labelSelector", "source", "namespace"];
    pub const OF_QUERY: [&str; 3] = ["clusterSelector", "clusterSource", "clusterNamespace"];

    pub fn parse(
        query: &str,
        [labels, source, namespace]: [&str; 3],
        settings: &Authorization,
    ) -> Result<Self, Refusal> {
        let as_namespace = |text: &str| {
            ClusterId::new(SourceKind::Secret, text, "any").map(|id| id.namespace().to_owned())
        };
        let labels = parameter(query, labels, str::parse::<Selector>)?.unwrap_or_default();
        let sets = settings.cluster_sets.iter().filter(|(_, set)| labels.narrows(set));
        Ok(Self {
            within_sets: sets.map(|(name, _)| name.clone()).collect(),
            labels,
            source: parameter(query, source, SourceKind::parse)?,
            namespace: parameter(query, namespace, as_namespace)?,
        })
    }

    /// Whether the cluster's source and namespace are selected. Labels are matched later.
    pub fn covers(&self, id: &ClusterId) -> bool {
        self.source.is_none_or(|source| source == id.source())
            && self.namespace.as_ref().is_none_or(|namespace| namespace == id.namespace())
    }
}

/// Reads one parameter. One that is given twice is refused, since ignoring either would select too
/// much.
pub fn parameter<T, E: Display>(
    query: &str,
    name: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, Refusal> {
    let mut values = form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key == name);
    let refuse = |why: &str| Failure::BadRequest.because(format!("{name}: {}", excerpt(why, 400)));
    match (values.next(), values.next()) {
        (Some((_, text)), None) if !text.is_empty() => {
            parse(&text).map(Some).map_err(|error| refuse(&error.to_string()))
        }
        (_, None) => Ok(None),
        _ => Err(refuse(
            "it is given twice; give it once, and join a selector's requirements with a comma",
        )),
    }
}
