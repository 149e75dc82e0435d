//! Stand-ins for the token services of AWS, Azure and Google. Each checks a request as its provider
//! documents it, with code that shares nothing with the proxy's.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::{digest, hmac};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::request::Parts;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

const GOOGLE_SCOPES: [&str; 2] = [
    "https://www.googleapis.com/auth/cloud-platform",
    "https://www.googleapis.com/auth/userinfo.email",
];

#[derive(Clone)]
pub struct Clouds {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The content of the pod's identity file.
    identity: String,
    lifetime: Duration,
    outage: Option<u16>,
    calls: usize,
    /// The credentials issued so far, by token or access key id.
    issued: HashMap<String, Issued>,
}

struct Issued {
    to: String,
    until: Timestamp,
}

type Fields = BTreeMap<String, String>;

impl Clouds {
    pub const POD_ROLE: &str = "arn:aws:iam::111122223333:role/pod";
    /// A role that can be assumed only with [`Self::EXTERNAL_ID`].
    pub const PARTNER_ROLE: &str = "arn:aws:iam::444455556666:role/partner";
    pub const EXTERNAL_ID: &str = "external-1";
    pub const TENANT: &str = "tenant-1";
    /// The id of an AWS access key that never expires. Its secret key, like that of every key
    /// issued here, is `secret-` followed by the id.
    pub const STATIC_KEY_ID: &str = "STATICKEY";

    pub async fn start(identity: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut state = State {
            identity: identity.into(),
            lifetime: Duration::from_hours(1),
            ..State::default()
        };
        state.issued.insert(
            Self::STATIC_KEY_ID.into(),
            Issued { to: "static".into(), until: Timestamp::MAX },
        );
        let clouds =
            Self { address: listener.local_addr().unwrap(), state: Arc::new(state.into()) };
        let serving = clouds.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let clouds = serving.clone();
                let service =
                    hyper::service::service_fn(move |request| clouds.clone().answer(request));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(socket), service),
                );
            }
        });
        clouds
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn expect_identity(&self, identity: &str) {
        self.state.lock().identity = identity.into();
    }

    pub fn issue_for(&self, lifetime: Duration) {
        self.state.lock().lifetime = lifetime;
    }

    /// Makes every call fail with this status code. `None` ends the outage.
    pub fn fail_with(&self, code: Option<u16>) {
        self.state.lock().outage = code;
    }

    pub fn revoke_all(&self) {
        self.state.lock().issued.retain(|id, _| id == Self::STATIC_KEY_ID);
    }

    pub fn calls(&self) -> usize {
        self.state.lock().calls
    }

    /// Returns the identity that a cluster called `eks_name` would see in this token, or `None` if
    /// the token is not valid.
    pub fn holder(&self, token: &str, eks_name: &str) -> Option<String> {
        let state = self.state.lock();
        let Some(encoded) = token.strip_prefix("k8s-aws-v1.") else {
            return state.holder(token);
        };
        let url = String::from_utf8(URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()?;
        let (host, query) = url.strip_prefix("https://")?.split_once("/?")?;
        let mut query = fields(query.as_bytes());
        let signature = query.remove("X-Amz-Signature")?;
        let encode = |(name, value): (&String, &String)| format!("{name}={}", escape(value));
        let canonical = format!(
            "GET\n/\n{}\nhost:{host}\nx-k8s-aws-id:{eks_name}\n\nhost;x-k8s-aws-id\n{}",
            Vec::from_iter(query.iter().map(encode)).join("&"),
            sha256(b""),
        );
        let credential = query.get("X-Amz-Credential")?;
        let is_regional = host == format!("sts.{}.amazonaws.com", credential.split('/').nth(2)?);
        let session = query.get("X-Amz-Security-Token").map(String::as_str);
        let signer =
            state.signer(credential, query.get("X-Amz-Date")?, &canonical, &signature, session);
        signer.filter(|_| is_regional && query["Action"] == "GetCallerIdentity")
    }

    async fn answer(self, request: Request<Incoming>) -> Result<Response<String>, hyper::Error> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let mut state = self.state.lock();
        state.calls += 1;
        let outcome = state.outage.map_or_else(|| state.serve(&head, &body).ok_or(400), Err);
        let reply = outcome.map(Response::new).unwrap_or_else(|code| {
            let name = if code == 429 { "Throttling" } else { "Refused" };
            // The error quotes the pod's identity token, as a careless service might, so that tests
            // can check that the proxy never shows it.
            let body = match head.uri.path() {
                "/sts" => format!(
                    "<Error><Code>{name}</Code><Message>{}</Message></Error>",
                    state.identity
                ),
                _ => json!({"error": name, "error_description": state.identity}).to_string(),
            };
            Response::builder().status(code).header("retry-after", "1").body(body).unwrap()
        });
        Ok(reply)
    }
}

impl State {
    fn serve(&mut self, head: &Parts, body: &[u8]) -> Option<String> {
        let form = fields(body);
        let identity = self.identity.clone();
        let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
        let is_form = header("content-type") == Some("application/x-www-form-urlencoded");
        let has = |wanted: &[(&str, &str)]| {
            is_form
                && wanted
                    .iter()
                    .all(|(name, value)| form.get(*name).is_some_and(|given| given == value))
        };
        let has_scopes = |text: &str| GOOGLE_SCOPES.iter().all(|scope| text.contains(scope));
        match (head.method.as_str(), head.uri.path()) {
            ("POST", "/sts")
                if has(&[("Version", "2011-06-15")]) && form.contains_key("RoleSessionName") =>
            {
                let role = form.get("RoleArn")?;
                let by_identity =
                    [("Action", "AssumeRoleWithWebIdentity"), ("WebIdentityToken", &identity)];
                let is_allowed = match role.as_str() {
                    Clouds::POD_ROLE => has(&by_identity),
                    _ => {
                        let needs_id = role == Clouds::PARTNER_ROLE;
                        has(&[("Action", "AssumeRole")])
                            && (!needs_id || has(&[("ExternalId", Clouds::EXTERNAL_ID)]))
                            && self.request_signer(head, body).is_some()
                    }
                };
                let (id, until) = is_allowed.then(|| self.issue(role))?;
                Some(format!(
                    "<Response xmlns=\"https://sts.amazonaws.com/doc/2011-06-15/\"><Result><Credentials>\
                     <AccessKeyId>{id}</AccessKeyId><SecretAccessKey>secret-{id}</SecretAccessKey>\
                     <SessionToken>\n session/{id}+=\n</SessionToken><Expiration>{until}</Expiration>\
                     </Credentials></Result></Response>"
                ))
            }
            ("GET", "/v1/credentials") if header("authorization") == Some(&identity) => {
                let (id, until) = self.issue(Clouds::POD_ROLE);
                let secret = format!("secret-{id}");
                let token = format!("session/{id}+=");
                let session = json!({"AccessKeyId": id, "SecretAccessKey": secret, "Token": token, "Expiration": until.to_string()});
                Some(session.to_string())
            }
            ("POST", "/tenant-1/oauth2/v2.0/token") => {
                let wanted = [
                    ("grant_type", "client_credentials"),
                    (
                        "client_assertion_type",
                        "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
                    ),
                    ("client_assertion", &identity),
                    ("scope", "6dae42f8-4368-4678-94ff-3960e28e3630/.default"),
                ];
                let client = form.get("client_id").filter(|_| has(&wanted))?;
                Some(self.access_token(client))
            }
            ("GET", "/computeMetadata/v1/instance/service-accounts/default/token") => {
                let is_sound =
                    header("metadata-flavor") == Some("Google") && has_scopes(head.uri.query()?);
                is_sound.then(|| self.access_token("google-pod"))
            }
            ("POST", "/v1/token") => {
                let wanted = [
                    ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
                    ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
                    ("subject_token_type", "urn:ietf:params:oauth:token-type:jwt"),
                    ("subject_token", &identity),
                    ("audience", "pool"),
                ];
                let scope = form
                    .get("scope")
                    .filter(|scope| has(&wanted) && scope.contains(GOOGLE_SCOPES[0]))?;
                Some(self.access_token(if has_scopes(scope) {
                    "google-federated"
                } else {
                    "google-narrow"
                }))
            }
            ("POST", "/v1/account:generateAccessToken") => {
                self.holder(header("authorization")?.strip_prefix("Bearer ")?)?;
                let scopes = serde_json::from_slice::<Value>(body).ok()?["scope"].to_string();
                let (token, until) = has_scopes(&scopes).then(|| self.issue("google-account"))?;
                Some(json!({"accessToken": token, "expireTime": until.to_string()}).to_string())
            }
            _ => None,
        }
    }

    fn issue(&mut self, to: &str) -> (String, Timestamp) {
        let id = format!("ISSUED{}", fastrand::u64(..));
        let until = Timestamp::now() + self.lifetime;
        self.issued.insert(id.clone(), Issued { to: to.into(), until });
        (id, until)
    }

    fn access_token(&mut self, to: &str) -> String {
        json!({"access_token": self.issue(to).0, "token_type": "Bearer", "expires_in": self.lifetime.as_secs()}).to_string()
    }

    fn holder(&self, id: &str) -> Option<String> {
        self.issued
            .get(id)
            .filter(|issued| Timestamp::now() < issued.until)
            .map(|issued| issued.to.clone())
    }

    fn request_signer(&self, head: &Parts, body: &[u8]) -> Option<String> {
        let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
        let parts = header("authorization")?.strip_prefix("AWS4-HMAC-SHA256 ")?.split(',');
        let parts =
            HashMap::<_, _>::from_iter(parts.filter_map(|part| part.trim().split_once('=')));
        let names = parts.get("SignedHeaders").filter(|names| names.contains("host"))?;
        let lines = names.split(';').map(|name| Some(format!("{name}:{}\n", header(name)?)));
        let canonical = format!(
            "POST\n/sts\n\n{}\n{names}\n{}",
            lines.collect::<Option<String>>()?,
            sha256(body)
        );
        self.signer(
            parts["Credential"],
            header("x-amz-date")?,
            &canonical,
            parts["Signature"],
            header("x-amz-security-token"),
        )
    }

    fn signer(
        &self,
        credential: &str,
        date: &str,
        canonical: &str,
        signature: &str,
        session: Option<&str>,
    ) -> Option<String> {
        let (id, scope) =
            credential.split_once('/').filter(|(_, scope)| scope.ends_with("/sts/aws4_request"))?;
        let text = format!("AWS4-HMAC-SHA256\n{date}\n{scope}\n{}", sha256(canonical.as_bytes()));
        let sign = |key: Vec<u8>, part: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().into()
        };
        let expected =
            scope.split('/').chain([&*text]).fold(format!("AWS4secret-{id}").into(), sign);
        let own_session = (id != Clouds::STATIC_KEY_ID).then(|| format!("session/{id}+="));
        self.holder(id).filter(|_| hex(&expected) == signature && session == own_session.as_deref())
    }
}

fn fields(encoded: &[u8]) -> Fields {
    form_urlencoded::parse(encoded).into_owned().collect()
}

fn escape(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
