//! Reading a fleet query's lines as they come.

use std::io::{self, IsTerminal, Write};

use bytes::BytesMut;
use http_body_util::BodyExt;
use kube::client::Body;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::Resource;
use crate::cli::Fallible;
use crate::cli::connection::Client;

pub struct Lines<'a> {
    client: &'a Client,
    body: Body,
    unread: BytesMut,
    /// How much of `unread` is known to have no line break.
    searched: usize,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum QueryLine {
    Page {
        cluster: String,
        result: Value,
    },
    Failure {
        cluster: String,
        error: ReportedError,
    },
    End {
        #[serde(rename = "summary")]
        _summary: IgnoredAny,
    },
}

#[derive(Deserialize)]
pub struct ReportedError {
    pub code: u16,
    pub message: String,
    pub name: Option<String>,
    #[serde(default)]
    from: String,
}

/// One line of standard error that is rewritten, if that is a terminal, and erased at the end.
pub struct ProgressLine;

impl QueryLine {
    /// A result that is no object, or is nested too deeply to hold, fails only its own cluster.
    fn parse(bytes: &[u8]) -> Fallible<Self> {
        #[derive(Deserialize)]
        struct Sender {
            cluster: String,
        }
        match serde_json::from_slice(bytes) {
            Ok(Self::Page { result, .. }) if !result.is_object() => {}
            Ok(line) => return Ok(line),
            Err(_) => {}
        }
        let Sender { cluster } = serde_json::from_slice(bytes)
            .map_err(|_| "the proxy sent a line that cannot be read")?;
        Ok(Self::Failure { cluster, error: ReportedError::unreadable() })
    }
}

impl ReportedError {
    pub fn unreadable() -> Self {
        let message = "its answer is not a Kubernetes object, or is nested over 128 levels deep";
        Self { code: 502, message: message.into(), name: None, from: String::new() }
    }

    /// Like [`Self::cause_in`], for a request for `resource`. An API server that lacks it says only
    /// "404 page not found".
    pub fn cause_for(&self, cluster: &str, resource: &Resource) -> String {
        if self.code != 404 || self.name.is_some() || self.from != "cluster" {
            return self.cause_in(cluster);
        }
        format!("the cluster does not serve {} of {}", resource.plural, resource.api_version())
    }

    /// The message without the cluster's id and the admin listener's path, since the command gives
    /// the id once and has better advice.
    pub fn cause_in(&self, cluster: &str) -> String {
        let message = self.message.split("; see /health/").next().unwrap_or_default();
        let message = message.trim_start_matches("fleetgate: ");
        let own = format!("cluster {cluster}");
        message.trim_start_matches(&format!("{own}: ")).replace(&format!("{own} "), "the cluster ")
    }
}

impl<'a> Lines<'a> {
    pub async fn ask(client: &'a Client, target: &str, accept: &str) -> Fallible<Self> {
        let reply = client.open(&format!("/fleet/v1/query{target}"), accept).await?;
        Ok(Self { client, body: reply.into_body(), unread: BytesMut::new(), searched: 0 })
    }

    /// The next line. The last is [`QueryLine::End`]; an answer that stops without it is an error, since
    /// clusters may be missing.
    pub async fn next(&mut self) -> Fallible<QueryLine> {
        loop {
            if let Some(line) = self.take() {
                return QueryLine::parse(&line);
            }
            if !self.client.wait(self.receive()).await? {
                return Err("the answer was cut off, so nothing is shown".into());
            }
        }
    }

    /// A line that has already come.
    pub fn take(&mut self) -> Option<BytesMut> {
        let Some(at) = memchr::memchr(b'\n', &self.unread[self.searched..]) else {
            self.searched = self.unread.len();
            return None;
        };
        Some(self.unread.split_to(std::mem::take(&mut self.searched) + at + 1))
    }

    /// Waits for more of the answer. Returns false at its end.
    pub async fn receive(&mut self) -> bool {
        let Some(Ok(frame)) = self.body.frame().await else { return false };
        self.unread.extend_from_slice(&frame.into_data().unwrap_or_default());
        true
    }
}

impl ProgressLine {
    pub fn show(&self, text: &str) {
        if io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "\r\x1b[K{text}");
        }
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        self.show("");
    }
}
