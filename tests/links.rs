//! Every link of the manual leads to a file and a heading, and every page that a file names exists.

use std::fs;
use std::path::{Path, PathBuf};

use lab::repository;

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let within = |path: PathBuf| match path.file_name().unwrap().to_str().unwrap() {
        ".git" | "target" | "corpus" => Vec::new(),
        _ if path.is_dir() => files(&path),
        _ => vec![path],
    };
    entries.flat_map(within).collect()
}

fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |line: &str| {
        let title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_resolves_and_every_page_is_linked() {
    let mut pages = files(repository());
    pages.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
    let mut unlinked = pages.clone();
    let mut broken = Vec::new();
    for page in &pages {
        let text = prose(page);
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists()
                || !(anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor))
            {
                broken.push(format!("{}: {link}", page.display()));
            }
            unlinked.retain(|other| other.canonicalize().ok() != target.canonicalize().ok());
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    unlinked.retain(|page| !page.ends_with("README.md"));
    assert!(unlinked.is_empty(), "{unlinked:#?}");
}

#[test]
fn every_page_that_a_comment_or_message_names_exists() {
    let mut named = 0;
    for file in files(repository()) {
        let text = fs::read_to_string(&file).unwrap_or_default();
        let words = text.split(|c: char| !c.is_alphanumeric() && !"/.-".contains(c));
        for page in words.map(|word| word.trim_end_matches('.')) {
            if page.starts_with("docs/") && page.ends_with(".md") {
                assert!(repository().join(page).exists(), "{} names {page}", file.display());
                named += 1;
            }
        }
    }
    assert!(named > 0);
}
