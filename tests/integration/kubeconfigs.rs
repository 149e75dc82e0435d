//! Whatever ordinary kubeconfig kubectl accepts, fleetgate accepts, and signs in as the same user.

use std::process::Command;

use lab::fixtures::{base64, certificate_user, kubeconfig, merged};
use lab::{Authority, Folder, ForwardProxy, Issued, Kubectl, ProxyBuilder, Scripted, run, tool};
use serde_json::{Value, json};

use crate::support::{ONLY, assert_contains, fleet, proxy};

const WHO_AM_I: &str =
    "auth whoami -o jsonpath={.status.userInfo.username}{.status.userInfo.groups}";

type Form = (&'static str, Vec<u8>);

/// Runs `question` with each form, directly and through the proxy, and expects the same answers.
async fn judge(mut builder: ProxyBuilder, forms: &[Form], question: &str) {
    for (name, bytes) in forms {
        builder.folder.write(name, bytes);
        builder = builder.path(name);
    }
    let proxy = builder.with(&json!({"upstream": {"allowInsecureTLS": true}})).start().await;
    for (name, _) in forms {
        let kubectl = Kubectl::new(&proxy.operator(&format!("file/default/{name}")));
        let direct = format!("--kubeconfig {} {question}", proxy.folder().join(name).display());
        let (direct, proxied) = tokio::join!(kubectl.run(&direct), kubectl.run(question));
        assert_eq!(direct.code, Some(0), "kubectl refuses {name}: {direct:?}");
        assert_eq!(proxied.stdout, direct.stdout, "{name}: {proxied:?}");
    }
}

/// Returns `base` as a named form, with merge patches applied to its cluster and its user.
fn variant(name: &'static str, base: &Value, cluster: &Value, user: &Value) -> Form {
    let mut config = base.clone();
    config["clusters"][0]["cluster"] = merged(config["clusters"][0]["cluster"].take(), cluster);
    config["users"][0]["user"] = merged(config["users"][0]["user"].take(), user);
    (name, config.to_string().into())
}

async fn openssl(folder: &Folder, arguments: &str) -> String {
    let mut command = Command::new(tool("openssl"));
    command
        .current_dir(folder.path())
        .env("OPENSSL_CONF", "/dev/null")
        .args(arguments.split_whitespace());
    let output = run(command, "").await;
    assert_eq!(output.code, Some(0), "{output:?}");
    output.stdout + if arguments.contains("-help") { &output.stderr } else { "" }
}

#[tokio::test]
async fn ways_of_writing_the_file() {
    let admin = fleet().await.a.admin();
    let server = admin.url();
    let ca = base64(&admin.ca);
    let token = admin.token.clone().unwrap();
    let yaml = format!(
        "apiVersion: v1\nkind: Config\nclusters:\n- name: c\n  cluster:\n    server: {server}\n    \
         certificate-authority-data: {ca}\ncontexts:\n- name: x\n  context:\n    cluster: c\n    user: u\n\
         current-context: x\nusers:\n- name: u\n  user:\n    token: {token}\n"
    );
    let lines: Vec<_> = ca.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
    let utf16 =
        |to: fn(u16) -> [u8; 2]| format!("\u{feff}{yaml}").encode_utf16().flat_map(to).collect();
    let text = [
        ("plain", yaml.clone()),
        ("crlf", yaml.replace('\n', "\r\n")),
        ("bom", format!("\u{feff}{yaml}")),
        ("no-final-newline", yaml.trim_end().into()),
        ("comments", format!("# mine\n{}", yaml.replace('\n', " # note\n\n"))),
        ("markers", format!("%YAML 1.1\n---\n{yaml}...\n")),
        ("second-document", format!("{yaml}---\nkind: Other\nusers: 3\n")),
        ("no-kind", yaml.replace("apiVersion: v1\nkind: Config\n", "")),
        (
            "quoted",
            yaml.replace(&token, &format!("'{token}'")).replace(&server, &format!("\"{server}\"")),
        ),
        ("folded-token", yaml.replace(&token, &format!(">-\n      {token}"))),
        ("wrapped-base64", yaml.replace(&ca, &format!("|\n      {}", lines.join("\n      ")))),
        (
            "unknown-keys",
            format!("{yaml}    color: blue\npreferences: {{}}\nextensions: null\nToken: other\n"),
        ),
        ("duplicate-key", format!("current-context: gone\n{yaml}")),
        (
            "null-fields",
            format!(
                "{yaml}    exec: null\n    tokenFile: null\n    as-groups: null\n    as: \"\"\n"
            ),
        ),
        (
            "anchors",
            format!(
                "shared: &t {{token: {token}}}\n{}",
                yaml.replace(&format!("token: {token}"), "<<: *t")
            ),
        ),
        (
            "unused-entries",
            format!(
                "{yaml}- name: broken\n  user: {{client-key: /none}}\n- name: empty\n  user: {{}}\n"
            ),
        ),
        (
            "odd-names",
            yaml.replace(": x\n", ": arn:aws:eks:eu:1:cluster/é@x\n").replace(": u\n", ": \"1\"\n"),
        ),
        (
            "extensions",
            yaml.replace(
                "    server:",
                "    extensions:\n    - {name: e, extension: {user: [1]}}\n    server:",
            ),
        ),
        ("json", admin.kubeconfig().to_string()),
        ("json-tabs", format!("{:#}", admin.kubeconfig()).replace("  ", "\t")),
    ];
    let mut forms = Vec::from(text.map(|(name, text)| (name, text.into_bytes())));
    forms.extend([("utf16-le", utf16(u16::to_le_bytes)), ("utf16-be", utf16(u16::to_be_bytes))]);
    judge(proxy(), &forms, WHO_AM_I).await;
}

#[tokio::test]
async fn ways_of_naming_the_server_and_the_user() {
    let cluster = &fleet().await.a;
    let admin = cluster.admin();
    let builder = proxy();
    let base = admin.kubeconfig();
    let token = admin.token.clone().unwrap();
    let port = admin.address.port();
    let issued = cluster.ca.client("by-certificate", "system:masters");
    let absolute = builder.folder.write("keys/token", format!("{token}\n"));
    for (file, content) in [("ca", &admin.ca), ("crt", &issued.certificate), ("key", &issued.key)] {
        builder.folder.write(&format!("keys/{file}"), content);
    }
    let server = |name, patch| variant(name, &base, &patch, &json!({}));
    let user = |name, patch| variant(name, &base, &json!({}), &patch);
    let ca = |pem: String| json!({"certificate-authority-data": base64(pem)});
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "false", "interactiveMode": "Never"});
    let both = base64(format!("{}{}", issued.certificate, issued.key));
    let forms = [
        server("slash", json!({"server": format!("{}/", admin.url())})),
        server("by-name", json!({"server": format!("https://LocalHost:{port}")})),
        server("server-name", json!({"tls-server-name": "localhost"})),
        server(
            "ca-file",
            json!({"certificate-authority": "keys/ca", "certificate-authority-data": null}),
        ),
        server(
            "ca-bundle",
            ca(format!("# old\n{}\nsubject=new\n{}", Authority::new().pem, admin.ca)),
        ),
        server("ca-crlf", ca(admin.ca.replace('\n', "\r\n"))),
        server(
            "insecure",
            json!({"insecure-skip-tls-verify": true, "certificate-authority-data": ""}),
        ),
        user("token-file", json!({"token": null, "tokenFile": "./keys/token"})),
        user("token-file-absolute", json!({"token": null, "tokenFile": absolute})),
        user("token-file-beats-token", json!({"token": "stale", "tokenFile": "keys/token"})),
        user("token-stands-in", json!({"tokenFile": "keys/none"})),
        user("token-beats-exec", json!({"exec": exec})),
        user("certificate-and-token", certificate_user(&issued)),
        user(
            "certificate-files",
            json!({"token": null, "client-certificate": "keys/crt", "client-key": "keys/key"}),
        ),
        user(
            "one-pem-for-both",
            json!({"token": null, "client-certificate-data": both, "client-key-data": both}),
        ),
        user(
            "as",
            json!({"as": "ann", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"a.io/b": ["c"]}}),
        ),
    ];
    judge(builder, &forms, WHO_AM_I).await;
}

#[tokio::test]
async fn client_certificates_that_go_accepts() {
    let cluster = &fleet().await.a;
    let folder = Folder::new();
    folder.write("ca.crt", &cluster.ca.pem);
    folder.write("ca.key", cluster.ca.key());
    let v1 =
        if openssl(&folder, "req -help").await.contains("-x509v1") { "-x509v1" } else { "-x509" };
    let mut forms = Vec::new();
    for (name, generate, label) in [
        ("pkcs1", "genrsa -traditional 2048", "RSA PRIVATE KEY"),
        ("rsa-over-4096", "genrsa 4608", "PRIVATE KEY"),
        ("sec1-with-parameters", "ecparam -genkey -name prime256v1", "EC PRIVATE KEY"),
        ("p521", "ecparam -genkey -noout -name secp521r1", "EC PRIVATE KEY"),
        ("ed25519", "genpkey -algorithm ed25519", "PRIVATE KEY"),
        ("mislabelled", "genrsa 2048", "RSA PRIVATE KEY"),
    ] {
        let key = openssl(&folder, generate).await;
        folder.write("key", &key);
        let sign =
            format!("req -new {v1} -key key -subj /CN={name} -CA ca.crt -CAkey ca.key -text");
        let certificate = openssl(&folder, &sign).await;
        assert_contains(&certificate, "Version: 1 ");
        let key = key
            .replace("N PRIVATE KEY", &format!("N {label}"))
            .replace("D PRIVATE KEY", &format!("D {label}"));
        assert_contains(&key, &format!("BEGIN {label}"));
        let client = cluster.anonymous().with_certificate(&Issued { certificate, key });
        forms.push((name, client.kubeconfig().to_string().into()));
    }
    judge(proxy(), &forms, WHO_AM_I).await;
}

#[tokio::test]
async fn a_servers_own_certificate_as_its_ca() {
    let folder = Folder::new();
    let self_signed = async |constraint: &str, name: &str| {
        let key = openssl(&folder, "ecparam -genkey -noout -name secp521r1").await;
        folder.write("key", &key);
        let extensions =
            format!("-addext basicConstraints=CA:{constraint} -addext subjectAltName={name}");
        let certificate =
            openssl(&folder, &format!("req -x509 -key key -subj /CN=self {extensions}")).await;
        Issued { certificate, key }
    };
    let pinning = async |serving: Issued| {
        let server = Scripted::plain().await;
        let config = kubeconfig(
            &server.client().url(),
            &serving.certificate,
            &json!({"token": Scripted::TOKEN}),
        );
        server.present(serving);
        config.to_string()
    };
    let forms = [
        ("ca-true", pinning(self_signed("TRUE", "IP:127.0.0.1").await).await.into()),
        ("ca-false", pinning(self_signed("FALSE", "IP:127.0.0.1").await).await.into()),
        ("issued-leaf", pinning(Authority::new().server()).await.into()),
    ];
    judge(proxy(), &forms, "get --raw /api").await;

    let wrong_name = pinning(self_signed("TRUE", "DNS:elsewhere").await).await;
    let expired = pinning(Authority::new().client_until("old", "servers", 2020)).await;
    for (config, cause) in
        [(wrong_name, "is for elsewhere, and not for 127.0.0.1"), (expired, "xpired")]
    {
        let proxy = proxy().file("only", &config).start().await;
        assert_contains(proxy.operator(ONLY).get("/api").await.refused(503, "Unreachable"), cause);
    }
}

#[tokio::test]
async fn basic_auth_a_path_in_the_server_and_each_kind_of_proxy() {
    let server =
        Scripted::start(async |request| Ok(lab::reply(200, request.uri().path().to_owned()))).await;
    server.present(server.ca.server_named(&["127.0.0.1", "behind.invalid"]));
    server.accept(base64("ann:pa:ss"));
    let plain = ForwardProxy::to(server.address, None).await;
    let secure = ForwardProxy::to(server.address, Some(server.ca.server())).await;
    let base = server.kubeconfig();
    let through = |name, url: String| {
        variant(
            name,
            &base,
            &json!({"server": "https://behind.invalid.:6443", "proxy-url": url}),
            &json!({}),
        )
    };
    let forms = [
        variant(
            "basic",
            &base,
            &json!({}),
            &json!({"token": null, "username": "ann", "password": "pa:ss"}),
        ),
        through("http", format!("http://user:p%40ss@{}", plain.address)),
        through("https", format!("https://user:p%40ss@{}", secure.address)),
        through("socks5", format!("socks5://user:p%40ss@{}", plain.address)),
    ];
    judge(proxy(), &forms, "get --raw /api").await;
    assert!(
        plain
            .asked_for()
            .iter()
            .chain(&secure.asked_for())
            .all(|target| target == "behind.invalid.:6443")
    );

    let prefixed = variant(
        "",
        &base,
        &json!({"server": format!("{}/k8s/c-1/", server.client().url())}),
        &json!({}),
    );
    let refused = through("", format!("http://user:wrong@{}", plain.address));
    let text = |form: Form| String::from_utf8(form.1).unwrap();
    let proxy = proxy().file("only", &text(prefixed)).file("refused", &text(refused)).start().await;
    assert_eq!(proxy.operator(ONLY).get("/api/v1").await.text(), "/k8s/c-1/api/v1");
    assert_contains(
        proxy.operator("file/default/refused").get("/api").await.refused(503, "Unreachable"),
        "407",
    );
}
