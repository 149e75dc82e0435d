//! Connections that write prepared bytes, with no HTTP library to enforce the protocol's rules.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use lab::Client;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, sink};
use tokio::task::JoinSet;

/// The number of TLS handshakes in progress at once.
const OPENING: usize = 256;

#[derive(Clone, Copy)]
pub enum Reading {
    /// Reads the socket and discards the bytes. No WINDOW_UPDATE is sent, so an HTTP/2 stream still
    /// stalls once its window is used up.
    Discards,
    Never,
}

/// A set of open connections. Dropping it closes them.
#[derive(Default)]
pub struct Crowd(JoinSet<()>);

impl Crowd {
    /// Opens `count` connections. Each writes the pieces that `script` gives for its number.
    pub async fn of<S>(
        client: &Client,
        count: usize,
        reading: Reading,
        script: impl Fn(usize) -> S,
    ) -> Self
    where
        S: IntoIterator<Item: AsRef<[u8]> + Send, IntoIter: Send + 'static>,
    {
        let mut crowd = Self::default();
        let mut opened = stream::iter(0..count).map(|_| client.connect()).buffer_unordered(OPENING);
        for number in 0..count {
            // Skip a failed handshake, since the proxy may refuse a connection by closing it.
            if let Some(Ok(connection)) = opened.next().await {
                crowd.add(connection, reading, script(number).into_iter());
            }
        }
        crowd
    }

    pub fn add(
        &mut self,
        connection: impl AsyncRead + AsyncWrite + Send + 'static,
        reading: Reading,
        pieces: impl Iterator<Item: AsRef<[u8]> + Send> + Send + 'static,
    ) {
        let (mut reader, mut writer) = tokio::io::split(connection);
        let write = async move {
            for piece in pieces {
                if writer.write_all(piece.as_ref()).await.and(writer.flush().await).is_err() {
                    break;
                }
            }
            std::future::pending::<()>().await;
        };
        let read = async move {
            match reading {
                Reading::Discards => drop(tokio::io::copy(&mut reader, &mut sink()).await),
                Reading::Never => std::future::pending().await,
            }
        };
        self.0.spawn(async {
            tokio::select! {
                () = write => {}
                () = read => {}
            }
        });
    }
}

/// Returns a script for [`Crowd::of`] that sends one shared copy of `bytes` on every connection.
pub fn each(bytes: Vec<u8>) -> impl Fn(usize) -> [Arc<[u8]>; 1] {
    let bytes = Arc::<[u8]>::from(bytes);
    move |_| [bytes.clone()]
}
