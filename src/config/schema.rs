//! One JSON Schema for both kinds of file.

use schemars::SchemaGenerator;
use serde_json::{Map, Value, json};

use super::load::ConfigFile;
use super::{Config, PublishConfig};

/// The top level lists the keys of both kinds, so that an editor can complete them. `kind` then
/// decides which are required and which are refused.
pub fn schema() -> String {
    let mut generator = SchemaGenerator::default();
    let publish = generator.subschema_for::<PublishConfig>();
    let mut schema = generator.into_root_schema_for::<Config>().to_value();
    let mut refused = Map::new();
    let of_publish = schema["$defs"][PublishConfig::KIND]["properties"].clone();
    for (key, value) in of_publish.as_object().into_iter().flatten() {
        if schema["properties"].get(key).is_none() {
            schema["properties"][key] = value.clone();
            refused.insert(key.clone(), Value::Bool(false));
        }
    }
    schema["$defs"]["ConfigKind"]["enum"] = json!([Config::KIND, PublishConfig::KIND]);
    schema["if"] = json!({"properties": {"kind": {"const": PublishConfig::KIND}}});
    schema["then"] = publish.to_value();
    schema["else"] = json!({"required": schema["required"], "properties": refused});
    schema["required"] = json!(["apiVersion", "kind"]);
    format!("{schema:#}")
}
