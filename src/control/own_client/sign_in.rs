//! Where the credential of the operator's or the user's own kubeconfig comes from.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use jiff::{SignedDuration, Timestamp};
use secrecy::{ExposeSecret, SecretString};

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
    /// The token stands in while the file cannot be read.
    File(String, SecretString),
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
            (Some(token), Some(file), _) => Self::File(file.clone(), token.clone()),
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
            Self::File(path, first) => {
                let bytes = text::read_file(path.as_ref(), MAX_OWN_SIZE).unwrap_or_default();
                let content = text::decode(&bytes).unwrap_or_default();
                let token = Some(content.trim()).filter(|token| !token.is_empty());
                let proof = Proof::header("Bearer", token.unwrap_or(first.expose_secret()))?;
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
