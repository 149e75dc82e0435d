//! Generates load with h2load, or with Go's client. A run in which any request fails gives no result.

use std::process::Command;
use std::time::Instant;

use lab::{Client, Folder};

#[derive(Clone, Copy)]
pub struct Load {
    pub requests: usize,
    pub connections: usize,
    pub streams: usize,
    /// The cores for Go's client. With none, the caller is h2load.
    pub go_cores: Option<&'static str>,
    /// Only for h2load.
    pub http1: bool,
    /// Each request is a PUT of 2 KiB.
    pub write: bool,
    /// Requests a second at random times, only for Go's client. `None` sends as fast as possible.
    pub rate: Option<f64>,
}

pub struct Outcome {
    pub per_second: f64,
    /// The requests' latencies in microseconds, sorted.
    latencies: Vec<f64>,
}

impl Load {
    pub const fn new(requests: usize, connections: usize, streams: usize) -> Self {
        Self {
            requests,
            connections,
            streams,
            go_cores: None,
            http1: false,
            write: false,
            rate: None,
        }
    }

    pub const fn by_go(requests: usize, connections: usize, streams: usize) -> Self {
        Self { go_cores: Some("1"), ..Self::new(requests, connections, streams) }
    }

    pub async fn on(self, client: &Client, path: &str) -> Outcome {
        self.on_each(client, &[format!("{}{path}", client.url())]).await
    }

    /// Runs the load, with each connection going through `urls` in order. Panics if a request
    /// fails.
    pub async fn on_each(self, client: &Client, urls: &[String]) -> Outcome {
        self.try_on_each(client, urls)
            .await
            .unwrap_or_else(|report| panic!("{}: {report}", urls[0]))
    }

    /// Like [`Self::on_each`], but returns the caller's report as the error if a request fails.
    pub async fn try_on_each(self, client: &Client, urls: &[String]) -> Result<Outcome, String> {
        match self.go_cores {
            Some(cores) => self.run_go(client, urls, cores).await,
            None => self.run_h2load(client, urls).await,
        }
    }

    async fn run_h2load(self, client: &Client, urls: &[String]) -> Result<Outcome, String> {
        let folder = Folder::new();
        let mut command = Command::new("h2load");
        command.args([
            format!("--requests={}", self.requests),
            format!("--clients={}", self.connections),
            format!("--max-concurrent-streams={}", self.streams),
            format!("--header=authorization: Bearer {}", client.token.as_ref().unwrap()),
            format!("--input-file={}", folder.write("urls", urls.join("\n"))),
            format!("--log-file={}", folder.join("log").display()),
            "--header=accept: application/json, */*".into(),
            "--tls13-ciphers=TLS_AES_128_GCM_SHA256".into(),
            "--connection-active-timeout=80".into(),
        ]);
        command.args(self.http1.then_some("--h1"));
        if self.write {
            command.args(["--header=:method: PUT", "--data", &folder.write("body", [b'x'; 2048])]);
        }
        let began = Instant::now();
        let report = lab::run(command, "").await.ok();
        let per_second = self.requests as f64 / began.elapsed().as_secs_f64();
        let all = self.requests;
        if !report.contains(&format!(" {all} succeeded"))
            || !report.contains(&format!(" {all} 2xx"))
        {
            return Err(report);
        }

        let log = std::fs::read_to_string(folder.join("log")).unwrap();
        Ok(Outcome::new(per_second, log.lines().map(|line| line.rsplit('\t').next().unwrap())))
    }

    async fn run_go(
        self,
        client: &Client,
        urls: &[String],
        cores: &str,
    ) -> Result<Outcome, String> {
        let folder = Folder::new();
        let mut command = Command::new("taskset");
        command.args(["-c", cores]).arg(lab::repository().join("target/go/goclient"));
        command.env("TOKEN", client.token.as_ref().unwrap()).args([
            format!("-ca={}", folder.write("ca", &client.ca)),
            format!("-requests={}", self.requests),
            format!("-connections={}", self.connections),
            format!("-streams={}", self.streams),
            format!("-rate={}", self.rate.unwrap_or(0.0)),
            format!("-write={}", self.write),
        ]);
        command.args(urls);
        let began = Instant::now();
        let output = lab::run(command, "").await;
        if !output.stderr.is_empty() {
            return Err(output.stderr);
        }
        Ok(Outcome::new(self.requests as f64 / began.elapsed().as_secs_f64(), output.ok().lines()))
    }
}

impl Outcome {
    fn new<'a>(per_second: f64, latencies: impl Iterator<Item = &'a str>) -> Self {
        let mut latencies = Vec::from_iter(latencies.map(|text| text.parse::<f64>().unwrap()));
        // Skip the first eighth of the requests, which wait behind other connections' handshakes.
        latencies.drain(..latencies.len() / 8);
        latencies.sort_by(f64::total_cmp);
        Self { per_second, latencies }
    }

    pub fn percentile(&self, percent: usize) -> f64 {
        self.latencies[self.latencies.len() * percent / 100]
    }
}
