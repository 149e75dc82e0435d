//! The bound on large replies that the admin listener's clients have not read yet.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// A reply up to this size is not counted, so that no health check is ever cut off.
const SMALL_REPLY: usize = 16 << 10;

pub struct UnreadReplies {
    limit: usize,
    /// The unread replies, oldest first, each with the token that closes its connection.
    replies: Mutex<VecDeque<(Weak<String>, CancellationToken)>>,
}

struct SharedText(Arc<String>);

impl UnreadReplies {
    pub fn new(limit: usize) -> Self {
        Self { limit, replies: Mutex::default() }
    }

    /// Closes the connections of older replies until this one fits, or is the only one.
    pub fn add(&self, text: String, close: &CancellationToken) -> Bytes {
        if text.len() <= SMALL_REPLY {
            return text.into();
        }
        let size = |reply: &Weak<String>| reply.upgrade().map_or(0, |text| text.len());
        let mut replies = self.replies.lock();
        replies.retain(|(reply, _)| reply.strong_count() > 0);
        let mut held = text.len() + replies.iter().map(|(reply, _)| size(reply)).sum::<usize>();
        while held > self.limit
            && let Some((oldest, close_oldest)) = replies.pop_front()
        {
            held -= size(&oldest);
            close_oldest.cancel();
        }
        let text = Arc::new(text);
        replies.push_back((Arc::downgrade(&text), close.clone()));
        Bytes::from_owner(SharedText(text))
    }
}

impl AsRef<[u8]> for SharedText {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_unread_replies_make_way_for_a_new_one() {
        let unread = UnreadReplies::new(1 << 20);
        let add = |kib: usize| {
            let close = CancellationToken::new();
            (unread.add("x".repeat(kib << 10), &close), close)
        };
        let (_, read) = add(900);
        let replies = [add(1), add(400), add(400), add(400)];
        assert!(!read.is_cancelled());
        assert_eq!(
            replies.each_ref().map(|(_, close)| close.is_cancelled()),
            [false, true, false, false]
        );
        let (larger_than_the_limit, close) = add(2000);
        assert_eq!((larger_than_the_limit.len(), close.is_cancelled()), (2000 << 10, false));
    }
}
