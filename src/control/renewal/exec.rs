//! Exec plugins, which print an `ExecCredential`.

use std::env;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use super::minter::MintFailure;
use crate::cluster::credential::{Minted, Plugin};
use crate::net::tls::KeyPair;
use crate::util::text::{self, yaml};

/// Go's zero time, which client-go takes for no expiry.
const ZERO_TIME: &str = "0001-01-01T00:00:00Z";

/// A plugin's process group. Dropping it kills the plugin and its children.
struct ProcessGroup(Child);

pub async fn run(plugin: &Plugin, max_output: usize) -> Result<Minted, MintFailure> {
    let mut command = Command::new(&plugin.exec.command);
    if !plugin.is_own {
        // Discard the plugin's standard error and clear its environment, since both may hold
        // credentials.
        command
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .stderr(Stdio::null());
    }
    command
        .args(&plugin.exec.args)
        .envs(&plugin.exec.env)
        .env("KUBERNETES_EXEC_INFO", &plugin.info);
    command.stdout(Stdio::piped()).kill_on_drop(true);
    // Only the terminal's own process group may read from it.
    if !plugin.is_interactive {
        command.stdin(Stdio::null()).process_group(0);
    }
    let mut group =
        ProcessGroup(command.spawn().map_err(|error| format!("cannot run the plugin: {error}"))?);

    let mut output = Vec::new();
    if let Some(stdout) = group.0.stdout.take() {
        let read = stdout.take(max_output as u64 + 1).read_to_end(&mut output).await;
        read.map_err(|error| format!("cannot read from the plugin: {error}"))?;
    }
    if output.len() > max_output {
        return Err("the plugin printed more than credentials.maxOutputSize".into());
    }
    let status = group.0.wait().await;
    let status = status.map_err(|error| format!("cannot wait for the plugin: {error}"))?;
    if !status.success() {
        return Err(format!("the plugin failed ({status}); run it by hand to see why").into());
    }
    parse(&output, plugin)
}

fn parse(output: &[u8], plugin: &Plugin) -> Result<Minted, MintFailure> {
    // client-go takes YAML too.
    let text = text::decode(output).unwrap_or_default();
    let answer: Value = yaml::first_document(&text).unwrap_or_default().unwrap_or_default();
    let api_version = &plugin.api_version;
    let is_labelled = answer["kind"] == "ExecCredential" && answer["apiVersion"] == *api_version;
    // The user's own plugin needs only to print a status.
    let is_accepted = is_labelled || (plugin.is_own && answer["status"].is_object());
    if !is_accepted {
        return Err(format!("the plugin printed no ExecCredential of {api_version}").into());
    }
    let field = |name: &str| answer["status"][name].as_str().filter(|text| !text.is_empty());
    let certificate = field("clientCertificateData").map(|chain| {
        KeyPair::parse(chain.as_bytes(), field("clientKeyData").unwrap_or_default().as_bytes())
    });
    let certificate =
        certificate.transpose().map_err(|error| format!("from the plugin, {error}"))?;
    let expiry = field("expirationTimestamp").filter(|time| *time != ZERO_TIME);
    let expiry = expiry.map(str::parse).transpose();
    let expiry = expiry.map_err(|_| "the plugin's expirationTimestamp is not a time")?;
    Minted::new(field("token"), certificate, expiry)
        .map_err(|why| format!("the plugin's answer is of no use: {why}").into())
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // A child has an id only until it has been waited for, so the id cannot belong to another
        // process.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}
