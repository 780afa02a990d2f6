//! Prints rows as YAML that loads again. Libraries spell `!!js` as a long URI and cannot place comments.

use serde_json::Value;

use crate::row::Row;
use crate::yaml::{Kind, Node};

pub(crate) fn rows(rows: &[Row]) -> String {
    let mut out = String::new();
    write_rows(&mut out, rows, "", "");
    if rows.is_empty() { "[]\n".to_owned() } else { out }
}

fn write_rows(out: &mut String, rows: &[Row], indent: &str, parent_origin: &str) {
    let inner = format!("{indent}  ");
    let mut previous = parent_origin.to_owned();
    for row in rows {
        let mut origin = row.at.source.to_string();
        if !row.patched_by.is_empty() {
            origin += &format!(", patched by {}", row.patched_by.join(", "));
        }
        if origin != previous {
            *out += &format!("{indent}# == {}\n", escape_unprintable(&origin));
        }
        *out += &format!("{indent}- id: {}\n{inner}name: {}\n", text(&row.id), text(&row.plugin));
        for (key, node) in row.settings() {
            let mut setting = format!("{inner}{key}:");
            write_value(&mut setting, node, &inner);
            match &*row.plugin {
                "session-persistence-postgres" => out.extend(setting.lines().map(without_password)),
                _ => *out += &setting,
            }
        }
        previous.clone_from(&origin);
        if row.is_group() {
            *out += &format!("{inner}group: true\n{inner}config:{}\n", if row.rows.is_empty() { " []" } else { "" });
            write_rows(out, &row.rows, &format!("{inner}  "), &origin);
        }
    }
}

/// The database's row refuses to load with a password in it, and whoever looks for the reason may show the dump around.
fn without_password(line: &str) -> String {
    let (key, value) = line.split_once(':').unwrap_or_default();
    let credentials = value.split_once("//").and_then(|(_, rest)| rest.rsplit_once('@'));
    let has_password =
        line.contains("password") || credentials.is_some_and(|(credentials, _)| credentials.contains(':'));
    if has_password { format!("{key}: hidden # it holds a password\n") } else { format!("{line}\n") }
}

/// Continues a line that ends in `key:` or `-`.
fn write_value(out: &mut String, node: &Node, indent: &str) {
    let entries: Vec<(String, &Node)> = match &node.kind {
        Kind::Scalar(Value::String(value)) => return *out += &format!(" {}\n", text(value)),
        Kind::Scalar(value) => return *out += &format!(" {value}\n"),
        Kind::Js(code) => return *out += &format!(" !!js {}\n", text(code)),
        Kind::List(items) if items.is_empty() => return *out += " []\n",
        Kind::Map(fields) if fields.is_empty() => return *out += " {}\n",
        Kind::List(items) => items.iter().map(|item| ("-".to_owned(), item)).collect(),
        Kind::Map(fields) => fields.iter().map(|(key, field)| (text(key) + ":", field)).collect(),
    };
    let inner = format!("{indent}  ");
    let after_dash = out.ends_with('-');
    for (index, (lead, node)) in entries.into_iter().enumerate() {
        *out += &match index {
            0 if after_dash => format!(" {lead}"),
            0 => format!("\n{inner}{lead}"),
            _ => format!("{inner}{lead}"),
        };
        write_value(out, node, &inner);
    }
}

/// Bare where no version of YAML could read the text as anything else, and otherwise in quotes.
fn text(text: &str) -> String {
    const KEYWORDS: &[&str] = &["true", "false", "null", "yes", "no", "y", "n", "on", "off", "nan", "inf", "infinity"];
    let bare = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && !text.ends_with(':')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:".contains(c))
        && !KEYWORDS.iter().any(|keyword| text.eq_ignore_ascii_case(keyword));
    if bare { text.to_owned() } else { escape_unprintable(&Value::from(text).to_string()) }
}

/// YAML forbids some characters that JSON allows, and reads others as line breaks.
fn escape_unprintable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}') {
            out += &format!("\\u{:04x}", u32::from(c));
        } else {
            out.push(c);
        }
    }
    out
}
