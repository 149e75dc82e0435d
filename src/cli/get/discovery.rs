//! From what the user typed to resources, by the clusters' own discovery.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::Value;

use super::lines::{Lines, QueryLine};
use super::resource::{AGGREGATED, Resource};
use crate::cli::Fallible;
use crate::cli::connection::Client;

/// This many clusters settle a built-in resource, which is the same everywhere.
const QUORUM: usize = 3;
const MAX_IN_CATEGORY: usize = 500;

pub struct Found {
    pub resource: Resource,
    /// The clusters that do not have the resource in the category that was typed.
    pub left_out: HashSet<String>,
}

/// What the clusters have in a category such as `all`.
#[derive(Default)]
struct Category {
    /// Each resource in the order of discovery, with the clusters that list it.
    members: Vec<(Resource, HashSet<String>)>,
    heard: HashSet<String>,
}

/// Resolves the name of a resource, or else of a category. Unless a resource is built in, all
/// clusters are asked, and the version that most prefer is taken.
pub async fn find(client: &Client, typed: &str, parameters: &str) -> Fallible<Vec<Found>> {
    let typed = typed.to_ascii_lowercase();
    let only = |resource| vec![Found { resource, left_out: HashSet::new() }];
    let mut votes = BTreeMap::<Resource, usize>::new();
    let mut category = Category::default();
    let mut failures = BTreeMap::new();
    let mut misses = 0;
    for root in ["/api", "/apis"] {
        let mut lines = Lines::ask(client, &format!("{root}?{parameters}"), AGGREGATED).await?;
        while root == "/apis" || misses < QUORUM || !category.members.is_empty() {
            match lines.next().await? {
                QueryLine::Page { cluster, result } => {
                    category.add(&cluster, &result, &typed);
                    let Some(found) = Resource::in_discovery(&result, &typed) else {
                        misses += 1;
                        continue;
                    };
                    let count = votes.entry(found.clone()).or_default();
                    *count += 1;
                    if *count == QUORUM && found.is_built_in() {
                        return Ok(only(found));
                    }
                }
                QueryLine::Failure { cluster, error } => {
                    let cause = error.cause_in(&cluster);
                    failures.insert(cluster, cause);
                }
                QueryLine::End { .. } => break,
            }
        }
        // As in kubectl, the core group comes first.
        if !votes.is_empty() && misses == 0 {
            break;
        }
    }
    // A cluster that answered only in part is asked for every member, so that it is not left out unsaid.
    category.heard.retain(|cluster| !failures.contains_key(cluster));
    // One cluster's resource must not take the place of a category that more clusters have.
    if category.most_listed() > votes.values().sum() {
        return Ok(category.into_found());
    }
    let chosen = most_voted(votes, &typed)?.ok_or_else(|| match failures.first_key_value() {
        Some((cluster, cause)) if misses == 0 => format!("no cluster answered; {cluster}: {cause}"),
        Some((cluster, cause)) => {
            format!(
                "no cluster that answered has a resource {typed}; not all did ({cluster}: {cause})"
            )
        }
        None if misses > 0 => format!("no cluster has a resource {typed}"),
        None => "no cluster that you may use matches".into(),
    })?;
    Ok(only(chosen))
}

fn most_voted(mut votes: BTreeMap<Resource, usize>, typed: &str) -> Fallible<Option<Resource>> {
    if votes.keys().any(|found| found.plural == typed) {
        votes.retain(|found, _| found.plural == typed);
    }
    let names = BTreeSet::from_iter(votes.keys().map(Resource::name_in_roles));
    if names.len() > 1 {
        let names = Vec::from_iter(names).join(", ");
        return Err(format!("clusters differ on what {typed} is; choose from {names}").into());
    }
    Ok(votes.into_iter().max_by_key(|(_, votes)| *votes).map(|(found, _)| found))
}

impl Category {
    fn add(&mut self, cluster: &str, discovery: &Value, name: &str) {
        self.heard.insert(cluster.into());
        for resource in Resource::in_category(discovery, name).take(MAX_IN_CATEGORY) {
            let is_it = |(known, _): &&mut (Resource, _)| {
                known.group == resource.group && known.plural == resource.plural
            };
            match self.members.iter_mut().find(is_it) {
                Some((_, clusters)) => drop(clusters.insert(cluster.into())),
                None => self.members.push((resource, [cluster.into()].into())),
            }
        }
    }

    fn most_listed(&self) -> usize {
        self.members.iter().map(|(_, clusters)| clusters.len()).max().unwrap_or(0)
    }

    fn into_found(self) -> Vec<Found> {
        let found = |(resource, clusters)| Found { resource, left_out: &self.heard - &clusters };
        self.members.into_iter().map(found).collect()
    }
}
