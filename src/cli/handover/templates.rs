//! Finds where a template reads something that differs between a cluster's two sides.
//!
//! It does not run the template. It takes every field that an action names as read, so it errs
//! towards finding too much.

use std::collections::BTreeMap;

use serde_json::Value;

/// The dotted paths of the parameters that differ between two sides.
pub struct Differences(Vec<String>);

impl Differences {
    pub fn between(one: &Value, other: &Value) -> Self {
        let [one, other] = [one, other].map(|parameters| {
            let mut leaves = BTreeMap::new();
            visit(parameters, "", '.', &mut |path, leaf| {
                leaves.extend([(path[1..].to_owned(), leaf)])
            });
            leaves
        });
        Self(
            one.keys()
                .chain(other.keys())
                .filter(|path| one.get(*path) != other.get(*path))
                .cloned()
                .collect(),
        )
    }

    /// Whether this parameter differs, or anything in it or around it.
    pub fn includes(&self, path: &str) -> bool {
        let is_within = |inner: &str, outer: &str| {
            inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
                || outer.is_empty()
        };
        self.0.iter().any(|differing| is_within(differing, path) || is_within(path, differing))
    }

    /// The first parameter that a text's actions read and that differs.
    pub fn used_by(&self, template: &str) -> Option<String> {
        let actions =
            template.split("{{").skip(1).map(|rest| rest.split("}}").next().unwrap_or(rest));
        actions.flat_map(paths_in).find(|path| self.includes(path))
    }

    /// The same for each string in an object, with that string's JSON pointer below `path`.
    pub fn used_in(&self, object: &Value, path: &str) -> Vec<(String, String)> {
        let mut uses = Vec::new();
        visit(object, path, '/', &mut |path, leaf| {
            let used =
                leaf.as_str().and_then(|text| self.used_by(text)).or_else(|| self.used_by(path));
            uses.extend(used.map(|used| (path.to_owned(), used)));
        });
        uses
    }
}

/// The end of a finding's sentence, if the template at this JSON pointer names a Helm release.
pub fn renaming_at(path: &str) -> &'static str {
    if path.ends_with("/releaseName") { ", so its Helm release would be renamed" } else { "" }
}

fn visit<'a>(
    value: &'a Value,
    path: &str,
    separator: char,
    leaf: &mut impl FnMut(&str, &'a Value),
) {
    let mut below = |key: &dyn std::fmt::Display, part| {
        visit(part, &format!("{path}{separator}{key}"), separator, leaf)
    };
    match value {
        Value::Object(fields) => fields.iter().for_each(|(key, part)| below(key, part)),
        Value::Array(items) => items.iter().enumerate().for_each(|(at, part)| below(&at, part)),
        Value::Null => {}
        value => leaf(path, value),
    }
}

/// The parameters that one action names.
fn paths_in(action: &str) -> Vec<String> {
    let words = action.split(|c: char| c.is_whitespace() || "()|,".contains(c));
    let words =
        Vec::from_iter(words.map(|word| word.trim_matches('-')).filter(|word| !word.is_empty()));
    // Argo CD's plain templates have a bare name, as in `{{name}}`.
    if let [bare] = words[..]
        && !bare.starts_with(['.', '$'])
    {
        return vec![bare.into()];
    }
    let quoted =
        |word: &&str| word.strip_prefix(['"', '`'])?.strip_suffix(['"', '`']).map(String::from);
    let mut paths = Vec::new();
    for (at, word) in words.iter().enumerate().filter(|(_, word)| word.starts_with(['.', '$'])) {
        // A variable may hold the root, so its fields are taken as the root's.
        let fields = word.split('.').skip(1).filter(|field| !field.is_empty()).map(String::from);
        let keys = match words[..at]
            .iter()
            .rposition(|word| quoted(word).is_none())
            .map(|at| (at, words[at]))
        {
            Some((function, "index" | "get" | "hasKey")) if function + 1 == at => {
                Vec::from_iter(words[at + 1..].iter().map_while(quoted))
            }
            // Its last argument before the object is a default.
            Some((function, "dig")) if function + 1 < at => {
                words[function + 1..at - 1].iter().filter_map(quoted).collect()
            }
            _ => Vec::new(),
        };
        let path = Vec::from_iter(fields.chain(keys)).join(".");
        // A bare dot is usually an item of a range, unless the action prints it whole.
        if !path.is_empty() || words.iter().any(|it| it.ends_with("Json") || it.ends_with("Yaml")) {
            paths.push(path);
        }
    }
    paths
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_template_is_found_exactly_where_it_reads_what_differs() {
        let side = |name: &str| json!({"name": name, "metadata": {"labels": {"env": "prod", "a.io/tier": name}}});
        let differences = Differences::between(&side("one"), &side("other"));
        for (template, used) in [
            ("{{name}}", Some("name")),
            ("{{ metadata.labels.a.io/tier }}", Some("metadata.labels.a.io/tier")),
            ("x-{{- .name | upper -}}", Some("name")),
            ("{{ if eq $.name \"a\" }}b{{ end }}", Some("name")),
            ("{{ $root := . }}{{ $root.name }}", Some("name")),
            ("{{ index .metadata.labels \"a.io/tier\" }}", Some("metadata.labels.a.io/tier")),
            ("{{ toJson . }}", Some("")),
            ("{{ $ | toYaml | indent 2 }}", Some("")),
            ("{{ (index . `name`) }}", Some("name")),
            (
                "{{ dig \"metadata\" \"labels\" \"a.io/tier\" \"none\" . }}",
                Some("metadata.labels.a.io/tier"),
            ),
            ("{{ range $k, $v := .metadata.labels }}", Some("metadata.labels")),
            ("{{ index .metadata.labels $key }}", Some("metadata.labels")),
            (
                "{{ index .metadata.labels \"env\" }} {{ .metadata.labels.env }} {{metadata.labels.env}}",
                None,
            ),
            ("{{ dig \"metadata\" \"labels\" \"env\" \"none\" . }}", None),
            (
                "{{ .namespace }} {{ .path.name }} {{ range .items }}{{ . }}{{ end }} .name {{ dig . }}",
                None,
            ),
        ] {
            assert_eq!(differences.used_by(template).as_deref(), used, "{template}");
        }
    }
}
