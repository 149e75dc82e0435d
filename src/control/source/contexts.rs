//! The names of the clusters that are made from a kubeconfig's contexts.

use std::collections::HashMap;

use crate::util::digest::{hex, sha256};
use crate::util::text::slug;

const MAX_LENGTH: usize = 200;

/// A valid name for each context. One that several would share, or that is too long, gets a suffix.
pub fn cluster_names(contexts: &[&str]) -> Vec<String> {
    let mut uses = HashMap::<String, usize>::new();
    for context in contexts {
        *uses.entry(slug(context)).or_default() += 1;
    }
    let name = |context: &&str| {
        let mut name = slug(context);
        if (name == *context || uses[&name] == 1) && (1..=MAX_LENGTH).contains(&name.len()) {
            return name;
        }
        name.truncate(MAX_LENGTH);
        slug(&format!("{name} {}", hex(&sha256([context.as_bytes()])[..4])))
    };
    contexts.iter().map(name).collect()
}
