//! What Go's `crypto/x509` refuses in a chain, and webpki does not look at.

use rustls::pki_types::UnixTime;
use x509_parser::oid_registry::*;
use x509_parser::prelude::{X509Certificate, X509Extension, X509Version};

/// The extensions that both verifiers understand.
const COMMON_EXTENSIONS: [Oid<'_>; 6] = [
    OID_X509_EXT_KEY_USAGE,
    OID_X509_EXT_SUBJECT_ALT_NAME,
    OID_X509_EXT_BASIC_CONSTRAINTS,
    OID_X509_EXT_NAME_CONSTRAINTS,
    OID_X509_EXT_CRL_DISTRIBUTION_POINTS,
    OID_X509_EXT_EXTENDED_KEY_USAGE,
];

/// The extensions that only Go understands, with the names that OpenSSL gives them.
const POLICY_EXTENSIONS: [(Oid<'_>, &str); 4] = [
    (OID_X509_EXT_CERTIFICATE_POLICIES, "certificatePolicies"),
    (OID_X509_EXT_POLICY_MAPPINGS, "policyMappings"),
    (OID_X509_EXT_POLICY_CONSTRAINTS, "policyConstraints"),
    (OID_X509_EXT_INHIBIT_ANY_POLICY, "inhibitAnyPolicy"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("the CA's certificate is not marked CA:TRUE")]
    NotACa,
    #[error("a CA's keyUsage lacks keyCertSign")]
    CannotSign,
    #[error("the CA's certificate has expired, or is not valid yet")]
    OutOfDate,
    #[error("the chain is longer than its CA's pathlen allows")]
    TooLong,
    #[error("the extendedKeyUsage of a certificate in the kubeconfig lacks serverAuth")]
    NotForServers,
    #[error("a certificate in the kubeconfig has a critical extension that is not known")]
    UnknownExtension,
    #[error("a certificate has a negative serial number")]
    NegativeSerial,
}

pub fn of_leaf(leaf: &X509Certificate<'_>) -> Option<Flaw> {
    let is_negative = leaf.raw_serial().first().is_some_and(|byte| *byte >= 0x80);
    is_negative.then_some(Flaw::NegativeSerial)
}

pub fn of_intermediate(issuer: &X509Certificate<'_>) -> Option<Flaw> {
    let usage = issuer.key_usage().ok().flatten().map(|usage| usage.value);
    let cannot_sign = usage.is_some_and(|usage| usage.flags != 0 && !usage.key_cert_sign());
    cannot_sign.then_some(Flaw::CannotSign).or_else(|| of_leaf(issuer))
}

/// For a server's certificate that the kubeconfig has in place of a CA.
pub fn of_pinned(trusted: &X509Certificate<'_>) -> Option<Flaw> {
    let purposes = trusted.extended_key_usage().ok().flatten().map(|usage| usage.value);
    // To Go, an empty list is no limit.
    let is_empty = |extension: &X509Extension<'_>| extension.value == b"\x30\x00";
    let extension = trusted.get_extension_unique(&OID_X509_EXT_EXTENDED_KEY_USAGE).ok().flatten();
    let purposes = purposes.filter(|_| !extension.is_some_and(is_empty));
    if purposes.is_some_and(|purposes| !purposes.server_auth && !purposes.any) {
        return Some(Flaw::NotForServers);
    }
    if unusual_critical_extensions(trusted).any(|oid| policy_name(oid).is_none()) {
        return Some(Flaw::UnknownExtension);
    }
    of_leaf(trusted)
}

pub fn of_root(root: &X509Certificate<'_>, intermediates: usize, now: UnixTime) -> Option<Flaw> {
    let constraints = root.basic_constraints().ok().flatten().map(|constraints| constraints.value);
    if root.version() == X509Version::V3 && !constraints.is_some_and(|constraints| constraints.ca) {
        return Some(Flaw::NotACa);
    }
    let longest = constraints.and_then(|constraints| constraints.path_len_constraint);
    if longest.is_some_and(|longest| intermediates > longest as usize) {
        return Some(Flaw::TooLong);
    }
    let validity = root.validity().not_before.timestamp()..=root.validity().not_after.timestamp();
    if !now.as_secs().try_into().is_ok_and(|now| validity.contains(&now)) {
        return Some(Flaw::OutOfDate);
    }
    of_intermediate(root).or_else(|| of_pinned(root))
}

/// The critical extensions for which webpki refuses a certificate.
pub fn unusual_critical_extensions<'a>(
    certificate: &'a X509Certificate<'a>,
) -> impl Iterator<Item = &'a Oid<'a>> {
    let critical = certificate.extensions().iter().filter(|extension| extension.critical);
    critical.map(|extension| &extension.oid).filter(|oid| !COMMON_EXTENSIONS.contains(oid))
}

pub fn policy_name(oid: &Oid<'_>) -> Option<&'static str> {
    POLICY_EXTENSIONS.iter().find(|(known, _)| known == oid).map(|(_, name)| *name)
}
