//! A stand-in for a company's OIDC issuer, which a real API server can be told to trust.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use serde_json::json;

use crate::fixtures::base64url;
use crate::{Folder, Scripted, reply};

const CLIENT_ID: &str = "kubernetes";

pub struct OidcIssuer {
    server: Scripted,
    key: EcdsaKeyPair,
    folder: Folder,
}

impl OidcIssuer {
    pub async fn start() -> Self {
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        let (x, y) = key.public_key().as_ref()[1..].split_at(32);
        let public = json!({"kty": "EC", "crv": "P-256", "alg": "ES256", "x": base64url(x), "y": base64url(y)});
        // One document serves as both the discovery and the set of keys.
        let server = Scripted::start(move |request| {
            let url = format!("https://{}", request.uri().authority().unwrap());
            let document = json!({"issuer": url, "jwks_uri": url, "keys": [public]});
            async move { Ok(reply(200, document.to_string())) }
        })
        .await;
        server.accept_if(|_| true);
        Self { server, key, folder: Folder::new() }
    }

    /// The API server's flags. Users and groups get the prefix `oidc:`.
    pub fn flags(&self) -> [String; 7] {
        [
            format!("--oidc-issuer-url=https://{}", self.server.address),
            format!("--oidc-ca-file={}", self.folder.write("ca.crt", &self.server.ca.pem)),
            format!("--oidc-client-id={CLIENT_ID}"),
            "--oidc-signing-algs=ES256".into(),
            "--oidc-username-prefix=oidc:".into(),
            "--oidc-groups-claim=groups".into(),
            "--oidc-groups-prefix=oidc:".into(),
        ]
    }

    /// A script that prints an ID token for a day, as a sign-in plugin does.
    pub fn plugin(&self, user: &str, group: &str) -> String {
        let claims = json!({
            "iss": format!("https://{}", self.server.address), "aud": CLIENT_ID,
            "sub": user, "groups": [group], "exp": jiff::Timestamp::now().as_second() + 86_400,
        });
        let signed =
            [json!({"alg": "ES256"}), claims].map(|part| base64url(part.to_string())).join(".");
        let signature = self.key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
        let status = json!({"token": format!("{signed}.{}", base64url(signature))});
        let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status});
        format!("#!/bin/sh\necho '{credential}'\n")
    }
}
