//! The bundles, profiles and presets that are built in.

macro_rules! embed {
    ($($path:literal),* $(,)?) => {
        &[$((concat!("troupe:", $path), include_str!(concat!("../", $path, ".yml")))),*]
    };
}

/// Files, each as the name that messages and dumps give it, and its text.
type Files = &'static [(&'static str, &'static str)];

/// Each profile with its bundles, in the order that they apply.
pub(crate) const PROFILES: &[(&str, &[&str])] = &[
    ("base", &["base"]),
    ("headless", &["base", "headless"]),
    ("sdk", &["base", "sdk"]),
    ("sdk-minimal", &["sdk-minimal"]),
];

pub(crate) const PRESETS: &[(&str, Files)] =
    &[("minimal", embed!["presets/minimal"]), ("standard", embed!["presets/standard"])];

pub(crate) fn bundle(name: &str) -> Option<Files> {
    Some(match name {
        "base" => embed![
            "bundles/base/session",
            "bundles/base/llm",
            "bundles/base/agent",
            "bundles/base/exec",
            "bundles/base/files",
            "bundles/base/context",
            "bundles/base/orchestration",
            "bundles/base/workflow",
            "bundles/base/toolbox",
            "bundles/base/protocols",
            "bundles/base/extension",
            "bundles/base/delegates",
        ],
        "headless" => embed!["bundles/headless"],
        "sdk" | "sdk-app" => embed!["bundles/sdk"],
        "sdk-minimal" => embed!["bundles/sdk-minimal"],
        _ => return None,
    })
}

pub(crate) fn bundles_of(profile: &str) -> Option<&'static [&'static str]> {
    PROFILES.iter().find(|(name, _)| *name == profile).map(|(_, bundles)| *bundles)
}
