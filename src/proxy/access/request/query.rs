//! The query parameters that change what kind of request it is.

use super::WatchStart;
use super::segments::has_valid_escapes;

/// The most parameters in a query. Go discards a query that has very many, and `watch` with it.
const MAX_PARAMETERS: usize = 1000;
const AMBIGUOUS: &str =
    "the query's watch or follow parameter is ambiguous; give it once, as true or false";

/// Whether the API server surely reads `dryRun=All`. In doubt, a write counts as a real one.
pub fn has_dry_run(query: &str) -> bool {
    query.split('&').nth(MAX_PARAMETERS).is_none() && query.split('&').any(|it| it == "dryRun=All")
}

/// The first value of a parameter that Go does not drop.
pub fn first_value(query: &str, name: &str) -> Option<String> {
    let pairs = query.split('&').filter(|pair| !pair.contains(';') && has_valid_escapes(pair));
    let mut pairs = pairs.flat_map(|pair| form_urlencoded::parse(pair.as_bytes()));
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into())
}

/// Reads a boolean as kube-apiserver does: any value but `0` and `false` is true, even an empty
/// one.
pub fn flag(query: &str, name: &str) -> Result<bool, &'static str> {
    let mut flag = None;
    for (index, pair) in query.split('&').enumerate() {
        if index == MAX_PARAMETERS {
            return Err("the query has more than 1000 parameters");
        }
        for part in pair.split(';') {
            let Some((_, value)) =
                form_urlencoded::parse(part.as_bytes()).find(|(key, _)| key == name)
            else {
                continue;
            };
            // Refuse what Go would read differently: it drops a pair with a semicolon or a bad
            // escape, and folds case beyond ASCII.
            let is_plain = part == pair && has_valid_escapes(pair) && value.is_ascii();
            let value = !(value == "0" || value.eq_ignore_ascii_case("false"));
            if !is_plain || flag.replace(value).is_some_and(|earlier| earlier != value) {
                return Err(AMBIGUOUS);
            }
        }
    }
    Ok(flag.unwrap_or(false))
}

/// A query that Go might read differently counts as [`WatchStart::CurrentState`], which promises
/// the least.
pub fn watch_start(query: &str) -> WatchStart {
    if flag(query, "sendInitialEvents") == Ok(true) {
        return WatchStart::StreamingList;
    }
    let is_plain = !query.contains(';')
        && has_valid_escapes(query)
        && query.split('&').nth(MAX_PARAMETERS).is_none();
    let version =
        form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "resourceVersion");
    match version {
        Some((_, version)) if is_plain && version.bytes().any(|digit| digit != b'0') => {
            WatchStart::AfterVersion
        }
        _ => WatchStart::CurrentState,
    }
}
