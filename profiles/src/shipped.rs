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
    ("acp", &["base", "acp"]),
    ("base", &["base"]),
    ("headless", &["base", "headless"]),
    ("sdk", &["base", "sdk"]),
    ("sdk-minimal", &["sdk-minimal"]),
    ("terminal", &["base", "terminal"]),
    ("web", &["base", "web"]),
];

pub(crate) const PRESETS: &[(&str, Files)] = &[
    ("cordis", embed!["presets/cordis"]),
    ("minimal", embed!["presets/minimal"]),
    ("ptc", embed!["presets/ptc"]),
    ("standard", embed!["presets/standard"]),
];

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
        "acp" | "acp-app" => embed!["bundles/acp"],
        "terminal" => embed!["bundles/terminal"],
        "headless" => embed!["bundles/headless"],
        "sdk" | "sdk-app" => embed!["bundles/sdk"],
        "sdk-minimal" => embed!["bundles/sdk-minimal"],
        "web" | "web-app" => embed!["bundles/web"],
        _ => return None,
    })
}

/// The names of the profiles that are built in.
pub fn shipped_profiles() -> impl Iterator<Item = &'static str> {
    PROFILES.iter().map(|(name, _)| *name)
}

pub(crate) fn bundles_of(profile: &str) -> Option<&'static [&'static str]> {
    PROFILES.iter().find(|(name, _)| *name == profile).map(|(_, bundles)| *bundles)
}
