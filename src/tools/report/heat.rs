//! A heat map of layers over steps.

use std::collections::BTreeMap;

use super::html::{Text, tail};

const MOST_COLUMNS: usize = 180;
const LEFT: f64 = 270.0;
const WIDTH: f64 = 660.0;
const TOP: usize = 44;
const ROW: usize = 12;
const NOT_FINITE: &str = "#111";

pub(super) const RISING: &[&str] =
    &["#fdf6dc", "#fbe7a6", "#f8cf76", "#f5b053", "#ee8c3e", "#df6633", "#c6432f", "#a1282f"];
pub(super) const DIVERGING: &[&str] = &[
    "#1f4f96", "#4a7fc0", "#86aedb", "#c3d8ee", "#f1f1ef", "#f8d3b4", "#f0a074", "#dc6741",
    "#b0302b",
];

#[derive(Clone, Copy)]
pub(super) enum Cell {
    Empty,
    /// From 0 to 1 along the colours.
    Level(f64),
    NotFinite,
}

pub(super) struct Row {
    pub name: String,
    pub cells: Vec<Cell>,
    /// The text at the row's end.
    pub figure: String,
}

pub(super) struct Scale {
    pub colours: &'static [&'static str],
    pub ends: [String; 2],
    /// The level of an ordinary step. A column that several steps share shows the level that is
    /// furthest from this, so that a spike is not lost.
    pub calm: f64,
}

impl Scale {
    fn colour(&self, cells: &[Cell]) -> Option<&'static str> {
        let mut levels = Vec::new();
        for cell in cells {
            match *cell {
                Cell::NotFinite => return Some(NOT_FINITE),
                Cell::Level(level) => levels.push(level),
                Cell::Empty => {}
            }
        }
        let distance = |level: &f64| (level - self.calm).abs();
        let level = levels.into_iter().max_by(|a, b| distance(a).total_cmp(&distance(b)))?;
        Some(
            self.colours
                [((level * self.colours.len() as f64) as usize).min(self.colours.len() - 1)],
        )
    }

    fn legend(&self) -> String {
        let swatch = |x: f64, colour: &str| {
            format!(r#"<rect x="{x}" y="6" width="18" height="10" fill="{colour}"/>"#)
        };
        let place = |at: usize| LEFT + 18.0 * at as f64;
        let swatches =
            self.colours.iter().enumerate().map(|(at, colour)| swatch(place(at), colour));
        let end = place(self.colours.len());
        format!(
            r#"<text x="{}" y="15" text-anchor="end">{}</text>{}<text x="{}" y="15">{}</text>{}<text x="{}" y="15">NaN or infinity gained</text>"#,
            LEFT - 6.0,
            self.ends[0],
            swatches.collect::<String>(),
            end + 6.0,
            self.ends[1],
            swatch(end + 100.0, NOT_FINITE),
            end + 124.0
        )
    }
}

pub(super) fn draw(steps: &[u64], rows: &[Row], scale: &Scale) -> String {
    let together = steps.len().div_ceil(MOST_COLUMNS);
    let columns = steps.len().div_ceil(together);
    let mut labels = String::new();
    let mut strokes = BTreeMap::<&str, String>::new();
    for (at, Row { name, cells, figure }) in rows.iter().enumerate() {
        let y = TOP + ROW * at + ROW - 2;
        labels += &format!(
            r#"<text x="{}" y="{y}" text-anchor="end"><title>{}</title>{}</text><text x="{}" y="{y}">{figure}</text>"#,
            LEFT - 6.0,
            Text(name),
            Text(&tail(name, 42)),
            LEFT + WIDTH + 6.0
        );
        let colours: Vec<_> = cells.chunks(together).map(|cells| scale.colour(cells)).collect();
        let mut column = 0;
        for run in colours.chunk_by(PartialEq::eq) {
            if let Some(colour) = run[0] {
                *strokes.entry(colour).or_default() += &format!("M{column} {at}.5h{}", run.len());
            }
            column += run.len();
        }
    }
    let column_width = WIDTH / columns as f64;
    for column in (0..columns).step_by(columns.div_ceil(8)) {
        let x = LEFT + column as f64 * column_width;
        labels +=
            &format!(r#"<text x="{x:.0}" y="{}">{}</text>"#, TOP - 5, steps[column * together]);
    }
    let strokes =
        strokes.iter().map(|(colour, path)| format!(r#"<path d="{path}" stroke="{colour}"/>"#));
    format!(
        r#"<svg width="1000" height="{height}" viewBox="0 0 1000 {height}" role="img">{}<text x="{}" y="{}" text-anchor="end">step</text>{labels}
<g transform="translate({LEFT} {TOP}) scale({column_width:.4} {ROW})" stroke-width="0.92" shape-rendering="crispEdges">{}</g></svg>"#,
        scale.legend(),
        LEFT - 6.0,
        TOP - 5,
        strokes.collect::<String>(),
        height = TOP + ROW * rows.len() + 4,
    )
}
