//! What stands in the way of a hand-over, and the commands that mend it.

use std::fmt::Display;
use std::io;

use serde_json::{Value, json};

use super::inventory::Stored;
use crate::cli::output::print;
use crate::model::ClusterId;
use crate::util::text::printable;

/// The clusters that are named for one finding.
const NAMED: usize = 3;

/// They are printed in the order in which they were first found, since some remedies must come before others.
#[derive(Default)]
pub struct HandoverFindings(Vec<(Finding, Vec<ClusterId>)>);

#[derive(PartialEq)]
struct Finding {
    cause: String,
    remedy: Option<String>,
}

impl HandoverFindings {
    /// `cause` is the rest of a sentence that begins with `subject`.
    pub fn add(
        &mut self,
        id: &ClusterId,
        subject: &dyn Display,
        cause: &str,
        remedy: Option<String>,
    ) {
        let finding = Finding { cause: format!("{subject} {cause}"), remedy };
        match self.0.iter_mut().find(|(known, _)| *known == finding) {
            Some((_, ids)) if ids.last() == Some(id) => {}
            Some((_, ids)) => ids.push(id.clone()),
            None => self.0.push((finding, vec![id.clone()])),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn print(&self) -> io::Result<()> {
        for (Finding { cause, remedy }, ids) in &self.0 {
            let mut clusters =
                Vec::from_iter(ids.iter().take(NAMED).map(ClusterId::as_str)).join(", ");
            if ids.len() > NAMED {
                clusters += &format!(" and {} more", ids.len() - NAMED);
            }
            print(&format!("{}\n  for {clusters}", printable(cause)))?;
            remedy.iter().try_for_each(|remedy| print(&format!("  {}", printable(remedy))))?;
        }
        Ok(())
    }
}

/// A command that sets the field at a JSON pointer, and makes the objects above it that are missing.
/// A pointer that ends in `/-` appends to an array.
pub fn set(object: &Stored, path: &str, value: &Value) -> Option<String> {
    let (parent, key) = path.rsplit_once('/')?;
    match (object.at(parent), key) {
        (Value::Null, "-") => set(object, parent, &json!([value])),
        (Value::Null, key) => set(object, parent, &json!({key: value})),
        _ => patch(object, &json!({"op": "add", "path": path, "value": value})),
    }
}

pub fn replace(object: &Stored, path: &str, value: &Value) -> Option<String> {
    patch(object, &json!({"op": "replace", "path": path, "value": value}))
}

fn patch(object: &Stored, operation: &Value) -> Option<String> {
    let quoted = json!([operation]).to_string().replace('\'', r"'\''");
    Some(format!("{} --type json -p '{quoted}'", kubectl("patch", object)))
}

pub fn kubectl(verb: &str, object: &Stored) -> String {
    let place = if object.namespace().is_empty() {
        String::new()
    } else {
        format!(" -n {}", object.namespace())
    };
    format!("kubectl{place} {verb} {} {}", object.kind.resource(), object.name())
}
