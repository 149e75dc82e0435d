//! AKS: the pod's federated token, exchanged at Entra ID.

use super::http::{Http, access_token, form};
use super::minter::{MintFailure, identity_file, required};
use crate::cluster::credential::Minted;
use crate::cluster::kubeconfig::AKS_SERVER_ID;
use crate::config::Azure;

pub async fn token(http: &Http, identity: &Azure) -> Result<Minted, MintFailure> {
    let assertion = identity_file(&required("AZURE_FEDERATED_TOKEN_FILE")?)?;
    let authority = required("AZURE_AUTHORITY_HOST")?;
    let url =
        format!("{}/{}/oauth2/v2.0/token", authority.trim_end_matches('/'), identity.tenant_id);
    let fields = [
        ("grant_type", "client_credentials"),
        ("client_id", &identity.client_id),
        ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
        ("client_assertion", &assertion),
        ("scope", &format!("{AKS_SERVER_ID}/.default")),
    ];
    access_token(&http.json(form(&url, &fields)).await?)
}
