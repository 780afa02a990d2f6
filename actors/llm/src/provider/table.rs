//! What is known of models before any patch: the rows of `models.tsv`, which `scripts/refresh-models` writes.

use std::sync::LazyLock;

use troupe_messages::llm::{EFFORTS, Price, Tier};

const TEXT: &str = include_str!("models.tsv");
static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| TEXT.lines().filter_map(Row::parse).collect());

/// What a table or a server says of one model.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Facts {
    pub(super) window: Option<u64>,
    /// The longest reply that it can write.
    pub(super) output: Option<u64>,
    pub(super) efforts: Option<Efforts>,
    pub(super) price: Option<Price>,
}

impl Facts {
    /// These facts, with their gaps filled from `other`.
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            window: self.window.or(other.window),
            output: self.output.or(other.output),
            efforts: self.efforts.or(other.efforts),
            price: self.price.or(other.price),
        }
    }
}

/// Which of [`EFFORTS`] a model takes. One that does not reason takes none.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Efforts([bool; EFFORTS.len()]);

impl Efforts {
    pub(super) fn such_that(takes: impl FnMut(&'static str) -> bool) -> Self {
        Self(EFFORTS.map(takes))
    }

    /// The one that is nearest to `wanted`. Of two that are as near, it is the one towards `high`.
    pub(super) fn nearest(self, wanted: &str) -> Option<&'static str> {
        let rank = |name: &str| EFFORTS.iter().position(|effort| *effort == name);
        let wanted = rank(wanted)?;
        let high = rank("high")?;
        let taken = (0..EFFORTS.len()).filter(|rank| self.0[*rank]);
        taken.min_by_key(|rank| (rank.abs_diff(wanted), rank.abs_diff(high))).map(|rank| EFFORTS[rank])
    }
}

struct Row {
    provider: &'static str,
    model: &'static str,
    /// A retired model is no longer offered, but stored sessions need its price.
    retired: bool,
    facts: Facts,
}

/// The models that a provider offers, newest first.
pub(super) fn names(provider: &str) -> impl Iterator<Item = &'static str> {
    ROWS.iter().filter(move |row| row.provider == provider && !row.retired).map(|row| row.model)
}

pub(super) fn facts(provider: &str, model: &str) -> Option<Facts> {
    let find = |model: &str| ROWS.iter().find(|row| row.model == model && row.provider == provider);
    find(model).or_else(|| find(without_date(model)?)).map(|row| row.facts)
}

/// A dated snapshot is the same model as its plain name.
fn without_date(model: &str) -> Option<&str> {
    ["-00000000", "@00000000", "-0000-00-00"].iter().find_map(|form| {
        let (name, date) = model.split_at_checked(model.len().checked_sub(form.len())?)?;
        let shape = date.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
        shape.eq(form.bytes()).then_some(name)
    })
}

impl Row {
    fn parse(line: &'static str) -> Option<Self> {
        let fields = Vec::from_iter(line.split('\t')).try_into().ok().filter(|_| !line.starts_with('#'))?;
        let [provider, model, state, window, output, efforts, rates, above, higher_rates]: [&str; 9] = fields;
        let mut price = parse_price(rates);
        if let Some(price) = &mut price {
            price.long_prompt =
                above.parse().ok().zip(parse_price(higher_rates)).map(|(above, at)| Tier::of(above, at));
        }
        let efforts = (efforts != "-").then(|| Efforts::such_that(|name| efforts.split(',').any(|it| it == name)));
        let facts = Facts { window: window.parse().ok(), output: output.parse().ok(), efforts, price };
        Some(Self { provider, model, retired: state == "retired", facts })
    }
}

fn parse_price(rates: &str) -> Option<Price> {
    let mut rates = rates.split(',').map(|rate| rate.parse().ok());
    let mut price = Price::new(rates.next()??, rates.next()??);
    price.cache_read = rates.next()?;
    price.cache_write = rates.next()?;
    Some(price)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provider::preset::Preset;

    #[test]
    fn every_row_is_read_by_a_shipped_provider() {
        let read = ROWS.iter().filter(|row| Preset::named(row.provider).name == row.provider).count();
        assert_eq!(read, TEXT.lines().filter(|line| !line.starts_with('#')).count());
    }

    #[test]
    fn every_model_of_the_large_vendors_has_a_window_and_a_price() {
        for provider in ["deepseek-official", "anthropic", "openai", "gemini", "xai"] {
            assert!(names(provider).count() > 1, "{provider}");
            for Row { model, facts, .. } in ROWS.iter().filter(|row| row.provider == provider) {
                assert!(facts.window.is_some() && facts.price.is_some(), "{model}");
            }
        }
    }

    #[test]
    fn only_a_date_is_taken_off_a_name() {
        for name in ["m-4-5-20251001", "m-4-5@20251001", "m-4-5-2026-03-05"] {
            assert_eq!(without_date(name), Some("m-4-5"));
        }
        assert_eq!(["m-5-6", "m-2025100", "é-é-é-é-é"].map(without_date), [None; 3]);
    }

    #[test]
    fn an_effort_that_a_model_lacks_becomes_the_nearest() {
        let efforts = Efforts::such_that(|name| ["low", "high", "max"].contains(&name));
        let nearest = EFFORTS.map(|wanted| efforts.nearest(wanted).unwrap());
        assert_eq!(nearest, ["low", "low", "low", "high", "high", "high", "max"]);
        assert_eq!(Efforts::default().nearest("high"), None);
    }
}
