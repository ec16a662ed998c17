//! Who waited for whom, as inline SVG. A late rank shows as a dark column.

use std::iter;

use maud::{Markup, html};

use crate::support::text::show_time;

/// Larger jobs are binned, to keep the page small and the cells visible.
const MOST_CELLS_A_SIDE: usize = 32;
const MOST_LABELS_A_SIDE: usize = 8;
/// More than any schedule has steps. A longer one is a circle, such as the two ends of a slow link.
const LONGEST_CHAIN: usize = 16;
const SIDE: f64 = 352.0;
const MARGIN: f64 = 56.0;

/// `waits[r][p]`, a square matrix, is the microseconds that rank r waited for rank p.
pub fn render(waits: &[Vec<f64>]) -> Markup {
    let waits = &traced(waits);
    let Some((most_awaited, total)) = most_awaited(waits) else { return html! {} };
    let bins = Bins::new(waits);
    let longest = bins.cells.iter().flatten().copied().fold(0.0, f64::max);
    html! {
        div {
            h4 { "Who waited for whom" }
            figure.heat {
                (bins.draw(longest))
                figcaption.muted {
                    p { "0" span.ramp {} (show_time(longest)) }
                    "The ranks waited longest for rank " (most_awaited) ": " (show_time(total))
                    " in all. A wait for a rank that was only waiting for another counts for that other."
                    @if bins.width > 1 {
                        " A cell shows the longest wait among " (bins.width) " × " (bins.width)
                        " pairs of ranks."
                    }
                }
            }
        }
    }
}

/// Charges each wait to the rank at the end of its chain.
///
/// A kernel records the peer whose signal it lacks. Between domains, and in a tree, that peer is
/// often just passing on the delay of a rank that the waiter never hears from.
fn traced(waits: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let totals = Vec::from_iter(waits.iter().map(|row| row.iter().sum::<f64>()));
    let mostly_awaited = Vec::from_iter(
        waits
            .iter()
            .zip(&totals)
            .map(|(row, total)| row.iter().position(|&wait| wait > total / 2.0)),
    );
    let trace_row = |(rank, row): (usize, &Vec<f64>)| {
        let mut traced = vec![0.0; row.len()];
        for (peer, &wait) in row.iter().enumerate().filter(|&(_, &wait)| wait > 0.0) {
            // A rank that waited much less than this one was late by itself.
            let next =
                |link: usize| mostly_awaited[link].filter(|_| totals[link] > totals[rank] / 2.0);
            let chain = iter::successors(Some(peer), |&link| next(link).filter(|&own| own != rank));
            traced[chain.take(LONGEST_CHAIN).last().unwrap_or(peer)] += wait;
        }
        traced
    };
    waits.iter().enumerate().map(trace_row).collect()
}

/// With the sum of the waits for it. None if nobody waited.
fn most_awaited(waits: &[Vec<f64>]) -> Option<(usize, f64)> {
    let totals =
        (0..waits.len()).map(|peer| (peer, waits.iter().map(|row| row[peer]).sum::<f64>()));
    totals.filter(|&(_, total)| total > 0.0).max_by(|a, b| a.1.total_cmp(&b.1))
}

struct Bins {
    ranks: usize,
    /// Ranks a bin; the last may have fewer.
    width: usize,
    cells: Vec<Vec<f64>>,
}

impl Bins {
    /// A cell keeps its longest wait, because a mean would hide a single bad link.
    fn new(waits: &[Vec<f64>]) -> Self {
        let (ranks, width) = (waits.len(), waits.len().div_ceil(MOST_CELLS_A_SIDE));
        let mut cells = vec![vec![0.0_f64; ranks.div_ceil(width)]; ranks.div_ceil(width)];
        for (rank, row) in waits.iter().enumerate() {
            for (peer, &wait) in row.iter().enumerate() {
                let cell = &mut cells[rank / width][peer / width];
                *cell = cell.max(wait);
            }
        }
        Self { ranks, width, cells }
    }

    fn name(&self, bin: usize) -> String {
        match (bin * self.width, ((bin + 1) * self.width).min(self.ranks) - 1) {
            (first, last) if first == last => format!("rank {first}"),
            (first, last) => format!("ranks {first}–{last}"),
        }
    }

    fn draw(&self, longest: f64) -> Markup {
        let bins = self.cells.len();
        let step = SIDE / bins as f64;
        let at = |cells: f64| format!("{:.1}", MARGIN + cells * step);
        let (whole, middle) = (MARGIN + SIDE, MARGIN + SIDE / 2.0);
        let size = format!("{:.1}", step - 1.0);
        html! {
            svg viewBox={ "0 0 " (whole) " " (whole) } role="img" aria-label="Waits by rank" {
                text x=(middle) y="16" { "Rank waited for" }
                text x=(-middle) y="10" transform="rotate(-90)" { "Waiting rank" }
                @for bin in (0..bins).step_by(bins.div_ceil(MOST_LABELS_A_SIDE)) {
                    @let centre = at(bin as f64 + 0.5);
                    text x=(centre) y=(MARGIN - 12.0) { (bin * self.width) }
                    text x=(MARGIN - 18.0) y=(centre) { (bin * self.width) }
                }
                @for (row, cells) in self.cells.iter().enumerate() {
                    @for (column, &wait) in cells.iter().enumerate() {
                        rect x=(at(column as f64)) y=(at(row as f64)) width=(size) height=(size)
                            fill-opacity=(format!("{:.2}", 0.04 + 0.96 * wait / longest))
                        {
                            title {
                                (self.name(row)) " waited " (show_time(wait))
                                " for " (self.name(column))
                            }
                        }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_wait_for_columns() {
        let page = render(&[vec![0.0, 2500.0], vec![4.0, 0.0]]).into_string();
        assert!(page.contains(r#"x="232.0" y="56.0" width="175.0" height="175.0" fill-opacity="1.00"><title>rank 0 waited 2.5 ms for rank 1<"#), "{page}");
        assert!(page.contains("longest for rank 1: 2.5 ms in all"));
    }

    #[test]
    fn one_bad_link_among_a_thousand_ranks_stays_visible() {
        let mut waits = vec![vec![1.0; 1000]; 1000];
        waits[40][999] = 3e6;
        let page = render(&waits).into_string();
        assert_eq!(page.matches("<rect").count(), 32 * 32);
        assert!(page.contains(r#""1.00"><title>ranks 32–63 waited 3.0 s for ranks 992–999<"#));
        assert!(page.contains("longest for rank 999"));
    }

    /// Whom each rank waits for in the end, where each waits only for the one in `awaited`.
    fn ends(awaited: &[Option<usize>]) -> Vec<Option<usize>> {
        let row = |own: &Option<usize>| {
            (0..awaited.len()).map(|peer| if *own == Some(peer) { 500.0 } else { 1.0 }).collect()
        };
        let traced = traced(&Vec::from_iter(awaited.iter().map(row)));
        traced.iter().map(|row| row.iter().position(|&wait| wait >= 500.0)).collect()
    }

    #[test]
    fn waits_across_domains_are_charged_to_the_late_rank_and_not_to_its_neighbours() {
        // Three domains of two, in which rank 5 is late.
        let on_rails = [Some(2), Some(5), Some(4), Some(1), Some(5), None];
        assert_eq!(ends(&on_rails), [Some(5), Some(5), Some(5), Some(5), Some(5), None]);
        let slow_link = [Some(1), Some(0), None, None];
        assert_eq!(ends(&slow_link), slow_link);
    }

    #[test]
    fn without_waits_there_is_no_map() {
        assert_eq!(render(&[]).into_string(), "");
        assert_eq!(render(&[vec![0.0]]).into_string(), "");
    }
}
