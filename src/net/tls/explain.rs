//! A failed connection in words. rustls's own messages hold the names of its enums.

use std::error::Error;
use std::{io, iter};

use rustls::{AlertDescription, CertificateError, OtherError, PeerIncompatible};

use super::rejection::Rejection;
use crate::util::text::root_cause;

const NOTHING_IN_COMMON: &str = "the server shares no cipher suite, curve or signature algorithm with \
    fleetgate, or it requires a client certificate. fleetgate has AES-GCM and ChaCha20-Poly1305, with \
    ECDHE on X25519, P-256 and P-384; turn one of each on at the server";
const OLD_VERSION: &str = "the server speaks neither TLS 1.2 nor TLS 1.3; turn one of them on";

/// The cause of an error, with its remedy if the cause lies in TLS.
pub fn explain(error: &(dyn Error + 'static)) -> String {
    match (Rejection::behind(error), tls_cause(error)) {
        (Some(rejection), _) => rejection.to_string(),
        (None, Some(rustls::Error::AlertReceived(alert))) => of_alert(*alert),
        (None, Some(other)) => of_protocol(other).into(),
        (None, None) => root_cause(error),
    }
}

impl Rejection {
    /// Why a certificate was refused, if that is the cause of `error`.
    pub fn behind<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        match tls_cause(error)? {
            rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(inner))) => {
                inner.downcast_ref().or(Some(&Self::Encoding))
            }
            _ => None,
        }
    }
}

fn tls_cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    let mut chain =
        iter::successors(Some(error), |error| match error.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
            None => (*error).source(),
        });
    chain.find_map(|error| error.downcast_ref())
}

fn of_protocol(error: &rustls::Error) -> &'static str {
    use rustls::Error::*;
    match error {
        PeerIncompatible(self::PeerIncompatible::ServerDoesNotSupportTls12Or13) => OLD_VERSION,
        PeerIncompatible(_) | NoApplicationProtocol => NOTHING_IN_COMMON,
        InvalidMessage(_) | PeerSentOversizedRecord => {
            "that port does not seem to speak TLS, so check the server's URL"
        }
        NoCertificatesPresented => "the server sent no certificate; give it one",
        DecryptError => "the connection's data was damaged on the way; check any load balancer",
        FailedToGetCurrentTime | FailedToGetRandomBytes => {
            "this system gives no time or no random numbers"
        }
        _ => "the server broke the rules of TLS; check any load balancer in front of it",
    }
}

fn of_alert(alert: AlertDescription) -> String {
    use AlertDescription::*;
    let words = match alert {
        HandshakeFailure | InsufficientSecurity => NOTHING_IN_COMMON,
        ProtocolVersion => OLD_VERSION,
        CertificateRequired | NoCertificate => {
            "the server requires a client certificate; give it one that the server's CA issued"
        }
        CertificateExpired => "the server says that the client certificate has expired; renew it",
        BadCertificate
        | UnsupportedCertificate
        | CertificateRevoked
        | CertificateUnknown
        | UnknownCA
        | AccessDenied
        | DecryptError => {
            "the server does not accept the client certificate; give it one that the server's CA issued"
        }
        UnrecognisedName => {
            "the server does not serve that name; check the URL and tls-server-name"
        }
        NoApplicationProtocol => "the server speaks neither HTTP/2 nor HTTP/1.1; check its URL",
        InternalError => {
            "the server reported an error of its own, as some do for a name that they have no \
             certificate for; see its log"
        }
        other => {
            return format!("the server ended TLS with alert {}; see its log", u8::from(other));
        }
    };
    words.into()
}
