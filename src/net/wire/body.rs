//! A body as it arrives over either protocol.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::Body;

use super::Http2Body;

/// A whole body is given out in chunks, since a caller's progress is seen only between two chunks,
/// and one that shows none is cut off as stalled.
const WHOLE_BODY_CHUNK: usize = 64 << 10;

/// A request's or a reply's body. Trailers are dropped: the Kubernetes API has none.
pub enum Incoming {
    Empty,
    /// A body that has been read already. It is empty once it has been taken.
    Whole(Box<Bytes>),
    Http2(Http2Body),
    Http1(hyper::body::Incoming),
}

/// A body was cut off.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the stream was cut off")]
pub struct Broken;

impl Incoming {
    /// The next chunk. It is never empty, since h2 closes a connection over too many empty frames.
    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Broken>>> {
        loop {
            let chunk = match self {
                Self::Empty => None,
                Self::Whole(body) if body.is_empty() => None,
                Self::Whole(body) => Some(Ok(body.split_to(body.len().min(WHOLE_BODY_CHUNK)))),
                Self::Http2(body) => ready!(body.poll_chunk(cx)),
                Self::Http1(body) => ready!(Pin::new(body).poll_frame(cx))
                    .map(|frame| Ok(frame.map_err(|_| Broken)?.into_data().unwrap_or_default())),
            };
            if !matches!(&chunk, Some(Ok(bytes)) if bytes.is_empty()) {
                return Poll::Ready(chunk);
            }
        }
    }

    pub async fn chunk(&mut self) -> Option<Result<Bytes, Broken>> {
        poll_fn(|cx| self.poll_chunk(cx)).await
    }

    pub fn is_end(&self) -> bool {
        match self {
            Self::Empty => true,
            Self::Whole(body) => body.is_empty(),
            Self::Http2(body) => body.is_end(),
            Self::Http1(body) => body.is_end_stream(),
        }
    }
}
