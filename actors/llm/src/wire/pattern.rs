//! Most events of a reply repeat the one before in all but one string, so only that need be parsed.

use std::borrow::Cow;

use super::Text;

/// The JSON of an event on both sides of one string.
pub(super) struct Pattern {
    before: Box<str>,
    after: Box<str>,
}

impl Pattern {
    /// The pattern of `event` around `piece`, if the parser lent that out of it.
    pub(super) fn around(event: &str, piece: &str) -> Option<Self> {
        let start = piece.as_ptr().addr().checked_sub(event.as_ptr().addr())?;
        let before = event.get(..start)?.strip_suffix('"')?;
        let after = event.get(start + piece.len()..)?.strip_prefix('"')?;
        Some(Self { before: before.into(), after: after.into() })
    }

    /// The string that `event` has in that place, if it differs in nothing else.
    pub(super) fn piece<'a>(&self, event: &'a str) -> Option<Cow<'a, str>> {
        let literal = event.strip_prefix(&*self.before)?.strip_suffix(&*self.after)?;
        serde_json::from_str(literal).ok().map(|Text(piece)| piece)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_fits_only_if_it_differs_in_the_one_string() {
        let first = r#"{"index":0,"text":"one"}"#;
        let pattern = Pattern::around(first, &first[19..22]).unwrap();
        assert_eq!(pattern.piece(r#"{"index":0,"text":"t\"wo\n"}"#).unwrap(), "t\"wo\n");
        for other in
            [r#"{"index":1,"text":"a"}"#, r#"{"index":0,"text":"a","error":"b"}"#, r#"{"index":0,"text":null}"#]
        {
            assert_eq!(pattern.piece(other), None, "{other}");
        }
        assert!(Pattern::around(first, &String::from("one")).is_none());
    }
}
