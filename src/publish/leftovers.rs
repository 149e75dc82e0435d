//! Pointers that an earlier configuration left where the publisher no longer looks. A new pointer
//! beside one of those would give the manager the same cluster twice.

use serde_json::json;

use super::Publisher;
use super::objects::{describe, namesake, published_for};
use super::plan::pointer_name;
use crate::cluster::pointer;
use crate::config::{Form, Placement, PublishTarget};
use crate::model::ClusterId;
use crate::net::management::CallError;

impl Publisher {
    /// Why `target` may not make a pointer at this cluster yet, if it may not.
    pub(super) async fn leftover_in_the_way(
        &self,
        target: &PublishTarget,
        id: &ClusterId,
    ) -> Result<Option<String>, CallError> {
        // One Sveltos sees every target's pointers. Other managers each have a target of their own.
        let is_rival = |former: &Placement| {
            former.form == target.form
                && (former.form == Form::Sveltos || former.target == target.name)
        };
        let Some(kind) = pointer::kinds(target.form).last() else { return Ok(None) };
        for former in self.lease.placements().into_iter().filter(is_rival) {
            let namespace = former.pointer_namespace(id.namespace());
            let keeper = self.config.targets.iter().find(|it| it.placement() == former);
            let is_watched = |keeper: &PublishTarget| {
                let watched = keeper.pointer_namespaces();
                watched.contains(&None) || watched.contains(&Some(namespace.clone()))
            };
            if keeper.is_some_and(is_watched) {
                continue;
            }
            let name = pointer_name(target.form, id) + kind.suffix;
            let metadata = json!({"namespace": namespace, "name": name});
            let old =
                json!({"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata});
            match namesake(&self.management, &old).await {
                Ok(Some(found)) if published_for(&former.target, &found).as_ref() == Some(id) => {
                    let old = describe(&old);
                    return Ok(Some(format!("its former pointer {old} still exists; delete that")));
                }
                Ok(_) => {}
                // A present target has no rights in a namespace that it does not trust.
                Err(error) if error.code == Some(403) && keeper.is_some() => {}
                Err(error) if error.code == Some(403) => {
                    return Ok(Some(format!(
                        "the target {} used to publish into {namespace}, which the publisher may no \
                         longer read; delete its pointers there, and then run `{}`",
                        former.target,
                        self.lease.command_to_forget_placements(),
                    )));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }
}
