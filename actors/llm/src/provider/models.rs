//! What is known of models before any patch. docs/providers.md gives the source and its date.

use troupe_messages::llm::Price;

use crate::wire::{CacheRetention, Vendor};

/// A model's id, its window, its default output cap, and US dollars per million tokens of input,
/// output and cache reads. A model whose price rises with the prompt's length is given none.
type Row = (&'static str, u64, u64, Option<[f64; 3]>);

/// Peak rates, so that a budget never counts too little.
const DEEPSEEK: &[Row] = &[
    ("deepseek-flash", 1_000_000, 256_000, Some([0.3, 1.2, 0.006])),
    ("deepseek-v4-flash", 1_000_000, 256_000, Some([0.3, 1.2, 0.006])),
    ("deepseek-v4-pro", 1_000_000, 256_000, Some([1.32, 3.96, 0.044])),
];

const ANTHROPIC: &[Row] = &[
    ("claude-fable-5-2", 1_000_000, 64_000, Some([8.0, 40.0, 0.2])),
    ("claude-fable-5-1", 1_000_000, 64_000, Some([10.0, 50.0, 0.25])),
    ("claude-fable-5", 1_000_000, 64_000, Some([10.0, 50.0, 1.0])),
    ("claude-opus-5-5", 1_000_000, 64_000, Some([4.0, 20.0, 0.2])),
    ("claude-opus-5", 1_000_000, 64_000, Some([5.0, 25.0, 0.5])),
    ("claude-opus-4-8", 1_000_000, 64_000, Some([5.0, 25.0, 0.5])),
    ("claude-opus-4-7", 1_000_000, 64_000, Some([5.0, 25.0, 0.5])),
    ("claude-opus-4-6", 1_000_000, 64_000, Some([5.0, 25.0, 0.5])),
    ("claude-opus-4-5", 200_000, 32_000, Some([5.0, 25.0, 0.5])),
    ("claude-sonnet-5-5", 1_000_000, 64_000, Some([2.0, 10.0, 0.1])),
    ("claude-sonnet-5", 1_000_000, 64_000, Some([2.0, 10.0, 0.2])),
    ("claude-sonnet-4-6", 1_000_000, 64_000, Some([3.0, 15.0, 0.3])),
    ("claude-sonnet-4-5", 200_000, 32_000, Some([3.0, 15.0, 0.3])),
    ("claude-haiku-5-5", 1_000_000, 64_000, None),
    ("claude-haiku-4-5", 200_000, 32_000, Some([1.0, 5.0, 0.1])),
];

/// The window is the limit on input.
const OPENAI: &[Row] = &[
    ("gpt-6.2-astra", 922_000, 128_000, None),
    ("gpt-6.2-sol", 922_000, 128_000, None),
    ("gpt-6.1-sol", 922_000, 128_000, None),
    ("gpt-6.1-terra", 922_000, 128_000, None),
    ("gpt-6-astra", 922_000, 128_000, None),
    ("gpt-6-sol", 922_000, 128_000, None),
    ("gpt-6-luna", 922_000, 128_000, None),
    ("gpt-5.6", 922_000, 128_000, None),
    ("gpt-5.5", 1_050_000, 128_000, None),
    ("gpt-5.4", 1_050_000, 128_000, None),
    ("gpt-5.4-mini", 272_000, 128_000, Some([0.75, 4.5, 0.075])),
    ("gpt-5.4-nano", 272_000, 128_000, Some([0.2, 1.25, 0.02])),
    ("gpt-5.3-codex", 272_000, 128_000, Some([1.75, 14.0, 0.175])),
    ("gpt-5.2", 272_000, 128_000, Some([1.75, 14.0, 0.175])),
    ("gpt-5.1", 272_000, 128_000, Some([1.25, 10.0, 0.125])),
    ("gpt-5", 272_000, 128_000, Some([1.25, 10.0, 0.125])),
    ("gpt-5-mini", 272_000, 128_000, Some([0.25, 2.0, 0.025])),
    ("gpt-4.1", 1_047_576, 32_768, Some([2.0, 8.0, 0.5])),
    ("gpt-4o", 128_000, 16_384, Some([2.5, 10.0, 1.25])),
];

#[derive(Default)]
pub(super) struct Known {
    pub(super) window: Option<u64>,
    pub(super) cap: Option<u64>,
    pub(super) price: Option<Price>,
}

pub(super) fn names(vendor: Vendor) -> impl Iterator<Item = &'static str> {
    let table = match vendor {
        Vendor::DeepSeek => DEEPSEEK,
        Vendor::Anthropic => ANTHROPIC,
        Vendor::OpenAi => OPENAI,
        _ => &[],
    };
    table.iter().map(|row| row.0)
}

pub(super) fn look_up(vendor: Vendor, model: &str, cache: CacheRetention) -> Known {
    let (table, unlisted) = match vendor {
        Vendor::DeepSeek => (DEEPSEEK, Known { window: Some(1_000_000), cap: Some(256_000), price: None }),
        Vendor::Anthropic => (ANTHROPIC, Known { cap: Some(32_000), ..Known::default() }),
        Vendor::OpenAi => (OPENAI, Known::default()),
        _ => return Known::default(),
    };
    // Anthropic's dated snapshots, such as `-20251001`, are the same model.
    let is_date = |suffix: &str| suffix.len() == 8 && suffix.bytes().all(|byte| byte.is_ascii_digit());
    let model = model.rsplit_once('-').filter(|(_, suffix)| is_date(suffix)).map_or(model, |(name, _)| name);
    let Some(&(_, window, cap, rates)) = table.iter().find(|row| row.0 == model) else { return unlisted };
    let price = rates.map(|[input, output, cache_read]| {
        let mut price = Price::new(input, output);
        price.cache_read = Some(cache_read);
        let premium = if cache == CacheRetention::Long { 2.0 } else { 1.25 };
        price.cache_write = (vendor == Vendor::Anthropic).then_some(input * premium);
        price
    });
    Known { window: Some(window), cap: Some(cap), price }
}
