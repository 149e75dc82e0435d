//! The document cache.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::InvalidSetting;
use super::units::Size;

/// Keeps discovery and OpenAPI documents, and asks the cluster on every request whether its copy is
/// current.
#[derive(Clone, Copy, Debug, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct DocumentCache {
    #[default(true)]
    enabled: bool,
    /// It comes out of limits.memoryBudget. The default is an eighth of that, and the most a quarter.
    pub max_size: Option<Size<1024>>,
}

impl DocumentCache {
    /// `None` if the cache is off.
    pub fn size_within(&self, budget: usize) -> Result<Option<usize>, InvalidSetting> {
        match self.max_size.map(|size| size.get()) {
            _ if !self.enabled => Ok(None),
            None => Ok(Some(budget / 8)),
            Some(size) if size <= budget / 4 => Ok(Some(size)),
            Some(_) => Err(format!(
                "documentCache.maxSize is over a quarter of limits.memoryBudget, which is {} MiB",
                budget >> 20
            )
            .into()),
        }
    }
}
