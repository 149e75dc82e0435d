//! Choosing among the clusters of a running proxy.

use clap::Args;

use super::Fallible;
use super::connection::Client;
use crate::model::{ClusterId, Selector, SourceKind, Status, StatusList};

#[derive(Args, Default)]
pub struct Filter {
    /// Only the clusters of this namespace.
    #[arg(long, short)]
    pub namespace: Option<String>,
    /// Only the clusters of this source, such as capi.
    #[arg(long, value_parser = SourceKind::parse)]
    pub source: Option<SourceKind>,
    /// Only the clusters with these labels, such as env=prod,tier!=edge.
    #[arg(long, short = 'l')]
    pub selector: Option<Selector>,
}

impl Filter {
    pub async fn list(&self, client: &Client) -> Fallible<StatusList> {
        let selector = self.selector.clone().unwrap_or_default();
        let path = match client.is_admin_listener() {
            true => "/health".into(),
            false => format!(
                "/fleet/v1/clusters?labelSelector={}&source={}&namespace={}",
                encode(&selector.to_string()),
                self.source.map_or("", SourceKind::as_str),
                encode(self.namespace.as_deref().unwrap_or_default()),
            ),
        };
        let mut list = client.get::<StatusList>(&path).await?;
        if self.selector.is_some() && list.items.iter().any(|status| status.url.is_none()) {
            return Err(
                "the admin listener shows labels only through a port-forward, or with adminDetails"
                    .into(),
            );
        }
        let is_within = |status: &Status| {
            let part = |index| status.id.split('/').nth(index);
            self.source.is_none_or(|wanted| part(0) == Some(wanted.as_str()))
                && self.namespace.as_deref().is_none_or(|wanted| part(1) == Some(wanted))
        };
        list.items.retain(|status| is_within(status) && selector.matches(&status.labels));
        list.sources.retain(|status| status.overlaps(self.source, self.namespace.as_deref()));
        Ok(list)
    }

    /// Finds one cluster by its id, by a name that no other cluster has, or by a context that
    /// points at it.
    pub async fn one(&self, client: &Client, name: &str) -> Fallible<Status> {
        let by_id = async |id: &ClusterId| client.get(&format!("/fleet/v1/clusters/{id}")).await;
        let of_context = client.contexts.get(name);
        if name.contains('/') && !client.is_admin_listener() {
            let id = ClusterId::parse(name).or_else(|error| of_context.cloned().ok_or(error))?;
            return by_id(&id).await;
        }
        let list = self.list(client).await?;
        let faults = list.own_faults();
        let mut items = list.items;
        items.retain(|status| status.id == name || status.id.rsplit('/').next() == Some(name));
        if let Some(id) = of_context.filter(|_| items.len() != 1) {
            return by_id(id).await;
        }
        let why_not = match &items[..] {
            [_] => return Ok(items.remove(0)),
            [] if !faults.is_empty() => {
                format!("cluster {name} is not known, but {}", faults.join("; "))
            }
            [] if client.is_admin_listener() => format!("no such cluster {name}"),
            [] => format!("no such cluster {name} among those that you may use"),
            several => {
                let ids = Vec::from_iter(several.iter().take(10).map(|status| &*status.id));
                format!("several clusters are named {name}; choose from {}", ids.join(", "))
            }
        };
        Err(why_not.into())
    }
}

pub fn encode(value: &str) -> String {
    form_urlencoded::byte_serialize(value.as_bytes()).collect()
}
