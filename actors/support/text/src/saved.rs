//! Files as people save them. Each error completes a sentence that starts with the file's name.

use serde_json::Value;

/// The text, without a byte order mark.
pub fn text(bytes: &[u8]) -> Result<&str, String> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    Ok(text.ok_or("is not UTF-8 text; save it as UTF-8")?.trim_start_matches('\u{feff}'))
}

/// The JSON value. An error names the usual slips and never quotes the file, which may hold a key.
pub fn json(bytes: &[u8]) -> Result<Value, String> {
    let text = text(bytes)?;
    if text.trim().is_empty() {
        return Err("is empty".to_owned());
    }
    serde_json::from_str(text).map_err(|error| {
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
        let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
        let remedy = match rest.chars().next() {
            Some('/' | '#') => "; JSON has no comments",
            Some('`') => "; remove the Markdown fence",
            Some('\'' | '“' | '”' | '‘' | '’') => "; JSON takes only straight double quotes",
            Some('\u{a0}') => "; that is a no-break space, so retype it",
            _ => "",
        };
        format!("is not JSON: {error}{remedy}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_and_crlf_change_nothing_and_each_slip_is_named() {
        assert_eq!(json("\u{feff}{\r\n\"a\": 1}\r\n".as_bytes()), Ok(serde_json::json!({"a": 1})));
        for (file, cause) in [
            ("{\r\n  // secret\r\n}", "line 2 column 3; JSON has no comments"),
            ("{\"é\": 1 /* secret */}", "no comments"),
            ("```json\n{}\n```", "Markdown fence"),
            ("{'secret': 1}", "double quotes"),
            ("{\"a\": “secret”}", "double quotes"),
            ("{\"a\":\u{a0}1}", "no-break space"),
            ("[1,]", "trailing comma"),
            (" \r\n", "is empty"),
            ("{\0}\0", "UTF-8"),
        ] {
            let why = json(file.as_bytes()).expect_err(file);
            assert!(why.contains(cause) && !why.contains("secret"), "{file:?}: {why}");
        }
    }
}
