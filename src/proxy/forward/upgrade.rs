//! An upgraded connection: exec, attach, port-forward, or a WebSocket.

use std::io::ErrorKind;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::streams::Guard;
use crate::net::wire::Order;

/// The copy buffer, which holds one TLS record.
const BUFFER: usize = 16 << 10;

/// Copies bytes both ways after a 101. Each direction closes on its own, so that a command can go
/// on writing after its input has ended.
pub async fn run(caller: OnUpgrade, cluster: OnUpgrade, guard: Guard) {
    let open = guard.open();
    let relay = async {
        let (caller, cluster) = tokio::try_join!(caller, cluster).ok()?;
        let (from_caller, mut to_caller) = tokio::io::split(TokioIo::new(caller));
        let (from_cluster, to_cluster) = tokio::io::split(TokioIo::new(cluster));
        let up = async {
            match pour(from_caller, to_cluster, |bytes| open.count_request_bytes(bytes)).await {
                Err(Failed::Source) => Err(()),
                // A cluster that has stopped reading may still have output on its way, so keep
                // relaying that.
                Ok(()) | Err(Failed::Destination) => Ok(()),
            }
        };
        let down = async {
            match pour(from_cluster, &mut to_caller, |bytes| open.count_response_bytes(bytes)).await
            {
                // Close the caller's side cleanly, since a reset could destroy output that it has
                // not read.
                Err(Failed::Source) => to_caller.shutdown().await.map_err(drop),
                outcome => outcome.map_err(drop),
            }
        };
        tokio::try_join!(up, down).ok()
    };
    tokio::select! {
        _ = relay => {}
        () = open.interrupt.given(Order::Finish) => {}
    }
}

enum Failed {
    Source,
    Destination,
}

async fn pour(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    count: impl Fn(usize),
) -> Result<(), Failed> {
    let mut buffer = Vec::with_capacity(BUFFER);
    loop {
        match from.read_buf(&mut buffer).await {
            Ok(bytes @ 1..) => count(bytes),
            // Many clients close TCP without closing TLS first.
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(Failed::Source),
            _ => return to.shutdown().await.map_err(|_| Failed::Destination),
        }
        to.write_all(&buffer).await.map_err(|_| Failed::Destination)?;
        to.flush().await.map_err(|_| Failed::Destination)?;
        buffer.clear();
    }
}
