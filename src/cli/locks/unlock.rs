//! `fleetgate unlock`.

use std::process::ExitCode;

use clap::Args;
use kube::api::{Api, DeleteParams, DynamicObject};

use super::{BrakePlace, explain, object_name};
use crate::cli::output::{complain, print};
use crate::cli::{CommandResult, Fallible};

#[derive(Args)]
pub struct Unlock {
    /// As `fleetgate locks` prints them. The namespace may be left out.
    #[arg(required = true, value_name = "NAME", value_parser = object_name)]
    names: Vec<String>,
    #[command(flatten)]
    place: BrakePlace,
}

impl Unlock {
    pub async fn run(self) -> CommandResult {
        let mut code = ExitCode::SUCCESS;
        for name in &self.names {
            let (namespace, name) = self.place.split(name);
            let [locks, _] = self.place.apis(namespace).await?;
            if let Err(error) = lift(&locks, namespace, name).await {
                complain("error", &error.to_string());
                code = ExitCode::FAILURE;
            }
        }
        Ok(code)
    }
}

pub(super) async fn lift(locks: &Api<DynamicObject>, namespace: &str, name: &str) -> Fallible<()> {
    let outcome = locks.delete(name, &DeleteParams::default()).await;
    if outcome.map_err(|error| explain(&error))?.is_left() {
        return Err(
            format!("the lock {namespace}/{name} holds until its finalizers are removed").into()
        );
    }
    Ok(print(&format!("lock {namespace}/{name} lifted"))?)
}
