//! Writing a Kubernetes Event that several replicas may write too.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Api, ObjectMeta, PostParams};

use super::{CallError, Management};
use crate::util::digest::{hex, sha256};
use crate::util::text::excerpt;

pub struct Occurrence {
    pub object: ObjectReference,
    /// Replicas that see the same thing give it the same key, and so write one Event between them.
    pub key: String,
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}

impl Management {
    /// Creates the Event. Returns whether it existed already.
    pub async fn write_event(self, occurrence: Occurrence) -> Result<bool, CallError> {
        let Occurrence { object, key, is_warning, reason, message } = occurrence;
        // Kubernetes keeps the Events of cluster-scoped objects in `default`.
        let namespace = object.namespace.as_deref().unwrap_or("default");
        let events = Api::namespaced(self.client.clone(), namespace);
        let now = Timestamp::now();
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("fleetgate.{}", hex(&sha256([key.as_bytes()])[..16]))),
                ..ObjectMeta::default()
            },
            involved_object: object,
            type_: Some(if is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(reason),
            message: Some(excerpt(&message, 1000)),
            source: Some(EventSource { component: Some("fleetgate".into()), host: None }),
            count: Some(1),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            ..Event::default()
        };
        let create = async {
            match events.create(&PostParams::default(), &event).await {
                Err(kube::Error::Api(status)) if status.code == 409 => Ok(true),
                // A namespace that is being deleted takes no Events, which is not a failure.
                Err(kube::Error::Api(status)) if is_namespace_going(&status) => Ok(false),
                outcome => outcome.map(|_| false),
            }
        };
        self.call(create).await
    }
}

fn is_namespace_going(refusal: &kube::core::Status) -> bool {
    let mut causes = refusal.details.iter().flat_map(|details| &details.causes);
    refusal.code == 404 || causes.any(|cause| cause.reason == "NamespaceTerminating")
}
