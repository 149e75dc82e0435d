//! The `file` source: a kubeconfig, or the folder of a mounted Secret.
//!
//! Files are polled. That works on every volume type, and across the kubelet's symlink swap.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use tokio::sync::mpsc;

use super::manager::SecretReader;
use super::manager::generic::Generic;
use super::rules::SourceRules;
use super::secret::{Overrides, Secret};
use super::stamps::Stamps;
use crate::cluster::kubeconfig::{Disk, Kubeconfig};
use crate::cluster::spec::Update;
use crate::cluster::spec::{Candidate, ClusterMeta, ClusterSpec, Fault, Resolution};
use crate::config::{Config, FileSource};
use crate::model::{ClusterId, Expectations, Labels, SourceKind};
use crate::util::digest::{Digest, sha256};
use crate::util::text;

/// The symlink through which the kubelet swaps all keys of a mounted Secret at once.
const CURRENT_VERSION: &str = "..data";
const MAX_KEYS: usize = 256;

pub struct FileClusters<R> {
    followed: Vec<Followed>,
    rules: Arc<SourceRules>,
    poll: Duration,
    report: R,
}

struct Followed {
    source: FileSource,
    /// The file's digest and the files that it referred to, when it was last reported.
    seen: Option<(Digest, Disk)>,
    stamps: Stamps,
    was_missing: bool,
}

enum FileContent {
    Kubeconfig { bytes: Vec<u8>, folder: PathBuf },
    Secret { data: Vec<(String, Vec<u8>)>, key: Option<String> },
}

pub fn resolve_once(source: &FileSource, rules: &SourceRules) -> ClusterSpec {
    resolve(source, read(&source.path, rules.max_size()), rules).0
}

/// Resolves one context of a kubeconfig that no configuration lists.
pub(super) fn resolve_loose(
    path: &Path,
    bytes: &[u8],
    name: &str,
    context: Option<&str>,
    rules: &SourceRules,
) -> Option<ClusterSpec> {
    let named = |name: &str| ClusterId::new(SourceKind::File, "default", name).ok();
    let source = FileSource {
        id: named(name).or_else(|| named("kubeconfig"))?,
        path: path.into(),
        merged_from: Vec::new(),
        context: context.map(Into::into),
        labels: Labels::new(),
        expectations: Expectations::default(),
        agent: None,
    };
    let content = FileContent::Kubeconfig {
        bytes: bytes.into(),
        folder: path.parent().unwrap_or(path).into(),
    };
    Some(resolve(&source, Ok(content), rules).0)
}

impl<R: Fn(Update) + Send + 'static> FileClusters<R> {
    /// Reads and reports every file once. Here and below, `None` means that reading them panicked.
    pub async fn start(config: &Config, rules: Arc<SourceRules>, report: R) -> Option<Self> {
        let follow = |source: &FileSource| Followed {
            source: source.clone(),
            seen: None,
            stamps: Stamps::default(),
            was_missing: true,
        };
        let mut files = Self {
            followed: config.sources.file.iter().map(follow).collect(),
            rules,
            poll: config.timeouts.file_poll.get(),
            report,
        };
        files.look(None).await?;
        Some(files)
    }

    pub async fn follow(mut self, mut requests: mpsc::UnboundedReceiver<ClusterId>) -> Option<()> {
        let mut poll = tokio::time::interval(self.poll);
        poll.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        while !self.followed.is_empty() {
            tokio::select! {
                _ = poll.tick() => self.look(None).await?,
                Some(id) = requests.recv() => self.look(Some(id)).await?,
            }
        }
        std::future::pending().await
    }

    async fn look(&mut self, only: Option<ClusterId>) -> Option<()> {
        let mut followed = std::mem::take(&mut self.followed);
        let rules = self.rules.clone();
        let scan = tokio::task::spawn_blocking(move || {
            let now = jiff::Timestamp::now().as_second();
            let is_due = |file: &mut Followed| match &only {
                Some(id) => *id == file.source.id,
                None => file.stamps.may_have_changed(now),
            };
            let changed =
                followed.iter_mut().filter_map(|file| is_due(file).then(|| file.look(&rules))?);
            (changed.collect::<Vec<_>>(), followed)
        });
        let (changed, followed) = scan.await.ok()?;
        self.followed = followed;
        for spec in changed {
            (self.report)(Update::Upsert(Box::new(spec)));
        }
        Some(())
    }
}

impl Followed {
    fn look(&mut self, rules: &SourceRules) -> Option<ClusterSpec> {
        let limit = rules.max_size();
        let content = read(&self.source.path, limit);
        if content.as_ref().is_err_and(|error| !is_missing(error) || !self.was_missing) {
            self.stamps.forget();
        }
        // Look again before reporting a missing file, since an editor's save or a swap looks like a
        // deletion for an instant.
        let missing = content.as_ref().is_err_and(is_missing);
        if missing && !std::mem::replace(&mut self.was_missing, true) {
            return None;
        }
        self.was_missing = missing;

        let digest = match &content {
            Ok(content) => content.digest(),
            Err(error) => sha256([error.to_string().as_bytes()]),
        };
        if let Some((own, referred)) = &self.seen
            && *own == digest
            && !referred.has_changed()
        {
            return None;
        }
        let mut paths = vec![self.source.path.clone()];
        if let Ok(FileContent::Secret { data, key: None }) = &content {
            paths.extend(data.iter().map(|(key, _)| self.source.path.join(key)));
        }
        let (spec, referred) = resolve(&self.source, content, rules);
        paths.extend(referred.paths());
        self.stamps = Stamps::of(paths);
        self.seen = Some((digest, referred));
        Some(spec)
    }
}

fn resolve(
    source: &FileSource,
    content: io::Result<FileContent>,
    rules: &SourceRules,
) -> (ClusterSpec, Disk) {
    let name = text::printable(&source.path.to_string_lossy()).into_owned();
    let defaults = Overrides { context: source.context.clone(), ..Overrides::default() };
    let disk = Disk::new(rules.max_size());
    let meta = ClusterMeta {
        labels: source.labels.clone(),
        expectations: source.expectations.clone(),
        agent: source.agent.clone(),
        restrictions: Some(Arc::default()),
        object: None,
    };
    let spec = rules.spec(&source.id, meta, |validator| {
        let outcome = match content {
            Ok(FileContent::Secret { data, key }) => {
                let reader = Generic { keys: Vec::from_iter(key), defaults };
                return reader.resolve(&Secret::new(name, &Labels::new(), data), validator);
            }
            Ok(FileContent::Kubeconfig { bytes, folder }) => {
                let kubeconfig = match &source.merged_from[..] {
                    [] => validator.parse(&bytes).map(|parsed| parsed.in_folder(&folder)),
                    files => Kubeconfig::merge(files, &disk).map_err(Fault::unusable),
                };
                kubeconfig
                    .and_then(|all| {
                        all.profile(source.context.as_deref(), &disk).map_err(Fault::unusable)
                    })
                    .and_then(|profile| validator.validate(&profile, &defaults))
            }
            Err(error) if is_missing(&error) => Err(Fault::withdrawn("it does not exist")),
            Err(error) => Err(Fault::unusable(format!("it cannot be read: {error}"))),
        };
        let named = |candidate| vec![Candidate { secret: name.clone(), ..candidate }];
        Resolution::new(Some(&name), outcome.map(named).map_err(|fault| fault.within(&name)))
    });
    (spec, disk)
}

/// Reads a file or a mount. A file inside a mounted Secret follows the rules for Secrets, since its
/// author is not the operator.
fn read(path: &Path, limit: usize) -> io::Result<FileContent> {
    let parent = path.parent().unwrap_or(Path::new(""));
    let (mount, key) = match fs::metadata(path)?.is_dir() {
        true => (path, None),
        false if parent.join(CURRENT_VERSION).is_dir() => (parent, path.file_name()),
        false => {
            return Ok(FileContent::Kubeconfig {
                bytes: text::read_file(path, limit)?,
                folder: parent.into(),
            });
        }
    };
    let version = one_version(mount);
    let data = read_keys(&version, limit);
    // Check that no swap happened meanwhile. The kubelet deletes the old version, so keys may be
    // missing.
    match one_version(mount) == version {
        true => Ok(FileContent::Secret {
            data: data?,
            key: key.map(|key| key.to_string_lossy().into()),
        }),
        false => Err(io::ErrorKind::NotFound.into()),
    }
}

/// The folder of a mount's current version, so that keys of two versions never mix.
fn one_version(folder: &Path) -> PathBuf {
    fs::canonicalize(folder.join(CURRENT_VERSION)).unwrap_or_else(|_| folder.into())
}

/// Reads a mount's keys. One over `limit` is cut a byte past it, and is refused only if it is used.
fn read_keys(folder: &Path, limit: usize) -> io::Result<Vec<(String, Vec<u8>)>> {
    let mut keys = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let key = entry.file_name().to_string_lossy().into_owned();
        let path = entry.path();
        if keys.len() == MAX_KEYS {
            return Err(io::Error::other(format!("it has more than {MAX_KEYS} files")));
        }
        if !key.starts_with("..") && path.is_file() {
            let mut bytes = Vec::new();
            fs::File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
            keys.push((key, bytes));
        }
    }
    keys.sort();
    Ok(keys)
}

fn is_missing(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
}

impl FileContent {
    fn digest(&self) -> Digest {
        match self {
            Self::Kubeconfig { bytes, .. } => sha256([&bytes[..]]),
            Self::Secret { data: keys, .. } => {
                sha256(keys.iter().flat_map(|(key, value)| [key.as_bytes(), value]))
            }
        }
    }
}
