//! Writing a request's headers.

use std::collections::VecDeque;

use http::{HeaderName, HeaderValue, Method, header};

use super::{FIELD_OVERHEAD, FIRST_DYNAMIC, TABLE_SIZE, huffman};
use crate::net::request::Head;

// How a field begins: the bits that mark it, and how many of the rest hold a number.
type Prefix = (u8, u32);
const INDEXED: Prefix = (0x80, 7);
const REMEMBERED: Prefix = (0x40, 6);
const RESIZE: Prefix = (0x20, 5);
const LITERAL: Prefix = (0x00, 4);
const STRING: Prefix = (0x00, 7);
const CODED_STRING: Prefix = (0x80, 7);

/// Up to this length a string goes as it is, since the CPU is worth more than the bytes. A longer
/// one is Huffman-coded as Go would, since nginx's limit of 8 KiB applies to the coded length.
const LONGEST_PLAIN: usize = 7 << 10;

// Indices in the static table.
const AUTHORITY: usize = 1;
const METHOD_GET: usize = 2;
const PATH: usize = 4;
const SCHEME_HTTPS: usize = 7;

pub struct Encoder {
    /// The dynamic table, newest first.
    table: VecDeque<(HeaderName, HeaderValue)>,
    capacity: usize,
    has_shrunk: bool,
}

impl Encoder {
    pub fn new() -> Self {
        Self { table: VecDeque::new(), capacity: TABLE_SIZE, has_shrunk: false }
    }

    /// Shrinks the table. It never grows again, so the server need only be told its smallest size.
    pub fn shrink_to(&mut self, capacity: usize) {
        self.has_shrunk |= capacity < self.capacity;
        self.capacity = self.capacity.min(capacity);
        self.evict();
    }

    pub fn encode(&mut self, head: &Head<'_>, authority: &str, out: &mut Vec<u8>) {
        if std::mem::take(&mut self.has_shrunk) {
            integer(RESIZE, self.capacity, out);
        }
        match *head.method {
            Method::GET => integer(INDEXED, METHOD_GET, out),
            _ => pseudo(METHOD_GET, head.method.as_str(), out),
        }
        pseudo(AUTHORITY, authority, out);
        // A tunnel's CONNECT has no target, and so neither a scheme nor a path.
        if !head.target.is_empty() {
            integer(INDEXED, SCHEME_HTTPS, out);
            match head.base_path {
                "" => pseudo(PATH, head.target, out),
                base => pseudo(PATH, &[base, head.target].concat(), out),
            }
        }
        head.for_each_field(|name, value| self.field(name, value, out));
    }

    fn field(&mut self, name: &HeaderName, value: &HeaderValue, out: &mut Vec<u8>) {
        // Callers share this table, so compression could leak one's header to another. Only the
        // credential, which no caller can send, and values that are no secret go into it.
        let repeats = matches!(*name, header::AUTHORIZATION | header::USER_AGENT | header::ACCEPT);
        let prefix = if repeats && size(name, value) <= self.capacity {
            if let Some(at) = self.table.iter().position(|(n, v)| n == name && is_same(v, value)) {
                return integer(INDEXED, FIRST_DYNAMIC + at, out);
            }
            let kept = if name == header::AUTHORIZATION { value.clone() } else { detached(value) };
            self.table.push_front((name.clone(), kept));
            self.evict();
            REMEMBERED
        } else {
            LITERAL
        };
        integer(prefix, 0, out);
        string(name.as_ref(), out);
        string(value.as_bytes(), out);
    }

    fn evict(&mut self) {
        let mut used = 0;
        let fits = |(name, value): &&(_, _)| {
            used += size(name, value);
            used <= self.capacity
        };
        self.table.truncate(self.table.iter().take_while(fits).count());
    }
}

/// Compares addresses first. The table shares the credential's bytes, and across a fleet it would
/// cost many cache misses to read them.
fn is_same(kept: &HeaderValue, value: &HeaderValue) -> bool {
    std::ptr::eq(kept.as_bytes(), value.as_bytes()) || kept == value
}

/// Copies a value. A caller's is a slice, which would keep the whole buffer that it was read into.
fn detached(value: &HeaderValue) -> HeaderValue {
    HeaderValue::from_bytes(value.as_bytes()).unwrap_or_else(|_| value.clone())
}

fn size(name: &HeaderName, value: &HeaderValue) -> usize {
    name.as_str().len() + value.len() + FIELD_OVERHEAD
}

fn pseudo(name: usize, value: &str, out: &mut Vec<u8>) {
    integer(LITERAL, name, out);
    string(value.as_bytes(), out);
}

/// The bytes that a name or a value takes in a request.
pub fn size_on_wire(bytes: &[u8]) -> usize {
    match bytes.len() {
        length @ ..=LONGEST_PLAIN => length,
        length => length.min(huffman::coded_length(bytes)),
    }
}

fn string(bytes: &[u8], out: &mut Vec<u8>) {
    let size = size_on_wire(bytes);
    if size < bytes.len() {
        integer(CODED_STRING, size, out);
        huffman::encode(bytes, out);
    } else {
        integer(STRING, size, out);
        out.extend_from_slice(bytes);
    }
}

fn integer((mark, bits): Prefix, value: usize, out: &mut Vec<u8>) {
    let max = (1 << bits) - 1;
    out.push(mark | value.min(max) as u8);
    if let Some(mut rest) = value.checked_sub(max) {
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }
}
