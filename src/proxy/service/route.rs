//! Finds a request's cluster or fleet route. There is no default cluster, since a guess could be a
//! write to the wrong one.

use http::Request;
use http::header::HOST;
use http::uri::{Authority, InvalidUri, PathAndQuery};

use crate::model::{ClusterId, Domain, Failure, Refusal};
use crate::proxy::access::query;
use crate::proxy::fleet::FleetRoute;

pub enum Route {
    /// `prefix` is how much of the path names the cluster.
    Cluster {
        name: ClusterName,
        prefix: usize,
    },
    Fleet(FleetRoute),
}

pub enum ClusterName {
    Id(ClusterId),
    HostLabel(String),
}

impl Route {
    /// A path that ends with its cluster's id is given a slash, so that the cluster gets a path. `last`
    /// is the id in the connection's last path, which need not be parsed again.
    pub fn of<B>(
        request: &mut Request<B>,
        domain: Option<&Domain>,
        last: &mut Option<ClusterId>,
    ) -> Result<Self, Refusal> {
        let uri = request.uri();
        let whole = uri.path_and_query().map_or("", PathAndQuery::as_str);
        if let Some(label) = domain.and_then(|domain| domain.label_in(authority(request)?.host())) {
            return Self::to_cluster(ClusterName::HostLabel(label), 0, request);
        }
        if let Some(after) = whole.strip_prefix("/clusters/") {
            if let Some(id) = last
                && let Some(rest) = after.strip_prefix(id.as_str())
                && rest.starts_with('/')
            {
                let name = ClusterName::Id(id.clone());
                return Ok(Self::Cluster { name, prefix: whole.len() - rest.len() });
            }
            let mut slashes = 0;
            let id_end = after.bytes().position(|byte| {
                slashes += u8::from(byte == b'/');
                slashes == 3 || byte == b'?'
            });
            let (id, rest) = after.split_at(id_end.unwrap_or(after.len()));
            let name = ClusterName::Id(last.insert(cluster_id(id)?).clone());
            return Self::to_cluster(name, whole.len() - rest.len(), request);
        }
        let is_watch = || {
            let flag = query::flag(uri.query().unwrap_or_default(), "watch");
            flag.map_err(|why| Failure::BadRequest.because(why))
        };
        if let Some(rest) =
            whole.strip_prefix("/fleet/v1/query").filter(|rest| rest.starts_with('/'))
        {
            let route = if is_watch()? { FleetRoute::ObjectWatch } else { FleetRoute::Query };
            return Ok(Self::Fleet(route(rest.try_into().map_err(bad_path)?)));
        }
        if let Some(id) = uri.path().strip_prefix("/fleet/v1/access/") {
            return Ok(Self::Fleet(FleetRoute::Access(cluster_id(id)?)));
        }
        match uri.path().strip_prefix("/fleet/v1/clusters") {
            Some("" | "/") if is_watch()? => Ok(Self::Fleet(FleetRoute::StatusWatch)),
            Some("" | "/") => Ok(Self::Fleet(FleetRoute::Clusters)),
            Some(rest) if rest.starts_with('/') => {
                Ok(Self::Fleet(FleetRoute::Cluster(cluster_id(&rest[1..])?)))
            }
            _ => Err(no_route("this path names no cluster")),
        }
    }

    fn to_cluster<B>(
        name: ClusterName,
        prefix: usize,
        request: &mut Request<B>,
    ) -> Result<Self, Refusal> {
        let whole = request.uri().path_and_query().map_or("", PathAndQuery::as_str);
        if let Some((before, rest)) =
            whole.split_at_checked(prefix).filter(|(_, rest)| !rest.starts_with('/'))
        {
            *request.uri_mut() = format!("{before}/{rest}").try_into().map_err(bad_path)?;
        }
        Ok(Self::Cluster { name, prefix })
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

fn bad_path(_: InvalidUri) -> Refusal {
    Failure::BadRequest.because("the path is not valid")
}

fn no_route(cause: &str) -> Refusal {
    Failure::MissingClusterPrefix.because(format!(
        "{cause}; this is fleetgate, and the server's URL must end in /clusters/{{source}}/{{namespace}}/{{name}}"
    ))
}
