//! Fingerprints, so that secrets can be compared and used as keys without being kept.

use std::io;

use aws_lc_rs::digest::{Context, SHA256};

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

/// Compares two secrets in constant time.
pub fn is_same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.iter().zip(b).fold(0, |difference, (a, b)| difference | (a ^ b)) == 0
}
