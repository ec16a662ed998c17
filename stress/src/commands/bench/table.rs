//! The tables that `bench` prints: a line a size, and a column for each method and library.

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
    pub fn print_times(&self, console: Console) {
        let (has_auto, has_nccl) = (self.columns.contains(&"auto"), self.columns.contains(&"nccl"));
        let mut header = self.header();
        let remarks = [
            Some("best busbw GB/s"),
            has_nccl.then_some("over nccl"),
            has_auto.then_some("auto is"),
        ];
        header.extend(remarks.into_iter().flatten().map(String::from));

        let text = |line: &Vec<Option<Row>>| {
            let ours = || line[..self.methods].iter().flatten();
            let best = fastest(ours()).expect("a line has a row of ours");
            let mut cells = self.cells(line, |row| format!("{:.2}", row.time_us));
            cells.push(format!("{:.1}", best.busbw));
            if has_nccl {
                let nccl = line.iter().flatten().filter(|row| row.method.starts_with("nccl"));
                let ratio = |nccl: &Row| format!("{:.2}x", nccl.time_us / best.time_us);
                cells.push(fastest(nccl).map_or("n/a".into(), ratio));
            }
            cells.extend(ours().find(|row| row.auto).map(|row| row.method.clone()));
            cells
        };
        console.table(header, self.lines.iter().map(text).collect(), 0);
    }

    pub fn print_bandwidths(&self, console: Console) {
        let both = |row: &Row| format!("{:.2} / {:.2}", row.algbw, row.busbw);
        console.table(
            self.header(),
            self.lines.iter().map(|line| self.cells(line, both)).collect(),
            0,
        );
    }

    /// The columns before the size.
    fn shape(&self) -> &'static [&'static str] {
        let is_sum = |row: &Row| (row.op, row.reduction) == ("all_reduce", Some("sum"));
        match self.columns.contains(&UNFUSED) {
            true => &["pattern", "tokens", "hidden"],
            false if self.lines.iter().flatten().flatten().all(is_sum) => &[],
            false => &["collective", "op"],
        }
    }

    fn header(&self) -> Vec<String> {
        let names = [self.shape(), &["size", "type"], &self.columns].concat();
        names.into_iter().map(String::from).collect()
    }

    /// What was timed, and then `show` of each column.
    fn cells(&self, line: &[Option<Row>], show: impl Fn(&Row) -> String) -> Vec<String> {
        let Row { op, reduction, hidden, bytes, dtype, .. } =
            *line.iter().flatten().next().expect("a line has a row of ours");
        let mut cells = match hidden {
            Some(hidden) => {
                vec![op.into(), (bytes / dtype.size() / hidden).to_string(), hidden.to_string()]
            }
            None if self.shape().len() == 2 => {
                vec![op.into(), reduction.unwrap_or_default().into()]
            }
            None => vec![String::new(); self.shape().len()],
        };
        cells.extend([show_size(bytes), dtype.to_string()]);
        cells.extend(line.iter().map(|row| match row {
            None => "n/a".into(),
            Some(row) if row.wrong > 0 => format!("{} (wrong)", show(row)),
            Some(row) => show(row),
        }));
        cells
    }
}

fn fastest<'a>(rows: impl Iterator<Item = &'a Row>) -> Option<&'a Row> {
    rows.min_by(|a, b| a.time_us.total_cmp(&b.time_us))
}
