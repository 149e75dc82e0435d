//! `fleetgate get --watch`: a fleet watch's lines as rows, and its news of clusters as notes.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::answers::{Page, ResourcePages};
use super::lines::{Lines, ReportedError};
use super::render::{Layout, ShownEvent};
use super::resource::Resource;
use crate::cli::Fallible;
use crate::cli::connection::ConnectionFlags;
use crate::cli::output::{ColumnWidths, complain, print_while_read};
use crate::util::backoff::Backoff;

/// How long rows are gathered before the first are printed, so that the columns fit most clusters.
const FIRST_ROWS_WITHIN: Duration = Duration::from_millis(400);
/// How long the proxy may stay away once a watch has ended.
const RECONNECTS_FOR: Duration = Duration::from_secs(60);

pub struct WatchPrinter<'a> {
    layout: &'a Layout,
    resource: Resource,
    all_namespaces: bool,
    shows_events: bool,
    /// The table's columns, which the first row settles.
    columns: Vec<String>,
    /// Each cluster's own columns, which come only with its first row.
    definitions: HashMap<String, Value>,
    failing: HashSet<String>,
    widths: ColumnWidths,
    has_heading: bool,
    rows: Vec<Vec<String>>,
    text: String,
}

#[derive(Deserialize)]
struct FleetLine<'a> {
    cluster: Option<String>,
    #[serde(default)]
    r#type: String,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
    error: Option<ReportedError>,
}

impl<'a> WatchPrinter<'a> {
    pub fn new(
        layout: &'a Layout,
        resource: Resource,
        all_namespaces: bool,
        shows_events: bool,
    ) -> Self {
        Self {
            layout,
            resource,
            all_namespaces,
            shows_events,
            columns: Vec::new(),
            definitions: HashMap::new(),
            failing: HashSet::new(),
            widths: ColumnWidths::default(),
            has_heading: false,
            rows: Vec::new(),
            text: String::new(),
        }
    }

    /// Begins anew whenever the proxy ends the watch, with a new client, whose token is then fresh.
    /// Returns without an error only when the reader of a pipe has seen enough.
    pub async fn run(mut self, connection: &ConnectionFlags, target: &str) -> Fallible<()> {
        let mut pauses = Backoff::new(Duration::from_millis(200), Duration::from_secs(3));
        let mut gives_up_at = Instant::now();
        loop {
            let attempt = async {
                let client = connection.client().await?;
                self.follow(Lines::ask(&client, target, self.layout.accept()).await?).await
            };
            match attempt.await {
                Ok(false) => return Ok(()),
                Ok(true) => {
                    complain(
                        "note",
                        "the watch has ended, so every cluster's objects follow again",
                    );
                    gives_up_at = Instant::now() + RECONNECTS_FOR;
                }
                Err(error) if Instant::now() >= gives_up_at => return Err(error),
                Err(_) => {}
            }
            pauses.wait().await;
        }
    }

    /// Shows one watch to its end. Returns whether the output still has a reader.
    async fn follow(&mut self, mut lines: Lines<'_>) -> Fallible<bool> {
        let first_rows_at = Instant::now() + FIRST_ROWS_WITHIN;
        loop {
            let is_open = match Instant::now() < first_rows_at {
                true => timeout_at(first_rows_at, lines.receive()).await.unwrap_or(true),
                false if self.print()? => lines.receive().await,
                false => return Ok(false),
            };
            std::iter::from_fn(|| lines.take()).try_for_each(|line| self.read(&line))?;
            if !is_open {
                return self.print();
            }
        }
    }

    fn read(&mut self, line: &[u8]) -> Fallible<()> {
        let line: FleetLine<'_> = serde_json::from_slice(line)
            .map_err(|_| "the proxy sent a line that cannot be read")?;
        // A line with no cluster says why the watch ends. If that lasts, the next request says so too.
        let Some(cluster) = line.cluster else { return Ok(()) };
        let note = |text| complain("note", &format!("{cluster}: {text}"));
        let fail = |error: ReportedError| {
            complain("error", &format!("{cluster}: {}", error.cause_for(&cluster, &self.resource)));
        };
        match (line.r#type.as_str(), line.object, line.error) {
            (.., Some(error)) => {
                fail(error);
                self.failing.insert(cluster);
            }
            (kind, Some(object), _) => match serde_json::from_str(object.get()) {
                Ok(object) => self.show(cluster, kind, object)?,
                Err(_) => fail(ReportedError::unreadable()),
            },
            ("SYNCED", ..) if self.failing.remove(&cluster) => note("it is watched again"),
            ("RESET", ..) => note("its watch could not be resumed, so its objects follow again"),
            ("GONE", ..) => {
                note("it has left the watch");
                self.failing.remove(&cluster);
                self.definitions.remove(&cluster);
            }
            _ => {}
        }
        Ok(())
    }

    fn show(&mut self, cluster: String, kind: &str, mut object: Value) -> Fallible<()> {
        let content = if object["kind"] == "Table" && object["rows"].is_array() {
            let definitions = self.definitions.entry(cluster.clone()).or_default();
            if object["columnDefinitions"].get(0).is_some() {
                *definitions = object["columnDefinitions"].take();
            }
            object["columnDefinitions"] = definitions.clone();
            object
        } else {
            json!({"items": [object]})
        };
        let group = ResourcePages {
            resource: self.resource.clone(),
            pages: vec![Page { cluster, content }],
        };
        let kind = self.shows_events.then_some(kind);
        match self.layout.render_event(group, kind, &mut self.columns, self.all_namespaces)? {
            ShownEvent::Text(text) => self.text += &text,
            ShownEvent::Rows(grid) => {
                let is_first = !std::mem::replace(&mut self.has_heading, true);
                self.rows.extend(grid.heading.filter(|_| is_first).into_iter().chain(grid.rows));
            }
        }
        Ok(())
    }

    /// Prints what has been gathered. Returns whether it still has a reader.
    fn print(&mut self) -> Fallible<bool> {
        if !self.rows.is_empty() {
            self.text += &(self.widths.lay_out(&std::mem::take(&mut self.rows)) + "\n");
        }
        Ok(print_while_read(&std::mem::take(&mut self.text))?)
    }
}
