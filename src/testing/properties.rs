//! What must hold of each parser of outside input, whatever the input. The seeded tests below and
//! the targets in `fuzz/` both call these.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a broken property is a panic")]

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use http::{HeaderMap, Method, Request, Uri};
use percent_encoding::percent_decode_str;

use crate::config::Sources;
use crate::control::source::{Manifests, SourceRules};
use crate::model::Verb;
use crate::net::http2::simulation;
use crate::proxy::access::ApiRequest;
use crate::proxy::access::ApiTarget;
use crate::proxy::service::{ClusterName, Route};

/// Stands for a credential. It has no base64 or host-name form, so it can never pass for a server.
const MARK: &str = "^MARK^";

/// As the content of a Secret, `bytes` gets a verdict that is printable and does not quote it.
pub fn kubeconfig(bytes: &[u8]) {
    let secret = serde_json::json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "c", "labels": {"fleetgate.dev/cluster": "true"}},
        "data": {"value": STANDARD.encode(bytes)},
    });
    let mut manifests = Manifests::default();
    manifests.add(Path::new("-"), secret.to_string().into()).unwrap();
    let [spec] = &manifests.specs(&Sources::all(), &SourceRules::default())[..] else {
        panic!("one Secret is one cluster");
    };
    let status = spec.status(0, jiff::Timestamp::now());
    let reasons = status.keys.iter().map(|key| &key.reason);
    for text in reasons.chain([&status.message]) {
        assert!(!text.contains(MARK) && !text.contains(char::is_control), "{text}");
    }
    assert_eq!(status.server.is_some(), status.message.is_empty());
    assert!(status.server.as_ref().is_none_or(|server| server.starts_with("https://")));
}

/// Whatever expiry is claimed, by `text` as a token or as either kind's payload, can be shown and
/// compared.
pub fn token_expiry(text: &str) {
    let payload = URL_SAFE_NO_PAD.encode(text);
    let tokens = [text.into(), format!("e30.{payload}.c2ln"), format!("k8s-aws-v1.{payload}")];
    for expiry in tokens.iter().filter_map(|token| crate::cluster::credential::token_expiry(token))
    {
        assert_eq!(expiry.to_string().parse().ok(), Some(expiry));
        let _ = expiry.duration_since(jiff::Timestamp::now());
    }
}

/// An accepted path is forwarded byte for byte, and asks for the resource that a server which
/// decodes it whole and splits it afterwards, as Go does, would serve.
pub fn path(target: &[u8]) {
    let Ok(uri) = Uri::try_from([b"/clusters/capi/a/b", target].concat()) else {
        return;
    };
    let mut request = Request::get(&uri).body(()).unwrap();
    let Ok(Route::Cluster { name: ClusterName::Id(cluster), prefix }) =
        Route::of(&mut request, None, &mut None)
    else {
        return;
    };
    let ApiTarget { whole: target, path, query } = ApiTarget::after(request.uri(), prefix);
    let forwarded = [target, &target[1..]].map(|rest| format!("/clusters/{cluster}{rest}"));
    assert!(forwarded.contains(&uri.to_string()), "{uri} became {target}");
    let Ok(request) = ApiRequest::parse(&Method::GET, path, query, &HeaderMap::new()) else {
        return;
    };

    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let parts: Vec<_> = decoded.trim_matches('/').split('/').collect();
    assert!(!parts.contains(&"..") && !parts.contains(&"."), "{target}");
    let (group, parts) = match &parts[..] {
        ["api", _, rest @ ..] if !rest.is_empty() => (String::new(), rest),
        ["apis", group, _, rest @ ..] if !rest.is_empty() => (format!(".{group}"), rest),
        _ => return assert_eq!(request.resource, "nonresource", "{target}"),
    };
    let parts = match parts {
        ["watch" | "proxy", rest @ ..] => rest,
        all => all,
    };
    // A namespace's grant may cover the request only if the server reads that very namespace.
    for namespace in request.needs(true).filter_map(|right| right.namespace) {
        assert_eq!(parts[..2], ["namespaces", namespace], "{target}");
    }
    let parts = match parts {
        ["namespaces", _, inner, ..] if !matches!(*inner, "status" | "finalize") => &parts[2..],
        all => all,
    };
    let subresource = parts.get(2).filter(|_| request.verb != Verb::Proxy);
    let subresource = subresource.map(|name| format!("/{name}")).unwrap_or_default();
    assert_eq!(request.resource, format!("{}{group}{subresource}", parts[0]), "{target}");
    assert!(request.needs(true).count() > 1, "{target}");
}

/// Whatever a server sends over HTTP/2 means what it means to `h2`'s client, however the network
/// cuts it up.
pub fn http2(bytes: &[u8]) {
    simulation::differential::compare(bytes);
    let whole = simulation::outcomes(bytes, usize::MAX);
    for piece in [7, 1] {
        assert_eq!(simulation::outcomes(bytes, piece), whole);
    }
}

/// Whatever requests, cancellations and settings `script` chooses, our HTTP/2 client keeps to the
/// protocol as `h2`'s server reads it, and within its windows and memory.
pub fn http2_conversation(script: &[u8]) {
    simulation::conversation::run(script);
}

#[cfg(test)]
mod tests {
    use lab::fixtures::{base64url, jwt};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;
    use crate::testing::seeded;

    const KUBECONFIG: &str = include_str!("../../fuzz/seeds/kubeconfig/token.yaml");
    const SYNTAX: &[&str] =
        &[": ", "- ", "\n", "  ", "&a ", "*a", "<<: ", "!!binary ", "[", "{", "\"", "|", "null"];
    const CONTROLS: &[&str] = &["---\n", "\u{feff}", "\x1b"];
    const KEYS: &[&str] = &["exec: ", "tokenFile: ", "as: ", "proxy-url: "];
    const YAML: &[&[&str]] = &[&[MARK], SYNTAX, CONTROLS, KEYS];

    const NAMES: &[&str] = &["v1", "v1", "apps", "namespaces", "namespaces", "pods", "a"];
    const ACTIONS: &[&str] = &["watch", "proxy", "status", "exec"];
    const TRICKS: &[&str] = &["", "..", "%2e", "a%2Fb", "%70ods", "%", "%ff", "?watch=1"];
    const SEGMENTS: &[&[&str]] = &[NAMES, ACTIONS, TRICKS];

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_mangled_kubeconfig_is_never_quoted(edits in vec((any::<Index>(), 0..12usize, select(YAML.concat())), 0..4)) {
            let mut bytes = KUBECONFIG.as_bytes().to_vec();
            for (at, removed, inserted) in edits {
                let at = at.index(bytes.len());
                bytes.splice(at..bytes.len().min(at + removed), inserted.bytes());
            }
            kubeconfig(&bytes);
        }

        #[test]
        fn a_jwt_expires_when_it_says_if_that_is_a_date(seconds in prop_oneof![any::<i64>(), 0..5_000_000_000i64]) {
            let token = jwt("s", seconds);
            token_expiry(&token);
            prop_assert_eq!(crate::cluster::credential::token_expiry(&token), jiff::Timestamp::from_second(seconds).ok());
        }

        #[test]
        fn an_eks_token_lasts_fifteen_minutes(signed in 0..5_000_000_000i64, claimed in 0..1000u32) {
            let date = jiff::Timestamp::from_second(signed).unwrap().strftime("%Y%m%dT%H%M%SZ");
            let url = format!("https://sts.example/?X-Amz-Expires={claimed}&X-Amz-Date={date}");
            let expiry = crate::cluster::credential::token_expiry(&format!("k8s-aws-v1.{}", base64url(url)));
            prop_assert_eq!(expiry.map(|at| at.as_second()), Some(signed + 900));
        }

        #[test]
        fn any_token_has_a_sound_expiry_or_none(prefix in select(&["k8s-aws-v1.", "e30."]), claims in ".*", rest in ".{0,3}") {
            token_expiry(&format!("{prefix}{}{rest}", base64url(claims)));
        }

        #[test]
        fn mangled_frames_have_one_meaning(edits in vec((any::<Index>(), any::<u8>()), 0..4)) {
            let mut bytes = include_bytes!("../../fuzz/seeds/http2/replies").to_vec();
            edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            http2(&bytes);
        }

        #[test]
        fn any_conversation_with_h2_is_sound(script in vec(any::<u8>(), 0..200)) {
            http2_conversation(&script);
        }

        #[test]
        fn a_path_is_read_as_go_reads_it(root in select(&["/api", "/apis", "/openapi", ""]), rest in vec(select(SEGMENTS.concat()), 0..9)) {
            path(format!("{root}/{}", rest.join("/")).as_bytes());
        }
    }
}
