//! The files that are read again when they change: the serving certificates, the callers' CA and the
//! token file. A bad one stops the start, and later leaves the last good one in use.

use std::path::PathBuf;
use std::sync::Arc;

use tower::BoxError;
use tracing::{info, warn};

use crate::config::Config;
use crate::net::tls::{CallerRoots, KeyPair, ServingCertificate};
use crate::proxy::access::{Access, Authenticator, StaticTokens};
use crate::util::digest::{Digest, sha256};
use crate::util::text;

const MAX_SIZE: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{setting} ({paths}): {cause}")]
pub struct Error {
    setting: &'static str,
    paths: String,
    cause: String,
}

type ParseFiles<T> = fn(&[Vec<u8>]) -> Result<T, BoxError>;

/// Files that are parsed together into a `T`.
struct Watched<T> {
    setting: &'static str,
    paths: Vec<PathBuf>,
    parse: ParseFiles<T>,
    loaded: Option<Digest>,
    last_error: Option<Error>,
}

struct ReloadedFiles {
    certificate: Watched<KeyPair>,
    agents_certificate: Option<Watched<KeyPair>>,
    caller_roots: Option<Watched<CallerRoots>>,
    tokens: Option<Watched<StaticTokens>>,
}

#[derive(Clone)]
pub struct ServingCertificates {
    pub for_callers: Arc<ServingCertificate>,
    /// The same one, unless `agents.tls` is set.
    pub for_agents: Arc<ServingCertificate>,
}

/// Loads the files, and returns the future that keeps them current.
pub fn start(
    config: &Config,
    access: &Arc<Access>,
) -> Result<(ServingCertificates, impl Future<Output = ()> + use<>), Error> {
    let mut files = ReloadedFiles::new(config);
    let for_callers = ServingCertificate::new(files.certificate.load()?);
    let for_agents = match &mut files.agents_certificate {
        Some(own) => ServingCertificate::new(own.load()?),
        None => for_callers.clone(),
    };
    let certificates = ServingCertificates { for_callers, for_agents };
    let authenticator = &access.authenticator;
    if let Some(roots) = &mut files.caller_roots {
        authenticator.set_caller_roots(roots.load()?);
    }
    if let Some(tokens) = &mut files.tokens {
        authenticator.set_static_tokens(tokens.load()?);
    }
    let serving = certificates.clone();
    let access = access.clone();
    let poll = config.timeouts.file_poll.get();
    let reloading = tokio::task::spawn_blocking(move || {
        loop {
            std::thread::sleep(poll);
            files.reload(&serving, &access.authenticator);
        }
    });
    Ok((certificates, async { drop(reloading.await) }))
}

/// For `check`: the faults of those files that exist. The others may be mounted only in the pod.
pub fn check_files(config: &Config) -> (Vec<Error>, Vec<PathBuf>) {
    let mut files = ReloadedFiles::new(config);
    let mut missing = Vec::new();
    let faults = [
        files.certificate.check(&mut missing),
        files.agents_certificate.and_then(|mut file| file.check(&mut missing)),
        files.caller_roots.and_then(|mut file| file.check(&mut missing)),
        files.tokens.and_then(|mut file| file.check(&mut missing)),
    ];
    (faults.into_iter().flatten().collect(), missing)
}

impl ReloadedFiles {
    fn new(config: &Config) -> Self {
        let tls = &config.tls;
        let pair: ParseFiles<_> = |files| Ok(KeyPair::parse(&files[0], &files[1])?);
        let roots: ParseFiles<_> = |files| Ok(CallerRoots::parse(&files[0])?);
        let tokens: ParseFiles<_> = |files| Ok(StaticTokens::parse(&files[0])?);
        let certificate = |setting, chain, key| Watched::new(setting, &[chain, key], pair);
        let for_agents = config.agents.as_ref().and_then(|agents| agents.tls.as_ref());
        let ca_file = tls.client_ca_file.as_ref();
        let token_file = config.authentication.token_file.as_ref();
        Self {
            certificate: certificate("tls.certFile and tls.keyFile", &tls.cert_file, &tls.key_file),
            agents_certificate: for_agents
                .map(|tls| certificate("agents.tls", &tls.cert_file, &tls.key_file)),
            caller_roots: ca_file.map(|path| Watched::new("tls.clientCAFile", &[path], roots)),
            tokens: token_file
                .map(|path| Watched::new("authentication.tokenFile", &[path], tokens)),
        }
    }

    fn reload(&mut self, certificates: &ServingCertificates, authenticator: &Authenticator) {
        if let Some(pair) = self.certificate.changed() {
            certificates.for_callers.replace(pair);
        }
        if let Some(pair) = self.agents_certificate.as_mut().and_then(Watched::changed) {
            certificates.for_agents.replace(pair);
        }
        if let Some(roots) = self.caller_roots.as_mut().and_then(Watched::changed) {
            authenticator.set_caller_roots(roots);
        }
        if let Some(tokens) = self.tokens.as_mut().and_then(Watched::changed) {
            authenticator.set_static_tokens(tokens);
        }
    }
}

impl<T> Watched<T> {
    fn new(setting: &'static str, paths: &[&PathBuf], parse: ParseFiles<T>) -> Self {
        let paths = paths.iter().map(Into::into).collect();
        Self { setting, paths, parse, loaded: None, last_error: None }
    }

    fn load(&mut self) -> Result<T, Error> {
        let (contents, digest) = self.read()?;
        self.install(&contents, digest)
    }

    fn install(&mut self, contents: &[Vec<u8>], digest: Digest) -> Result<T, Error> {
        let parsed = (self.parse)(contents).map_err(|cause| self.error(cause.to_string()))?;
        self.loaded = Some(digest);
        Ok(parsed)
    }

    fn changed(&mut self) -> Option<T> {
        let outcome = match self.read() {
            Ok((_, digest)) if Some(digest) == self.loaded => {
                self.last_error = None;
                return None;
            }
            Ok((contents, digest)) => {
                // Pause and read again. A file that is being rewritten in place is cut short for a
                // moment, and a short token file would still be valid.
                std::thread::sleep(std::time::Duration::from_millis(50));
                self.read().ok().filter(|(_, again)| *again == digest)?;
                self.install(&contents, digest)
            }
            Err(error) => Err(error),
        };
        match &outcome {
            Ok(_) => info!(setting = self.setting, "reloaded"),
            Err(error) if self.last_error.as_ref() == Some(error) => {}
            Err(error) => {
                warn!(error = error.to_string(), "cannot reload; keeping the last good version")
            }
        }
        self.last_error = outcome.as_ref().err().cloned();
        outcome.ok()
    }

    fn check(&mut self, missing: &mut Vec<PathBuf>) -> Option<Error> {
        let known = missing.len();
        missing.extend(self.paths.iter().filter(|path| !path.exists()).cloned());
        if missing.len() > known { None } else { self.load().err() }
    }

    fn read(&self) -> Result<(Vec<Vec<u8>>, Digest), Error> {
        let contents = self.paths.iter().map(|path| text::read_file(path, MAX_SIZE));
        let contents: Vec<_> =
            contents.collect::<Result<_, _>>().map_err(|e| self.error(e.to_string()))?;
        let digest = sha256(contents.iter().map(Vec::as_slice));
        Ok((contents, digest))
    }

    fn error(&self, cause: String) -> Error {
        let paths: Vec<_> = self.paths.iter().map(|path| path.to_string_lossy()).collect();
        Error { setting: self.setting, paths: paths.join(", "), cause }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// A pipe gives each reader what the next writer sends, so each read can get another version.
    #[test]
    fn only_the_bytes_that_two_reads_agreed_on_are_installed() {
        let folder = lab::Folder::new();
        let path = folder.join("tokens");
        let pipes = ["1", "2", "3"].map(|name| folder.join(name));
        for pipe in &pipes {
            assert!(std::process::Command::new("mkfifo").arg(pipe).status().unwrap().success());
        }
        std::fs::hard_link(&pipes[0], &path).unwrap();
        let mut file = Watched::new("test", &[&path], |files| Ok(files[0].clone()));
        let live = path.clone();
        let writer = std::thread::spawn(move || {
            for (index, version) in ["whole", "whole", "cut"].into_iter().enumerate() {
                let mut pipe = std::fs::File::create(&pipes[index]).unwrap();
                pipe.write_all(version.as_bytes()).unwrap();
                // Put the next pipe in place before this read can end, so that the next read finds
                // it.
                if let Some(next) = pipes.get(index + 1) {
                    std::fs::hard_link(next, live.with_extension("next")).unwrap();
                    std::fs::rename(live.with_extension("next"), &live).unwrap();
                }
            }
        });
        assert_eq!(file.changed().unwrap(), b"whole");
        // The writer needs the folder until its last version has been read.
        assert_eq!(std::fs::read(&path).unwrap(), b"cut");
        writer.join().unwrap();
    }

    #[test]
    fn a_fault_is_news_again_once_the_file_has_been_restored() {
        let folder = lab::Folder::new();
        let path = PathBuf::from(folder.write("tokens", "good"));
        let mut file = Watched::new("test", &[&path], |_| Ok(()));
        file.load().unwrap();
        std::fs::remove_file(&path).unwrap();
        assert!(file.changed().is_none() && file.last_error.is_some());
        folder.write("tokens", "good");
        assert!(file.changed().is_none() && file.last_error.is_none());
    }
}
