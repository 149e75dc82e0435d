//! Runs the watches of the fleet, of the pointers and of the CA file, as one stream of events.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_all;
use kube::api::DynamicObject;
use tokio::sync::mpsc::Sender;
use tokio::time::sleep;

use super::Publisher;
use super::fleet::{News, WatchedScope};
use super::objects::Collection;
use crate::cluster::kubeconfig::MAX_OWN_SIZE;
use crate::net::management::WatchProgress;
use crate::net::tls;
use crate::util::text::{self, BadFile};

const CA_POLL: Duration = Duration::from_millis(500);

/// News from one watch, with its index in [`WatchedScope::all`] or [`Collection::all`].
pub enum ViewEvent {
    Fleet(usize, News),
    Pointers(usize, Box<WatchProgress<DynamicObject>>),
    Ca(Result<Option<String>, BadFile>),
}

impl Publisher {
    pub(super) async fn watch(&self, events: &Sender<ViewEvent>) -> Infallible {
        let send = async |event| drop(events.send(event).await);
        let (scopes, collections) =
            (WatchedScope::all(&self.config), Collection::all(&self.config));
        let fleet = scopes.iter().enumerate().map(|(index, scope)| {
            self.fleet
                .follow(scope, async move |news| send(ViewEvent::Fleet(index, news)).await)
                .boxed_local()
        });
        let pointers = collections.iter().enumerate().map(|(index, collection)| {
            let report = move |progress| async move {
                send(ViewEvent::Pointers(index, Box::new(progress))).await
            };
            collection.follow(&self.management, report).boxed_local()
        });
        let ca = async {
            loop {
                send(ViewEvent::Ca(self.config.proxy.ca_file.as_deref().map(read_ca).transpose()))
                    .await;
                sleep(CA_POLL).await;
            }
        };
        select_all([ca.boxed_local()].into_iter().chain(fleet).chain(pointers)).await.0
    }
}

/// The file's certificates, and nothing else that it may hold.
pub fn read_ca(path: &Path) -> Result<String, BadFile> {
    let bundle = tls::only_certificates(&text::read_named(path, MAX_OWN_SIZE)?);
    if bundle.is_empty() {
        return Err(BadFile::new(path, "it holds no PEM certificate"));
    }
    Ok(bundle)
}
