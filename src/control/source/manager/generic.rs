//! The `secret` source: any Secret that the operator's configuration selects.

use super::{Enrolment, SecretReader, UntypedObject};
use crate::cluster::credential::{Mint, Registration};
use crate::cluster::kubeconfig::{Profile, present};
use crate::cluster::spec::{Candidate, Fault, Resolution};
use crate::config::Sources;
use crate::control::source::choice::{KeyPlan, choose, single};
use crate::control::source::rules::Validator;
use crate::control::source::secret::{Overrides, Secret};
use crate::model::SourceKind;
use crate::util::text;

const WELL_KNOWN: [&str; 5] = ["value", "value.yaml", "kubeconfig", "config", "admin.conf"];

#[derive(Default)]
pub struct Generic {
    /// The keys to try. If it is empty, the well-known keys are tried.
    pub keys: Vec<String>,
    pub defaults: Overrides,
}

pub fn enrol(secret: &UntypedObject, sources: &Sources) -> Option<Enrolment> {
    let (entry, name) = sources.secret.iter().find_map(|entry| {
        Some((entry, entry.select(&secret.namespace, &secret.name, &secret.labels)?))
    })?;
    let expand = |template: &String| {
        template.replace("{name}", name).replace("{namespace}", &secret.namespace)
    };
    let reader = Generic {
        keys: entry.keys.clone(),
        defaults: Overrides {
            key: None,
            context: entry.context.clone(),
            server: entry.server.as_ref().map(expand),
            tls_server_name: entry.tls_server_name.as_ref().map(expand),
        },
    };
    reader.enrol(secret)
}

impl Generic {
    pub fn enrol(self, secret: &UntypedObject) -> Option<Enrolment> {
        let enrolment = Enrolment::new(SourceKind::Secret, &secret.namespace, secret)?;
        Some(enrolment.with_secrets(&secret.namespace, &[&secret.name], self))
    }
}

impl SecretReader for Generic {
    fn resolve(&self, secret: &Secret, validator: &Validator) -> Resolution {
        let overrides = secret.overrides.or(&self.defaults);
        let parses =
            |key: &&str| secret.get(key).is_some_and(|bytes| validator.parse(bytes).is_ok());
        let mut plan = KeyPlan {
            keys: self.keys.iter().map(String::as_str).collect(),
            why: "it is the first of the configured keys that can be used",
            any_server: !self.keys.is_empty(),
            defaults: self.defaults.clone(),
            ..KeyPlan::default()
        };
        if plan.keys.is_empty() && overrides.key.is_none() {
            plan.keys = WELL_KNOWN.into();
            plan.why = "it is the first of the well-known keys that can be used";
            if !WELL_KNOWN.iter().any(parses) {
                let kubeconfigs: Vec<_> = secret.keys().filter(parses).take(2).collect();
                match kubeconfigs[..] {
                    [_] => (plan.keys, plan.why) = (kubeconfigs, "no other key is a kubeconfig"),
                    [] if has_plain_keys(secret, &overrides) => {
                        return plain(secret, &overrides, validator);
                    }
                    // Try a Secret's only key whatever its name, since its own fault says more than
                    // an unknown name.
                    [] if secret.keys().len() == 1 => plan.keys = secret.keys().collect(),
                    _ => {}
                }
            }
        }
        let mut resolution = choose(secret, plan, validator);
        resolution.candidates.iter_mut().flatten().for_each(|c| note_registration(c, secret));
        resolution
    }
}

/// Marks a candidate as renewable if its token comes from the key that renewal rewrites.
fn note_registration(candidate: &mut Candidate, secret: &Secret) {
    let stored = secret.get(Registration::TOKEN_KEY).map(<[u8]>::trim_ascii);
    if let Some(registration) = &secret.registration
        && candidate.credential.bearer_token().is_some_and(|token| Some(token.as_bytes()) == stored)
    {
        let mint = Mint::Registered(registration.clone());
        candidate.credential.kind = mint.kind();
        candidate.mint = Some(mint.into());
    }
}

fn has_plain_keys(secret: &Secret, overrides: &Overrides) -> bool {
    let has_credential = secret.has("token") || secret.has("tls.crt");
    secret.has("server") || (overrides.server.is_some() && has_credential)
}

fn plain(secret: &Secret, overrides: &Overrides, validator: &Validator) -> Resolution {
    let bytes = |key| match secret.get(key).filter(|bytes| !bytes.is_empty()) {
        Some(bytes) => validator.check_size(bytes).map(|bytes| Some(bytes.to_vec())),
        None => Ok(None),
    };
    let line = |key| {
        let bytes = bytes(key)?.unwrap_or_default();
        let text = text::decode(&bytes).map_err(|e| Fault::unusable(e).within(key))?;
        Ok(present(&Some(text.into())).map(String::from))
    };
    let profile = || {
        Ok(Profile {
            server: line("server")?.unwrap_or_default(),
            token: line("token")?.map(Into::into),
            // Karmada calls its CA `caBundle`.
            ca: bytes(if secret.has("ca.crt") { "ca.crt" } else { "caBundle" })?,
            certificate: bytes("tls.crt")?,
            key: bytes("tls.key")?.map(Into::into),
            ..Profile::default()
        })
    };
    let candidate = profile().and_then(|profile| validator.validate(&profile, overrides));
    let key = if secret.has("token") { "token" } else { "tls.crt" };
    single(secret, key, "the Secret has plain keys and no kubeconfig", candidate)
}
