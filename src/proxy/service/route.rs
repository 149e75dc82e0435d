//! Finds a request's cluster or fleet route. There is no default cluster, since a guess could be a
//! write to the wrong one.

use http::Request;
use http::header::HOST;
use http::uri::{Authority, PathAndQuery};

use crate::model::{ClusterId, Domain, Failure, Refusal};
use crate::proxy::access::query_flag;
use crate::proxy::fleet;

pub enum Route {
    /// A cluster, and the path and query after any prefix, byte for byte.
    Cluster(ClusterName, PathAndQuery),
    Fleet(fleet::FleetRoute),
}

pub enum ClusterName {
    Id(ClusterId),
    HostLabel(String),
}

impl Route {
    pub fn of<B>(request: &Request<B>, domain: Option<&Domain>) -> Result<Self, Refusal> {
        let uri = request.uri();
        let whole = uri.path_and_query().map_or("", PathAndQuery::as_str);
        if let Some(label) = domain.and_then(|domain| domain.label_in(authority(request)?.host())) {
            return Ok(Self::Cluster(ClusterName::HostLabel(label), target(whole)?));
        }
        if let Some(after) = whole.strip_prefix("/clusters/") {
            let ends = memchr::memchr2_iter(b'/', b'?', after.as_bytes()).enumerate();
            let mut ends = ends.filter(|(index, at)| *index == 2 || after.as_bytes()[*at] == b'?');
            let id_end = ends.next().map(|(_, at)| at);
            let (id, rest) = after.split_at(id_end.unwrap_or(after.len()));
            return Ok(Self::Cluster(ClusterName::Id(cluster_id(id)?), target(rest)?));
        }
        if let Some(rest) =
            whole.strip_prefix("/fleet/v1/query").filter(|rest| rest.starts_with('/'))
        {
            return Ok(Self::Fleet(fleet::FleetRoute::Query(target(rest)?)));
        }
        if let Some(id) = uri.path().strip_prefix("/fleet/v1/access/") {
            return Ok(Self::Fleet(fleet::FleetRoute::Access(cluster_id(id)?)));
        }
        match uri.path().strip_prefix("/fleet/v1/clusters") {
            Some("" | "/") => match query_flag(uri.query().unwrap_or_default(), "watch") {
                Ok(true) => Ok(Self::Fleet(fleet::FleetRoute::Watch)),
                Ok(false) => Ok(Self::Fleet(fleet::FleetRoute::Clusters)),
                Err(why) => Err(Failure::BadRequest.because(why)),
            },
            Some(rest) if rest.starts_with('/') => {
                Ok(Self::Fleet(fleet::FleetRoute::Cluster(cluster_id(&rest[1..])?)))
            }
            _ => Err(no_route("this path names no cluster")),
        }
    }
}

fn authority<B>(request: &Request<B>) -> Option<Authority> {
    let header = || request.headers().get(HOST)?.as_bytes().try_into().ok();
    request.uri().authority().cloned().or_else(header)
}

fn cluster_id(id: &str) -> Result<ClusterId, Refusal> {
    ClusterId::parse(id).map_err(|error| {
        match id.contains('%') || id.split('/').any(|part| matches!(part, "." | "..")) {
            true => Failure::BadRequest.because("the cluster's id has a dot segment or an escape"),
            false => no_route(&error.to_string()),
        }
    })
}

fn target(rest: &str) -> Result<PathAndQuery, Refusal> {
    let target = match rest.starts_with('/') {
        true => rest.try_into(),
        false => format!("/{rest}").try_into(),
    };
    target.map_err(|_| Failure::BadRequest.because("the path is not valid"))
}

fn no_route(cause: &str) -> Refusal {
    Failure::MissingClusterPrefix.because(format!(
        "{cause}; this is fleetgate, and the server's URL must end in /clusters/{{source}}/{{namespace}}/{{name}}"
    ))
}
