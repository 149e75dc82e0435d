//! `/fleet/v1/clusters?watch=true`: the statuses of the clusters that the caller may use, and then
//! each change.

mod events;

use std::sync::Arc;

use super::FleetApi;
use super::membership::{Membership, Sighting};
use super::output::ReplyWriter;
use super::selection::{Selection, flag};
use crate::model::Refusal;
use crate::net::wire::Broken;
use crate::proxy::access::Caller;
use events::Reported;

pub struct StatusWatch {
    fleet: &'static FleetApi,
    membership: Membership,
    reported: Reported,
    wants_bookmark: bool,
}

#[derive(derive_more::From)]
enum WatchStop {
    Refused(Refusal),
    Broken(Broken),
}

impl StatusWatch {
    pub async fn begin(
        fleet: &'static FleetApi,
        caller: Arc<Caller>,
        query: &str,
    ) -> Result<Self, Refusal> {
        let selection = fleet.selection(query, Selection::OF_LIST)?;
        let wants_bookmark =
            flag(query, "sendInitialEvents")? || flag(query, "allowWatchBookmarks")?;
        let reported = Reported::new(&fleet.pipeline.budget.caller(caller.user_key()));
        let membership = Membership::begin(fleet, caller, selection, query).await?;
        Ok(Self { fleet, membership, reported, wants_bookmark })
    }

    pub async fn run(mut self, mut output: ReplyWriter) -> Result<(), Broken> {
        match self.report(&mut output).await {
            Ok(()) => output.finish("").await,
            Err(WatchStop::Refused(refusal)) => {
                self.fleet.pipeline.count_refusal(&refusal);
                output.finish(&refusal.to_event()).await
            }
            Err(WatchStop::Broken(broken)) => Err(broken),
        }
    }

    /// Returns at the timeout or at a shutdown, and only between two events after the initial ones.
    async fn report(&mut self, output: &mut ReplyWriter) -> Result<(), WatchStop> {
        while let Some(sighting) = self.membership.next_initial().await? {
            self.write(sighting, output)?;
            output.flush_if_full().await?;
        }
        if self.wants_bookmark {
            output.text(&events::initial_events_end());
        }
        loop {
            output.flush().await?;
            match self.membership.next().await? {
                Some(sighting) => self.write(sighting, output)?,
                None => return Ok(()),
            }
        }
    }

    /// Writes an event if the cluster is not as the caller last heard.
    fn write(&mut self, sighting: Sighting, output: &mut ReplyWriter) -> Result<(), Refusal> {
        let event = match sighting {
            // The labels are matched again, since another thread may have changed them.
            Sighting::Member(cluster) => match cluster.status() {
                status if self.membership.selection.labels.matches(&status.labels) => {
                    self.reported.update(&cluster.id, &status)?
                }
                _ => self.reported.remove(&cluster.id),
            },
            Sighting::Left(id) => self.reported.remove(&id),
        };
        output.text(&event.unwrap_or_default());
        Ok(())
    }
}
