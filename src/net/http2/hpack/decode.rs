//! Reading a reply's headers.

use std::collections::VecDeque;
use std::sync::LazyLock;

use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::{FIELD_OVERHEAD, FIRST_DYNAMIC, TABLE_SIZE, huffman};

/// RFC 7541, appendix A.
const STATIC_TABLE: &str = "\
    :authority|:method=GET|:method=POST|:path=/|:path=/index.html|:scheme=http|:scheme=https|\
    :status=200|:status=204|:status=206|:status=304|:status=400|:status=404|:status=500|\
    accept-charset|accept-encoding=gzip, deflate|accept-language|accept-ranges|accept|\
    access-control-allow-origin|age|allow|authorization|cache-control|content-disposition|\
    content-encoding|content-language|content-length|content-location|content-range|content-type|\
    cookie|date|etag|expect|expires|from|host|if-match|if-modified-since|if-none-match|if-range|\
    if-unmodified-since|last-modified|link|location|max-forwards|proxy-authenticate|\
    proxy-authorization|range|referer|refresh|retry-after|server|set-cookie|\
    strict-transport-security|transfer-encoding|user-agent|vary|via|www-authenticate";
/// The fields of a usual reply from an API server, plus the one that the proxy adds.
const USUAL_FIELDS: usize = 8;
const USUAL_STRING: usize = 128;

static STATIC: LazyLock<Vec<Field>> = LazyLock::new(|| {
    let field = |entry: &str| {
        let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
        Field::new(FieldName::new(name.as_bytes()), value.as_bytes())
    };
    STATIC_TABLE.split('|').map(field).collect()
});

pub struct Decoder {
    /// The dynamic table, newest first.
    table: VecDeque<Field>,
    used: usize,
    capacity: usize,
}

/// The table is out of step with the server's, so the connection is of no more use.
#[derive(Debug, PartialEq, Eq)]
pub struct Undecodable;

/// A decoded field. An invalid one still takes its place in the table, and fails only the replies
/// that use it.
#[derive(Clone)]
struct Field {
    name: FieldName,
    value: Option<HeaderValue>,
    size: usize,
}

#[derive(Clone)]
enum FieldName {
    Status,
    Header(HeaderName),
    Invalid { length: usize },
}

struct DecodedFields {
    reply: Box<Response<()>>,
    has_status: bool,
    room: usize,
    fault: Option<&'static str>,
}

impl Decoder {
    pub fn new() -> Self {
        Self { table: VecDeque::new(), used: 0, capacity: TABLE_SIZE }
    }

    /// Decodes a reply's headers. The inner error fails only that reply, as when it is over `limit`
    /// bytes.
    pub fn decode(
        &mut self,
        mut block: &[u8],
        limit: usize,
    ) -> Result<Result<Box<Response<()>>, &'static str>, Undecodable> {
        let mut reply = Box::new(Response::new(()));
        *reply.headers_mut() = HeaderMap::with_capacity(USUAL_FIELDS);
        let mut fields = DecodedFields { reply, has_status: false, room: limit, fault: None };
        let scratch = &mut Vec::with_capacity(USUAL_STRING);
        while let Some(first) = block.first() {
            match first {
                0x80.. => fields.add(self.get(integer(&mut block, 7)?)?.clone()),
                0x40.. => {
                    let field = self.literal(&mut block, 6, scratch)?;
                    self.used += field.size;
                    fields.add(field.clone());
                    self.table.push_front(field);
                }
                0x20.. => match integer(&mut block, 5)? {
                    capacity @ ..=TABLE_SIZE => self.capacity = capacity,
                    _ => return Err(Undecodable),
                },
                _ => fields.add(self.literal(&mut block, 4, scratch)?),
            }
            while self.used > self.capacity {
                self.used -= self.table.pop_back().ok_or(Undecodable)?.size;
            }
        }
        Ok(fields.into_reply())
    }

    fn get(&self, index: usize) -> Result<&Field, Undecodable> {
        match index {
            0 => None,
            1..FIRST_DYNAMIC => STATIC.get(index - 1),
            _ => self.table.get(index - FIRST_DYNAMIC),
        }
        .ok_or(Undecodable)
    }

    fn literal(
        &self,
        block: &mut &[u8],
        bits: u32,
        scratch: &mut Vec<u8>,
    ) -> Result<Field, Undecodable> {
        let name = match integer(block, bits)? {
            0 => FieldName::new(string(block, scratch)?),
            index => self.get(index)?.name.clone(),
        };
        Ok(Field::new(name, string(block, scratch)?))
    }
}

impl FieldName {
    fn new(name: &[u8]) -> Self {
        match HeaderName::from_lowercase(name) {
            Ok(name) => Self::Header(name),
            Err(_) if name == b":status" => Self::Status,
            Err(_) => Self::Invalid { length: name.len() },
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Status => ":status".len(),
            Self::Header(name) => name.as_str().len(),
            Self::Invalid { length } => *length,
        }
    }
}

impl Field {
    fn new(name: FieldName, value: &[u8]) -> Self {
        let size = name.len() + value.len() + FIELD_OVERHEAD;
        Self { name, value: HeaderValue::from_bytes(value).ok(), size }
    }
}

impl DecodedFields {
    fn add(&mut self, field: Field) {
        self.fault = self.fault.or_else(|| self.try_add(field).err());
    }

    fn try_add(&mut self, field: Field) -> Result<(), &'static str> {
        const TOO_LARGE: &str = "its headers are over upstream.maxReplyHeaderSize";
        self.room = self.room.checked_sub(field.size).ok_or(TOO_LARGE)?;
        let value = field.value.ok_or("a header's value is not valid")?;
        match (field.name, self.has_status) {
            (FieldName::Status, false) => {
                let status = StatusCode::from_bytes(value.as_bytes());
                *self.reply.status_mut() = status.map_err(|_| "its status is not valid")?;
                self.has_status = true;
            }
            (FieldName::Header(name), true) => {
                self.reply.headers_mut().try_append(name, value).map_err(|_| TOO_LARGE)?;
            }
            _ => return Err("a header's name is not valid, or is out of place"),
        }
        Ok(())
    }

    fn into_reply(self) -> Result<Box<Response<()>>, &'static str> {
        self.fault.or((!self.has_status).then_some("it has no status")).map_or(Ok(self.reply), Err)
    }
}

fn string<'a, 'b: 'a>(
    block: &mut &'b [u8],
    scratch: &'a mut Vec<u8>,
) -> Result<&'a [u8], Undecodable> {
    let is_coded = block.first().is_some_and(|first| first & 0x80 != 0);
    let length = integer(block, 7)?;
    let bytes = block.split_off(..length).ok_or(Undecodable)?;
    if is_coded { huffman::decode(bytes, scratch).ok_or(Undecodable) } else { Ok(bytes) }
}

/// Reads a number that starts in the low `bits` of the first byte, and has at most four more bytes.
fn integer(block: &mut &[u8], bits: u32) -> Result<usize, Undecodable> {
    let mut next = || block.split_off_first().map(|byte| usize::from(*byte)).ok_or(Undecodable);
    let max = (1 << bits) - 1;
    let mut value = next()? & max;
    if value < max {
        return Ok(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Undecodable)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(decoder: &mut Decoder, hex: &str) -> Result<String, String> {
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let block: Vec<_> = (0..hex.len()).step_by(2).map(byte).collect();
        let reply = decoder.decode(&block, 1024).map_err(|error| format!("{error:?}"))??;
        Ok(format!("{} {:?}", reply.status().as_u16(), reply.headers()))
    }

    /// Appendix C.6, after a size update that gives the table its 256 bytes.
    #[test]
    fn the_replies_of_the_rfc_decode_through_their_evictions() {
        let mut decoder = Decoder::new();
        let first = "3fe101488264025885aec3771a4b6196d07abe941054d444a8200595040b8166e082a62d1bff\
                     6e919d29ad171863c78f0b97c8e9ae82ae43d3";
        let headers = r#"{"cache-control": "private", "date": "Mon, 21 Oct 2013 20:13:21 GMT", "location": "https://www.example.com"}"#;
        assert_eq!(decode(&mut decoder, first), Ok(format!("302 {headers}")));
        assert_eq!(decode(&mut decoder, "4883640effc1c0bf"), Ok(format!("307 {headers}")));
        assert_eq!((STATIC.len(), decoder.table.len(), decoder.used), (61, 4, 222));
    }

    #[test]
    fn a_bad_field_fails_its_reply_and_a_bad_block_the_connection() {
        let repeated = format!("8840016164{}{}", "62".repeat(100), "be".repeat(10));
        for (block, cause) in [
            ("", "no status"),
            ("8888", "out of place"),
            ("8882", "name is not valid"),
            ("880001410161", "name is not valid"),
            ("88000161010a", "value is not valid"),
            (&repeated, "maxReplyHeaderSize"),
            ("80", "Undecodable"),
            ("be", "Undecodable"),
            ("3fe21f", "Undecodable"),
            ("ffffffffff01", "Undecodable"),
            ("880005", "Undecodable"),
        ] {
            let error = decode(&mut Decoder::new(), block).unwrap_err();
            assert!(error.contains(cause), "{block}: {error}");
        }
    }
}
