//! Writing for a terminal or a pipe.

use std::io::{self, IsTerminal, Write};

use crate::util::text::printable;

/// Unlike `println!`, does not panic when the reader of a pipe has seen enough.
pub fn print(text: &str) -> io::Result<()> {
    print_exactly(&format!("{text}\n"))
}

/// Adds no line break.
pub fn print_exactly(text: &str) -> io::Result<()> {
    print_while_read(text).map(drop)
}

/// Returns false once the reader of a pipe has seen enough. A pipe gets the text as it is, and a
/// terminal gets no control character but line breaks and tabs.
pub fn print_while_read(text: &str) -> io::Result<bool> {
    let mut stdout = io::stdout();
    let safe_line = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    let safe =
        stdout.is_terminal().then(|| Vec::from_iter(text.split('\n').map(safe_line)).join("\n"));
    let text = safe.as_deref().unwrap_or(text);
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

pub fn complain(severity: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{severity}: {}", printable(message));
}

/// Columns as kubectl lays them out. The first row is the heading.
pub fn table(rows: &[Vec<String>]) -> String {
    ColumnWidths::default().lay_out(rows)
}

/// The widths of a table that is printed in parts. They only grow, so later rows stay in line.
#[derive(Default)]
pub struct ColumnWidths(Vec<usize>);

impl ColumnWidths {
    pub fn lay_out(&mut self, rows: &[Vec<String>]) -> String {
        let Self(widths) = self;
        for row in rows {
            widths.resize(row.len().max(widths.len()), 0);
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = printable(cell).chars().count().max(*width);
            }
        }
        let line = |row: &Vec<String>| {
            let pad = |(cell, width): (&String, &usize)| {
                let cell = printable(cell);
                let gap = " ".repeat(width + 3 - cell.chars().count());
                cell.into_owned() + &gap
            };
            row.iter().zip(&*widths).map(pad).collect::<String>().trim_end().to_owned()
        };
        Vec::from_iter(rows.iter().map(line)).join("\n")
    }
}
