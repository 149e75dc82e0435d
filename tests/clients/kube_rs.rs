//! Watches and creates ConfigMaps with kube-rs and its default retries.
//!
//! The suite in tests/go runs this through its faults, and reads the lines that it prints.

use std::error::Error;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::config::KubeConfigOptions;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Config, ResourceExt};

const PAUSE: Duration = Duration::from_millis(200);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [cluster_id, watched, own] = &arguments[..] else {
        return Err("usage: kube-rs-client CLUSTER WATCHED_NAMESPACE OWN_NAMESPACE".into());
    };
    let options = KubeConfigOptions { context: Some(cluster_id.clone()), ..Default::default() };
    let client = Client::try_from(Config::from_kubeconfig(&options).await?)?;
    tokio::join!(
        watch_for_ever(Api::namespaced(client.clone(), watched)),
        create_for_ever(Api::namespaced(client, own)),
    );
    Ok(())
}

async fn watch_for_ever(api: Api<ConfigMap>) {
    let mut events = pin!(watcher(api, watcher::Config::default()));
    let mut listed = Vec::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => listed.push(object),
            Ok(Event::InitDone) => {
                println!("list");
                listed.iter().for_each(|object| print("put", object));
            }
            Ok(Event::Apply(object)) => print("put", &object),
            Ok(Event::Delete(object)) => print("delete", &object),
            Err(error) => {
                println!("failed {:?}", error.to_string());
                tokio::time::sleep(PAUSE).await;
            }
        }
    }
}

async fn create_for_ever(api: Api<ConfigMap>) {
    for number in 1_u64.. {
        let object = ConfigMap {
            metadata: ObjectMeta { generate_name: Some("made-".into()), ..Default::default() },
            data: Some([("number".into(), number.to_string())].into()),
            ..Default::default()
        };
        match api.create(&PostParams::default(), &object).await {
            Ok(_) => println!("created {number}"),
            Err(error) => println!("failed {:?}", error.to_string()),
        }
        tokio::time::sleep(PAUSE).await;
    }
}

fn print(verb: &str, object: &ConfigMap) {
    println!("{verb} {} {}", object.name_any(), object.resource_version().unwrap_or_default());
}
