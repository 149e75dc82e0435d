//! Load from callers that have no valid token.

use std::iter::once;
use std::time::Duration;

use lab::frames::{self, END_STREAM};
use tokio::net::TcpStream;

use super::callers::uploads;
use super::raw::{Crowd, Reading, each};
use super::{SLOW_TOKEN, Scene};
use crate::origin::SMALL;

pub async fn large_tokens(scene: &Scene<'_>) -> String {
    let script = |connection| {
        let path = scene.target(0, SMALL);
        let request = move |index| {
            let token = format!("Bearer {connection}-{index}-{}", "x".repeat(60_000));
            frames::get(index, &path, &[("authorization", &token)])
        };
        once(frames::opening(1 << 20)).chain((0..4500).map(request))
    };
    let _crowd = Crowd::of(&scene.proxy.anonymous(), 10, Reading::Discards, script).await;
    while scene.sum("fleetgate_errors_total").await < 45_000.0 {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    scene.hold().await
}

pub async fn unread_refusals(scene: &Scene<'_>) -> String {
    let path = scene.target(0, SMALL);
    let requests = (0..10_000).flat_map(|index| frames::get(index, &path, &[]));
    let script = each(frames::opening(0).into_iter().chain(requests).collect());
    let _crowd = Crowd::of(&scene.proxy.anonymous(), 420, Reading::Never, script).await;
    scene.hold().await
}

pub async fn unfinished_http1_heads(scene: &Scene<'_>) -> String {
    let script = each(unfinished_head(250_000));
    let client = scene.proxy.anonymous().over_http1();
    let _crowd = Crowd::of(&client, 20_500, Reading::Discards, script).await;
    scene.hold().await
}

pub async fn unfinished_http2_heads(scene: &Scene<'_>) -> String {
    let block = frames::block("GET", "/", &[("x-large", &"x".repeat(250_000))]);
    let script =
        each([frames::opening(0), frames::block_frames(1, END_STREAM, &block, 0)].concat());
    let _crowd = Crowd::of(&scene.proxy.anonymous(), 20_500, Reading::Discards, script).await;
    scene.hold().await
}

pub async fn unfinished_bodies(scene: &Scene<'_>) -> String {
    let _uploads = uploads(scene, |connection, index| {
        let token = format!("{SLOW_TOKEN}{index}");
        connection.with_token(&token).cluster(&scene.clusters[0]).call("POST", SMALL)
    });
    scene.hold().await
}

pub async fn idle_connections(scene: &Scene<'_>) -> String {
    let script = each(frames::opening(1 << 20));
    let _crowd = Crowd::of(&scene.proxy.anonymous(), 20_000, Reading::Discards, script).await;
    scene.hold().await
}

pub async fn admin_connections(scene: &Scene<'_>) -> String {
    let mut crowd = Crowd::default();
    let script = each(unfinished_head(30_000));
    for number in 0..20_000 {
        let connection = TcpStream::connect(scene.proxy.admin_address).await.unwrap();
        crowd.add(connection, Reading::Discards, script(number).into_iter());
    }
    scene.hold().await
}

fn unfinished_head(size: usize) -> Vec<u8> {
    format!("GET / HTTP/1.1\r\nx-large: {}", "x".repeat(size)).into()
}
