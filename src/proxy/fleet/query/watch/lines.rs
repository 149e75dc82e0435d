//! Turns a cluster's lists and events into a fleet watch's lines. Each line is put together from
//! values that were parsed, so a cluster cannot forge another's line, nor a mark.

use http::StatusCode;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use serde_json::value::RawValue;

use super::follower::Progress;
use crate::model::{ClusterId, Failure, Refusal};
use crate::net::budget::{Charge, Need};
use crate::proxy::fleet::query::OutputLines;
use crate::proxy::fleet::query::page::{PageError, invalid, join_lines};
use crate::proxy::fleet::query::page_budget::PagePermit;
use crate::util::json;

/// The longest version, token or kind. They are kept or repeated, and real ones are far shorter.
const MAX_TEXT: usize = 4 << 10;

/// A line that is about a cluster, and has no object.
#[derive(Clone, Copy)]
pub enum Mark {
    Synced,
    Reset,
    Gone,
}

/// What came of some events of a watch.
pub struct Changes {
    pub lines: OutputLines,
    /// The version after the last of `lines`, or of a bookmark.
    pub last_version: Option<String>,
    /// An error if an event after `lines` ends the watch.
    pub outcome: Result<(), PageError>,
}

/// A list, or a Table.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListPage<'a> {
    api_version: String,
    kind: String,
    metadata: Cursor,
    #[serde(borrow)]
    items: Option<&'a RawValue>,
    #[serde(borrow)]
    rows: Option<&'a RawValue>,
    #[serde(borrow)]
    column_definitions: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Cursor {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct ClusterEvent<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct ObjectHead {
    kind: Option<IgnoredAny>,
    #[serde(default)]
    metadata: Cursor,
}

#[derive(Deserialize)]
struct StatusCodeOnly {
    code: u16,
}

struct LineWriter<'a> {
    cluster: &'a ClusterId,
    lines: OutputLines,
}

impl Mark {
    pub fn line(self, cluster: &ClusterId) -> String {
        let kind = match self {
            Self::Synced => "SYNCED",
            Self::Reset => "RESET",
            Self::Gone => "GONE",
        };
        format!("{{\"cluster\":\"{cluster}\",\"type\":\"{kind}\"}}\n")
    }
}

/// An ADDED line for each of the page's objects, with SYNCED after the last page's. Returns where the
/// caller stands after them.
pub fn of_page(
    cluster: &ClusterId,
    OutputLines { bytes, permit, mut charge }: OutputLines,
    resets: bool,
) -> Result<(OutputLines, Progress), Refusal> {
    let page: ListPage<'_> = serde_json::from_slice(&bytes).map_err(|_| not_a_list())?;
    let progress = match page.metadata.checked()? {
        Cursor { r#continue: token, .. } if !token.is_empty() => Progress::BeforePage(token),
        Cursor { resource_version: version, .. } if !version.is_empty() => {
            Progress::AfterVersion(version)
        }
        _ => {
            let why = "the resource cannot be watched, since its list has no resourceVersion";
            return Err(Failure::BadUpstream.because(why));
        }
    };
    let kind = match page.kind.strip_suffix("List") {
        Some(kind) if kind.len() + page.api_version.len() <= MAX_TEXT => kind,
        None if page.kind == "Table" && page.api_version.len() <= MAX_TEXT => "Table",
        _ => return Err(not_a_list()),
    };
    let typed = format!("{{\"kind\":{},\"apiVersion\":{},", json!(kind), json!(page.api_version));

    let lines = OutputLines { bytes: Vec::new(), permit, charge: charge.split_off(0) };
    let mut writer = LineWriter { cluster, lines };
    if resets {
        writer.append(&[&Mark::Reset.line(cluster)])?;
    }
    // As in an API server's watch, each row is a Table of its own, and the first has the columns.
    let mut columns = page.column_definitions;
    json::for_each_object(page.rows, not_a_list, |row| {
        let columns = columns.take().map_or("null", RawValue::get);
        writer
            .event("ADDED", &[&typed, "\"columnDefinitions\":", columns, ",\"rows\":[", row, "]}"])
    })?;
    // The items of a built-in resource's list lack the kind that its events have.
    let mut lacks_kind = None;
    json::for_each_object(page.items, not_a_list, |item| {
        let lacks = || serde_json::from_str::<ObjectHead>(item).is_ok_and(|it| it.kind.is_none());
        let members = item[1..].trim_start();
        match *lacks_kind.get_or_insert_with(lacks) && members != "}" {
            true => writer.event("ADDED", &[&typed, members]),
            false => writer.event("ADDED", &[item]),
        }
    })?;
    if matches!(progress, Progress::AfterVersion(_)) {
        writer.append(&[&Mark::Synced.line(cluster)])?;
    }
    Ok((writer.lines, progress))
}

/// The lines for some whole events, up to the first that is an error or cannot be read.
pub fn of_events(cluster: &ClusterId, events: &[u8], charge: Charge) -> Changes {
    let lines = OutputLines { bytes: Vec::new(), permit: PagePermit::default(), charge };
    let mut writer = LineWriter { cluster, lines };
    let mut last_version = None;
    let outcome = serde_json::Deserializer::from_slice(events).into_iter().try_for_each(|event| {
        last_version = Some(writer.change(&event.map_err(|_| invalid())?)?);
        Ok(())
    });
    Changes { lines: writer.lines, last_version, outcome }
}

impl LineWriter<'_> {
    /// Returns the event's version.
    fn change(&mut self, event: &ClusterEvent<'_>) -> Result<String, PageError> {
        let object = event.object.get();
        if event.r#type == "ERROR" {
            let status = serde_json::from_str::<StatusCodeOnly>(object).ok();
            let code = status.and_then(|status| StatusCode::from_u16(status.code).ok());
            let code = code.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
            return Err(PageError::answered(code, object.as_bytes()));
        }
        let head: ObjectHead = serde_json::from_str(object).map_err(|_| not_an_event())?;
        let version = head.metadata.checked()?.resource_version;
        match event.r#type {
            _ if version.is_empty() || !object.starts_with('{') => {
                return Err(not_an_event().into());
            }
            "ADDED" | "MODIFIED" | "DELETED" => self.event(event.r#type, &[object])?,
            "BOOKMARK" => {}
            _ => return Err(not_an_event().into()),
        }
        Ok(version)
    }

    /// Writes a line whose object is the JSON that `parts` make up.
    fn event(&mut self, kind: &str, parts: &[&str]) -> Result<(), Refusal> {
        let head =
            ["{\"cluster\":\"", self.cluster.as_str(), "\",\"type\":\"", kind, "\",\"object\":"];
        let start = self.lines.bytes.len();
        self.append(&[&head, parts, &["}\n"]].concat())?;
        let end = self.lines.bytes.len() - 1;
        join_lines(&mut self.lines.bytes[start..end]);
        Ok(())
    }

    /// Adds all of `parts`, or nothing.
    fn append(&mut self, parts: &[&str]) -> Result<(), Refusal> {
        let OutputLines { bytes, charge, .. } = &mut self.lines;
        let added = parts.iter().map(|part| part.len()).sum::<usize>();
        charge.resize(bytes.len() + added, Need::OpenRequest)?;
        bytes.reserve(added);
        parts.iter().for_each(|part| bytes.extend_from_slice(part.as_bytes()));
        Ok(())
    }
}

impl Cursor {
    fn checked(self) -> Result<Self, Refusal> {
        if self.resource_version.len() + self.r#continue.len() > MAX_TEXT {
            let why = format!("the cluster's resourceVersion or token is over {MAX_TEXT} bytes");
            return Err(Failure::BadUpstream.because(why));
        }
        Ok(self)
    }
}

fn not_a_list() -> Refusal {
    Failure::BadUpstream.because("the cluster's answer is not a list of objects in JSON")
}

fn not_an_event() -> Refusal {
    Failure::BadUpstream.because("the cluster's watch sent something that is not an event")
}
