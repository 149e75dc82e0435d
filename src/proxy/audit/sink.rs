//! The thread that writes the audit log's lines.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use prometheus::IntCounter;
use tracing::warn;

use super::AuditLine;
use crate::metrics::Counted;

const LINES_PER_WRITE: usize = 256;
/// The pause after a short batch, so that a request seldom has to wake this thread.
const GATHERING: Duration = Duration::from_millis(5);

pub(super) struct AuditSink {
    /// `None` for standard output.
    path: Option<PathBuf>,
    file: Option<File>,
}

impl AuditSink {
    pub fn open(path: Option<&Path>) -> io::Result<Self> {
        let mut sink = Self { path: path.map(Into::into), file: None };
        // Test-open the path unless it is a pipe, since opening one waits for its reader.
        let is_plain = |path: &Path| path.metadata().map_or(true, |it| it.is_file() || it.is_dir());
        if path.is_some_and(is_plain) {
            sink.write(b"")?;
        }
        Ok(sink)
    }

    pub fn run(mut self, records: &Receiver<(Box<AuditLine>, Counted)>, dropped: &IntCounter) {
        let mut failing = false;
        let (mut batch, mut lines) = (Vec::new(), Vec::new());
        while let Ok(first) = records.recv() {
            batch.extend([first].into_iter().chain(records.try_iter()).take(LINES_PER_WRITE));
            let outcome = batch.iter().try_for_each(|(record, _)| {
                serde_json::to_writer(&mut lines, record)?;
                lines.write_all(b"\n")
            });
            let outcome = outcome.and_then(|()| self.write(&lines));
            if let Err(error) = &outcome {
                dropped.inc_by(batch.len() as u64);
                if !failing {
                    warn!(%error, "cannot write the audit log; dropping lines");
                }
            }
            failing = outcome.is_err();
            let is_short = batch.len() < LINES_PER_WRITE / 2;
            batch.clear();
            lines.clear();
            if is_short {
                std::thread::sleep(GATHERING);
            }
        }
    }

    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        let Some(path) = &self.path else {
            return io::stdout().write_all(lines);
        };
        let mut file = match self.file.take() {
            Some(file) if still_names(path, &file) => file,
            _ => OpenOptions::new().mode(0o600).append(true).create(true).open(path)?,
        };
        file.write_all(lines)?;
        self.file = Some(file);
        Ok(())
    }
}

/// Whether the path still leads to `file`. It does not once log rotation has moved the file.
fn still_names(path: &Path, file: &File) -> bool {
    matches!((path.metadata(), file.metadata()), (Ok(named), Ok(open)) if named.ino() == open.ino())
}
