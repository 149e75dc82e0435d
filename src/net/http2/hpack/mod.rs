//! Header compression (RFC 7541): requests out, replies in.

mod decode;
mod encode;
mod huffman;

pub use decode::{Decoder, Undecodable};
pub use encode::{Encoder, size_on_wire};
pub use huffman::coded_length as huffman_length;

use crate::net::wire::FIELD_OVERHEAD;

/// The protocol's initial size of each dynamic table. Neither side is asked for more.
const TABLE_SIZE: usize = 4096;
/// The dynamic table's indices follow the static table's.
const FIRST_DYNAMIC: usize = 62;
