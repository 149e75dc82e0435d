//! The encodings in which an API server takes and gives objects.

use http::HeaderValue;
use prost::Message;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::util::text::{self, yaml};
use crate::util::{json, protobuf};

/// What comes before an [`Envelope`].
pub const PROTOBUF_MAGIC: &[u8] = b"k8s\0";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Json,
    Yaml,
    Protobuf,
    Cbor,
}

/// `runtime.Unknown`, which wraps every object in protobuf.
#[derive(Message)]
struct Envelope {
    #[prost(message, required, tag = "1")]
    type_meta: TypeMeta,
    #[prost(bytes, tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = "1")]
    api_version: String,
    #[prost(string, tag = "2")]
    kind: String,
}

#[derive(Deserialize)]
struct NamedObject {
    metadata: ObjectName,
}

#[derive(Deserialize)]
struct ObjectName {
    name: bytes::Bytes,
}

impl Encoding {
    /// The encoding that a `Content-Type` names, or that an `Accept` names first. As for the API
    /// server, no header means JSON.
    pub fn of(header: Option<&HeaderValue>) -> Option<Self> {
        let named = header.map_or(Some(""), |value| value.to_str().ok())?;
        let named = named.split([';', ',']).next()?.trim();
        let is_named = |encoding: &Self| encoding.media_type().eq_ignore_ascii_case(named);
        match named {
            "" => Some(Self::Json),
            _ => [Self::Json, Self::Yaml, Self::Protobuf, Self::Cbor].into_iter().find(is_named),
        }
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Yaml => "application/yaml",
            Self::Protobuf => "application/vnd.kubernetes.protobuf",
            Self::Cbor => "application/cbor",
        }
    }

    pub fn decode<T: Message + Default + DeserializeOwned>(self, body: &[u8]) -> Option<T> {
        match self {
            Self::Json => serde_json::from_slice(body).ok(),
            Self::Yaml => {
                let document = yaml::first_document::<Value>(&text::decode(body).ok()?);
                T::deserialize(document.ok()??).ok()
            }
            Self::Protobuf => {
                T::decode(&Envelope::decode(body.strip_prefix(PROTOBUF_MAGIC)?).ok()?.raw[..]).ok()
            }
            Self::Cbor => ciborium::from_reader(body).ok(),
        }
    }

    /// An object's name. In JSON and protobuf, what follows the name may be missing.
    pub fn name_in(self, object: &[u8]) -> Option<String> {
        match self {
            Self::Json => json::string_at(object, &["metadata", "name"]),
            Self::Protobuf => {
                let mut metadata = protobuf::nested(wrapped_in_protobuf(object)?, &[1])?;
                let (_, length) = protobuf::field_header(&mut metadata).filter(|it| it.0 == 1)?;
                String::from_utf8(metadata.get(..length)?.into()).ok()
            }
            // An API server's YAML has one layout, so the name can be found without parsing it all.
            Self::Yaml => {
                let text = String::from_utf8_lossy(object);
                let (_, metadata) = text.split_once("\nmetadata:\n")?;
                let name = metadata.lines().find_map(|line| line.strip_prefix("  name: "))?;
                Some(name.trim_matches(['"', '\'']).into())
            }
            // Kubernetes writes CBOR's strings as bytes.
            Self::Cbor => {
                let named: NamedObject = ciborium::from_reader(object).ok()?;
                String::from_utf8(named.metadata.name.into()).ok()
            }
        }
    }
}

/// The message inside an object in protobuf, or as much of it as `object` has.
pub fn wrapped_in_protobuf(object: &[u8]) -> Option<&[u8]> {
    protobuf::nested(object.strip_prefix(PROTOBUF_MAGIC)?, &[2])
}

pub fn wrap_protobuf(api_version: &str, kind: &str, object: &impl Message) -> Vec<u8> {
    let type_meta = TypeMeta { api_version: api_version.into(), kind: kind.into() };
    [PROTOBUF_MAGIC, &Envelope { type_meta, raw: object.encode_to_vec() }.encode_to_vec()].concat()
}
