//! Reads text as people save it, and quotes outside text so that it cannot steer a log or a
//! terminal.

pub mod yaml;

use std::borrow::Cow;
use std::error::Error;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use encoding_rs::UTF_8;
use jiff::Timestamp;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it is not text in UTF-8 or UTF-16")]
pub struct NotText;

/// A file that cannot be used, and why.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct BadFile {
    path: PathBuf,
    cause: Box<dyn Error + Send + Sync>,
}

impl BadFile {
    pub fn new(path: &Path, cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { path: path.into(), cause: cause.into() }
    }
}

/// Decodes UTF-8, or UTF-16 that starts with a byte-order mark. That is all that kubectl reads.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    match UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (_, _, true) => Err(NotText),
    }
}

/// Reads a file, unless it is longer than `limit` bytes.
pub fn read_file(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    read(File::open(path)?, limit)
}

/// Like [`read_file`], with an error that names the file.
pub fn read_named(path: &Path, limit: usize) -> Result<Vec<u8>, BadFile> {
    read_file(path, limit).map_err(|error| BadFile::new(path, error))
}

/// Reads a file that holds one token.
pub fn read_token(path: &Path, limit: usize) -> Result<String, BadFile> {
    let bytes = read_named(path, limit)?;
    let content = decode(&bytes).map_err(|error| BadFile::new(path, error))?;
    let token = content.trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(BadFile::new(path, "it must hold one token, and nothing else"));
    }
    Ok(token.into())
}

pub fn read(reader: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        let message = format!("it is larger than the limit of {limit} bytes");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(bytes)
}

/// Whether the character looks like a plain space or like nothing, and is neither.
pub fn is_odd_space(c: char) -> bool {
    !c.is_ascii() && (c.is_whitespace() || matches!(c, '\u{200b}' | '\u{2060}' | '\u{feff}'))
}

/// Escapes whatever could end a line or steer a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    // The first test looks at many bytes at once, and settles nearly every text.
    let is_plain = text.bytes().fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~'));
    if is_plain || !text.contains(steers) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match steers(c) {
            true => safe.extend(c.escape_default()),
            false => safe.push(c),
        }
    }
    safe.into()
}

/// `str::split_once` at an ASCII character. It is quicker on the few bytes of a name.
pub fn split_at_first(text: &str, separator: u8) -> Option<(&str, &str)> {
    let at = text.bytes().position(|byte| byte == separator)?;
    Some((text.get(..at)?, text.get(at + 1..)?))
}

/// The start of somebody else's text, short and safe enough to quote in a message.
pub fn excerpt(text: &str, limit: usize) -> String {
    let cut = &text[..text.floor_char_boundary(limit)];
    let ellipsis = if cut.len() < text.len() { "..." } else { "" };
    printable(cut).into_owned() + ellipsis
}

/// The ASCII words of `text` in lower case, joined by dashes, as in a Kubernetes name.
pub fn slug(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").to_ascii_lowercase()
}

/// When something expires, as `in 12m` or `3d ago`.
pub fn relative(at: Timestamp, now: Timestamp) -> String {
    let span = span(at, now);
    if at > now { format!("in {span}") } else { format!("{span} ago") }
}

/// The time between two instants, as `12m` or `3d`.
pub fn span(a: Timestamp, b: Timestamp) -> String {
    match a.duration_since(b).as_secs().abs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// The innermost cause, which is the one that says what happened.
pub fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    excerpt(&error.to_string(), 800)
}

/// The host name, which in a pod is the pod's name.
pub fn host_name() -> String {
    let name = std::env::var("HOSTNAME").or_else(|_| std::fs::read_to_string("/etc/hostname"));
    name.map_or_else(|_| "fleetgate".into(), |name| name.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_common_encoding_gives_the_same_text() {
        let text = "naïve: ✓\r\n";
        let le = |t: &str| t.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let be = |t: &str| t.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let marked = format!("\u{feff}{text}");
        let forms: [Vec<u8>; 4] = [text.into(), marked.as_str().into(), le(&marked), be(&marked)];
        for bytes in forms {
            assert_eq!(decode(&bytes).unwrap(), text);
        }
        assert_eq!(decode(b"\x1f\x8b\x08"), Err(NotText));
        assert_eq!(decode(b"\xff\xfea"), Err(NotText));
    }

    #[test]
    fn foreign_text_cannot_break_a_line_or_steer_a_terminal() {
        assert_eq!(printable("a\nb\x1b[2J\u{202e}é"), r"a\nb\u{1b}[2J\u{202e}é");
        assert_eq!(excerpt("ééé", 3), "é...");
    }
}
