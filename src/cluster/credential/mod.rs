//! What fleetgate presents to a managed cluster.

mod allowed;
mod expiry;
mod impersonation;
mod mint;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue};
use jiff::Timestamp;
use secrecy::ExposeSecret;

pub use allowed::{Allowed, Denial};
pub use expiry::{jwt_claims, token_expiry};
pub use impersonation::Impersonation;
pub use mint::{Eks, Mint, Plugin, Registration, Role};

use crate::cluster::kubeconfig::{CredentialRequest, Profile};
use crate::model::CredentialKind;
use crate::net::tls::KeyPair;

/// The part of a credential that travels in each request. A client certificate belongs to the
/// connection, and so to the endpoint; only its kind and expiry show here.
#[derive(Clone, Debug, PartialEq)]
pub struct Credential {
    /// The header's value. It is marked sensitive, so `Debug` hides it.
    pub authorization: Option<HeaderValue>,
    pub act_as: Option<Impersonation>,
    pub kind: CredentialKind,
    /// The earlier of the token's and the certificate's expiry. Many credentials state none.
    pub expires_at: Option<Timestamp>,
    pub certificate_expires_at: Option<Timestamp>,
}

/// A credential that a [`Mint`] has obtained.
#[derive(Default)]
pub struct Minted {
    pub authorization: Option<HeaderValue>,
    pub certificate: Option<KeyPair>,
    pub expires_at: Option<Timestamp>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it has no token, client certificate or password")]
    Absent,
    #[error(transparent)]
    Denied(#[from] Denial),
    #[error("it has both a token and a password; keep one")]
    Ambiguous,
    #[error("its token holds a line break or another control character")]
    Token,
    #[error("a name under `as` holds a control character")]
    ActAs,
}

impl Credential {
    /// Makes a profile's credential. If it has to be minted, it is empty until [`Self::renewed`]
    /// fills it.
    pub fn new(
        profile: &Profile,
        certificate: Option<&KeyPair>,
        grant: impl FnOnce(&CredentialRequest) -> Result<Mint, Denial>,
    ) -> Result<(Self, Option<Mint>), Error> {
        use CredentialKind as Kind;

        let mut mint = None;
        let token = profile.token.as_ref().map(ExposeSecret::expose_secret);
        let header = static_authorization(profile)?;
        let kind = match (token.is_some(), header.is_some(), certificate.is_some()) {
            (true, _, false) => Kind::Token,
            (true, _, true) => Kind::TokenAndCertificate,
            (false, true, false) => Kind::Basic,
            (false, true, true) => Kind::BasicAndCertificate,
            (false, false, true) => Kind::Certificate,
            // As in client-go, a plugin counts only when there is no static credential.
            (false, false, false) => {
                let request = profile.credential_request.as_ref().ok_or(Error::Absent)?;
                mint.insert(grant(request)?).kind()
            }
        };
        let certificate_expires_at = certificate.and_then(|pair| pair.expires_at);
        let expiries = [token.and_then(token_expiry), certificate_expires_at];
        let act_as = |identity| Impersonation::of(identity).ok_or(Error::ActAs);
        let credential = Self {
            authorization: header,
            act_as: profile.act_as.as_ref().map(act_as).transpose()?,
            kind,
            expires_at: expiries.into_iter().flatten().min(),
            certificate_expires_at,
        };
        Ok((credential, mint))
    }

    pub fn renewed(&self, minted: &Minted) -> Self {
        Self {
            authorization: minted.authorization.clone(),
            expires_at: minted.expires_at,
            ..self.clone()
        }
    }

    pub fn bearer_token(&self) -> Option<&str> {
        self.authorization.as_ref()?.to_str().ok()?.strip_prefix("Bearer ")
    }

    pub fn headers(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        let act_as = self.act_as.iter().flat_map(Impersonation::headers).cloned();
        act_as.chain(self.authorization.clone().map(|value| (AUTHORIZATION, value)))
    }

    pub fn is_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }
}

impl Minted {
    /// The expiry is the earlier of the one that the issuer reports and the one in the credential.
    pub fn new(
        token: Option<&str>,
        certificate: Option<KeyPair>,
        expires_at: Option<Timestamp>,
    ) -> Result<Self, Error> {
        let token = token.map(str::trim).filter(|token| !token.is_empty());
        if token.is_none() && certificate.is_none() {
            return Err(Error::Absent);
        }
        let own = [token.and_then(token_expiry), certificate.as_ref().and_then(|c| c.expires_at)];
        Ok(Self {
            authorization: token.map(bearer).transpose()?,
            certificate,
            expires_at: own.into_iter().chain([expires_at]).flatten().min(),
        })
    }
}

/// The `Authorization` for a profile's token or password. As in client-go, it may not have both.
pub fn static_authorization(profile: &Profile) -> Result<Option<HeaderValue>, Error> {
    let password = profile.password.as_ref().map_or("", ExposeSecret::expose_secret);
    match (&profile.token, &profile.username) {
        (Some(_), Some(_)) => Err(Error::Ambiguous),
        (Some(token), None) => bearer(token.expose_secret()).map(Some),
        (None, Some(user)) => {
            authorization("Basic", &STANDARD.encode(format!("{user}:{password}"))).map(Some)
        }
        (None, None) => Ok(None),
    }
}

pub fn bearer(token: &str) -> Result<HeaderValue, Error> {
    authorization("Bearer", token)
}

fn authorization(scheme: &str, secret: &str) -> Result<HeaderValue, Error> {
    let mut value =
        HeaderValue::try_from(format!("{scheme} {secret}")).map_err(|_| Error::Token)?;
    value.set_sensitive(true);
    Ok(value)
}
