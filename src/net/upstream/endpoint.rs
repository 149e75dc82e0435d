//! Everything that decides where a connection goes and who is at either end of it.

use std::fmt;
use std::mem::discriminant;
use std::net::SocketAddr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::uri::Authority;
use http::{HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use secrecy::{ExposeSecret, SecretString};

use super::address::{AddressPolicy, ForbiddenAddress};
use super::environment::Environment;
use super::preference::Preference;
use crate::model::ServerPattern;
use crate::net::reverse::TunnelRoute;
use crate::net::tls::{self, Flaw, KeyPair, Trust, Verifier};
use crate::util::digest::{Digest, sha256};

const PROXY_URL: &str = "proxy-url";

/// A server, and the TLS settings and proxy for it. Equal endpoints can share connections.
#[derive(Clone)]
pub struct Endpoint {
    pub server: Server,
    pub(super) tls_name: ServerName<'static>,
    pub(super) tls: Arc<ClientConfig>,
    pub(super) proxy: Option<ForwardProxy>,
    pub(super) policy: AddressPolicy,
    /// The variable that names a proxy for this server, where the environment is not followed.
    pub(super) ignored_variable: Option<&'static str>,
    /// The name to look up if the server's own is not known.
    pub(super) fallback_host: Option<String>,
    /// If there is one, nothing is dialled, and the server's URL only names it.
    pub(super) route: Option<Arc<TunnelRoute>>,
    pub(super) preference: Arc<Preference>,
    verifier: Arc<Verifier>,
    /// A digest of the CAs that it trusts.
    pub authority: Digest,
    /// A digest of what went into `tls`, which cannot be compared itself.
    tls_digest: Digest,
}

/// A URL with no user, query or trailing slash.
#[derive(Clone, Debug, PartialEq, derive_more::Display)]
#[display("{}://{authority}{base_path}", if *has_tls { "https" } else { "http" })]
pub struct Server {
    pub authority: Authority,
    /// The prefix of every request's path, or empty.
    pub base_path: String,
    pub(super) address: HostPort,
    /// Only the operator's or the user's own server may lack TLS.
    pub(super) has_tls: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct HostPort {
    pub host: String,
    pub port: u16,
}

#[derive(Clone)]
pub(super) struct ForwardProxy {
    pub protocol: ProxyProtocol,
    pub address: HostPort,
    pub login: Option<(String, SecretString)>,
    /// The environment names it, so it is the operator's choice and not a Secret's.
    pub is_own: bool,
}

#[derive(Clone)]
pub(super) enum ProxyProtocol {
    Http,
    /// A proxy over TLS. As in client-go, it is verified with the cluster's CA, and gets no client
    /// certificate.
    Https(Arc<ClientConfig>),
    Socks5,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it names no server")]
    NoServer,
    #[error("its {0} is not a valid URL")]
    Url(&'static str),
    #[error("its server is not https://, and a credential is never sent in the clear")]
    NotHttps,
    #[error("its server URL holds a user name or password; put those under the user")]
    LoginInUrl,
    #[error("its {0} is not http://, https:// or socks5://")]
    ProxyScheme(&'static str),
    #[error("its {0} is {1}")]
    Forbidden(&'static str, ForbiddenAddress),
    #[error("its {0} is not a host name or an IP address")]
    Name(&'static str),
    #[error(transparent)]
    Tls(#[from] tls::Error),
}

/// The parts of an [`Endpoint`], as a kubeconfig has them.
pub struct Parts<'a> {
    pub server: &'a str,
    pub tls_server_name: Option<&'a str>,
    pub proxy_url: Option<&'a str>,
    /// Whether `HTTPS_PROXY` applies if there is no `proxy_url`.
    pub follows_environment: bool,
    pub trust: Trust<'a>,
    pub certificate: Option<&'a KeyPair>,
}

impl Endpoint {
    pub fn new(parts: &Parts<'_>, policy: AddressPolicy) -> Result<Self, Error> {
        Self::of(Server::parse(parts.server)?, parts, policy)
    }

    /// For a server behind an agent. Its URL may be one that only works there, such as loopback.
    pub fn through_agent(parts: &Parts<'_>, route: Arc<TunnelRoute>) -> Result<Self, Error> {
        let parts = Parts { proxy_url: None, follows_environment: false, ..*parts };
        let endpoint = Self::new(&parts, AddressPolicy::OWN)?.without_proxy_advice();
        Ok(Self { route: Some(route), ..endpoint })
    }

    /// For a server that the operator or the user has chosen.
    pub fn own(parts: &Parts<'_>) -> Result<Self, Error> {
        Self::of(Server::parse_own(parts.server)?, parts, AddressPolicy::OWN)
    }

    fn of(server: Server, parts: &Parts<'_>, policy: AddressPolicy) -> Result<Self, Error> {
        policy.judge_host(&server.address.host).map_err(|why| Error::Forbidden("server", why))?;
        let variable = Environment::of_this_process().proxy_for(&server.address, server.has_tls);
        let proxy = match (parts.proxy_url, variable) {
            (Some(url), _) => Some(ForwardProxy::parse(PROXY_URL, url, parts.trust)?),
            (None, Some(set)) if parts.follows_environment => {
                Some(ForwardProxy::parse(set.name, &set.url, parts.trust)?)
            }
            (None, _) => None,
        };
        if let Some(proxy) = &proxy {
            let field = if proxy.is_own { "proxy" } else { PROXY_URL };
            let verdict = proxy.policy(policy).judge_host(&proxy.address.host);
            verdict.map_err(|why| Error::Forbidden(field, why))?;
        }
        // A server with no TLS must work on a system with no root certificates.
        let trust = if server.has_tls { parts.trust } else { Trust::Anything };
        let verifier = Verifier::new(trust, parts.tls_server_name.unwrap_or(&server.address.host))?;
        let tls_name = match parts.tls_server_name {
            Some(name) => tls_name(name).ok_or(Error::Name("tls-server-name")),
            None => tls_name(&server.address.host).ok_or(Error::Name("server's host")),
        }?;
        Ok(Self {
            tls: tls::client_config(verifier.clone(), parts.certificate)?,
            verifier,
            ignored_variable: variable.filter(|_| proxy.is_none()).map(|set| set.name),
            fallback_host: None,
            route: None,
            preference: Arc::default(),
            authority: authority_digest(parts.trust),
            tls_digest: digest(parts),
            server,
            tls_name,
            proxy,
            policy,
        })
    }

    /// Whether `pattern` covers the server, and nothing could steer the connection elsewhere.
    pub fn leads_only_to(&self, pattern: &ServerPattern) -> bool {
        let HostPort { host, port } = &self.server.address;
        pattern.matches(host.trim_end_matches('.'), *port, &self.server.base_path)
            && !self.has_detour()
    }

    /// Whether a TLS name or a proxy could lead elsewhere than the URL says. A load balancer may
    /// route by that name.
    pub fn has_detour(&self) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| !proxy.is_own)
            || tls_name(&self.server.address.host).as_ref() != Some(&self.tls_name)
    }

    /// Has the next dial begin with another address than this one, or with another agent.
    pub(super) fn avoid(&self, address: Option<SocketAddr>) {
        address.into_iter().for_each(|address| self.preference.avoid(address));
        self.route.iter().for_each(|route| route.prefer_another());
    }

    pub fn is_through_agent(&self) -> bool {
        self.route.is_some()
    }

    /// Falls back from a host with no dots to the Service of that name in `namespace`. The name that
    /// the certificate must have stays as it is.
    pub fn or_service_in(self, namespace: &str) -> Self {
        let host = &self.server.address.host;
        let is_bare = !host.contains(['.', ':']) && self.proxy.is_none();
        Self { fallback_host: is_bare.then(|| format!("{host}.{namespace}.svc")), ..self }
    }

    /// The proxy that gets each request itself, where there is no tunnel.
    pub(super) fn relaying_proxy(&self) -> Option<&ForwardProxy> {
        let relays = |proxy: &&ForwardProxy| {
            !self.server.has_tls && !matches!(proxy.protocol, ProxyProtocol::Socks5)
        };
        self.proxy.as_ref().filter(relays)
    }

    /// The `Proxy-Authorization` header that each request needs, if it needs one.
    pub fn proxy_authorization(&self) -> Option<HeaderValue> {
        self.relaying_proxy()?.authorization()
    }

    /// For a server that no setting would send through a proxy.
    pub fn without_proxy_advice(self) -> Self {
        Self { ignored_variable: None, ..self }
    }

    /// Why kubectl would refuse the certificate that the server last presented, if it would.
    pub fn certificate_flaw(&self) -> Option<Flaw> {
        self.verifier.last_flaw()
    }

    pub fn with_certificate(&self, pair: &KeyPair) -> Self {
        let chain = pair.chain().iter().map(AsRef::as_ref);
        Self {
            tls: tls::presenting(&self.tls, pair),
            tls_digest: sha256([&self.tls_digest[..]].into_iter().chain(chain)),
            ..self.clone()
        }
    }
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        self.server == other.server
            && self.tls_name == other.tls_name
            && self.proxy == other.proxy
            && self.fallback_host == other.fallback_host
            && self.tls_digest == other.tls_digest
            && self.is_through_agent() == other.is_through_agent()
    }
}

impl Server {
    pub fn parse(url: &str) -> Result<Self, Error> {
        Some(Self::parse_own(url)?).filter(|server| server.has_tls).ok_or(Error::NotHttps)
    }

    /// Also takes `http://`.
    pub fn parse_own(url: &str) -> Result<Self, Error> {
        let uri = match url {
            "" => return Err(Error::NoServer),
            url if url.contains("://") => url.parse::<Uri>(),
            bare => format!("https://{bare}").parse(),
        };
        let uri = uri.map_err(|_| Error::Url("server"))?;
        let authority = uri.authority().ok_or(Error::Url("server"))?;
        let (has_tls, default_port) = match uri.scheme_str() {
            Some("https") => (true, 443),
            Some("http") => (false, 80),
            _ => return Err(Error::NotHttps),
        };
        if authority.as_str().contains('@') {
            return Err(Error::LoginInUrl);
        }
        Ok(Self {
            address: HostPort::new(authority, default_port).ok_or(Error::Url("server"))?,
            has_tls,
            base_path: uri.path().trim_end_matches('/').into(),
            authority: authority.clone(),
        })
    }

    /// Whether both URLs name one API server, however they spell it.
    pub fn is_same(&self, other: &Self) -> bool {
        self.address == other.address && self.base_path == other.base_path
    }

    pub fn is_at(&self, authority: &Authority) -> bool {
        HostPort::new(authority, 443).as_ref() == Some(&self.address)
    }
}

impl HostPort {
    fn new(authority: &Authority, default_port: u16) -> Option<Self> {
        let host = authority.host();
        // `Authority` reports a port that is out of range as none at all.
        let port = match authority.as_str().rsplit('@').next()?.strip_prefix(host)? {
            "" | ":" => default_port,
            _ => authority.port_u16()?,
        };
        let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
        (!host.is_empty()).then_some(Self { host, port })
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl ForwardProxy {
    /// `field` is `proxy-url`, or the name of a variable.
    fn parse(field: &'static str, url: &str, trust: Trust<'_>) -> Result<Self, Error> {
        let uri: Uri = url.parse().map_err(|_| Error::Url(field))?;
        let (protocol, default_port) = match uri.scheme_str() {
            Some("http") => (ProxyProtocol::Http, 80),
            Some("https") => {
                let verifier = Verifier::new(trust, uri.host().unwrap_or_default())?;
                (ProxyProtocol::Https(tls::client_config(verifier, None)?), 443)
            }
            Some("socks5" | "socks5h") => (ProxyProtocol::Socks5, 1080),
            _ => return Err(Error::ProxyScheme(field)),
        };
        let authority = uri.authority().ok_or(Error::Url(field))?;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = authority.as_str().rsplit_once('@').map(|(login, _)| {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            (decode(user), decode(password).into())
        });
        Ok(Self {
            protocol,
            address: HostPort::new(authority, default_port).ok_or(Error::Url(field))?,
            login,
            is_own: field != PROXY_URL,
        })
    }

    /// The rules for the proxy's own address, given those for its server's.
    pub fn policy(&self, of_server: AddressPolicy) -> AddressPolicy {
        if self.is_own { AddressPolicy::OWN } else { of_server }
    }

    /// The value of the `Proxy-Authorization` header.
    pub fn authorization(&self) -> Option<HeaderValue> {
        let (user, password) = self.login()?;
        let login = STANDARD.encode(format!("{user}:{password}"));
        format!("Basic {login}").try_into().ok()
    }

    pub fn login(&self) -> Option<(&str, &str)> {
        let (user, password) = self.login.as_ref()?;
        Some((user, password.expose_secret()))
    }
}

impl PartialEq for ForwardProxy {
    fn eq(&self, other: &Self) -> bool {
        discriminant(&self.protocol) == discriminant(&other.protocol)
            && (&self.address, self.login(), self.is_own)
                == (&other.address, other.login(), other.is_own)
    }
}

/// The name for SNI and for verification. A trailing dot is dropped, since only DNS uses it.
pub(super) fn tls_name(host: &str) -> Option<ServerName<'static>> {
    host.trim_end_matches('.').to_owned().try_into().ok()
}

fn authority_digest(trust: Trust<'_>) -> Digest {
    match trust {
        Trust::Bundle(pem) => tls::bundle_digest(pem),
        Trust::System => sha256([&b"system"[..]]),
        Trust::Anything => sha256([&b"anything"[..]]),
    }
}

fn digest(parts: &Parts<'_>) -> Digest {
    let name = parts.tls_server_name.unwrap_or_default().as_bytes();
    let chain = parts.certificate.map_or(&[][..], KeyPair::chain).iter().map(AsRef::as_ref);
    sha256([&authority_digest(parts.trust)[..], name].into_iter().chain(chain))
}
