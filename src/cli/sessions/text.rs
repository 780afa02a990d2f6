//! Printing what a log holds. Models and tools wrote much of it, so none of it may act on the terminal.

use std::fmt::Write;
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

/// The end of the year 9999, past which a date has no RFC 3339 form.
const LAST_TIME: u64 = 253_402_300_799_999;

/// Whether it moves the cursor, starts an escape sequence or reorders what follows.
fn acts(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes each character that `acts`, and is not `kept`, as JSON would escape it.
fn escape(text: &str, kept: &[char]) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut safe, c| {
        if acts(c) && !kept.contains(&c) {
            let _ = write!(safe, "\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
        safe
    })
}

pub(in crate::cli) fn one_line(text: &str) -> String {
    escape(text, &[])
}

/// Each line after `margin`, so that none can pass for one of ours.
pub(in crate::cli) fn indented(text: &str, margin: &str) -> String {
    text.lines().map(|line| format!("{margin}{}\n", escape(line, &['\t']))).collect()
}

pub(super) fn json_line(value: &impl Serialize) -> serde_json::Result<String> {
    serde_json::to_string(value).map(|json| safe_json(&json))
}

/// The same value. Outside a string, the only characters that act are white space.
pub(super) fn safe_json(json: &str) -> String {
    escape(&json.replace('\r', " "), &['\n', '\t']) + "\n"
}

pub(super) fn time(milliseconds: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(milliseconds.min(LAST_TIME))).to_string()
}

pub(in crate::cli) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(in crate::cli) fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = std::iter::once(heading.map(str::to_owned)).chain(rows.map(|row| row.map(|cell| one_line(&cell))));
    let rows: Vec<_> = rows.collect();
    // One very long cell should not push the rest of every row out of sight.
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).filter(|width| *width <= 60).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}
