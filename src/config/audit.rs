//! The audit log.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

/// A JSON line for each request that `level` covers.
#[derive(Clone, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Audit {
    /// The default is `changes`, or `all` if `path` is set.
    level: Option<AuditLevel>,
    /// A file to append to. The default is standard output, which `-` also names.
    pub(super) path: Option<PathBuf>,
    /// Lines that may wait for a slow sink. Further ones are dropped and counted.
    #[default(const { NonZeroU16::new(10_000).unwrap() })]
    pub queue: NonZeroU16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AuditLevel {
    /// Writes, sessions and reads of Secrets, by callers that have authenticated.
    Changes,
    All,
    // Helm reads a bare `off` as a boolean, and writes it out as one.
    #[serde(alias = "false")]
    Off,
}

impl Audit {
    pub fn level(&self) -> AuditLevel {
        let usual = if self.path.is_some() { AuditLevel::All } else { AuditLevel::Changes };
        self.level.unwrap_or(usual)
    }

    /// `None` for standard output.
    pub fn file(&self) -> Option<&Path> {
        self.path.as_deref().filter(|path| *path != Path::new("-"))
    }
}
