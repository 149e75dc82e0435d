//! Choosing among the keys of a Secret: always the same way, and with a reason for each key.

use std::cmp::Reverse;

use jiff::Timestamp;

use super::rules::Validator;
use super::secret::{Overrides, Secret};
use crate::cluster::kubeconfig::{self, FileError, Profile};
use crate::cluster::spec::{Candidate, Fault, Resolution};
use crate::model::{ClusterId, KeyVerdict};
use crate::net::upstream::Server;
use crate::util::text::excerpt;

/// The most unread keys that a status lists. A Secret may have thousands.
const MAX_VERDICTS: usize = 16;

/// A manager's view of a Secret's keys.
#[derive(Default)]
pub struct KeyPlan<'a> {
    /// The keys to try, best first. Absent ones are skipped.
    pub keys: Vec<&'a str>,
    /// Why the first key is the best.
    pub why: &'static str,
    /// The key that should be in use, present or not.
    pub wanted: Option<&'a str>,
    /// Rank by expiry, the latest first, and only then by position.
    pub by_expiry: bool,
    /// The operator vouches that all the keys are one cluster's, whatever servers they name.
    pub any_server: bool,
    /// Settings from the operator's configuration, which the Secret's annotations override.
    pub defaults: Overrides,
    /// A key from which the others take the CA, TLS name and proxy that they lack, provided that
    /// they name the same server.
    pub template: Option<&'a str>,
}

/// The server that a key names. One that cannot be parsed equals no other.
struct ClaimedServer(Option<Server>);

struct ParsedKey<'a> {
    key: &'a str,
    /// `None` if the key names no server.
    server: Option<ClaimedServer>,
    profile: Result<Profile, Fault>,
}

pub fn choose<'a>(secret: &'a Secret, plan: KeyPlan<'a>, validator: &Validator) -> Resolution {
    let plan = match secret.overrides.key.as_deref() {
        Some(key) => KeyPlan {
            keys: vec![key],
            why: "the Secret's fleetgate.dev/key annotation names it",
            wanted: Some(key),
            ..plan
        },
        None => plan,
    };
    let overrides = secret.overrides.or(&plan.defaults);
    let read = |key| ParsedKey::new(secret, key, overrides.context.as_deref(), validator);
    let template = plan.template.and_then(read);
    let mut outcomes: Vec<(&str, Option<ClaimedServer>, Result<Candidate, Fault>)> = Vec::new();
    for &key in &plan.keys {
        let seen = outcomes.iter().any(|(seen, ..)| *seen == key);
        if !seen && let Some(mut parsed) = read(key) {
            parsed.inherit(template.as_ref());
            let candidate = parsed.profile.and_then(|p| validator.validate(&p, &overrides));
            outcomes.push((key, parsed.server, candidate));
        }
    }
    if plan.by_expiry {
        let expiry = |c: &Candidate| c.credential.expires_at.unwrap_or(Timestamp::MAX);
        outcomes.sort_by_key(|(.., candidate)| Reverse(candidate.as_ref().ok().map(expiry)));
    }

    let mut ranking =
        KeyRanking { secret, candidates: Vec::new(), passed_over: Vec::new(), first_fault: None };
    let mut anchor = None;
    for (key, server, outcome) in outcomes {
        // A key for another server may be another cluster's, so it is never a fallback.
        match (&anchor, server) {
            (None, Some(server)) => anchor = Some((key, server)),
            (Some((first, theirs)), Some(ours)) if !plan.any_server && !ours.is_same(theirs) => {
                ranking.pass_over(key, format!("its server differs from that of key \"{first}\""));
                continue;
            }
            _ => {}
        }
        ranking.add(key, outcome);
    }
    ranking.finish(&plan, validator.now)
}

/// The resolution of a Secret that holds one credential in a format of its own.
pub fn single(
    secret: &Secret,
    key: &str,
    why: &'static str,
    outcome: Result<Candidate, Fault>,
) -> Resolution {
    let outcome = outcome.map(|candidate| {
        vec![Candidate { secret: secret.name.clone(), key: Some(key.into()), why, ..candidate }]
    });
    let place = format!("Secret {}", secret.name);
    Resolution::new(Some(&secret.name), outcome.map_err(|fault| fault.within(&place)))
}

/// Whether a URL has a cluster's path at a proxy, or a host that starts with a cluster's label.
fn is_at_a_proxy(url: &str) -> bool {
    let hash = url.split('.').next().and_then(|label| label.rsplit('-').next()).unwrap_or_default();
    ClusterId::split_url(url).is_some()
        || (hash.len() == 32 && hash.bytes().all(|it| it.is_ascii_hexdigit()))
}

impl ClaimedServer {
    fn is_same(&self, other: &Self) -> bool {
        matches!((&self.0, &other.0), (Some(ours), Some(theirs)) if ours.is_same(theirs))
    }
}

impl<'a> ParsedKey<'a> {
    fn new(
        secret: &Secret,
        key: &'a str,
        context: Option<&str>,
        validator: &Validator,
    ) -> Option<Self> {
        let kubeconfig = validator.parse(secret.get(key)?);
        let server = kubeconfig.as_ref().ok().and_then(|k| k.server(context));
        // The usual advice for a token file, to inline it, would have a management token pasted here.
        let explain = |error| match error {
            kubeconfig::Error::File(_, FileError::Outside) if server.is_some_and(is_at_a_proxy) => {
                Fault::unusable(
                    "it points at fleetgate, and not at the cluster; point it at the cluster, or annotate its \
                 object fleetgate.dev/ignore",
                )
            }
            error => Fault::unusable(error),
        };
        let profile = kubeconfig.as_ref().map_err(Fault::clone);
        Some(Self {
            key,
            server: server.map(|url| ClaimedServer(Server::parse(url).ok())),
            profile: profile.and_then(|k| k.profile(context, secret).map_err(explain)),
        })
    }

    fn inherit(&mut self, template: Option<&Self>) {
        if let Some(template) = template.filter(|template| template.key != self.key)
            && let (Some(ours), Some(theirs)) = (&self.server, &template.server)
            && let (Ok(profile), Ok(original)) = (&mut self.profile, &template.profile)
            && ours.is_same(theirs)
        {
            if profile.ca.is_none() && !profile.insecure {
                profile.ca = original.ca.clone();
            }
            profile.tls_server_name =
                (profile.tls_server_name.take()).or_else(|| original.tls_server_name.clone());
            profile.proxy_url = profile.proxy_url.take().or_else(|| original.proxy_url.clone());
        }
    }
}

/// The usable and the unusable keys so far.
struct KeyRanking<'a> {
    secret: &'a Secret,
    candidates: Vec<Candidate>,
    passed_over: Vec<KeyVerdict>,
    first_fault: Option<Fault>,
}

impl<'a> KeyRanking<'a> {
    fn add(&mut self, key: &str, outcome: Result<Candidate, Fault>) {
        match outcome {
            Ok(candidate) => {
                let twin = self.candidates.iter().find(|c| c.is_equivalent(&candidate));
                match twin.and_then(|twin| twin.key.as_ref()) {
                    Some(twin) => self.pass_over(key, format!("it is the same as key \"{twin}\"")),
                    None => self.candidates.push(Candidate {
                        secret: self.secret.name.clone(),
                        key: Some(key.into()),
                        ..candidate
                    }),
                }
            }
            Err(fault) => {
                self.pass_over(key, fault.message.clone());
                let place = format!("key \"{key}\" of Secret {}", self.secret.name);
                self.first_fault.get_or_insert(fault.within(&place));
            }
        }
    }

    fn pass_over(&mut self, key: &str, reason: String) {
        self.passed_over.push(KeyVerdict {
            secret: self.secret.name.clone(),
            key: key.into(),
            chosen: false,
            reason,
        });
    }

    fn finish(mut self, plan: &KeyPlan<'_>, now: Timestamp) -> Resolution {
        let secret = self.secret;
        let unread = secret.keys().filter(|key| !plan.keys.contains(key));
        for key in unread.take(MAX_VERDICTS) {
            self.pass_over(key, "it is not read as a kubeconfig".into());
        }
        // Put expired credentials last, but keep them: our clock may be wrong, and the cluster
        // decides.
        self.candidates.sort_by_key(|candidate| candidate.credential.is_expired(now));
        for (rank, candidate) in self.candidates.iter_mut().enumerate() {
            let wanted = plan.wanted.map(|key| candidate.key.as_deref() == Some(key));
            let is_best = wanted.unwrap_or(rank == 0);
            candidate.why = if is_best { plan.why } else { "it is the best key that can be used" };
        }
        // The list lasts as long as the cluster, and usually has one entry.
        self.candidates.shrink_to_fit();
        let fault = || self.first_fault.unwrap_or_else(|| no_key(secret, plan));
        let candidates =
            if self.candidates.is_empty() { Err(fault()) } else { Ok(self.candidates) };
        Resolution {
            passed_over: self.passed_over,
            wanted_key: plan.wanted.map(Into::into),
            ..Resolution::new(Some(&secret.name), candidates)
        }
    }
}

fn no_key(secret: &Secret, plan: &KeyPlan<'_>) -> Fault {
    let quoted = |key: &&str| format!("\"{}\"", excerpt(key, 253));
    let expected = match plan.wanted {
        Some(key) => quoted(&key),
        None => plan.keys.iter().map(quoted).collect::<Vec<_>>().join(" or "),
    };
    Fault::unusable(format!(
        "Secret {} has no key {expected} (its keys: {}); fleetgate does not guess, since they may \
         be other clusters'. Name one in the Secret's fleetgate.dev/key annotation",
        secret.name,
        secret.key_list(),
    ))
}
