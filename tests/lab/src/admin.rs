//! Calls the admin listener of a proxy or a publisher.

use std::error::Error;
use std::net::SocketAddr;

use http::Request;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::client::Answer;
use crate::process::Process;
use crate::wait::{eventually, until};

/// A running `fleetgate`.
pub struct Server {
    pub admin_address: SocketAddr,
    pub process: Process,
}

impl Server {
    /// Sends SIGTERM, and waits for a clean exit.
    pub async fn stop(&self) {
        self.process.terminate();
        assert!(self.process.exit().await.success());
    }

    /// Waits until the log has this text.
    pub async fn logs(&self, text: &str) {
        until(text, async || self.process.log().contains(text)).await;
    }

    pub async fn admin(&self, path: &str) -> Answer {
        self.try_admin("GET", path).await.unwrap()
    }

    pub async fn try_admin(&self, method: &str, path: &str) -> Result<Answer, Box<dyn Error>> {
        self.try_admin_at("localhost", method, path).await
    }

    pub async fn try_admin_at(
        &self,
        host: &str,
        method: &str,
        path: &str,
    ) -> Result<Answer, Box<dyn Error>> {
        let socket = TokioIo::new(TcpStream::connect(self.admin_address).await?);
        let (mut sender, io) = hyper::client::conn::http1::handshake(socket).await?;
        tokio::spawn(io);
        let request = Request::builder().method(method).uri(path).header("host", host);
        let (head, body) = sender.send_request(request.body(String::new())?).await?.into_parts();
        Ok(Answer {
            code: head.status.as_u16(),
            headers: head.headers,
            body: body.collect().await?.to_bytes(),
        })
    }

    /// Waits until the admin listener answers this path with 200.
    pub async fn answers(&self, path: &str) {
        eventually(path, async || {
            self.process.assert_running();
            let answer = self.try_admin("GET", path).await.map_err(|error| error.to_string())?;
            answer.success().map_err(|answer| answer.text())
        })
        .await;
    }

    /// Sums the series that start with `prefix`. Panics if there is none.
    pub async fn metric(&self, prefix: &str) -> f64 {
        let scrape = self.admin("/metrics").await.text();
        let series = scrape.lines().filter(|line| line.starts_with(prefix));
        let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {prefix} in:\n{scrape}"))
    }

    pub async fn metric_when(&self, prefix: &str, wanted: impl Fn(f64) -> bool) -> f64 {
        eventually(prefix, async || {
            let value = self.metric(prefix).await;
            if wanted(value) { Ok(value) } else { Err(value) }
        })
        .await
    }
}
