//! Writes objects for `register` and `agent enrol`. It changes only fields that differ, and only
//! objects that one of them made.

use std::fmt::Debug;

use kube::api::{Api, DeleteParams, PostParams, Preconditions};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cli::Fallible;
use crate::cli::output::print;
use crate::net::management::{describe, status_code};

pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const MANAGER: &str = "fleetgate-register";
/// Attempts at a write that conflicts. The proxy or another run may change an object after it was
/// read.
pub const ATTEMPTS: usize = 5;

pub trait ApiObject: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned> ApiObject for K {}

pub struct ObjectWriter {
    place: &'static str,
    pub is_dry: bool,
    pub is_trial: bool,
}

impl ObjectWriter {
    pub fn new(place: &'static str, is_dry: bool) -> Self {
        Self { place, is_dry, is_trial: false }
    }

    /// A writer that makes dry runs and prints nothing, to find out whether a write would be
    /// accepted.
    pub fn trial(place: &'static str) -> Self {
        Self { place, is_dry: true, is_trial: true }
    }

    /// Creates or updates an object. `shape` gets the existing object, or an empty one, and sets
    /// its fields.
    pub async fn ensure<K: ApiObject + Default + PartialEq + Serialize>(
        &self,
        api: &Api<K>,
        name: &str,
        shape: impl AsyncFn(&mut K) -> Fallible<()>,
    ) -> Fallible<()> {
        let params = PostParams { dry_run: self.is_dry, field_manager: Some(MANAGER.into()) };
        for _ in 0..ATTEMPTS {
            let found = self.find(api, name).await?;
            let mut wanted = found.clone().unwrap_or_default();
            wanted.meta_mut().name = Some(name.into());
            wanted.labels_mut().insert(MANAGED_BY.into(), MANAGER.into());
            shape(&mut wanted).await?;
            let (verb, outcome) = match found {
                Some(found) if found == wanted => return self.say::<K>(name, "unchanged"),
                Some(_) => ("configured", api.replace(name, &params, &wanted).await),
                None => ("created", api.create(&params, &wanted).await),
            };
            match outcome {
                Ok(_) => return self.say::<K>(name, verb),
                Err(error) if status_code(&error) == Some(409) => {}
                Err(error) => return Err(explain(self.place, &error).into()),
            }
        }
        Err(format!("in the {}, {} {name} keeps changing; try again", self.place, K::kind(&()))
            .into())
    }

    pub async fn remove<K: ApiObject>(&self, api: &Api<K>, name: &str) -> Fallible<()> {
        let Some(found) = self.find(api, name).await? else {
            return self.say::<K>(name, "is not there");
        };
        let preconditions = Some(Preconditions { uid: found.uid(), resource_version: None });
        let params =
            DeleteParams { dry_run: self.is_dry, preconditions, ..DeleteParams::default() };
        api.delete(name, &params).await.map_err(|error| explain(self.place, &error))?;
        self.say::<K>(name, "deleted")
    }

    pub async fn find<K: ApiObject>(&self, api: &Api<K>, name: &str) -> Fallible<Option<K>> {
        match api.get_opt(name).await.map_err(|error| explain(self.place, &error))? {
            Some(found) if found.labels().get(MANAGED_BY).is_none_or(|by| by != MANAGER) => {
                let (place, kind) = (self.place, K::kind(&()));
                Err(format!(
                    "in the {place}, {kind} {name} was not made by fleetgate register or agent enrol, so it is left alone"
                )
                .into())
            }
            found => Ok(found),
        }
    }

    pub fn say<K: ApiObject>(&self, name: &str, verb: &str) -> Fallible<()> {
        let kind = K::kind(&()).to_lowercase();
        let dry = if self.is_dry { " (dry run)" } else { "" };
        if !self.is_trial {
            print(&format!("{}: {kind}/{name} {verb}{dry}", self.place))?;
        }
        Ok(())
    }
}

pub fn explain(place: &str, error: &kube::Error) -> String {
    match error {
        kube::Error::Auth(_) => {
            format!("cannot get the credential for the {place}; see whether kubectl can")
        }
        error => format!("in the {place}: {}", describe(error)),
    }
}
