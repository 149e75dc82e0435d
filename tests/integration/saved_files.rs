//! A file as people save it gives the clean file's result, or a message that names the cause.

use lab::fixtures::base64;
use lab::{Authority, Folder, Output};

use crate::support::fleetgate;

const CONFIGURATION: &str = "apiVersion: fleetgate.dev/v1
kind: ProxyConfig
tls:
  certFile: tls.crt
  keyFile: tls.key
sources:
  file:
  - name: a
    path: clean
";

fn kubeconfig() -> String {
    format!(
        "apiVersion: v1
kind: Config
clusters:
- name: c
  cluster:
    certificate-authority-data: {}
    server: https://api.example
contexts:
- name: c
  context:
    cluster: c
    user: u
current-context: c
users:
- name: u
  user:
    token: hunter2
",
        base64(Authority::new().pem)
    )
}

fn dump(kubeconfig: &str) -> String {
    format!(
        "apiVersion: v1
items:
- apiVersion: v1
  data:
    value: {}
  kind: Secret
  metadata:
    labels:
      fleetgate.dev/cluster: \"true\"
    name: c
    namespace: team
kind: List
",
        base64(kubeconfig)
    )
}

/// Each form, with the cause that it may be refused for. An empty cause means that it must work.
fn saved_forms(clean: &str) -> Vec<(Vec<u8>, &'static str)> {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let crlf = clean.replace('\n', "\r\n");
    let mut forms: Vec<(Vec<u8>, _)> = vec![
        (crlf.clone().into(), ""),
        (format!("\u{feff}{crlf}").into(), ""),
        (utf16(&format!("\u{feff}{crlf}")), ""),
        (utf16(&crlf), "UTF-8"),
        ([b"# caf\xe9\r\n", crlf.as_bytes()].concat(), "UTF-8"),
        (format!("```yaml\n{clean}```\n").into(), "Markdown"),
        (format!("```\r\n{crlf}```").into(), "Markdown"),
        (format!("{clean}```\n").into(), "Markdown"),
        (clean.replace("  ", "\t").into(), "tab"),
        (clean.replace(' ', "\u{a0}").into(), "no-break space"),
        (clean.replace("  ", "\u{a0} ").into(), "no-break space"),
    ];
    let lines = Vec::from_iter(clean.lines());
    for (number, line) in lines.iter().enumerate() {
        for (changed, cause) in [
            (line.replacen("  ", "\t", 1), "tab"),
            (line.replacen(": ", ":\t", 1), "tab"),
            (line.replacen("  ", "\u{a0}\u{a0}", 1), "no-break space"),
            (line.replacen(": ", ":\u{a0}", 1), "no-break space"),
            (line.replacen("- ", "-\u{a0}", 1), "no-break space"),
            (format!("{line}\u{a0}"), "no-break space"),
        ] {
            if changed != *line {
                let text =
                    [&lines[..number], &[&*changed], &lines[number + 1..]].concat().join("\n");
                forms.push((text.into(), cause));
            }
        }
    }
    forms
}

/// `arguments` end with the flag that takes the file.
async fn compare(clean: &str, arguments: &[&str]) {
    let folder = Folder::new();
    folder.write("clean", kubeconfig());
    let run = async |content: &[u8]| -> Output {
        fleetgate(&[arguments, &[&folder.write("saved", content)]].concat(), "").await
    };
    let expected = run(clean.as_bytes()).await;
    assert_eq!(expected.code, Some(0), "{expected:?}");
    let mut faults = Vec::new();
    for (form, cause) in saved_forms(clean) {
        let output = run(&form).await;
        let said = format!("{}{}", output.stdout, output.stderr);
        let is_same = (output.code, &output.stdout) == (expected.code, &expected.stdout);
        let is_named = output.code != Some(0) && !cause.is_empty() && said.contains(cause);
        if !(is_same || is_named) || said.contains("hunter2") {
            faults.push(format!("{said} for {:?}", String::from_utf8_lossy(&form)));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

#[tokio::test]
async fn the_configuration() {
    compare(CONFIGURATION, &["check", "--config"]).await;
}

#[tokio::test]
async fn a_kubeconfig() {
    compare(&kubeconfig(), &["check"]).await;
}

#[tokio::test]
async fn a_kubeconfig_of_the_users_own() {
    let command =
        ["kubeconfig", "capi/a/b", "--ca-file", "ca.crt", "--context", "c", "--kubeconfig"];
    compare(&kubeconfig(), &command).await;
}

#[tokio::test]
async fn a_dump_of_objects() {
    compare(&dump(&kubeconfig()), &["check"]).await;
}
