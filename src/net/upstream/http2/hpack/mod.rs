//! Header compression (RFC 7541): requests out, replies in.

mod decode;
mod encode;
mod huffman;

pub use decode::{Decoder, Undecodable};
pub use encode::{Encoder, size_on_wire};
pub use huffman::coded_length as huffman_length;

/// The protocol's initial size of each dynamic table. Neither side is asked for more.
const TABLE_SIZE: usize = 4096;
/// What a field costs beyond its name and value.
const FIELD_OVERHEAD: usize = 32;
/// The dynamic table's indices follow the static table's.
const FIRST_DYNAMIC: usize = 62;
