//! The table that `bench` prints: a line a size, and a column for each method and library.

use crate::support::{console::Console, report::Row, values::show_size};

/// The column of a plain all-reduce by `auto`, followed by the epilogue as a kernel of its own.
pub const UNFUSED: &str = "unfused";

pub struct Table {
    /// Our methods come first.
    pub columns: Vec<&'static str>,
    pub methods: usize,
    pub lines: Vec<Vec<Option<Row>>>,
}

impl Table {
    pub fn print(&self, console: Console) {
        let (has_auto, has_nccl) = (self.columns.contains(&"auto"), self.columns.contains(&"nccl"));
        let is_fused = self.columns.contains(&UNFUSED);
        let shape: &[&str] = if is_fused { &["pattern", "tokens", "hidden"] } else { &[] };
        let mut header =
            [shape, &["size", "type"], &self.columns[..], &["best busbw GB/s"]].concat();
        header.extend(
            has_nccl.then_some("over nccl").into_iter().chain(has_auto.then_some("auto is")),
        );

        let text =
            |line: &Vec<Option<Row>>| {
                let ours = || line[..self.methods].iter().flatten();
                let best = fastest(ours()).expect("our methods always run");
                let mut cells = match best.hidden {
                    Some(hidden) => {
                        let tokens = best.bytes / best.dtype.size() / hidden;
                        vec![best.op.into(), tokens.to_string(), hidden.to_string()]
                    }
                    None => vec![String::new(); shape.len()],
                };
                cells.extend([show_size(best.bytes), best.dtype.to_string()]);
                cells.extend(line.iter().map(|row| match row {
                    None => "n/a".into(),
                    Some(row) if row.wrong > 0 => format!("{:.2} (wrong)", row.time_us),
                    Some(row) => format!("{:.2}", row.time_us),
                }));
                cells.push(format!("{:.1}", best.busbw));
                if has_nccl {
                    let nccl =
                        fastest(line.iter().flatten().filter(|row| row.method.starts_with("nccl")));
                    cells.push(nccl.map_or("n/a".into(), |nccl| {
                        format!("{:.2}x", nccl.time_us / best.time_us)
                    }));
                }
                cells.extend(ours().find(|row| row.auto).map(|row| row.method.clone()));
                cells
            };
        console.table(
            header.into_iter().map(String::from).collect(),
            self.lines.iter().map(text).collect(),
            0,
        );
    }
}

fn fastest<'a>(rows: impl Iterator<Item = &'a Row>) -> Option<&'a Row> {
    rows.min_by(|a, b| a.time_us.total_cmp(&b.time_us))
}
