//! The chart in the README: a panel of bars for each workload, each panel on its own scale.

use crate::contender::NAMES;
use crate::peers::Row;
use crate::samples::Samples;

const COLUMNS: usize = 2;
const PANEL: (usize, usize) = (410, 122);
const BAR_ROOM: f64 = 250.0;

pub fn draw(workloads: &[(&str, Row)]) -> String {
    let width = 20 + COLUMNS * PANEL.0;
    let height = 52 + workloads.len().div_ceil(COLUMNS) * PANEL.1;
    let panels: String = workloads.iter().enumerate().map(panel).collect();
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="{width}" height="{height}" fill="#fff"/>
<text x="20" y="28" font-size="16" font-weight="bold">CPU per request or event, in microseconds (less is better)</text>
{panels}</svg>
"##
    )
}

fn panel((index, (title, row)): (usize, &(&str, Row))) -> String {
    let x = 20 + index % COLUMNS * PANEL.0;
    let y = 60 + index / COLUMNS * PANEL.1;
    let longest = row.iter().map(Samples::median).fold(0.0, f64::max);
    let bar = |(place, (name, samples)): (usize, (&&str, &Samples))| {
        let top = 10 + place * 21;
        let value = samples.median();
        let length = value / longest * BAR_ROOM;
        let color = if place == 0 { "#0969da" } else { "#afb8c1" };
        let baseline = top + 13;
        let after = 78.0 + length;
        let digits = usize::from(value < 100.0);
        format!(
            r#"<text y="{baseline}">{name}</text><rect x="72" y="{top}" width="{length:.0}" height="16" fill="{color}"/><text x="{after:.0}" y="{baseline}">{value:.digits$}</text>
"#
        )
    };
    let bars: String = NAMES.iter().zip(row).enumerate().map(bar).collect();
    format!(
        "<g transform=\"translate({x} {y})\"><text font-weight=\"bold\">{title}</text>\n{bars}</g>\n"
    )
}
