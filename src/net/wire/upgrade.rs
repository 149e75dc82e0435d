//! Asking an HTTP/1.1 server to turn its connection into something else.

use std::io;

use http::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;

use super::Io;

/// The server gave an ordinary reply.
#[derive(Debug, thiserror::Error)]
#[error("it answered {0}")]
pub struct NotUpgraded(pub StatusCode);

/// Sends `request`, and returns the reply with the connection as its body. Any code but `consent`
/// gives an error that holds [`NotUpgraded`].
pub async fn request_upgrade(
    io: Box<dyn Io>,
    request: Request<String>,
    consent: StatusCode,
) -> io::Result<Response<Box<dyn Io>>> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(io)).await;
    let (mut sender, connection) = handshake.map_err(io::Error::other)?;
    let exchange = async {
        let mut reply = sender.send_request(request).await.map_err(io::Error::other)?;
        if reply.status() != consent {
            return Err(io::Error::other(NotUpgraded(reply.status())));
        }
        let upgraded = hyper::upgrade::on(&mut reply).await.map_err(io::Error::other)?;
        Ok(reply.map(|_| Box::new(TokioIo::new(upgraded)) as _))
    };
    let driver = async {
        // Ignore the connection's error, since the exchange gets it too.
        let _ = connection.with_upgrades().await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = exchange => outcome,
        never = driver => never,
    }
}
