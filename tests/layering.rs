//! Imports go one way: down the tree that ARCHITECTURE.md shows.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// A module may import only those before it in its list.
const TOP: &[&str] = &[
    "util", "model", "config", "metrics", "net", "cluster", "control", "proxy", "admin", "process",
    "serve", "publish", "agent", "cli", "testing",
];
const CHILDREN: [(&str, &[&str]); 4] = [
    (
        "net",
        &[
            "budget",
            "wire",
            "tls",
            "listener",
            "request",
            "http2",
            "reverse",
            "upstream",
            "management",
        ],
    ),
    ("cluster", &["kubeconfig", "credential", "spec", "locks", "registry", "pointer"]),
    ("control", &["source", "renewal", "health", "locks", "own_client"]),
    (
        "proxy",
        &[
            "agents",
            "access",
            "audit",
            "documents",
            "locked",
            "in_flight",
            "exchange",
            "forward",
            "self_review",
            "delete_options",
            "deletion_counter",
            "write_checks",
            "pipeline",
            "fleet",
            "service",
        ],
    ),
];
/// Imports that the order would allow, and the design does not.
const FORBIDDEN: [(&str, &[&str]); 5] = [
    ("proxy", &["control"]),
    ("admin", &["control", "proxy"]),
    ("process", &["cluster", "control", "proxy"]),
    ("publish", &["proxy", "serve"]),
    ("agent", &["control", "proxy", "serve", "publish"]),
];

type ModulePath = Vec<String>;

#[test]
fn no_import_goes_the_wrong_way() {
    let mut faults = Vec::new();
    for (module, source) in modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]) {
        faults.extend(wrong_imports(&module, &source));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn every_module_has_a_place_in_the_order() {
    for (module, _) in modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]) {
        assert!(TOP.contains(&module[0].as_str()), "{module:?}");
        if let (Some(children), Some(child)) = (children_of(&module[0]), module.get(1)) {
            assert!(children.contains(&child.as_str()), "{module:?}");
        }
    }
}

/// `Error` is left out, since it is always used with its module's name.
#[test]
fn no_two_types_have_one_name() {
    let mut homes = BTreeMap::<_, Vec<_>>::new();
    for (module, source) in modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]) {
        if module
            .iter()
            .any(|name| name.ends_with("tests") || ["testing", "simulation"].contains(&&**name))
        {
            continue;
        }
        for line in source.lines().take_while(|line| *line != "mod tests {") {
            let mut words = line
                .split([' ', '<', '(', ';', ':'])
                .skip_while(|word| word.starts_with("pub") || word.ends_with(')'));
            if let (Some("struct" | "enum" | "trait" | "type"), Some(name)) =
                (words.next(), words.next())
            {
                homes.entry(name.to_owned()).or_default().push(module.join("::"));
            }
        }
    }
    assert!(homes.contains_key("Exchange") && homes.contains_key("Party"));
    homes.retain(|name, modules| name != "Error" && modules.len() > 1);
    assert!(homes.is_empty(), "{homes:#?}");
}

#[test]
fn the_scan_finds_each_kind_of_wrong_import() {
    for (module, source, is_wrong) in [
        ("net::wire", "use crate::model::Refusal;", false),
        ("model::id", "use crate::config::Config;", true),
        ("proxy::forward", "let x = crate::control::source::follow();", true),
        ("control::health", "use crate::proxy::access::Grant;", true),
        ("agent::dial", "use crate::publish::Report;", true),
        ("net::wire", "use crate::net::upstream::Pool;", true),
        ("proxy::audit", "use super::pipeline::Record;", true),
        ("proxy::pipeline", "use super::audit;", false),
        ("net::wire::body", "use super::super::super::serve;", true),
        ("model::id", "use crate::{util, net::{budget, wire::Via}};", true),
        ("net::tls", "use crate::net::{budget, wire::{Via, Socket}};", false),
        ("net::tls", "use crate::net::{\n    budget,\n    upstream::Pool,\n};", true),
        ("net::tls", "// See crate::serve.", false),
    ] {
        let module: ModulePath = module.split("::").map(String::from).collect();
        assert_eq!(!wrong_imports(&module, source).is_empty(), is_wrong, "{source}");
    }
}

/// Each file under `folder`, with its module's path.
fn modules(folder: &Path, parent: &[String]) -> Vec<(ModulePath, String)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let module = if name == "mod" { parent.to_vec() } else { [parent, &[name]].concat() };
        let is_root = parent.is_empty() && ["lib", "main"].contains(&module[0].as_str());
        if path.is_dir() {
            found.extend(modules(&path, &module));
        } else if path.extension().is_some_and(|extension| extension == "rs") && !is_root {
            found.push((module, fs::read_to_string(path).unwrap()));
        }
    }
    found
}

fn wrong_imports(module: &[String], source: &str) -> Vec<String> {
    let mut module = module.to_vec();
    let mut faults = Vec::new();
    // A file's tests are its only inline module, and come last.
    for part in source.split("\nmod tests {") {
        let lines = part.lines().filter(|line| !line.trim_start().starts_with("//"));
        let code = lines.collect::<Vec<_>>().join(" ");
        for written in paths_from_crate_or_super(&code) {
            let target = resolve(&module, &written);
            if !may_import(&module, &target) {
                faults.push(format!("{} imports {}", module.join("::"), target.join("::")));
            }
        }
        module.push("tests".into());
    }
    faults
}

/// Each path that starts with `crate::` or `super::`, with any braces expanded.
fn paths_from_crate_or_super(code: &str) -> Vec<ModulePath> {
    let mut paths = Vec::new();
    for (at, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
        if !code[..at].ends_with("::") {
            read_tree(&mut &code[at..], Vec::new(), &mut paths);
        }
    }
    paths
}

/// Reads one path or one `{...}` group from the start of `code`.
fn read_tree(code: &mut &str, mut prefix: ModulePath, paths: &mut Vec<ModulePath>) {
    *code = code.trim_start();
    if code.starts_with('{') {
        while code.starts_with(['{', ',']) {
            *code = &code[1..];
            read_tree(code, prefix.clone(), paths);
            // This skips any `as Name` or `*`.
            *code = code.trim_start_matches(|c| c != ',' && c != '}');
        }
        *code = &code[1..];
        return;
    }
    let rest = code.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
    prefix.push(code[..code.len() - rest.len()].into());
    *code = rest;
    match rest.strip_prefix("::") {
        Some(rest) => {
            *code = rest;
            read_tree(code, prefix, paths);
        }
        None => paths.push(prefix),
    }
}

fn resolve(module: &[String], written: &[String]) -> ModulePath {
    let mut path = module.to_vec();
    for segment in written {
        match segment.as_str() {
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            _ => path.push(segment.clone()),
        }
    }
    path
}

fn may_import(from: &[String], to: &[String]) -> bool {
    // `testing` exists only in tests and fuzz targets, so the compiler keeps other code from it.
    if to[0] == "testing" {
        return true;
    }
    if from[0] != to[0] {
        let forbids =
            |(module, others): &(&str, &[&str])| *module == from[0] && others.contains(&&*to[0]);
        return !FORBIDDEN.iter().any(forbids) && is_in_order(TOP, &to[0], &from[0]);
    }
    match (children_of(&from[0]), from.get(1), to.get(1)) {
        (Some(children), Some(from), Some(to)) => is_in_order(children, to, from),
        _ => true,
    }
}

fn is_in_order(order: &[&str], earlier: &str, later: &str) -> bool {
    let position = |name| order.iter().position(|listed| *listed == name);
    position(earlier) <= position(later)
}

fn children_of(parent: &str) -> Option<&'static [&'static str]> {
    CHILDREN.iter().find(|(name, _)| *name == parent).map(|(_, children)| *children)
}
