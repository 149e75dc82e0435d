//! Fingerprints, so that secrets can be compared and used as keys without being kept.

use std::io;

use aws_lc_rs::digest::{Context, SHA256};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretSlice};

pub type Digest = [u8; 32];

/// Hashes a sequence. Each part's length goes in too, so no two sequences run together.
pub fn sha256<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Digest {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&part.len().to_le_bytes());
        context.update(part);
    }
    let mut digest = Digest::default();
    digest.copy_from_slice(context.finish().as_ref());
    digest
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `BYTES` random bytes that are fit for a secret, in hex.
pub fn random_hex<const BYTES: usize>() -> io::Result<String> {
    let mut bytes = [0; BYTES];
    let filled = aws_lc_rs::rand::fill(&mut bytes);
    filled.map_err(|_| io::Error::other("this system gives no random numbers"))?;
    Ok(hex(&bytes))
}

/// A digest that remembers its last input. A connection sends the same token with every request,
/// and comparing it costs a fraction of hashing it.
#[derive(Default)]
pub struct Memo(Mutex<Option<(SecretSlice<u8>, Digest)>>);

impl Memo {
    /// A longer input is not kept, since each connection has a memo.
    const LONGEST: usize = 4 << 10;

    pub fn sha256(&self, bytes: &[u8]) -> Digest {
        if bytes.len() > Self::LONGEST {
            return sha256([bytes]);
        }
        let mut last = self.0.lock();
        match &*last {
            Some((seen, digest)) if is_same(seen.expose_secret(), bytes) => *digest,
            _ => last.insert((bytes.to_vec().into(), sha256([bytes]))).1,
        }
    }
}

/// Compares in constant time, since a load balancer may put several callers on one connection.
fn is_same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.iter().zip(b).fold(0, |difference, (a, b)| difference | (a ^ b)) == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memo_gives_each_input_its_own_digest() {
        let memo = Memo::default();
        for input in ["token", "token", "tokem", "toke", "", "token"].map(str::as_bytes) {
            assert_eq!(memo.sha256(input), sha256([input]));
        }
    }
}
