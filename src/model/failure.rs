//! Every way in which the proxy itself turns a request down.

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::wrap_protobuf;

/// A [`Failure`] and the sentence that tells the caller its cause and remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub failure: Failure,
    pub message: String,
}

/// Whether a grant covers a request.
#[derive(Deserialize, Serialize)]
pub struct AccessVerdict {
    pub allowed: bool,
    /// The message of the refusal that the request would get.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter)]
pub enum Failure {
    Unauthenticated,
    Forbidden,
    /// A grant covers the request, and a lock or a deletion budget stops it.
    Locked,
    MissingClusterPrefix,
    BadRequest,
    UnsupportedMediaType,
    /// The request names a `resourceVersion` that is not, or may not be, this cluster's.
    ForeignVersion,
    /// The cluster's source is on and synced, and does not have it.
    UnknownCluster,
    /// The cluster's source is off in its namespace, so nothing is known of it.
    SourceOff,
    InvalidCluster,
    WrongCluster,
    NotReady,
    Unreachable,
    AuthUnavailable,
    /// There are more reviews than the management cluster takes.
    ReviewThrottled,
    /// A deletion could not be counted against its budget.
    BudgetUnavailable,
    CredentialRejected,
    BadUpstream,
    OutcomeUnknown,
    Loop,
    TooManyRequests,
    BodyTooLarge,
    UrlTooLong,
    HeadersTooLarge,
}

#[derive(prost::Message)]
struct ProtobufStatus {
    #[prost(string, tag = "2")]
    status: String,
    #[prost(string, tag = "3")]
    message: String,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(int32, tag = "6")]
    code: i32,
}

impl Refusal {
    /// The cause, in a `Status`, which says that a cluster is really gone.
    pub const SOURCE_SYNCED: &str = "SourceSynced";

    /// Sorts a check's outcome: the refusal if it says no, and an error if it gave no answer.
    pub fn denial(outcome: Result<(), Self>) -> Result<Option<Self>, Self> {
        match outcome {
            Ok(()) => Ok(None),
            Err(refusal) if refusal.failure == Failure::Forbidden => Ok(Some(refusal)),
            Err(refusal) => Err(refusal),
        }
    }

    /// The refusal as a Kubernetes `Status` with this code.
    pub fn to_status(&self, code: StatusCode) -> Value {
        let details = match code {
            StatusCode::TOO_MANY_REQUESTS => json!({"retryAfterSeconds": 1}),
            _ if self.failure == Failure::UnknownCluster => {
                json!({"causes": [{"reason": Self::SOURCE_SYNCED}]})
            }
            _ => json!({}),
        };
        json!({
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Failure",
            "message": self.message_for_caller(),
            "reason": status_reason(code),
            "details": details,
            "code": code.as_u16(),
        })
    }

    /// The refusal as the line with which a watch in JSON ends.
    pub fn to_event(&self) -> String {
        format!("{{\"type\":\"ERROR\",\"object\":{}}}\n", self.to_status(self.failure.code()))
    }

    pub fn to_protobuf_status(&self) -> Vec<u8> {
        let code = self.failure.code();
        let status = ProtobufStatus {
            status: "Failure".into(),
            message: self.message_for_caller(),
            reason: status_reason(code).into(),
            code: code.as_u16().into(),
        };
        wrap_protobuf("v1", "Status", &status)
    }

    /// The message with a prefix, so that it does not pass for the cluster's.
    pub fn message_for_caller(&self) -> String {
        format!("fleetgate: {}", self.message)
    }
}

impl Failure {
    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { failure: self, message: message.into() }
    }

    /// The `Fleetgate-Error` header, which is also the metric label.
    pub fn reason(self) -> &'static str {
        self.wire().0
    }

    pub fn code(self) -> StatusCode {
        self.wire().1
    }

    /// Whether a watch should simply try again: the fault passes without the caller's help.
    pub fn is_outage(self) -> bool {
        matches!(
            self,
            Self::Unreachable
                | Self::AuthUnavailable
                | Self::ReviewThrottled
                | Self::NotReady
                | Self::InvalidCluster
                | Self::CredentialRejected
        )
    }

    // The reason and the code. None is 404, which a client would take for a deleted object.
    fn wire(self) -> (&'static str, StatusCode) {
        use StatusCode as Code;
        match self {
            Self::Unauthenticated => ("Unauthenticated", Code::UNAUTHORIZED),
            Self::Forbidden => ("Forbidden", Code::FORBIDDEN),
            Self::Locked => ("Locked", Code::FORBIDDEN),
            Self::MissingClusterPrefix => ("MissingClusterPrefix", Code::BAD_REQUEST),
            Self::BadRequest => ("BadRequest", Code::BAD_REQUEST),
            Self::UnsupportedMediaType => ("BadRequest", Code::UNSUPPORTED_MEDIA_TYPE),
            Self::ForeignVersion => ("ForeignVersion", Code::GONE),
            Self::UnknownCluster | Self::SourceOff => ("UnknownCluster", Code::SERVICE_UNAVAILABLE),
            Self::InvalidCluster => ("InvalidCluster", Code::SERVICE_UNAVAILABLE),
            Self::WrongCluster => ("WrongCluster", Code::SERVICE_UNAVAILABLE),
            Self::NotReady => ("NotReady", Code::SERVICE_UNAVAILABLE),
            Self::Unreachable => ("Unreachable", Code::SERVICE_UNAVAILABLE),
            Self::AuthUnavailable => ("AuthUnavailable", Code::SERVICE_UNAVAILABLE),
            Self::ReviewThrottled => ("AuthUnavailable", Code::TOO_MANY_REQUESTS),
            // Not 503, which client-go does not repeat.
            Self::BudgetUnavailable => ("BudgetUnavailable", Code::TOO_MANY_REQUESTS),
            Self::CredentialRejected => ("CredentialRejected", Code::BAD_GATEWAY),
            Self::BadUpstream => ("BadUpstream", Code::BAD_GATEWAY),
            // Not 503, since kube-rs repeats any method after that.
            Self::OutcomeUnknown => ("OutcomeUnknown", Code::BAD_GATEWAY),
            Self::Loop => ("Loop", Code::BAD_GATEWAY),
            Self::TooManyRequests => ("TooManyRequests", Code::TOO_MANY_REQUESTS),
            Self::BodyTooLarge => ("TooLarge", Code::PAYLOAD_TOO_LARGE),
            Self::UrlTooLong => ("TooLarge", Code::URI_TOO_LONG),
            Self::HeadersTooLarge => ("TooLarge", Code::REQUEST_HEADER_FIELDS_TOO_LARGE),
        }
    }
}

/// The reason by which clients classify a `Status`. Ours is in `Fleetgate-Error`.
fn status_reason(code: StatusCode) -> &'static str {
    match code {
        StatusCode::UNAUTHORIZED => "Unauthorized",
        StatusCode::FORBIDDEN => "Forbidden",
        StatusCode::GONE => "Expired",
        StatusCode::PAYLOAD_TOO_LARGE => "RequestEntityTooLarge",
        StatusCode::UNSUPPORTED_MEDIA_TYPE => "UnsupportedMediaType",
        StatusCode::TOO_MANY_REQUESTS => "TooManyRequests",
        StatusCode::SERVICE_UNAVAILABLE => "ServiceUnavailable",
        code if code.is_client_error() => "BadRequest",
        _ => "InternalError",
    }
}
