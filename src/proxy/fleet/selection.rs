//! Which clusters a list or a query is about.

use std::fmt::Display;
use std::sync::Arc;

use crate::config::Authorization;
use crate::model::{ClusterId, Failure, Refusal, Selector, SourceKind};
use crate::proxy::access::query;
use crate::util::text::excerpt;

pub struct Selection {
    pub labels: Selector,
    pub source: Option<SourceKind>,
    pub namespace: Option<String>,
    /// If there are any, only these clusters are selected.
    pub ids: Vec<ClusterId>,
    /// The sets that hold every cluster that `labels` matches.
    pub within_sets: Vec<Arc<str>>,
}

impl Selection {
    /// The names of the parameters, in the order of the fields.
    pub const OF_LIST: [&str; 3] = ["labelSelector", "source", "namespace"];
    pub const OF_QUERY: [&str; 3] = ["clusterSelector", "clusterSource", "clusterNamespace"];
    /// A query's parameter that names one cluster. It can be repeated.
    pub const ID: &str = "clusterId";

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
            ids: Vec::new(),
        })
    }

    pub fn with_ids_of(self, query: &str) -> Result<Self, Refusal> {
        let given = form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key == Self::ID);
        let ids = given.map(|(_, id)| ClusterId::parse(&id)).collect::<Result<_, _>>();
        Ok(Self { ids: ids.map_err(|error| refusal(Self::ID, &error.to_string()))?, ..self })
    }

    /// The sources and namespaces in which the selected clusters lie. `None` stands for all.
    pub fn scopes(&self) -> Vec<(Option<SourceKind>, Option<&str>)> {
        match self.ids.is_empty() {
            true => vec![(self.source, self.namespace.as_deref())],
            false => self.ids.iter().map(|id| (Some(id.source()), Some(id.namespace()))).collect(),
        }
    }

    /// Whether the cluster's id is selected. Labels are matched later.
    pub fn covers(&self, id: &ClusterId) -> bool {
        self.source.is_none_or(|source| source == id.source())
            && self.namespace.as_ref().is_none_or(|namespace| namespace == id.namespace())
            && (self.ids.is_empty() || self.ids.contains(id))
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
    let refuse = |why: &str| refusal(name, why);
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

fn refusal(parameter: &str, why: &str) -> Refusal {
    Failure::BadRequest.because(format!("{parameter}: {}", excerpt(why, 400)))
}

pub fn flag(query: &str, name: &str) -> Result<bool, Refusal> {
    let ambiguous =
        |_| Failure::BadRequest.because(format!("{name}: its value is ambiguous; give it once"));
    query::flag(query, name).map_err(ambiguous)
}
