//! Static tokens in kube-apiserver's format: `token,user,uid,"group1,group2"`.

use std::collections::HashMap;
use std::sync::Arc;

use super::caller::{Caller, Proof};
use crate::model::Identity;
use crate::util::digest::{Digest, sha256};
use crate::util::text;

#[derive(Default)]
pub struct StaticTokens(HashMap<Digest, Arc<Caller>>);

/// A fault in the file. The message names the line, and never quotes it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    NotText(#[from] text::NotText),
    #[error("line {0}: {1}; the format is token,user,uid,\"group1,group2\"")]
    Line(usize, &'static str),
}

impl StaticTokens {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let text = text::decode(bytes)?.replace("\r\n", "\n");
        let mut tokens = HashMap::new();
        for (line, number) in text.split(['\n', '\r']).map(str::trim).zip(1..) {
            if line.starts_with('#') || line.trim_matches([',', ' ']).is_empty() {
                continue;
            }
            let (token, caller) = entry(line).map_err(|why| Error::Line(number, why))?;
            if tokens.insert(token, caller).is_some() {
                return Err(Error::Line(number, "the token is on an earlier line too"));
            }
        }
        Ok(Self(tokens))
    }

    pub(super) fn get(&self, token: &Digest) -> Option<Arc<Caller>> {
        self.0.get(token).cloned()
    }
}

fn entry(line: &str) -> Result<(Digest, Arc<Caller>), &'static str> {
    if line.matches('"').count() % 2 == 1 {
        return Err("a quote is not closed");
    }
    // Remove a space before a quote, since CSV treats a quote as one only at the start of a field.
    let line = line.replace(", \"", ",\"");
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .trim(csv::Trim::All)
        .from_reader(line.as_bytes());
    let record = reader.records().next().and_then(Result::ok).ok_or("it is not CSV")?;
    let (token, user, uid, groups) = match record.iter().collect::<Vec<_>>()[..] {
        [token, user, uid] => (token, user, uid, ""),
        [token, user, uid, groups, ref rest @ ..] if rest.concat().is_empty() => {
            (token, user, uid, groups)
        }
        [_, _, _, _, ..] => return Err("several groups must share one pair of quotes"),
        _ => return Err("it has fewer than three comma-separated fields"),
    };
    if record.iter().any(|field| field.contains('"')) {
        return Err("a field holds a quote; separate the fields with commas");
    }
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("the token is empty, or holds a space or a character outside ASCII");
    }
    if token.eq_ignore_ascii_case("token") {
        return Err(
            "the token is the word \"token\", as in a header row, which anyone could guess",
        );
    }
    let groups = groups.split(',').map(str::trim).filter(|group| !group.is_empty());
    let identity = Identity {
        user: user.into(),
        uid: uid.into(),
        groups: groups.map(Into::into).collect(),
        ..Identity::default()
    };
    let caller = Caller::new(identity, Proof::token(token)).ok_or("it names no user")?;
    Ok((sha256([token.as_bytes()]), caller))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups_of(file: &[u8], token: &str) -> Vec<String> {
        let caller = StaticTokens::parse(file).unwrap().get(&sha256([token.as_bytes()]));
        caller.unwrap().identity().groups.clone()
    }

    #[test]
    fn the_file_reads_the_same_however_it_was_saved() {
        let utf16: Vec<u8> =
            "\u{feff}t1,ann,1,\"a,b\"\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [
            &b"t1,ann,1,\"a,b\""[..],
            b"\xef\xbb\xbft1,ann,1,\"a,b\"\r\n",
            b"# operators\n\nt0,bob,2\rt1, ann, 1, \"a, b\"\n,,,\n",
            b"\"t1\",\"ann\",\"1\",\"a,b\",,\n",
            &utf16,
        ] {
            assert_eq!(groups_of(file, "t1"), ["a", "b", "system:authenticated"]);
        }
    }

    #[test]
    fn a_bad_line_is_named_and_not_quoted() {
        for (file, cause) in [
            ("hunter2;ann;1", "fewer than three"),
            ("hunter2,ann,1,a,b", "one pair of quotes"),
            ("hunter2,ann,1,\"a", "not closed"),
            ("hunter2,,1", "no user"),
            (",ann,1", "token is empty"),
            ("Token,User,UID", "header row"),
            ("hunter2;ann;1;\"a,b,c\"", "with commas"),
            ("first,ann,1", "earlier line"),
        ] {
            let file = format!("first,bob,2\r\n{file}");
            let error = StaticTokens::parse(file.as_bytes()).err().unwrap().to_string();
            assert!(error.starts_with("line 2: ") && error.contains(cause), "{error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
