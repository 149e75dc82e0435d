//! Verifies servers' certificates. webpki builds and checks the path. Where it lets its caller
//! decide, the decision is that of Go's `crypto/x509`.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::RootCertStore;
use rustls::client::danger::{ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use webpki::{EndEntityCert, ExtendedKeyUsageValidator, KeyPurposeIdIter, KeyUsage, VerifiedPath};
use x509_parser::prelude::GeneralName;

use super::flaws::{self, Flaw};
use super::material::{self, Error, x509};
use super::rejection::{Rejection, timestamp};
use crate::util::text::excerpt;

/// Which server certificates to accept.
#[derive(Clone, Copy, Hash)]
pub enum Trust<'a> {
    /// Those issued by, or equal to, a certificate in this PEM bundle.
    Bundle(&'a [u8]),
    System,
    Anything,
}

#[derive(Debug)]
pub struct Verifier {
    /// `None` accepts anything.
    roots: Option<Arc<Roots>>,
    /// The server's name was given with a final dot, which the name for TLS lacks.
    has_final_dot: bool,
    last_flaw: Mutex<Option<Flaw>>,
}

#[derive(Debug)]
pub(super) struct Roots {
    pub certificates: Vec<CertificateDer<'static>>,
    anchors: RootCertStore,
    is_system: bool,
}

/// What a server has presented.
struct Presented<'a> {
    leaf: &'a CertificateDer<'a>,
    intermediates: &'a [CertificateDer<'a>],
    name: &'a ServerName<'a>,
    has_final_dot: bool,
    now: UnixTime,
}

type PathCheck<'a> = &'a dyn Fn(&VerifiedPath<'_>) -> Result<(), webpki::Error>;

/// Takes anyExtendedKeyUsage for serverAuth, as Go does.
struct ServerAuthOrAny;

impl Verifier {
    /// `name` is the server's, as the kubeconfig spells it.
    pub fn new(trust: Trust<'_>, name: &str) -> Result<Arc<Self>, Error> {
        static SYSTEM: LazyLock<Option<Arc<Roots>>> =
            LazyLock::new(|| Roots::new(rustls_native_certs::load_native_certs().certs, true).ok());
        let roots = match trust {
            Trust::Bundle(pem) => Some(Roots::new(material::certificates(pem), false)?),
            Trust::System => Some(SYSTEM.clone().ok_or(Error::NoSystemRoots)?),
            Trust::Anything => None,
        };
        let has_final_dot = name.ends_with('.');
        Ok(Arc::new(Self { roots, has_final_dot, last_flaw: Mutex::default() }))
    }

    /// Why kubectl would refuse the last chain that was accepted, if it would.
    pub fn last_flaw(&self) -> Option<Flaw> {
        *self.last_flaw.lock()
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let has_final_dot = self.has_final_dot;
            let server = Presented { leaf, intermediates, name, has_final_dot, now };
            *self.last_flaw.lock() = roots.verify(&server)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    super::verify_handshake_signatures!();
}

impl Roots {
    /// Like Go, skips the entries of a bundle that do not parse.
    pub fn new(
        certificates: Vec<CertificateDer<'static>>,
        is_system: bool,
    ) -> Result<Arc<Self>, Error> {
        let mut anchors = RootCertStore::empty();
        match anchors.add_parsable_certificates(certificates.iter().cloned()) {
            (0, _) => Err(Error::Authority),
            _ => Ok(Arc::new(Self { certificates, anchors, is_system })),
        }
    }

    /// Looks for a path from `leaf` to one of these roots.
    pub fn find_path(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
        usage: impl ExtendedKeyUsageValidator,
        check: Option<PathCheck<'_>>,
    ) -> Result<(), webpki::Error> {
        let algorithms = super::provider().signature_verification_algorithms.all;
        EndEntityCert::try_from(leaf)?
            .verify_for_usage(algorithms, &self.anchors.roots, issuers, now, usage, None, check)
            .map(drop)
    }

    /// A chain with a flaw is accepted only if it passes webpki's own rules, so Go's leniency and
    /// webpki's never add up.
    fn verify(&self, server: &Presented<'_>) -> Result<Option<Flaw>, Rejection> {
        // People give a server's own certificate as its CA.
        let is_pinned = !self.is_system && self.certificates.contains(server.leaf);
        let flaw = if is_pinned { verify_pinned(server)? } else { self.verify_chain(server)? };
        let suits_webpki = EndEntityCert::try_from(server.leaf)
            .is_ok_and(|leaf| leaf.verify_is_valid_for_subject_name(server.name).is_ok());
        if !suits_webpki {
            verify_name_as_go(server)?;
            flaw.map_or(Ok(()), |flaw| Err(Rejection::Flawed(flaw)))?;
        }
        Ok(flaw)
    }

    fn verify_chain(&self, server: &Presented<'_>) -> Result<Option<Flaw>, Rejection> {
        let Presented { leaf, intermediates, now, .. } = *server;
        let reject = |error| {
            let chain = Vec::from_iter([leaf].into_iter().chain(intermediates));
            match Rejection::of_chain(&error, &chain, &self.certificates) {
                Rejection::UnknownIssuer if self.is_system => Rejection::NoAuthority,
                other => other,
            }
        };

        // Passing over a flawed path makes webpki look for another.
        let flaw = Mutex::new(None);
        let has_no_flaw = |path: &VerifiedPath<'_>| match self.flaw_of(path, now) {
            Some(found) => {
                *flaw.lock() = Some(found);
                Err(webpki::Error::UnknownIssuer)
            }
            None => Ok(()),
        };
        let as_go = self.find_path(leaf, intermediates, now, ServerAuthOrAny, Some(&has_no_flaw));
        let Err(error) = as_go else {
            return Ok(None);
        };
        let flaw = flaw.lock().ok_or_else(|| reject(error))?;
        match self.find_path(leaf, intermediates, now, KeyUsage::server_auth(), None) {
            Ok(()) => Ok(Some(flaw)),
            Err(_) => Err(Rejection::Flawed(flaw)),
        }
    }

    fn flaw_of(&self, path: &VerifiedPath<'_>, now: UnixTime) -> Option<Flaw> {
        let intermediates = Vec::from_iter(path.intermediate_certificates().map(webpki::Cert::der));
        // A bundle may hold a CA twice, before and after its renewal. One without a flaw is enough.
        let is_anchor = |der: &&CertificateDer<'_>| {
            webpki::anchor_from_trusted_cert(der).is_ok_and(|anchor| anchor == *path.anchor())
        };
        let roots = self.certificates.iter().filter(is_anchor).filter_map(|der| x509(der));
        let of_roots: Option<Vec<_>> =
            roots.map(|root| flaws::of_root(&root, intermediates.len(), now)).collect();
        let of_intermediates =
            intermediates.iter().filter_map(|der| flaws::of_intermediate(&x509(der)?));
        let of_leaf = x509(&path.end_entity().der()).as_ref().and_then(flaws::of_leaf);
        of_roots.into_iter().flatten().chain(of_intermediates).chain(of_leaf).next()
    }
}

fn verify_pinned(server: &Presented<'_>) -> Result<Option<Flaw>, Rejection> {
    let leaf = x509(server.leaf).ok_or(Rejection::Encoding)?;
    let [start, end] = [leaf.validity().not_before, leaf.validity().not_after]
        .map(|time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX));
    match timestamp(server.now) {
        now if now < start => Err(Rejection::NotValidYet(start)),
        now if now > end => Err(Rejection::Expired(end)),
        _ => Ok(flaws::of_pinned(&leaf)),
    }
}

/// Unlike webpki, Go lets a wildcard stand before a single label, as in a Service's `*.team-a`. It
/// also takes a name that ends in a dot, if the kubeconfig spells it so too.
fn verify_name_as_go(server: &Presented<'_>) -> Result<(), Rejection> {
    let leaf = x509(server.leaf).ok_or(Rejection::Encoding)?;
    let listed = leaf.subject_alternative_name().map_err(|_| Rejection::Encoding)?;
    let wanted = server.name.to_str();
    let is_host = matches!(server.name, ServerName::DnsName(_));
    let wildcard = wanted.split_once('.').map(|(_, parent)| format!("*.{parent}"));
    let dotted = server.has_final_dot.then(|| format!("{wanted}."));
    let mut names = Vec::new();
    for name in listed.iter().flat_map(|listed| &listed.value.general_names) {
        let (name, is_comparable) = match *name {
            GeneralName::DNSName(host) => (host.to_ascii_lowercase(), is_host),
            GeneralName::IPAddress(bytes) => {
                (address(bytes).ok_or(Rejection::Encoding)?.to_string(), !is_host)
            }
            _ => continue,
        };
        let mut patterns =
            [&*wanted].into_iter().chain(wildcard.as_deref()).chain(dotted.as_deref());
        if is_comparable && patterns.any(|pattern| pattern.eq_ignore_ascii_case(&name)) {
            return Ok(());
        }
        names.push(name);
    }
    if names.is_empty() {
        return Err(Rejection::NoNames);
    }
    Err(Rejection::Name { wanted: wanted.into(), names: excerpt(&names.join(", "), 300) })
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

impl ExtendedKeyUsageValidator for ServerAuthOrAny {
    fn validate(&self, purposes: KeyPurposeIdIter<'_, '_>) -> Result<(), webpki::Error> {
        const ANY: [usize; 5] = [2, 5, 29, 37, 0];
        match KeyUsage::server_auth().validate(purposes) {
            Err(webpki::Error::RequiredEkuNotFoundContext(context))
                if context.present.iter().any(|purpose| *purpose == ANY) =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }
}
