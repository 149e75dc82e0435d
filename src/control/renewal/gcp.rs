//! GKE: an access token by exchange at Google's STS, or from a metadata server that the operator names.

use http::Request;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use serde_json::{Value, json};

use super::http::{Http, access_token, form};
use super::minter::{MintFailure, bearer, identity_file, variable};
use crate::cluster::credential::Minted;

/// The OAuth scopes. Without the second, a cluster knows the account only by a number.
const SCOPES: [&str; 2] = [
    "https://www.googleapis.com/auth/cloud-platform",
    "https://www.googleapis.com/auth/userinfo.email",
];

pub async fn token(http: &Http) -> Result<Minted, MintFailure> {
    match (variable("GOOGLE_APPLICATION_CREDENTIALS"), variable("GCE_METADATA_HOST")) {
        (Some(path), _) => by_exchange(http, &path).await,
        (None, Some(host)) => {
            let path = "computeMetadata/v1/instance/service-accounts/default/token";
            let request = Request::get(format!("http://{host}/{path}?scopes={}", SCOPES.join(",")));
            let request = request.header("metadata-flavor", "Google").body(String::new());
            access_token(&http.json(request).await?)
        }
        (None, None) => {
            Err("neither GOOGLE_APPLICATION_CREDENTIALS nor GCE_METADATA_HOST is set in \
                             fleetgate's environment, and it asks no metadata server unbidden"
                .into())
        }
    }
}

async fn by_exchange(http: &Http, path: &str) -> Result<Minted, MintFailure> {
    let account: Value = serde_json::from_str(&identity_file(path)?).unwrap_or_default();
    let field = |pointer: &str| {
        let text = account.pointer(pointer).and_then(Value::as_str);
        let text = text.filter(|_| account["type"] == "external_account");
        text.ok_or_else(|| format!("{path} is not an external_account with {}", &pointer[1..]))
    };
    let mut subject = identity_file(field("/credential_source/file")?)?;
    if let Ok(name) = field("/credential_source/format/subject_token_field_name") {
        let wrapper: Value = serde_json::from_str(&subject).unwrap_or_default();
        subject = wrapper[name].as_str().ok_or("the identity file lacks its token's field")?.into();
    }
    let impersonation = field("/service_account_impersonation_url").ok();
    let fields = [
        ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
        ("audience", field("/audience")?),
        ("scope", &if impersonation.is_some() { SCOPES[0].into() } else { SCOPES.join(" ") }),
        ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
        ("subject_token_type", field("/subject_token_type")?),
        ("subject_token", &subject),
    ];
    let federated = http.json(form(field("/token_url")?, &fields)).await?;
    let Some(url) = impersonation else { return access_token(&federated) };
    let token = federated["access_token"].as_str().unwrap_or_default();
    let request = Request::post(url)
        .header(AUTHORIZATION, format!("Bearer {token}"))
        .header(CONTENT_TYPE, "application/json");
    let answer = http.json(request.body(json!({"scope": SCOPES}).to_string())).await?;
    let expiry = answer["expireTime"].as_str().and_then(|at| at.parse().ok());
    bearer(answer["accessToken"].as_str(), expiry)
}
