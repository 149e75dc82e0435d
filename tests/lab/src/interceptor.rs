//! A server in front of a real management cluster that delays, fails or answers chosen calls.

use std::sync::Arc;
use std::time::Duration;

use http::Request;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::client::Client;
use crate::management::Management;
use crate::scripted::{Body, Scripted, reply};

type Rule = dyn Fn(&Intercepted) -> Action + Send + Sync;

pub struct Interceptor {
    pub server: Scripted,
    rule: Arc<Mutex<Arc<Rule>>>,
}

pub struct Intercepted {
    pub path: String,
    pub is_watch: bool,
    /// The request's JSON body, or null if it has none.
    pub body: Value,
}

pub enum Action {
    Pass,
    Delay(Duration),
    Hang,
    /// Answers 200 with an empty body.
    EndAtOnce,
    /// Answers 200, and then neither sends nor ends the body.
    GoSilent,
    /// Answers with this code and a `Status` whose message is "spoilt".
    Fail(u16),
    /// Answers as Priority and Fairness does, with this `Retry-After`.
    Throttle(u32),
    Reply(Value),
}

impl Interceptor {
    /// Starts an interceptor that forwards every call until [`Self::set`] gives it a rule. It uses
    /// fleetgate's token, so calls have only fleetgate's rights.
    pub async fn before(management: &Management) -> Self {
        let token = management.kubeconfig["users"][0]["user"]["token"].as_str().unwrap();
        let client = management.anonymous().with_token(token).over_http1();
        let rule = Arc::new(Mutex::new(Arc::new(|_: &Intercepted| Action::Pass) as Arc<Rule>));
        let current = rule.clone();
        let server = Scripted::start(move |request| {
            intercept(client.clone(), current.lock().clone(), request)
        });
        Self { server: server.await, rule }
    }

    /// Sets the rule that chooses the action for each call that begins from now on.
    pub fn set(&self, rule: impl Fn(&Intercepted) -> Action + Send + Sync + 'static) {
        *self.rule.lock() = Arc::new(rule);
    }

    /// Counts the calls so far whose path or query contains `part`.
    pub fn count(&self, part: &str) -> usize {
        self.server.requests().iter().filter(|request| request.target.contains(part)).count()
    }
}

impl Intercepted {
    /// What a SubjectAccessReview asks about, or null for any other call.
    pub fn asks(&self) -> &Value {
        &self.body["spec"]["resourceAttributes"]
    }
}

async fn intercept(
    client: Client,
    rule: Arc<Rule>,
    request: Request<Incoming>,
) -> Result<http::Response<Body>, h2::Error> {
    let failed = |_| h2::Error::from(h2::Reason::INTERNAL_ERROR);
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(failed)?.to_bytes();
    let call = Intercepted {
        path: head.uri.path().into(),
        is_watch: head.uri.query().is_some_and(|query| query.contains("watch=true")),
        body: serde_json::from_slice(&body).unwrap_or_default(),
    };
    match rule(&call) {
        Action::Pass => {}
        Action::Delay(pause) => tokio::time::sleep(pause).await,
        Action::Hang => std::future::pending().await,
        Action::EndAtOnce => return Ok(reply(200, "")),
        Action::GoSilent => {
            let silence = StreamBody::new(futures_util::stream::pending()).boxed_unsync();
            return Ok(reply(200, "").map(|_| silence));
        }
        Action::Reply(body) => return Ok(reply(200, body.to_string())),
        Action::Throttle(seconds) => {
            let mut reply = reply(429, "Too many requests, please try again later.");
            reply.headers_mut().insert("retry-after", seconds.into());
            return Ok(reply);
        }
        Action::Fail(code) => {
            let status =
                json!({"kind": "Status", "status": "Failure", "code": code, "message": "spoilt"});
            return Ok(reply(code, status.to_string()));
        }
    }
    let mut onward = client.call(head.method.as_str(), head.uri.path_and_query().unwrap().as_str());
    for name in ["accept", "content-type"] {
        if let Some(value) = head.headers.get(name) {
            onward = onward.header(name, value.to_str().unwrap());
        }
    }
    let answer = onward.body(body).try_open().await.map_err(|_| h2::Reason::INTERNAL_ERROR)?.reply;
    Ok(answer.map(|body| body.map_err(failed).boxed_unsync()))
}
