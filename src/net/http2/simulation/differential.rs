//! Gives the same frames to our client and to `h2`'s, and compares what each makes of them.
//!
//! Both have sent a GET, a HEAD and a POST as streams 1, 3 and 5. The POST's body is longer than the
//! first window, so the bytes that each client sends show how it has counted its windows.

use std::task::Poll;

use bytes::Bytes;
use futures_util::FutureExt;
use h2::client::{Connection, ResponseFuture, SendRequest};
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, Method, Request, StatusCode};
use tokio::io::DuplexStream;

use super::link::Link;
use super::{MAX_HEAD, Simulation, context};
use crate::net::http2::window;
use crate::net::request::SendError;
use crate::net::wire::frame::{self, Header, Violation};

const STREAMS: [u32; 3] = [1, 3, 5];
const UPLOAD: Bytes = Bytes::from_static(&[0; 70_000]);

/// What a client has made of one stream so far.
#[derive(Debug, Default, PartialEq)]
pub struct Seen {
    pub head: Option<(StatusCode, HeaderMap)>,
    pub body: Vec<u8>,
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Whole,
    /// The request failed, and is safe to send again.
    Unprocessed,
    Lost,
    /// The client holds that the server broke the protocol.
    Malformed,
}

#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub streams: [Seen; 3],
    pub uploaded: usize,
}

struct Ours {
    simulation: Simulation,
    upload: Bytes,
    report: Report,
}

struct H2 {
    link: Link,
    connection: Option<Connection<DuplexStream>>,
    replies: [H2Reply; 3],
    _held: (SendRequest<Bytes>, SendStream<Bytes>),
    report: Report,
}

enum H2Reply {
    Awaited(ResponseFuture),
    Flowing(RecvStream),
}

/// The two clients may disagree only over a stream that one of them finds malformed, and even then
/// not over what they had both passed on. Returns our report and `h2`'s.
pub fn compare(mut bytes: &[u8]) -> [Report; 2] {
    let mut ours = Ours::start();
    let mut h2 = H2::start();
    while let Some(frame) = next_frame(&mut bytes) {
        ours.feed(frame);
        h2.feed(frame);
        for (ours, h2) in ours.report.streams.iter().zip(&h2.report.streams) {
            if ![ours.end, h2.end].contains(&Some(End::Malformed)) {
                assert_eq!(ours, h2);
            } else if ours.head.is_some() && h2.head.is_some() {
                assert_eq!(ours.head, h2.head);
                assert!(ours.body.starts_with(&h2.body) || h2.body.starts_with(&ours.body));
            }
        }
        if [&ours.report, &h2.report].iter().all(|report| report.streams[2].end.is_none()) {
            assert_eq!(ours.report.uploaded, h2.report.uploaded);
        }
    }
    [ours.report, h2.report]
}

impl Ours {
    fn start() -> Self {
        let mut this =
            Self { simulation: Simulation::start(), upload: UPLOAD, report: Report::default() };
        this.feed(&[]);
        this
    }

    fn feed(&mut self, frame: &[u8]) {
        let fed = self.simulation.feed(frame);
        let session = &mut self.simulation.session;
        let cx = context();
        if let Err(Violation(code, why)) = fed {
            session.end(code, &SendError::Malformed(why.into()));
        }
        loop {
            if !self.upload.is_empty() {
                let _ = session.poll_send(5, &mut self.upload, false, &cx);
            }
            match session.take_output() {
                Some(output) => self.report.uploaded += data_bytes(&output),
                None => break,
            }
        }
        for (id, seen) in STREAMS.into_iter().zip(&mut self.report.streams) {
            if let Poll::Ready(Ok(head)) = session.poll_head(id, &cx) {
                seen.head = Some((head.status(), head.into_parts().0.headers));
            }
            while seen.end.is_none()
                && let Poll::Ready(next) = session.poll_chunk(id, &cx)
            {
                match next {
                    Ok(Some((chunk, _))) => seen.body.extend(chunk),
                    Ok(None) => seen.end = Some(End::Whole),
                    Err(_) => seen.fail(match session.poll_head(id, &cx) {
                        Poll::Ready(Err(SendError::Unprocessed(_))) => End::Unprocessed,
                        Poll::Ready(Err(SendError::Malformed(_))) => End::Malformed,
                        _ => End::Lost,
                    }),
                }
            }
        }
    }
}

impl H2 {
    fn start() -> Self {
        let (mut link, socket) = Link::new();
        let handshake = h2::client::Builder::new()
            .enable_push(false)
            .initial_window_size(window::USUAL)
            .initial_connection_window_size(1 << 30)
            .max_frame_size(frame::MAX_RECEIVED as u32)
            .max_header_list_size(MAX_HEAD as u32)
            .handshake(socket);
        let (mut sender, connection) = handshake.now_or_never().unwrap().unwrap();
        // This skips the preface, which is no frame.
        link.read(24);
        let mut open = |method: Method| {
            let has_body = method == Method::POST;
            let request = Request::builder().method(method).uri("https://api/").body(());
            sender.send_request(request.unwrap(), !has_body).unwrap()
        };
        let (get, _) = open(Method::GET);
        let (head, _) = open(Method::HEAD);
        let (post, mut upload) = open(Method::POST);
        upload.send_data(UPLOAD, false).unwrap();
        let mut this = Self {
            link,
            connection: Some(connection),
            replies: [get, head, post].map(H2Reply::Awaited),
            _held: (sender, upload),
            report: Report::default(),
        };
        this.feed(&Header::new(frame::SETTINGS, 0, 0, 0).to_bytes());
        this
    }

    fn feed(&mut self, frame: &[u8]) {
        self.link.write(frame);
        if self.connection.as_mut().and_then(FutureExt::now_or_never).is_some() {
            self.connection = None;
        }
        self.report.uploaded += data_bytes(&self.link.read(usize::MAX));
        for (reply, seen) in self.replies.iter_mut().zip(&mut self.report.streams) {
            if seen.end.is_none()
                && let Err(error) = reply.read(seen)
            {
                let is_refused =
                    error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM);
                seen.fail(match error.is_remote() {
                    true if is_refused => End::Unprocessed,
                    true => End::Lost,
                    false => End::Malformed,
                });
            }
        }
    }
}

impl H2Reply {
    fn read(&mut self, seen: &mut Seen) -> Result<(), h2::Error> {
        if let Self::Awaited(reply) = self
            && let Some(reply) = reply.now_or_never()
        {
            let (head, body) = reply?.into_parts();
            seen.head = Some((head.status, head.headers));
            *self = Self::Flowing(body);
        }
        while let Self::Flowing(body) = self
            && let Poll::Ready(next) = body.poll_data(&mut context())
        {
            let Some(chunk) = next.transpose()? else {
                seen.end = Some(End::Whole);
                break;
            };
            let _ = body.flow_control().release_capacity(chunk.len());
            seen.body.extend(chunk);
        }
        Ok(())
    }
}

impl Seen {
    /// A request that has had an answer is never sent again.
    fn fail(&mut self, end: End) {
        let was_answered = end == End::Unprocessed && self.head.is_some();
        self.end = Some(if was_answered { End::Lost } else { end });
    }
}

/// Splits frames without [`frame::FrameReader`], which is under test.
fn next_frame<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let [a, b, c] = *bytes.first_chunk()?;
    bytes.split_off(..Header::SIZE + u32::from_be_bytes([0, a, b, c]) as usize)
}

fn data_bytes(mut frames: &[u8]) -> usize {
    let data =
        std::iter::from_fn(|| next_frame(&mut frames)).filter(|frame| frame[3] == frame::DATA);
    data.map(|frame| frame.len() - Header::SIZE).sum()
}
