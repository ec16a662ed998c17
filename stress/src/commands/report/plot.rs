//! Lines on logarithmic axes or over time, as inline SVG. No text of a report gets in here.

use std::{
    error::Error,
    ops::RangeInclusive,
    time::{Duration, UNIX_EPOCH},
};

use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use crate::support::values::show_size;

const SIZE: (u32, u32) = (540, 340);
const MOST_TICKS: usize = 9;
const DATE_TICKS: usize = 4;
const DAY_MS: f64 = 86_400_000.0;
/// A logarithmic axis has no zero, and no measurement lies outside these bounds.
const DRAWABLE: RangeInclusive<f64> = 1e-12..=1e15;
/// Enough for every method, `auto` and every compared library.
const PALETTE: [u32; 16] = [
    0x1f77b4, 0xff7f0e, 0x2ca02c, 0xd62728, 0x9467bd, 0x8c564b, 0xe377c2, 0x17becf, 0xbcbd22,
    0x393b79, 0x00695c, 0x7f7f7f, 0x111111, 0xad1457, 0xc49000, 0x6baed6,
];

/// What runs from left to right.
#[derive(Clone, Copy)]
pub enum Axis {
    Bytes,
    Nodes,
    /// In milliseconds since the Unix epoch. It alone is linear.
    Date,
}

impl Axis {
    pub fn title(self) -> &'static str {
        match self {
            Self::Bytes => "Message size, bytes",
            Self::Nodes => "Nodes",
            Self::Date => "Start of the run, UTC",
        }
    }

    pub fn show(self, value: usize) -> String {
        match self {
            Self::Bytes => show_size(value),
            Self::Nodes => value.to_string(),
            Self::Date => {
                let time = UNIX_EPOCH + Duration::from_millis(value as u64);
                humantime::format_rfc3339_seconds(time)
                    .to_string()
                    .replace('T', " ")
                    .replace('Z', "")
            }
        }
    }

    /// Where `value` lies on a linear scale.
    fn place(self, value: f64) -> i64 {
        (if matches!(self, Self::Date) { value } else { 1000.0 * value.log2() }) as i64
    }

    /// Values that enclose `extent`, with their labels.
    fn ticks(self, extent: (f64, f64)) -> Vec<(f64, String)> {
        let label = |value: f64| self.show(value as usize);
        let Self::Date = self else {
            return size_ticks(extent).into_iter().map(|size| (size, label(size))).collect();
        };
        let step = ((extent.1 - extent.0) / (DATE_TICKS - 1) as f64).max(1000.0);
        let shown = if step >= DAY_MS {
            0.."2026-01-31".len()
        } else {
            "2026-".len().."2026-01-31 02:00:00".len()
        };
        let times = (0..DATE_TICKS).map(|tick| extent.0 + tick as f64 * step);
        times.map(|time| (time, label(time)[shown.clone()].into())).collect()
    }
}

#[derive(Clone, Copy)]
pub struct Pen {
    rgb: u32,
    dashed: bool,
}

impl Pen {
    pub fn new(number: usize, dashed: bool) -> Self {
        Self { rgb: PALETTE[number % PALETTE.len()], dashed }
    }

    /// For what was expected of this pen's line.
    pub fn faint(self) -> Self {
        let halfway_to_white = self.rgb.to_be_bytes().map(|channel| channel.midpoint(0xff));
        Self { rgb: u32::from_be_bytes(halfway_to_white) & 0xff_ffff, dashed: true }
    }

    /// A piece of the line, for a legend.
    pub fn swatch(self) -> Markup {
        html! { span.swatch.dashed[self.dashed] style=(format!("color: #{:06x}", self.rgb)) {} }
    }

    fn colour(self) -> RGBColor {
        let [_, red, green, blue] = self.rgb.to_be_bytes();
        RGBColor(red, green, blue)
    }
}

pub struct Line {
    pen: Pen,
    points: Vec<(f64, f64)>,
}

impl Line {
    /// `points` go from left to right.
    pub fn new(pen: Pen, points: impl Iterator<Item = (f64, f64)>) -> Self {
        let points = points.filter(|(x, y)| DRAWABLE.contains(x) && DRAWABLE.contains(y));
        Self { pen, points: points.collect() }
    }
}

/// None if there is no point to draw.
pub fn draw(lines: &[Line], across: Axis) -> Option<Markup> {
    let points = || lines.iter().flat_map(|line| &line.points);
    let places = across.ticks(extent(points().map(|point| point.0))?);
    let values = value_ticks(extent(points().map(|point| point.1))?);
    let mut svg = String::new();
    draw_into(&mut svg, lines, across, &places, values).expect("drawing into a string cannot fail");
    Some(PreEscaped(svg))
}

fn draw_into(
    svg: &mut String,
    lines: &[Line],
    across: Axis,
    places: &[(f64, String)],
    values: Vec<f64>,
) -> Result<(), Box<dyn Error>> {
    // The margin keeps the outermost ticks and points inside, whatever the rounding.
    let upward = (values[0] / 1.05..values[values.len() - 1] * 1.05).log_scale();
    let ticks = Vec::from_iter(places.iter().map(|&(value, _)| across.place(value)));
    let (first, last) = (ticks[0], ticks[ticks.len() - 1]);
    let rightward = first - (last - first) / 100..last + (last - first) / 100;
    let label = |tick: &i64| places[ticks.partition_point(|own| own < tick)].1.clone();
    let canvas = SVGBackend::with_string(svg, SIZE).into_drawing_area();
    let mut chart = ChartBuilder::on(&canvas)
        .margin(8)
        .margin_right(if matches!(across, Axis::Date) { 52 } else { 20 })
        .x_label_area_size(42)
        .y_label_area_size(52)
        .build_cartesian_2d(
            rightward.with_key_points(ticks.clone()),
            upward.with_key_points(values),
        )?;
    (chart.configure_mesh())
        .bold_line_style(RGBColor(0xe6, 0xe9, 0xed))
        .light_line_style(TRANSPARENT)
        .axis_style(RGBColor(0xb0, 0xb7, 0xc0))
        .label_style(("sans-serif", 15, &RGBColor(0x59, 0x63, 0x6e)))
        .x_desc(across.title())
        .x_label_formatter(&label)
        .y_label_formatter(&|&value| show_value(value))
        .draw()?;
    for Line { pen, points } in lines {
        let (colour, points) = (pen.colour(), points.iter().map(|&(x, y)| (across.place(x), y)));
        let stroke = colour.stroke_width(2);
        match pen.dashed {
            true => chart.draw_series(DashedLineSeries::new(points.clone(), 6, 4, stroke))?,
            false => chart.draw_series(LineSeries::new(points.clone(), stroke))?,
        };
        chart.draw_series(points.map(|point| Circle::new(point, 3, colour.filled())))?;
    }
    Ok(canvas.present()?)
}

fn extent(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// Evenly spaced powers of two that enclose the sizes.
fn size_ticks((low, high): (f64, f64)) -> Vec<f64> {
    powers(2.0, low, high)
}

/// Round values that enclose the data: 1, 2, 5, 10 and so on if few enough, or else powers of ten.
fn value_ticks((low, high): (f64, f64)) -> Vec<f64> {
    let decades = low.log10().floor() as i32 - 1..=high.log10().ceil() as i32 + 1;
    let fine: Vec<f64> =
        decades.flat_map(|power| [1.0, 2.0, 5.0].map(|step| step * 10f64.powi(power))).collect();
    let first = fine.partition_point(|&tick| tick <= low) - 1;
    let last = fine.partition_point(|&tick| tick < high).max(first + 1);
    if last - first < MOST_TICKS { fine[first..=last].into() } else { powers(10.0, low, high) }
}

fn powers(base: f64, low: f64, high: f64) -> Vec<f64> {
    let exponent = |value: f64| value.log2() / base.log2();
    let first = exponent(low).floor() as i32;
    let span = (exponent(high).ceil() as i32 - first).max(1) as usize;
    let stride = span.div_ceil(MOST_TICKS + 1);
    (0..=span.div_ceil(stride)).map(|step| base.powi(first + (step * stride) as i32)).collect()
}

/// A tick has one significant digit.
fn show_value(tick: f64) -> String {
    let short = format!("{tick:.0e}");
    match short.parse::<f64>() {
        Ok(rounded) if (1e-4..1e6).contains(&rounded) => rounded.to_string(),
        _ => short,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_enclose_the_data() {
        let sizes = |low, high| {
            Vec::from_iter(size_ticks((low, high)).iter().map(|&b| show_size(b as usize))).join(" ")
        };
        assert_eq!(sizes(128.0, 134_217_728.0), "128 512 2K 8K 32K 128K 512K 2M 8M 32M 128M");
        assert_eq!(sizes(8192.0, 8192.0), "8K 16K");
        let values =
            |low, high| Vec::from_iter(value_ticks((low, high)).into_iter().map(show_value));
        assert_eq!(values(3.1, 42.0), ["2", "5", "10", "20", "50"]);
        assert_eq!(values(10.0, 10.0), ["10", "20"]);
        assert_eq!(values(0.03, 420.0), ["0.01", "0.1", "1", "10", "100", "1000"]);
    }

    #[test]
    fn points_that_a_logarithmic_axis_lacks_are_left_out() {
        let dots = |points: &[(f64, f64)]| {
            let svg = draw(&[Line::new(Pen::new(0, true), points.iter().copied())], Axis::Bytes);
            svg.map(|svg| svg.0.matches("<circle").count())
        };
        assert_eq!(dots(&[(0.0, 3.0), (8.0, 0.0), (16.0, 1e300)]), None);
        assert_eq!(dots(&[(0.0, 3.0), (8.0, 2.0)]), Some(1));
        assert_eq!(dots(&[(1.0, 1e-12), (1e15, 1e15)]), Some(2));
    }
}
