//! Turns a [`ClusterSpec`] into a status. `serve` and `check` both use this, so they agree.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{Candidate, ClusterSpec};
use crate::cluster::credential::Mint;
use crate::model::{CredentialStatus, KeyVerdict, Status, Warning, WarningReason};
use crate::util::text::{excerpt, relative};

/// A token draws a warning with this much left. It must be under the five minutes at which an EKS
/// token is normally replaced.
const TOKEN_MARGIN: SignedDuration = SignedDuration::from_mins(3);
/// A paused cluster's token draws a warning earlier, since nothing will replace it.
const PAUSED_MARGIN: SignedDuration = SignedDuration::from_mins(10);
const CERTIFICATE_MARGIN: SignedDuration = SignedDuration::from_hours(7 * 24);

impl ClusterSpec {
    /// The status while candidate number `active` is in use, the cluster having rejected all
    /// before it. Its state is `pending` unless the spec is invalid.
    pub fn status(&self, active: usize, now: Timestamp) -> Status {
        let mut status = Status {
            id: self.id.to_string(),
            host: self.host.clone(),
            url: Some(format!("/clusters/{}", self.id)),
            keys: self.verdicts(active, now),
            ..Status::default()
        };
        self.describe_object(&mut status);
        status.credential.secret = self.resolution.secret.clone();
        if let Some(fault) = self.fault() {
            (status.state, status.stage, status.message) = fault.verdict();
        }
        if let Some(candidate) = self.candidates().get(active) {
            let warnings = [
                self.stopped_renewal_warning(candidate, now),
                self.fallback_warning(candidate, &status.keys, active),
                self.expiry_warning(candidate, now),
                candidate.insecure.then(|| {
                    WarningReason::InsecureTls.because("the server's certificate is not verified")
                }),
            ];
            status.warnings = warnings.into_iter().flatten().collect();
            status.server = Some(candidate.endpoint.server.to_string());
            status.credential = CredentialStatus {
                secret: Some(candidate.secret.clone()),
                key: candidate.key.clone(),
                kind: Some(candidate.credential.kind),
                expires_at: candidate.credential.expires_at,
                ..CredentialStatus::default()
            };
        }
        if let Some((kind, error)) = &self.renewal {
            status.credential.kind.get_or_insert(*kind);
            status.credential.renewal_error = error.clone();
            let error = error.as_ref().filter(|_| self.fault().is_none());
            status.warnings.extend(error.map(|error| {
                WarningReason::RenewalFailing
                    .because(format!("cannot renew the {kind} credential: {error}"))
            }));
        }
        status.warnings.extend(self.notes.iter().chain(&self.resolution.notes).cloned());
        let flaw = self.meta.expectations.flaw.as_ref();
        status.warnings.extend(flaw.map(|flaw| {
            WarningReason::BadRequiredApis
                .because(format!("in fleetgate.dev/required-apis, {flaw}"))
        }));
        status
    }

    /// Sets the fields that follow the cluster's own object, whichever credential is in use.
    pub fn describe_object(&self, status: &mut Status) {
        status.labels.clone_from(&self.meta.labels);
        status.sets = self.sets.iter().map(ToString::to_string).collect();
        status.restrictions.clone_from(&self.meta.restrictions);
    }

    fn verdicts(&self, active: usize, now: Timestamp) -> Vec<KeyVerdict> {
        let verdict = |(index, candidate): (usize, &Candidate)| {
            let reason = match index {
                index if index == active => candidate.why,
                index if index < active => "the cluster rejected its credential",
                _ if candidate.credential.is_expired(now) => "its credential has expired",
                _ => "it stands by, in case the cluster rejects the chosen key",
            };
            Some(KeyVerdict {
                secret: candidate.secret.clone(),
                key: candidate.key.clone()?,
                chosen: index == active,
                reason: reason.into(),
            })
        };
        let usable = self.candidates().iter().enumerate().filter_map(verdict);
        usable.chain(self.resolution.passed_over.iter().cloned()).collect()
    }

    fn fallback_warning(
        &self,
        candidate: &Candidate,
        verdicts: &[KeyVerdict],
        active: usize,
    ) -> Option<Warning> {
        let key = candidate.key.as_ref()?;
        if let Some(first) =
            self.resolution.secret.as_ref().filter(|first| **first != candidate.secret)
        {
            let verdict = verdicts.iter().find(|verdict| verdict.secret == *first);
            return Some(WarningReason::FallbackKey.because(format!(
                "using {} in place of Secret {first}: {}",
                candidate.place(),
                verdict.map_or("it cannot be read", |verdict| &verdict.reason),
            )));
        }
        let (wanted, verdict) = match &self.resolution.wanted_key {
            Some(wanted) if wanted == key => return None,
            Some(wanted) => (wanted, verdicts.iter().find(|v| v.key == *wanted)),
            None if active == 0 => return None,
            None => (&verdicts.first()?.key, verdicts.first()),
        };
        Some(WarningReason::FallbackKey.because(format!(
            "using key \"{key}\" of Secret {} in place of \"{}\": {}",
            candidate.secret,
            excerpt(wanted, 253),
            verdict.map_or("the Secret has no such key", |verdict| &verdict.reason),
        )))
    }

    fn stopped_renewal_warning(&self, candidate: &Candidate, now: Timestamp) -> Option<Warning> {
        let key = candidate.key.as_ref().filter(|_| self.resolution.renewal_lacks_key)?;
        let (namespace, name) = (self.id.namespace(), self.id.name());
        let patch = json!({"spec": {"kubeconfigKeyName": key}});
        let remedy = format!(
            "run kubectl -n {namespace} patch sveltoscluster {name} --type merge -p '{patch}'"
        );
        let outlook = match candidate.credential.expires_at {
            Some(at) if at <= now => {
                "it has expired, so register the cluster with Sveltos again".into()
            }
            Some(at) => format!("it expires {}; {remedy}", relative(at, now)),
            None => remedy,
        };
        Some(WarningReason::RenewalStopped.because(format!(
            "Sveltos has stopped renewing the token, since the key that the SveltosCluster names is \
             missing; {outlook}"
        )))
    }

    fn expiry_warning(&self, candidate: &Candidate, now: Timestamp) -> Option<Warning> {
        let expiry = candidate.credential.expires_at?;
        let left = expiry.duration_since(now);
        // A credential that is being renewed needs no warning, however short its life.
        if candidate.mint.is_some() && left.is_positive() && matches!(self.renewal, Some((_, None)))
        {
            return None;
        }
        let certificate = candidate.credential.certificate_expires_at == Some(expiry);
        let margin = if certificate { CERTIFICATE_MARGIN } else { TOKEN_MARGIN };
        let tense = if left.is_positive() { "expires" } else { "expired" };
        let (reason, remedy) = if self.resolution.renewal_paused
            && candidate.mint.is_none()
            && left < margin.max(PAUSED_MARGIN)
        {
            let remedy = "Cluster API does not renew it while the cluster is paused";
            (WarningReason::RenewalPaused, remedy)
        } else if !left.is_positive() {
            let remedy = match candidate.mint.as_deref() {
                Some(Mint::Registered(_)) => "run `fleetgate register` again",
                Some(_) => "see why its renewal fails",
                None => "write a new one to its Secret",
            };
            (WarningReason::CredentialExpired, remedy)
        } else if left < margin {
            (WarningReason::CredentialExpiring, "check that its owner renews it")
        } else {
            return None;
        };
        Some(reason.because(format!("the credential {tense} at {expiry}; {remedy}")))
    }
}
