//! Signature version 4, for STS.

use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::Request;

use crate::control::renewal::minter::MintFailure;

pub const API_VERSION: &str = "2011-06-15";

/// The start of a region's name, and the domain of its partition.
const PARTITIONS: [(&str, &str); 6] = [
    ("cn-", "amazonaws.com.cn"),
    ("eusc-", "amazonaws.eu"),
    ("us-iso-", "c2s.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov"),
    ("eu-isoe-", "cloud.adc-e.uk"),
    ("us-isof-", "csp.hci.ic.gov"),
];

pub fn regional_endpoint(region: &str) -> String {
    let partition = PARTITIONS.iter().find(|(start, _)| region.starts_with(start));
    format!("https://sts.{region}.{}/", partition.map_or("amazonaws.com", |(_, domain)| domain))
}

/// An EKS token is a presigned request, which the cluster sends to STS to learn who signed it.
pub fn eks_token(
    keys: &Credentials,
    region: &str,
    cluster: &str,
    now: SystemTime,
) -> Result<String, MintFailure> {
    let url =
        format!("{}?Action=GetCallerIdentity&Version={API_VERSION}", regional_endpoint(region));
    let request = Request::get(url).header("x-k8s-aws-id", cluster).body(String::new());
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(Duration::from_mins(1));
    let request = request.ok().and_then(|request| apply(request, keys, region, settings, now));
    let url = request.ok_or("the request cannot be signed")?.uri().to_string();
    Ok(format!("k8s-aws-v1.{}", URL_SAFE_NO_PAD.encode(url)))
}

pub fn signed(
    request: http::Result<Request<String>>,
    keys: &Credentials,
    region: &str,
) -> Result<Request<String>, MintFailure> {
    let sign =
        |request| apply(request, keys, region, SigningSettings::default(), SystemTime::now());
    request.ok().and_then(sign).ok_or_else(|| "the request to STS cannot be signed".into())
}

fn apply(
    mut request: Request<String>,
    keys: &Credentials,
    region: &str,
    settings: SigningSettings,
    now: SystemTime,
) -> Option<Request<String>> {
    // The signer would panic on a key that cannot stand in a header.
    let parts = [keys.access_key_id(), keys.session_token().unwrap_or_default()];
    if !parts.iter().all(|part| part.bytes().all(|byte| byte.is_ascii_graphic())) {
        return None;
    }
    let identity = keys.clone().into();
    let params = SigningParams::builder().identity(&identity).region(region).name("sts");
    let params = params.time(now).settings(settings).build().ok()?.into();
    let headers = request
        .headers()
        .iter()
        .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    let body = SignableBody::Bytes(request.body().as_bytes());
    let signable =
        SignableRequest::new(request.method().as_str(), request.uri().to_string(), headers, body);
    let (instructions, _) = sign(signable.ok()?, &params).ok()?.into_parts();
    instructions.apply_to_request_http1x(&mut request);
    Some(request)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::Value;

    use super::*;

    fn parts(url: &str) -> (String, BTreeMap<String, String>) {
        let (base, query) = url.split_once('?').unwrap();
        (base.into(), form_urlencoded::parse(query.as_bytes()).into_owned().collect())
    }

    #[test]
    fn each_partition_has_its_own_sts() {
        for expected in [
            "https://sts.us-gov-west-1.amazonaws.com/",
            "https://sts.cn-north-1.amazonaws.com.cn/",
            "https://sts.eusc-de-east-1.amazonaws.eu/",
            "https://sts.us-iso-east-1.c2s.ic.gov/",
            "https://sts.us-isob-east-1.sc2s.sgov.gov/",
            "https://sts.eu-isoe-west-1.cloud.adc-e.uk/",
            "https://sts.us-isof-south-1.csp.hci.ic.gov/",
        ] {
            assert_eq!(regional_endpoint(expected.split('.').nth(1).unwrap()), expected);
        }
    }

    /// `make test-botocore` shows that the file is what botocore makes.
    #[test]
    fn a_token_has_the_signature_that_botocore_gives() {
        let cases: Vec<Value> =
            serde_json::from_str(include_str!("../../../../tests/botocore/presigned.json"))
                .unwrap();
        assert_eq!(cases.len(), 3);
        for case in cases {
            let text = |name: &str| case[name].as_str().unwrap();
            let session = case["sessionToken"].as_str().map(String::from);
            let keys = Credentials::new(text("keyId"), text("secret"), session, None, "test");
            let now = text("time").parse::<jiff::Timestamp>().unwrap().into();
            let token = eks_token(&keys, text("region"), text("cluster"), now).ok().unwrap();
            let url = URL_SAFE_NO_PAD.decode(token.strip_prefix("k8s-aws-v1.").unwrap()).unwrap();
            assert_eq!(parts(str::from_utf8(&url).unwrap()), parts(text("url")));
        }
    }
}
