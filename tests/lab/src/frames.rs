//! HTTP/2 frames written by hand, for what no library would send.

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const END_STREAM: u8 = 0x01;
pub const END_HEADERS: u8 = 0x04;
pub const PADDED: u8 = 0x08;

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const MAX_FRAME: usize = 16 << 10;

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Returns a client's preface and settings. They give each stream a window of `window` bytes, and
/// the connection one of 1 GiB.
pub fn opening(window: u32) -> Vec<u8> {
    let settings = [&[0, 4][..], &window.to_be_bytes()].concat();
    let credit = frame(WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes());
    [PREFACE, &frame(SETTINGS, 0, 0, &settings), &frame(SETTINGS, 1, 0, &[]), &credit].concat()
}

/// A request's header block, with no compression.
pub fn block(method: &str, path: &str, headers: &[(&str, &str)]) -> Vec<u8> {
    let pseudo =
        [(":method", method), (":scheme", "https"), (":authority", "localhost"), (":path", path)];
    let mut block = Vec::new();
    for (name, value) in pseudo.iter().chain(headers) {
        block.push(0);
        string(name, &mut block);
        string(value, &mut block);
    }
    block
}

/// Splits a header block into a HEADERS frame and any CONTINUATION frames. `flags` goes on the
/// first frame, and `last_flags` on the last.
pub fn block_frames(stream: u32, flags: u8, block: &[u8], last_flags: u8) -> Vec<u8> {
    let last = block.len().div_ceil(MAX_FRAME) - 1;
    let piece = |(index, piece)| {
        let (kind, flags) = if index == 0 { (HEADERS, flags) } else { (CONTINUATION, 0) };
        frame(kind, flags | if index == last { last_flags } else { 0 }, stream, piece)
    };
    block.chunks(MAX_FRAME).enumerate().flat_map(piece).collect()
}

/// Returns the frames of a GET with no body. `index` counts the connection's requests from zero,
/// and determines the stream id.
pub fn get(index: u32, path: &str, headers: &[(&str, &str)]) -> Vec<u8> {
    block_frames(2 * index + 1, END_STREAM, &block("GET", path, headers), END_HEADERS)
}

fn string(text: &str, out: &mut Vec<u8>) {
    out.push(text.len().min(0x7f) as u8);
    if let Some(mut rest) = text.len().checked_sub(0x7f) {
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }
    out.extend(text.bytes());
}
