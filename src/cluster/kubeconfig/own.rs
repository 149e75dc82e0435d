//! The operator's or the user's own kubeconfigs, which are files and may refer to any other file.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io;
use std::path::{self, Path, PathBuf};

use serde_json::{Value, json};

use super::document::{KubeconfigDocument, NamedEntry};
use super::{Error, FileError, FileReader, Kubeconfig, first_document, present};
use crate::util::digest::{Digest, sha256};
use crate::util::json::without_nulls;
use crate::util::text::{self, BadFile, yaml};

pub const MAX_OWN_SIZE: usize = 16 << 20;

/// Reads files, and remembers what each held.
pub struct Disk {
    limit: usize,
    opened: RefCell<Vec<(PathBuf, Digest)>>,
}

impl Disk {
    pub fn new(limit: usize) -> Self {
        Self { limit, opened: RefCell::default() }
    }

    /// Whether a file that was read, or that could not be, is different now.
    pub fn has_changed(&self) -> bool {
        let opened = self.opened.borrow();
        opened.iter().any(|(path, seen)| digest_of(&text::read_file(path, self.limit)) != *seen)
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.opened.borrow().iter().map(|(path, _)| path.clone()).collect()
    }

    fn open(&self, path: &Path) -> io::Result<Vec<u8>> {
        let content = text::read_file(path, self.limit);
        self.opened.borrow_mut().push((path.into(), digest_of(&content)));
        content
    }
}

impl FileReader for Disk {
    fn read(&self, reference: &str) -> Result<Vec<u8>, FileError> {
        self.open(reference.as_ref()).map_err(|error| FileError::Unreadable(error.to_string()))
    }
}

impl Kubeconfig {
    /// Merges files as kubectl does: the first to define a name, or a current context, wins. A
    /// context may have its cluster and its user in other files.
    pub fn merge(files: &[PathBuf], disk: &Disk) -> Result<Self, BadFile> {
        let mut all = KubeconfigDocument::default();
        for file in files {
            let bytes = match disk.open(file) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && files.len() > 1 => {
                    continue;
                }
                outcome => outcome.map_err(|error| BadFile::new(file, error))?,
            };
            let documents = match documents(&bytes) {
                Err(Error::Empty | Error::NotKubeconfig) if files.len() > 1 => continue,
                outcome => outcome.map_err(|error| BadFile::new(file, error))?,
            };
            let file = path::absolute(file).map_err(|error| BadFile::new(file, error))?;
            for document in documents {
                let Self(next) = Self(document).in_folder(file.parent().unwrap_or(&file));
                all.current_context = present(&all.current_context)
                    .or(present(&next.current_context))
                    .map(Into::into);
                add_new(&mut all.clusters, next.clusters);
                add_new(&mut all.users, next.users);
                add_new(&mut all.contexts, next.contexts);
            }
        }
        // To kubectl, a user that is not defined has no credential.
        let named = all.contexts.iter().filter_map(|entry| entry.value.as_ref()?.user.clone());
        add_new(&mut all.users, named.map(|name| NamedEntry { name: Some(name), value: None }));
        Ok(Self(all))
    }

    /// The context's `user`, if it signs in by a plugin or by files, and so holds no credential itself.
    pub fn sign_in(&self, context: Option<&str>) -> Option<Value> {
        let user = self.user(self.context(context).ok()?).ok()??;
        let key = present(&user.client_key);
        let sign_in = without_nulls(json!({
            "exec": user.exec,
            "tokenFile": present(&user.token_file),
            "client-certificate": key.and(present(&user.client_certificate)),
            "client-key": present(&user.client_certificate).and(key),
        }));
        Some(sign_in).filter(|user| *user != json!({}))
    }

    pub fn has_one_user(&self) -> bool {
        self.0.users.len() == 1
    }

    pub fn forget_credentials(&mut self) {
        for user in &mut self.0.users {
            user.value = None;
        }
    }

    pub fn forget_authorities(&mut self) {
        for cluster in self.0.clusters.iter_mut().filter_map(|entry| entry.value.as_mut()) {
            cluster.certificate_authority = None;
            cluster.certificate_authority_data = None;
        }
    }

    /// Makes each reference relative to the folder of the kubeconfig's file, as client-go does.
    pub fn in_folder(mut self, folder: &Path) -> Self {
        let within = |path: &str| folder.join(path).to_string_lossy().into_owned();
        let anchor = |field: &mut Option<String>| *field = present(field).map(within);
        for cluster in self.0.clusters.iter_mut().filter_map(|entry| entry.value.as_mut()) {
            anchor(&mut cluster.certificate_authority);
        }
        for user in self.0.users.iter_mut().filter_map(|entry| entry.value.as_mut()) {
            anchor(&mut user.client_certificate);
            anchor(&mut user.client_key);
            anchor(&mut user.token_file);
            // A command with no slash is looked for on PATH.
            if let Some(command) = user.exec.as_mut().and_then(|exec| exec.get_mut("command"))
                && let Some(path) = command.as_str().filter(|command| command.contains('/'))
            {
                *command = within(path).into();
            }
        }
        self
    }
}

/// Every document of a file if all are kubeconfigs, and otherwise the first, which is all that
/// kubectl reads.
fn documents(bytes: &[u8]) -> Result<Vec<KubeconfigDocument>, Error> {
    let text = text::decode(bytes)?;
    match yaml::documents::<KubeconfigDocument>(&text) {
        Ok(all) if !all.is_empty() && all.iter().all(KubeconfigDocument::is_config) => Ok(all),
        _ => first_document(&text).map(|first| vec![first]),
    }
}

fn add_new<T>(known: &mut Vec<NamedEntry<T>>, more: impl IntoIterator<Item = NamedEntry<T>>) {
    let name = |entry: &NamedEntry<T>| present(&entry.name).map(String::from);
    let mut names = HashSet::<_>::from_iter(known.iter().map(name));
    known.extend(more.into_iter().filter(|entry| names.insert(name(entry))));
}

fn digest_of(content: &io::Result<Vec<u8>>) -> Digest {
    sha256(content.iter().map(Vec::as_slice))
}
