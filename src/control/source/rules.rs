//! What the operator lets a Secret ask for. Every candidate passes through [`Validator::validate`].

use std::sync::Arc;

use jiff::Timestamp;
use secrecy::ExposeSecret;
use smart_default::SmartDefault;

use super::secret::Overrides;
use crate::cluster::credential::{Allowed, Credential};
use crate::cluster::kubeconfig::{CredentialRequest, Kubeconfig, Profile};
use crate::cluster::spec::{Candidate, ClusterMeta, ClusterSpec, Fault, Resolution};
use crate::config::{
    Authorization, Config, Credentials, IdentityMode, IdentityRules, Limits, Upstream,
};
use crate::model::{AgentTokens, ClusterId, Domain, SourceKind, names};
use crate::net::reverse::{TunnelRoute, TunnelRoutes};
use crate::net::tls::Trust;
use crate::net::upstream::{AddressPolicy, Endpoint, EndpointParts};

/// The default is for `check` when it has no configuration.
#[derive(SmartDefault)]
pub struct SourceRules {
    upstream: Upstream,
    limits: Limits,
    authorization: Authorization,
    identity: IdentityRules,
    credentials: Credentials,
    host_domain: Option<Domain>,
    refuses_management: bool,
    /// `None` if `agents` is off.
    #[default(Some(TunnelRoutes::new(false)))]
    pub routes: Option<Arc<TunnelRoutes>>,
}

/// The rules as they apply to one cluster at one moment.
pub struct Validator {
    pub now: Timestamp,
    policy: AddressPolicy,
    allowed: Allowed,
    allow_insecure: bool,
    follows_environment: bool,
    /// The namespace in which a server's bare name may be a Service.
    service_namespace: Option<String>,
    max_size: usize,
    impersonates_every_caller: bool,
    route: Option<Arc<TunnelRoute>>,
}

impl SourceRules {
    /// With no management cluster, no server need wait to be told apart from it.
    pub fn with_management(self, is_present: bool) -> Self {
        Self { refuses_management: self.refuses_management && is_present, ..self }
    }

    pub fn new(config: &Config) -> Self {
        Self {
            upstream: config.upstream.clone(),
            limits: config.limits.clone(),
            authorization: config.authorization.clone(),
            identity: config.identity.clone(),
            credentials: config.credentials.clone(),
            host_domain: config.host_domain(),
            refuses_management: !config.serve_management_cluster,
            routes: config.agents.as_ref().map(|it| TunnelRoutes::new(!it.peers.is_empty())),
        }
    }

    pub(super) fn allowed(&self, id: &ClusterId) -> Allowed {
        Allowed::new(&self.credentials, id)
    }

    pub(super) fn max_size(&self) -> usize {
        self.limits.max_kubeconfig_size.get()
    }

    /// Makes a cluster's spec from what `resolve` finds under these rules.
    pub(super) fn spec(
        &self,
        id: &ClusterId,
        meta: ClusterMeta,
        resolve: impl FnOnce(&Validator) -> Resolution,
    ) -> ClusterSpec {
        let modes = self.identity.for_cluster(id, &meta.labels);
        let route = meta.agent.as_ref().and(self.routes.as_ref()).map(|routes| routes.to(id));
        let validator = Validator {
            route: route.clone(),
            now: Timestamp::now(),
            policy: AddressPolicy {
                allow_loopback: self.upstream.allow_loopback || id.source() == SourceKind::File,
                allow_link_local: false,
            },
            allowed: self.allowed(id),
            allow_insecure: self.upstream.allow_insecure_tls,
            follows_environment: self.upstream.proxy_from_environment,
            service_namespace: (id.source() != SourceKind::File).then(|| id.namespace().into()),
            max_size: self.max_size(),
            impersonates_every_caller: !modes.include(IdentityMode::Credential),
        };
        let resolution = match meta.agent.as_ref().and_then(|tokens| self.agent_fault(tokens)) {
            Some(fault) => Resolution::new(None, Err(fault)),
            None => resolve(&validator),
        };
        ClusterSpec {
            origins: Vec::new(),
            id: id.clone(),
            route,
            sets: self.authorization.sets_of(&meta.labels),
            meta,
            host: self.host_domain.as_ref().map(|domain| domain.host_of(id)),
            modes,
            refuses_management: self.refuses_management,
            resolution,
            renewal: None,
            notes: Vec::new(),
        }
    }

    fn agent_fault(&self, tokens: &AgentTokens) -> Option<Fault> {
        let why = match (tokens.flaw(), &self.routes) {
            (Some(flaw), _) => flaw.to_string(),
            (None, None) => "it needs `agents` in fleetgate's configuration".into(),
            (None, Some(_)) => return None,
        };
        Some(Fault::withdrawn(why).within(names::AGENT_TOKENS))
    }
}

impl Validator {
    pub fn check_size<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8], Fault> {
        if bytes.len() > self.max_size {
            let why = format!("it is over limits.maxKubeconfigSize of {} bytes", self.max_size);
            return Err(Fault::unusable(why));
        }
        Ok(bytes)
    }

    pub fn parse(&self, bytes: &[u8]) -> Result<Kubeconfig, Fault> {
        Kubeconfig::parse(self.check_size(bytes)?).map_err(Fault::unusable)
    }

    /// Checks a profile against the rules, and makes its candidate. The caller fills in the Secret,
    /// key and reason.
    pub fn validate(&self, profile: &Profile, overrides: &Overrides) -> Result<Candidate, Fault> {
        let token = profile.token.as_ref().map(|token| token.expose_secret().as_bytes());
        for referred in
            [profile.ca.as_deref(), profile.certificate.as_deref(), token].into_iter().flatten()
        {
            self.check_size(referred).map_err(|fault| fault.within("a key that it refers to"))?;
        }
        if self.route.is_some() {
            check_for_agent(profile)?;
        }
        let pair = profile.key_pair().map_err(Fault::credential)?;
        let tls_server_name = overrides.tls_server_name.as_ref();
        let parts = EndpointParts {
            server: overrides.server.as_ref().unwrap_or(&profile.server),
            tls_server_name: tls_server_name.or(profile.tls_server_name.as_ref()).map(|n| &**n),
            proxy_url: profile.proxy_url.as_ref().map(ExposeSecret::expose_secret),
            follows_environment: self.follows_environment,
            trust: self.trust(profile)?,
            certificate: pair.as_ref(),
        };
        let endpoint = match &self.route {
            Some(route) => Endpoint::through_agent(&parts, route.clone()),
            None => Endpoint::new(&parts, self.policy),
        };
        let endpoint = endpoint.map_err(Fault::unusable)?;
        let grant = |request: &CredentialRequest| self.allowed.grant(request, profile, &endpoint);
        let (credential, mint) =
            Credential::new(profile, pair.as_ref(), grant).map_err(Fault::credential)?;
        if credential.act_as.is_some() && self.impersonates_every_caller {
            let conflict = "it sets `as`, which cannot be combined with identity.mode impersonate";
            return Err(Fault::credential(conflict));
        }
        // A minted credential goes only to the very host that the allow-list names.
        let endpoint = match self.service_namespace.as_ref().filter(|_| mint.is_none()) {
            Some(namespace) => endpoint.or_service_in(namespace),
            None => endpoint,
        };
        Ok(Candidate {
            secret: String::new(),
            key: None,
            why: "",
            endpoint: Arc::new(endpoint),
            credential,
            mint: mint.map(Arc::new),
            insecure: profile.insecure,
        })
    }

    fn trust<'a>(&self, profile: &'a Profile) -> Result<Trust<'a>, Fault> {
        match (profile.ca.as_deref(), profile.insecure) {
            (Some(_), true) => {
                Err(Fault::unusable("it has a CA and also skips TLS verification; keep the CA"))
            }
            (None, true) if self.allow_insecure => Ok(Trust::Anything),
            (None, true) => Err(Fault::unusable(
                "it skips TLS verification, which needs upstream.allowInsecureTLS; give it the \
                 cluster's CA",
            )),
            (Some(pem), false) => Ok(Trust::Bundle(pem)),
            (None, false) => Ok(Trust::System),
        }
    }
}

/// An agent may lead anywhere, so only the cluster's own CA keeps the credential from going astray.
fn check_for_agent(profile: &Profile) -> Result<(), Fault> {
    let why = match profile {
        Profile { insecure: true, .. } => "may not skip TLS verification; give it the cluster's CA",
        Profile { ca: None, .. } => "must pin a CA; give it the cluster's",
        Profile { proxy_url: Some(_), .. } => "may have no proxy-url; remove it",
        _ => return Ok(()),
    };
    Err(Fault::withdrawn(format!("a cluster behind an agent {why}")))
}
