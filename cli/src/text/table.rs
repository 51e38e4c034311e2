//! Aligned columns.

use unicode_width::UnicodeWidthStr;

use super::terminal;

pub struct Table<const COLUMNS: usize> {
    rows: Vec<[String; COLUMNS]>,
    notes: String,
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    pub fn new(headings: [&str; COLUMNS]) -> Self {
        Self { rows: vec![headings.map(String::from)], notes: String::new() }
    }

    pub fn push(&mut self, cells: [String; COLUMNS]) {
        self.rows.push(cells.map(|cell| terminal::one_line(&cell).into_owned()));
    }

    /// Adds a line under the table.
    pub fn note(&mut self, note: &str) {
        self.notes.extend([&terminal::one_line(note), "\n"]);
    }

    pub fn render(&self) -> String {
        let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
            self.rows.iter().map(|row| row[column].width()).max().unwrap_or_default()
        });
        let mut text = String::new();
        for row in &self.rows {
            for (cell, width) in row.iter().zip(widths) {
                text.push_str(cell);
                text.extend(std::iter::repeat_n(' ', width + 2 - cell.width()));
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        if self.notes.is_empty() { text } else { format!("{text}\n{}", self.notes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_after_wide_and_combining_characters() {
        let mut table = Table::new(["NAME", "COUNT"]);
        table.push(["注文書".into(), "1".into()]);
        table.push(["cafe\u{301}".into(), "2".into()]);
        assert_eq!(table.render(), "NAME    COUNT\n注文書  1\ncafe\u{301}    2\n");
    }
}
