//! Load from callers that have authenticated.

use std::iter::once;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use lab::frames::{self, RST_STREAM};
use lab::{Call, Client};
use tokio::task::JoinSet;

use super::raw::{Crowd, Reading, each};
use super::{SLOW_NAMESPACE, Scene};
use crate::origin::{ENDLESS_WATCH, HUGE, JSON_LIST, SMALL, STUCK};

/// Reading this many bytes of a reply makes the proxy grow its window for the cluster's stream to
/// the maximum.
const READ_FAST: u32 = 4 << 20;
const CANCEL: [u8; 4] = 8u32.to_be_bytes();

pub async fn waiting_bodies(scene: &Scene<'_>) -> String {
    // An accomplice has no fleet-wide role, so each cluster that it names needs an access review.
    let _uploads = uploads(scene, |connection, index| {
        let cluster = format!("secret/{SLOW_NAMESPACE}/c{index}");
        connection.with_token(&scene.accomplices[0]).cluster(&cluster).call("POST", SMALL)
    });
    scene.hold().await
}

pub async fn unread_lists(scene: &Scene<'_>) -> String {
    let script = |_| requests(scene.token, scene.target(0, HUGE), 1500, 0);
    let _crowd = Crowd::of(&scene.caller(), 10, Reading::Discards, script).await;
    scene.hold().await
}

pub async fn half_read_lists(scene: &Scene<'_>) -> String {
    let script = |n| requests(scene.token, scene.target(n, HUGE), 100, READ_FAST);
    let _crowd = Crowd::of(&scene.caller(), 150, Reading::Discards, script).await;
    scene.hold().await
}

pub async fn unread_http1_lists(scene: &Scene<'_>) -> String {
    let script = |n| [http1_request(scene, &scene.target(n, HUGE))];
    let _crowd = Crowd::of(&scene.caller().over_http1(), 8300, Reading::Never, script).await;
    scene.hold().await
}

pub async fn unread_watches(scene: &Scene<'_>) -> String {
    let script = |n| requests(scene.token, scene.target(n, ENDLESS_WATCH), 7500, 0);
    let _crowd = Crowd::of(&scene.caller(), 20, Reading::Discards, script).await;
    scene.hold().await
}

pub async fn lists_of_many_callers(scene: &Scene<'_>) -> String {
    let tokens = scene.accomplices;
    let script =
        |n: usize| requests(&tokens[n % tokens.len()], scene.target(n, HUGE), 100, READ_FAST);
    let _crowd = Crowd::of(&scene.caller(), 150, Reading::Discards, script).await;
    scene.hold().await
}

pub async fn stuck_uploads(scene: &Scene<'_>) -> String {
    let _uploads = uploads(scene, |connection, index| {
        let cluster = &scene.clusters[index % scene.clusters.len()];
        connection.with_token(scene.token).cluster(cluster).call("POST", STUCK)
    });
    scene.hold().await
}

pub async fn large_heads(scene: &Scene<'_>) -> String {
    let target = |n| format!("{}?{}", scene.target(n, STUCK), "x".repeat(60_000));
    let script = |n| requests(scene.token, target(n), 4500, 1 << 20);
    let _crowd = Crowd::of(&scene.caller(), 10, Reading::Discards, script).await;
    scene.hold().await
}

pub async fn cancellations(scene: &Scene<'_>) -> String {
    let script = |_| {
        let mut pieces = requests(scene.token, scene.target(0, HUGE), 1000, 1 << 20);
        let cancel = |(request, index): (Vec<u8>, u32)| {
            [request, frames::frame(RST_STREAM, 0, 2 * index + 1, &CANCEL)].concat()
        };
        pieces.next().into_iter().chain(pieces.zip(0..).map(cancel))
    };
    let _crowd = Crowd::of(&scene.caller(), 1000, Reading::Discards, script).await;
    scene.hold().await
}

pub async fn unread_queries(scene: &Scene<'_>) -> String {
    let ns = scene.clusters[0].split('/').nth(1).unwrap();
    let query = format!("/fleet/v1/query{JSON_LIST}&clusterNamespace={ns}");
    let script = |n: usize| requests(&scene.accomplices[n], query.clone(), 16, 1 << 10);
    let count = scene.accomplices.len();
    let _crowd = Crowd::of(&scene.caller(), count, Reading::Discards, script).await;
    scene.hold().await
}

pub async fn kept_connections(scene: &Scene<'_>) -> String {
    let script =
        each(requests(scene.token, scene.target(0, SMALL), 1, 1 << 20).flatten().collect());
    let _crowd = Crowd::of(&scene.caller(), 20_000, Reading::Discards, script).await;
    scene.hold().await
}

/// Starts 1,000 uploads on each of 40 connections. Each sends 1 MiB and never ends its body.
pub fn uploads(scene: &Scene<'_>, call: impl Fn(&Client, usize) -> Call) -> JoinSet<()> {
    let start = Bytes::from(vec![b'x'; 1 << 20]);
    let connections: Vec<_> = (0..40).map(|_| scene.proxy.anonymous()).collect();
    let upload = |index: usize| {
        let body = stream::iter([Ok(Frame::data(start.clone()))]).chain(stream::pending());
        let call = call(&connections[index % connections.len()], index);
        async { drop(call.streaming(StreamBody::new(body).boxed_unsync()).try_answer().await) }
    };
    (0..40_000).map(upload).collect()
}

/// Returns the bytes that open an HTTP/2 connection, followed by `count` requests. Each reply may
/// send only `window` bytes, because the window is never extended.
fn requests(
    token: &str,
    target: String,
    count: u32,
    window: u32,
) -> impl Iterator<Item = Vec<u8>> + Send + use<> {
    let token = format!("Bearer {token}");
    let request = move |index| frames::get(index, &target, &[("authorization", &token)]);
    once(frames::opening(window)).chain((0..count).map(request))
}

fn http1_request(scene: &Scene<'_>, target: &str) -> String {
    let token = scene.token;
    format!("GET {target} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\n\r\n")
}
