//! A cluster that answers a connection's first request, and then floods that request's stream.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::client::Client;
use crate::frames::*;
use crate::pki::Authority;

/// The server stops flooding a connection after this many bytes.
const MOST_BYTES: usize = 256 << 20;
const STATUS_200: u8 = 0x88;

#[derive(Clone, Copy, Debug)]
pub enum Flood {
    OneByteData,
    PaddingOnly,
    LargeHeaders,
}

pub struct FloodingServer {
    client: Client,
    hang_ups: Arc<AtomicUsize>,
}

impl FloodingServer {
    pub async fn start(flood: Flood) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let ca = Authority::new();
        let address: SocketAddr = listener.local_addr().unwrap();
        let acceptor = ca.server().acceptor(&["h2"]);
        let hang_ups = Arc::<AtomicUsize>::default();
        let counter = hang_ups.clone();
        let burst = Arc::<[u8]>::from(flood.burst());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let acceptor = acceptor.clone();
                let counter = counter.clone();
                let burst = burst.clone();
                tokio::spawn(async move { serve(&acceptor, socket, &burst, &counter).await });
            }
        });
        Self { client: Client::new(address, &ca.pem).with_token("any"), hang_ups }
    }

    pub fn kubeconfig(&self) -> Value {
        self.client.kubeconfig()
    }

    /// Counts the connections that the client closed before their flood was over.
    pub fn hang_ups(&self) -> usize {
        self.hang_ups.load(Relaxed)
    }
}

impl Flood {
    fn burst(self) -> Vec<u8> {
        match self {
            Self::OneByteData => frame(DATA, 0, 1, b"x").repeat(6000),
            Self::PaddingOnly => frame(DATA, PADDED, 1, &[0]).repeat(6000),
            // Each 0x90 byte is a whole header field, as an index into HPACK's static table.
            Self::LargeHeaders => frame(HEADERS, END_HEADERS, 1, &[0x90; 200 << 10]),
        }
    }
}

async fn serve(
    acceptor: &TlsAcceptor,
    socket: TcpStream,
    burst: &[u8],
    hang_ups: &AtomicUsize,
) -> std::io::Result<()> {
    let mut stream = acceptor.accept(socket).await?;
    stream.write_all(&frame(SETTINGS, 0, 0, &[])).await?;
    stream.read_exact(&mut [0; PREFACE.len()]).await?;
    let mut header = [0; 9];
    while header[3] != HEADERS {
        stream.read_exact(&mut header).await?;
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
        stream.read_exact(&mut vec![0; length as usize]).await?;
    }
    stream.write_all(&frame(HEADERS, END_HEADERS | END_STREAM, 1, &[STATUS_200])).await?;
    for _ in 0..MOST_BYTES / burst.len() {
        if stream.write_all(burst).await.is_err() {
            hang_ups.fetch_add(1, Relaxed);
            break;
        }
    }
    Ok(())
}
