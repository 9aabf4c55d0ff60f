//! Text in aligned columns.

use crate::telemetry::text::escaped;

/// One very long cell must not pad every other row to its width.
const MAX_PADDED_WIDTH: usize = 300;

/// Cells can hold what tenants wrote, so hidden characters are escaped.
pub(super) fn align<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| escaped(&cell).into_owned()));
    let rows: Vec<_> = std::iter::once(heading.map(String::from)).chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });

    let lines = rows.iter().map(|row| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:0$}", width.min(MAX_PADDED_WIDTH)));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}
