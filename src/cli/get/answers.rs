//! What the clusters answered, and which of them failed.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::discovery::Found;
use super::lines::{Lines, ProgressLine, QueryLine};
use super::resource::Resource;
use crate::cli::Fallible;
use crate::cli::output::complain;
use crate::util::json::each;

#[derive(Default)]
pub struct Answers {
    pub groups: Vec<ResourcePages>,
    /// The objects that were named, and that no cluster has.
    missing: Vec<String>,
    /// Each cluster with what went wrong there.
    failures: BTreeSet<(String, String)>,
    /// A cluster that the proxy could not ask, and whose status will say more.
    faulty: Option<String>,
    pub heard: HashSet<String>,
}

/// The pages of one resource, sorted by cluster.
pub struct ResourcePages {
    pub resource: Resource,
    pub pages: Vec<Page>,
}

pub struct Page {
    pub cluster: String,
    /// A Table, or else a list of objects under `items`.
    pub content: Value,
}

impl Answers {
    /// Reads the answer to one query, which is for the object `name` or else for a list.
    pub async fn gather(
        &mut self,
        mut lines: Lines<'_>,
        found: &Found,
        name: Option<&str>,
        progress: &ProgressLine,
    ) -> Fallible<()> {
        let mut pages = Vec::new();
        loop {
            match lines.next().await? {
                QueryLine::Page { cluster, .. } | QueryLine::Failure { cluster, .. }
                    if found.left_out.contains(&cluster) => {}
                QueryLine::Page { cluster, result } => {
                    self.heard.insert(cluster.clone());
                    let is_object = name.is_some() && result.get("rows").is_none();
                    let content =
                        if is_object { serde_json::json!({"items": [result]}) } else { result };
                    pages.push(Page { cluster, content });
                }
                QueryLine::Failure { cluster, error } => {
                    self.heard.insert(cluster.clone());
                    if error.code >= 500 {
                        self.faulty.get_or_insert_with(|| cluster.clone());
                    }
                    let is_absent = error.code == 404 && name.is_some() && error.name.is_some();
                    if !is_absent {
                        let cause = error.cause_for(&cluster, &found.resource);
                        self.failures.insert((cluster, cause));
                    }
                }
                QueryLine::End { .. } => break,
            }
            let (heard, failed) = (self.heard.len(), self.failed());
            progress.show(&format!("Heard from {heard} clusters, of which {failed} failed..."));
        }
        if let Some(name) = name.filter(|_| pages.is_empty()) {
            self.missing.push(format!("{} {name}", found.resource.kind));
        }
        match self.groups.iter_mut().find(|group| group.resource == found.resource) {
            // A resource that is typed twice, as in `all,pods`, is listed once.
            Some(_) if name.is_none() => {}
            Some(group) => group.pages.extend(pages),
            None => self.groups.push(ResourcePages { resource: found.resource.clone(), pages }),
        }
        self.groups
            .iter_mut()
            .for_each(|group| group.pages.sort_by(|a, b| a.cluster.cmp(&b.cluster)));
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.missing.is_empty() && self.failures.is_empty()
    }

    /// Names each failure on standard error, and fails if there is any.
    pub fn report(&self) -> Fallible<()> {
        for (cluster, cause) in &self.failures {
            complain("error", &format!("{cluster}: {cause}"));
        }
        let (heard, failed) = (self.heard.len(), self.failed());
        if !self.missing.is_empty() {
            let missing = self.missing.join(", ");
            if failed == 0 {
                return Err(format!("no cluster has {missing}").into());
            }
            complain("error", &format!("no cluster that answered has {missing}"));
        }
        if failed == 0 {
            return Ok(());
        }
        let advice =
            self.faulty.as_ref().map(|id| format!("; `fleetgate clusters {id}` says more"));
        Err(format!("{failed} of {heard} clusters failed{}", advice.unwrap_or_default()).into())
    }

    fn failed(&self) -> usize {
        HashSet::<&String>::from_iter(self.failures.iter().map(|(cluster, _)| cluster)).len()
    }
}

impl ResourcePages {
    pub fn is_empty(&self) -> bool {
        let mut contents = self.pages.iter().map(|page| &page.content);
        contents
            .all(|content| each(&content["rows"]).chain(each(&content["items"])).next().is_none())
    }
}
