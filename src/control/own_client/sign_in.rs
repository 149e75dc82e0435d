//! Where the credential of the operator's or the user's own kubeconfig comes from.

use http::HeaderValue;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tracing::warn;

use super::ClientError;
use crate::cluster::credential::{Minted, Plugin, bearer, static_authorization};
use crate::cluster::kubeconfig::{CredentialRequest, MAX_OWN_SIZE, Profile};
use crate::control::renewal::run_plugin;
use crate::util::text;

/// How long the content of a token file is used, as in client-go.
const TOKEN_FILE_LASTS: SignedDuration = SignedDuration::from_mins(1);
/// A plugin's credential is replaced this long before it expires.
const MARGIN: SignedDuration = SignedDuration::from_secs(10);

pub enum SignIn {
    /// With no header, the connection's client certificate is all that there is, if there is one.
    Fixed(Option<HeaderValue>),
    /// A path, and the last token that it held, which stands in while the file cannot be read.
    File(String, Mutex<HeaderValue>),
    Plugin(Plugin),
    /// A plugin beside a client certificate. client-go would not run it, so its failure is no fault.
    /// It is run because a gateway may take the certificate, and leave the token for the API server.
    OptionalPlugin(Plugin),
}

impl SignIn {
    pub fn of(profile: &Profile) -> Result<Self, ClientError> {
        let header = static_authorization(profile)?;
        Ok(match (header, &profile.token_file, &profile.credential_request) {
            (Some(token), Some(file), _) if profile.token.is_some() => {
                Self::File(file.clone(), token.into())
            }
            (None, _, Some(CredentialRequest::Exec(config))) => {
                let plugin = Plugin::own(config, profile, config.may_read_input);
                match profile.certificate {
                    Some(_) => Self::OptionalPlugin(plugin),
                    None => Self::Plugin(plugin),
                }
            }
            (header, ..) => Self::Fixed(header),
        })
    }

    /// A credential whose `expires_at` is the time to replace it.
    pub async fn proof(&self) -> Result<Minted, ClientError> {
        match self {
            Self::Fixed(header) => {
                Ok(Minted { authorization: header.clone(), ..Minted::default() })
            }
            Self::File(path, last_good) => {
                match text::read_token(path.as_ref(), MAX_OWN_SIZE) {
                    Ok(token) => *last_good.lock() = bearer(&token)?,
                    Err(error) => warn!(%error, "cannot read a token; keeping the last good one"),
                }
                Ok(Minted {
                    authorization: Some(last_good.lock().clone()),
                    certificate: None,
                    expires_at: Timestamp::now().checked_add(TOKEN_FILE_LASTS).ok(),
                })
            }
            Self::Plugin(plugin) => from_plugin(plugin).await,
            Self::OptionalPlugin(plugin) => Ok(from_plugin(plugin).await.unwrap_or_default()),
        }
    }
}

async fn from_plugin(plugin: &Plugin) -> Result<Minted, ClientError> {
    let minted =
        run_plugin(plugin, MAX_OWN_SIZE).await.map_err(|failed| ClientError::Plugin(failed.why))?;
    Ok(Minted {
        expires_at: minted.expires_at.and_then(|at| at.checked_sub(MARGIN).ok()),
        ..minted
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_beside_a_password_is_refused_as_in_a_secret() {
        let profile =
            Profile { token: Some("t".into()), username: Some("ann".into()), ..Profile::default() };
        assert!(
            SignIn::of(&profile).err().unwrap().to_string().contains("both a token and a password")
        );
    }

    #[tokio::test]
    async fn the_last_good_token_stands_in_for_a_file_that_is_empty_or_gone() {
        let folder = lab::Folder::new();
        let path = folder.write("token", "rotated\n");
        let sign_in = SignIn::File(path.clone(), Mutex::new(bearer("from-start-up").unwrap()));
        let sent = async || sign_in.proof().await.unwrap().authorization.unwrap();
        assert_eq!(sent().await, "Bearer rotated");
        folder.write("token", "");
        assert_eq!(sent().await, "Bearer rotated");
        std::fs::remove_file(path).unwrap();
        assert_eq!(sent().await, "Bearer rotated");
    }
}
