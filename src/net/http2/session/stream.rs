//! One request's state within a session.

use std::collections::VecDeque;
use std::task::Waker;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{Method, Response, StatusCode};

use crate::net::http2::link_windows::LinkWindows;
use crate::net::http2::window::Window;
use crate::net::request::SendError;
use crate::net::wire::frame::take_up_to;

/// The largest piece in which a reply is held and passed on.
const CHUNK: usize = 64 << 10;

pub struct RequestStream {
    pub reply: ReplyProgress,
    /// The reply's head, until the request's task takes it.
    pub head: Option<Box<Response<()>>>,
    /// The unread body. Frames are joined into chunks, so that a flood of tiny ones costs only its
    /// bytes.
    unread: VecDeque<Vec<u8>>,
    pub window: Window,
    /// The length of the chunk that was taken last.
    lent: u32,
    /// `None` once the request has ended, or the server wants no more of it.
    pub send_window: Option<i64>,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
    pub is_waiting_to_write: bool,
}

pub enum ReplyProgress {
    Awaited {
        is_head: bool,
        is_read: bool,
    },
    /// The body is arriving. The value is what is left of its `Content-Length`.
    Flowing(Option<u64>),
    Whole,
    Failed(Box<SendError>),
}

type MalformedReply = &'static str;

impl RequestStream {
    pub fn new(method: &Method, window: Window, send_window: Option<i64>) -> Self {
        let is_head = method == Method::HEAD;
        Self {
            reply: ReplyProgress::Awaited { is_head, is_read: is_head || method == Method::GET },
            head: None,
            unread: VecDeque::new(),
            window,
            lent: 0,
            send_window,
            reader: None,
            writer: None,
            is_waiting_to_write: false,
        }
    }

    pub fn is_awaited(&self) -> bool {
        matches!(self.reply, ReplyProgress::Awaited { .. })
    }

    pub fn is_receiving(&self) -> bool {
        matches!(self.reply, ReplyProgress::Awaited { .. } | ReplyProgress::Flowing(_))
    }

    /// Whether the server still counts it as open.
    pub fn is_open(&self) -> bool {
        self.is_receiving() || self.send_window.is_some()
    }

    pub fn is_read_to_its_end(&self) -> bool {
        matches!(self.reply, ReplyProgress::Whole) && self.unread.is_empty()
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn allocated(&self) -> usize {
        self.unread.iter().map(Vec::capacity).sum()
    }

    pub fn take_chunk(&mut self) -> Option<Bytes> {
        let mut chunk = self.unread.pop_front()?;
        // Copy a chunk that is mostly empty, so that a frame that trickles in does not hold a full
        // buffer for each byte.
        if chunk.len() < chunk.capacity() / 2 {
            chunk = chunk[..].into();
        }
        self.lent = chunk.len() as u32;
        Some(chunk.into())
    }

    /// Returns any credit that is due to the server.
    pub fn release_last_chunk(&mut self, link: &LinkWindows) -> Option<u32> {
        if self.unread.is_empty() {
            // An idle watch holds no buffer.
            self.unread = VecDeque::new();
        }
        let lent = std::mem::take(&mut self.lent);
        self.release(lent as usize, link)
    }

    /// Returns any credit that is due to the server.
    pub fn release(&mut self, bytes: usize, link: &LinkWindows) -> Option<u32> {
        self.window.release(bytes);
        if self.is_receiving() { self.window.replenish(|| link.for_streams()) } else { None }
    }

    /// Drops what is unread. Only for a stream that is being ended, since its window is left wrong.
    pub fn discard_unread(&mut self) {
        let unread = std::mem::take(&mut self.unread);
        self.window.release(unread.iter().map(Vec::len).sum());
    }

    pub fn receive_headers(
        &mut self,
        headers: Result<Box<Response<()>>, MalformedReply>,
        is_last: bool,
    ) -> Result<(), MalformedReply> {
        match self.reply {
            ReplyProgress::Awaited { is_head, .. } => {
                let head = headers?;
                let status = head.status();
                if status.is_informational() {
                    if status == StatusCode::SWITCHING_PROTOCOLS || is_last {
                        return Err("its status cannot end a request");
                    }
                    return Ok(());
                }
                let is_empty = is_head || matches!(status.as_u16(), 204 | 304);
                let length = content_length(&head)?;
                self.reply = ReplyProgress::Flowing(if is_empty { Some(0) } else { length });
                self.head = Some(head);
            }
            // These are trailers. They are dropped, since the Kubernetes API has none.
            ReplyProgress::Flowing(_) if is_last => {}
            _ => return Err("it has headers after its body began"),
        }
        self.advance(0, is_last)
    }

    /// `frame` is the length of the whole frame, of which `data` may be a part.
    pub fn receive_data(
        &mut self,
        mut data: &[u8],
        frame: usize,
        is_last: bool,
    ) -> Result<(), MalformedReply> {
        self.advance(data.len(), is_last)?;
        while !data.is_empty() {
            match self.unread.back_mut().filter(|chunk| chunk.len() < chunk.capacity()) {
                Some(chunk) => {
                    let room = chunk.capacity() - chunk.len();
                    chunk.extend_from_slice(take_up_to(&mut data, room));
                }
                None => {
                    let backlog = self.unread.back().map_or(0, |last| last.len() * 2);
                    self.unread.push_back(Vec::with_capacity(frame.max(backlog).min(CHUNK)));
                }
            }
        }
        Ok(())
    }

    /// Ends the stream, and fails its reply unless that is whole already.
    pub fn close(&mut self, why: SendError) {
        if self.is_receiving() {
            self.reply = ReplyProgress::Failed(Box::new(why));
        }
        self.send_window = None;
        wake(&mut self.reader);
        wake(&mut self.writer);
    }

    fn advance(&mut self, length: usize, is_last: bool) -> Result<(), MalformedReply> {
        let ReplyProgress::Flowing(left) = &mut self.reply else {
            return Err("it has data outside its body");
        };
        if let Some(left) = left {
            let length = length as u64;
            if length > *left || (is_last && length < *left) {
                return Err("its body is not as long as it said");
            }
            *left -= length;
        }
        if is_last {
            self.reply = ReplyProgress::Whole;
        }
        wake(&mut self.reader);
        Ok(())
    }
}

pub fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}

fn content_length(head: &Response<()>) -> Result<Option<u64>, MalformedReply> {
    let mut values = head.headers().get_all(CONTENT_LENGTH).iter();
    let Some(first) = values.next() else {
        return Ok(None);
    };
    let text = first.to_str().unwrap_or_default();
    match text.parse() {
        Ok(length) if !text.starts_with('+') && values.all(|other| other == first) => {
            Ok(Some(length))
        }
        _ => Err("its length is not valid"),
    }
}
