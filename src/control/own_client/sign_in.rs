//! Where the credential of the operator's or the user's own kubeconfig comes from.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use tracing::warn;

use crate::cluster::credential::{Plugin, authorization};
use crate::cluster::kubeconfig::{CredentialRequest, MAX_OWN_SIZE, Profile};
use crate::control::renewal::run_plugin;
use crate::net::tls::KeyPair;
use crate::util::text;

/// How long the content of a token file is used, as in client-go.
const TOKEN_FILE_LASTS: SignedDuration = SignedDuration::from_mins(1);
/// A plugin's credential is replaced this long before it expires.
const MARGIN: SignedDuration = SignedDuration::from_secs(10);

pub enum SignIn {
    /// The connection's client certificate is all that there is, if there is one.
    Nothing,
    Fixed(&'static str, SecretString),
    /// A path, and the last token that it held, which stands in while the file cannot be read.
    File(String, Mutex<SecretString>),
    Plugin(Plugin),
    /// A plugin beside a client certificate. client-go would not run it, so its failure is no fault.
    /// It is run because a gateway may take the certificate, and leave the token for the API server.
    OptionalPlugin(Plugin),
}

#[derive(Default)]
pub struct Proof {
    pub authorization: Option<HeaderValue>,
    pub certificate: Option<KeyPair>,
    expires_at: Option<Timestamp>,
}

impl SignIn {
    pub fn of(profile: &Profile) -> Self {
        if let Some(user) = &profile.username
            && (profile.password.is_some() || profile.token.is_none())
        {
            let password = profile.password.as_ref().map_or("", ExposeSecret::expose_secret);
            return Self::Fixed("Basic", STANDARD.encode(format!("{user}:{password}")).into());
        }
        match (&profile.token, &profile.token_file, &profile.credential_request) {
            (Some(token), Some(file), _) => Self::File(file.clone(), token.clone().into()),
            (Some(token), None, _) => Self::Fixed("Bearer", token.clone()),
            (None, _, Some(CredentialRequest::Exec(config))) => {
                let plugin = Plugin::own(config, profile, config.may_read_input);
                if profile.certificate.is_some() {
                    Self::OptionalPlugin(plugin)
                } else {
                    Self::Plugin(plugin)
                }
            }
            (None, ..) => Self::Nothing,
        }
    }

    pub async fn proof(&self) -> Result<Proof, String> {
        match self {
            Self::Nothing => Ok(Proof::default()),
            Self::Fixed(scheme, secret) => Proof::header(scheme, secret.expose_secret()),
            Self::File(path, last_good) => {
                match text::read_token(path.as_ref(), MAX_OWN_SIZE) {
                    Ok(token) => *last_good.lock() = token.into(),
                    Err(error) => warn!(error, "cannot read a token; keeping the last good one"),
                }
                let proof = Proof::header("Bearer", last_good.lock().expose_secret())?;
                Ok(Proof {
                    expires_at: Timestamp::now().checked_add(TOKEN_FILE_LASTS).ok(),
                    ..proof
                })
            }
            Self::Plugin(plugin) => from_plugin(plugin).await,
            Self::OptionalPlugin(plugin) => Ok(from_plugin(plugin).await.unwrap_or_default()),
        }
    }
}

async fn from_plugin(plugin: &Plugin) -> Result<Proof, String> {
    let minted = run_plugin(plugin, MAX_OWN_SIZE).await.map_err(|failed| failed.why)?;
    Ok(Proof {
        authorization: minted.authorization,
        certificate: minted.certificate,
        expires_at: minted.expires_at.and_then(|at| at.checked_sub(MARGIN).ok()),
    })
}

impl Proof {
    fn header(scheme: &str, secret: &str) -> Result<Self, String> {
        let value = authorization((scheme, secret.into())).map_err(|error| error.to_string())?;
        Ok(Self { authorization: Some(value), ..Self::default() })
    }

    pub fn is_fresh(&self) -> bool {
        self.expires_at.is_none_or(|at| Timestamp::now() < at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_last_good_token_stands_in_for_a_file_that_is_empty_or_gone() {
        let folder = lab::Folder::new();
        let path = folder.write("token", "rotated\n");
        let sign_in = SignIn::File(path.clone(), Mutex::new("from-start-up".into()));
        let sent = async || sign_in.proof().await.unwrap().authorization.unwrap();
        assert_eq!(sent().await, "Bearer rotated");
        folder.write("token", "");
        assert_eq!(sent().await, "Bearer rotated");
        std::fs::remove_file(path).unwrap();
        assert_eq!(sent().await, "Bearer rotated");
    }
}
