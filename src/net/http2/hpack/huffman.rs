//! HPACK's Huffman code.

/// RFC 7541, appendix B. The code is canonical, so each length and its symbols in order define it.
const CODE: [(u32, &[u8]); 21] = [
    (5, b"012aceiost"),
    (6, b" %-./3456789=A_bdfghlmnpru"),
    (7, b":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz"),
    (8, b"&*,;XZ"),
    (10, b"!\"()?"),
    (11, b"'+|"),
    (12, b"#>"),
    (13, b"\x00$@[]~"),
    (14, b"^}"),
    (15, b"<`{"),
    (19, b"\\\xc3\xd0"),
    (20, b"\x80\x82\x83\xa2\xb8\xc2\xe0\xe2"),
    (21, b"\x99\xa1\xa7\xac\xb0\xb1\xb3\xd1\xd8\xd9\xe3\xe5\xe6"),
    (
        22,
        b"\x81\x84\x85\x86\x88\x92\x9a\x9c\xa0\xa3\xa4\xa9\xaa\xad\xb2\xb5\xb9\xba\xbb\xbd\xbe\xc4\
          \xc6\xe4\xe8\xe9",
    ),
    (
        23,
        b"\x01\x87\x89\x8a\x8b\x8c\x8d\x8f\x93\x95\x96\x97\x98\x9b\x9d\x9e\xa5\xa6\xa8\xae\xaf\xb4\
          \xb6\xb7\xbc\xbf\xc5\xe7\xef",
    ),
    (24, b"\x09\x8e\x90\x91\x94\x9f\xab\xce\xd7\xe1\xec\xed"),
    (25, b"\xc7\xcf\xea\xeb"),
    (26, b"\xc0\xc1\xc8\xc9\xca\xcd\xd2\xd5\xda\xdb\xee\xf0\xf2\xf3\xff"),
    (27, b"\xcb\xcc\xd3\xd4\xd6\xdd\xde\xdf\xf1\xf4\xf5\xf6\xf7\xf8\xfa\xfb\xfc\xfd\xfe"),
    (
        28,
        b"\x02\x03\x04\x05\x06\x07\x08\x0b\x0c\x0e\x0f\x10\x11\x12\x13\x14\x15\x17\x18\x19\x1a\x1b\
          \x1c\x1d\x1e\x1f\x7f\xdc\xf9",
    ),
    (30, b"\x0a\x0d\x16"),
];

/// The symbol and length for each first byte. The length is zero unless that byte holds a whole code.
static SHORT: [(u8, u8); 256] = {
    let mut table = [(0, 0); 256];
    let mut byte = 0;
    while byte < table.len() {
        if let Some((symbol, length @ ..=8)) = search((byte as u32) << 24) {
            table[byte] = (symbol, length as u8);
        }
        byte += 1;
    }
    table
};

/// Each symbol's code, and that code's length.
const BY_SYMBOL: [(u32, u32); 256] = {
    let mut table = [(0, 0); 256];
    // The next code, at the top of the word.
    let mut next = 0u32;
    let mut group = 0;
    while group < CODE.len() {
        let (length, symbols) = CODE[group];
        let mut index = 0;
        while index < symbols.len() {
            table[symbols[index] as usize] = (next >> (32 - length), length);
            next += 1 << (32 - length);
            index += 1;
        }
        group += 1;
    }
    table
};

pub fn coded_length(plain: &[u8]) -> usize {
    let bits = plain.iter().map(|symbol| BY_SYMBOL[usize::from(*symbol)].1 as usize);
    bits.sum::<usize>().div_ceil(8)
}

pub fn encode(plain: &[u8], out: &mut Vec<u8>) {
    // The unwritten bits, at the bottom of `bits`.
    let mut bits = 0u64;
    let mut count = 0;
    for symbol in plain {
        let (code, length) = BY_SYMBOL[usize::from(*symbol)];
        bits = bits << length | u64::from(code);
        count += length;
        while count >= 8 {
            count -= 8;
            out.push((bits >> count) as u8);
        }
    }
    if count > 0 {
        out.push((bits << (8 - count)) as u8 | 0xff >> count);
    }
}

/// Decodes into `plain`, and returns the part that it has filled. `None` means that `coded` holds the
/// end-of-string symbol, or is wrongly padded.
pub fn decode<'a>(mut coded: &[u8], plain: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    // No code is shorter than five bits.
    plain.resize(plain.len().max(coded.len() * 8 / 5 + 1), 0);
    // The unread bits, at the top of `bits`.
    let (mut bits, mut count) = (0u64, 0u32);
    let mut slots = plain.iter_mut();
    loop {
        if let Some((word, rest)) = coded.split_first_chunk().filter(|_| count <= 32) {
            bits |= u64::from(u32::from_be_bytes(*word)) << (32 - count);
            (count, coded) = (count + 32, rest);
        }
        while let Some((byte, rest)) = coded.split_first().filter(|_| count < 32) {
            bits |= u64::from(*byte) << (56 - count);
            (count, coded) = (count + 8, rest);
        }
        // Short codes are nearly all, and need no check of what is left.
        while count >= 8
            && let (symbol, length @ 1..) = SHORT[(bits >> 56) as usize]
        {
            (*slots.next()?, bits, count) = (symbol, bits << length, count - u32::from(length));
        }
        if count >= 32 || coded.is_empty() {
            if count < 8 && bits == !(u64::MAX >> count) {
                let unused = slots.len();
                return Some(&plain[..plain.len() - unused]);
            }
            let (symbol, length) = search((bits >> 32) as u32)?;
            (*slots.next()?, bits, count) = (symbol, bits << length, count.checked_sub(length)?);
        }
    }
}

/// The symbol whose code `window` starts with, and that code's length.
const fn search(mut window: u32) -> Option<(u8, u32)> {
    let mut group = 0;
    while group < CODE.len() {
        let (length, symbols) = CODE[group];
        let index = (window >> (32 - length)) as usize;
        if index < symbols.len() {
            return Some((symbols[index], length));
        }
        window -= (symbols.len() as u32) << (32 - length);
        group += 1;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(coded: &[u8]) -> Option<Vec<u8>> {
        super::decode(coded, &mut Vec::new()).map(Into::into)
    }

    #[test]
    fn every_byte_has_one_code_and_only_end_of_string_is_left_over() {
        let mut symbols: Vec<u8> = CODE.iter().flat_map(|(_, symbols)| *symbols).copied().collect();
        symbols.sort_unstable();
        assert_eq!(symbols, Vec::from_iter(0..=255));
        let share = |(length, symbols): &(u32, &[u8])| symbols.len() << (30 - length);
        assert_eq!(CODE.iter().map(share).sum::<usize>(), (1 << 30) - 1);
    }

    #[test]
    fn what_is_encoded_is_the_rfcs_code_and_decodes_again() {
        let coded = |plain: &[u8]| {
            let mut out = Vec::new();
            encode(plain, &mut out);
            assert_eq!(out.len(), coded_length(plain));
            out
        };
        assert_eq!(coded(b"www.example.com"), b"\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff");
        let all = Vec::from_iter(0..=255);
        assert_eq!(decode(&coded(&all)), Some(all));
    }

    #[test]
    fn only_up_to_seven_ones_may_pad() {
        assert_eq!(decode(b"\x07").unwrap(), b"0");
        assert_eq!(decode(b"").unwrap(), b"");
        for coded in [&b"\x06"[..], b"\x07\xff", b"\xff", b"\xff\xff\xff\xff"] {
            assert_eq!(decode(coded), None, "{coded:x?}");
        }
    }
}
