//! Walking a protobuf message that may be cut short, which a decoder would refuse whole.

use prost::decode_length_delimiter as varint;

/// The content of the first field of each number in turn, as far as `message` has it.
pub fn nested<'a>(message: &'a [u8], numbers: &[usize]) -> Option<&'a [u8]> {
    numbers.iter().try_fold(message, |mut rest, wanted| {
        loop {
            let (number, length) = field_header(&mut rest)?;
            if number == *wanted {
                return Some(rest.get(..length).unwrap_or(rest));
            }
            rest = rest.get(length..)?;
        }
    })
}

/// Takes a field's header, and returns its number and the length of what follows.
pub fn field_header(rest: &mut &[u8]) -> Option<(usize, usize)> {
    let key = varint(&mut *rest).ok()?;
    let length = match key & 7 {
        0 => rest.iter().position(|byte| *byte < 0x80)? + 1,
        1 => 8,
        2 => varint(&mut *rest).ok()?,
        5 => 4,
        _ => return None,
    };
    Some((key >> 3, length))
}
