//! The settings of dsh's that troupe has no use for. docs/from-dsh.md shows the table.
//!
//! They are dropped from a row's config, with a warning, so no plugin's type has a field for them. One that
//! would have restricted something is refused, since its author counts on it.

use std::fmt;
use std::path::Path;

use serde_json::Value;

use self::Harmless::{AtLeast, HoldsWorkspace, Is, Never};
use self::Section::{Compat, FileSystem, LanguageServer, Model, Plugin, Provider};

pub(crate) const SETTINGS: &[Setting] = &[
    ignore(Plugin("bash-sandbox"), &["cwd"], "a command runs in its agent's working directory"),
    ignore(FileSystem, &["cwd"], "relative paths start at each agent's working directory"),
    ignore(
        Plugin("hmr"),
        &["root", "ignored", "base"],
        "the files that make up the profile are watched, and no others",
    ),
    ignore(
        Plugin("host-webserver"),
        &["compression", "compressionLevel", "compressionThresholdBytes"],
        "responses are not compressed",
    ),
    refuse(
        Plugin("host-webserver"),
        &["tls"],
        Never,
        "troupe does not serve TLS; put a proxy or an SSH tunnel in front",
    ),
    ignore(Plugin("jobs-local"), &["pumpPollMs"], "nothing polls"),
    refuse(Plugin("jobs-local"), &["settledRetainBytes"], AtLeast(16_384), "use `retainBytes`"),
    ignore(
        Provider,
        &["displayName", "defaultInput"],
        "a provider goes by its key, and is sent images until it refuses them",
    ),
    ignore(Provider, &["transport", "websocketConnectTimeoutMs"], "replies always stream over HTTP"),
    ignore(
        Provider,
        &["filesApiTimeoutMs", "fileExpiresAfterSeconds", "fileRefreshMarginSeconds", "fileQuotaCleanupBatch"],
        "images are sent inline, and no file is uploaded",
    ),
    ignore(
        Provider,
        &["imageOffloadByteQuantum", "inlineImageOffloadByteQuantum", "imageOffloadCountQuantum"],
        "images leave a conversation when the provider refuses them",
    ),
    refuse(Provider, &["timeoutMs"], Never, "use `streamIdleTimeoutMs` and `streamProgressTimeoutMs`"),
    refuse(
        Provider,
        &["thinkingBudgets"],
        Never,
        "use `reasoningEffort`, or set the provider's own field in `extraBody`",
    ),
    refuse(Provider, &["maxImagesPerRequest"], AtLeast(600), "use `maxImagesPerMessage` of `attachment-local`"),
    refuse(
        Provider,
        &["maxRequestImageBytes", "maxInlineRequestImageBytes"],
        AtLeast(20_971_520),
        "use `maxMessageImageBytes` of `attachment-local`",
    ),
    refuse(
        Provider,
        &["maxRequestFilesBytes"],
        AtLeast(134_217_728),
        "use `maxMessageImageBytes` of `attachment-local`",
    ),
    refuse(
        Provider,
        &["requestImagePixelBudget"],
        AtLeast(4_194_304),
        "use `normalizedImageMaxPixels` of `attachment-local`",
    ),
    refuse(
        Provider,
        &["requestImageMaxBytes"],
        AtLeast(1_048_576),
        "use `normalizedImageMaxBytes` of `attachment-local`",
    ),
    ignore(
        Model,
        &["name", "description", "input", "inputModalities", "reasoningEfforts", "systemPromptUpdate", "toolUpdate"],
        "these describe a model, and troupe does not read them",
    ),
    refuse(Model, &["imagePixelBudget"], AtLeast(640_000), "use `normalizedImageMaxPixels` of `attachment-local`"),
    refuse(Model, &["imageMaxBytes"], AtLeast(1_048_576), "use `normalizedImageMaxBytes` of `attachment-local`"),
    ignore(
        Compat,
        &[
            "allowEmptySignature",
            "cacheControlFormat",
            "chatTemplateArgs",
            "chatTemplateKwargs",
            "forceAdaptiveThinking",
            "requiresAssistantAfterToolResult",
            "requiresThinkingAsText",
            "requiresToolResultName",
            "supportsCacheControlOnTools",
            "supportsDeveloperRole",
            "supportsEagerToolInputStreaming",
            "supportsFinishReason",
            "supportsLongCacheRetention",
            "supportsMaxOutputTokens",
            "supportsStore",
            "supportsStrictMode",
            "supportsStrictTools",
            "supportsTemperature",
            "supportsThinkingTokenBudget",
            "thinkingFormat",
            "thinkingTokenBudgetField",
            "vllmPriority",
        ],
        "`extraBody` adds a field to requests, or removes one",
    ),
    ignore(LanguageServer, &["maxStderrBytes"], "only a short tail is kept"),
    ignore(Plugin("ptc-runtime-node"), &["launch", "graceMs"], "scripts run inside troupe's own process"),
    refuse(
        Plugin("ptc-runtime-node"),
        &["maxMessageBytes"],
        AtLeast(134_217_728),
        "use `maxOutputBytes` and `maxOldGenerationSizeMb`",
    ),
    refuse(
        Plugin("ptc-runtime-node"),
        &["executionMode"],
        Is("per-call"),
        "scripts share no variables, so keep state in files",
    ),
    ignore(
        Plugin("sandbox-local"),
        &["runnerFailureSignatures"],
        "a runner's failure is told apart without reading its messages",
    ),
    refuse(
        Plugin("sandbox-policy"),
        &["workspaceRoot"],
        HoldsWorkspace,
        "start troupe in that folder, or give the session that workspace",
    ),
    ignore(Plugin("session-persistence-jsonl"), &["listConcurrency"], "listing reads an index"),
    ignore(Plugin("skill"), &["collectCacheMaxEntries"], "no catalogue is cached"),
    ignore(
        Plugin("skill-filesystem"),
        &[
            "watch",
            "watchUsePolling",
            "watchStabilityThresholdMs",
            "watchPollIntervalMs",
            "watchMaxProjects",
            "watchFollowSymlinks",
        ],
        "the folders are read at the start of each turn",
    ),
    ignore(
        Plugin("terminal-bash"),
        &["pollIntervalMs", "exactProbeAfterMs", "handoffGraceMs", "disposeGraceMs"],
        "`idleSilenceMs` and `timeoutMs` decide when a send returns",
    ),
    refuse(Plugin("terminal-bash"), &["maxReadBytes"], AtLeast(262_144), "use `maxResultBytes` of `tool-terminal`"),
    refuse(
        Plugin("terminal-bash"),
        &["shellDialect"],
        Is("bash"),
        "only bash is supported; `shellPath` says which one",
    ),
    refuse(
        Plugin("tool-bash-persistent"),
        &["backendType"],
        Is("shell"),
        "use `sandbox-policy` to confine the shell, or `remote` to move it",
    ),
    ignore(Plugin("tool-fs"), &["readStreamMinSize"], "every read streams"),
    ignore(Plugin("tool-fs-search"), &["graceMs", "stderrMaxBytes"], "a search is no subprocess"),
    refuse(
        Plugin("tool-fs-search"),
        &["searchMetaMaxBytes"],
        AtLeast(65_536),
        "use `globMaxResults` and `grepMaxMatches`",
    ),
    ignore(Plugin("tool-subagent"), &["modelSelectionSettings"], "a call can always name a model"),
    ignore(Plugin("working-directory"), &["defaultDirectory"], "each session starts in its workspace"),
];

pub(crate) struct Setting {
    pub(crate) section: Section<'static>,
    pub(crate) keys: &'static [&'static str],
    /// If it restricts something, the values with which it does not.
    pub(crate) refused_unless: Option<Harmless>,
    /// Why it is not needed, or what to use instead.
    pub(crate) advice: &'static str,
}

const fn ignore(section: Section<'static>, keys: &'static [&'static str], advice: &'static str) -> Setting {
    Setting { section, keys, refused_unless: None, advice }
}

const fn refuse(
    section: Section<'static>,
    keys: &'static [&'static str],
    unless: Harmless,
    advice: &'static str,
) -> Setting {
    Setting { section, keys, refused_unless: Some(unless), advice }
}

/// The part of a config that a key stands in.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Section<'a> {
    Plugin(&'a str),
    FileSystem,
    Provider,
    Model,
    Compat,
    LanguageServer,
}

impl<'a> Section<'a> {
    fn of_plugin(plugin: &'a str) -> Self {
        match plugin {
            "fs-local" | "fs-sandbox" => FileSystem,
            "llm-deepseek-api-key" => Provider,
            other => Plugin(other),
        }
    }

    /// The section of each item in the list or mapping under `key`.
    fn of_items(self, key: &str) -> Option<Self> {
        match (self, key) {
            (Plugin("llm-pi-ai"), "providers") => Some(Provider),
            (Plugin("lsp-stdio"), "servers") => Some(LanguageServer),
            (Provider, "models" | "modelOverrides") => Some(Model),
            _ => None,
        }
    }
}

/// Values that restrict nothing. The bounds and words are dsh's defaults.
#[derive(Clone, Copy)]
pub(crate) enum Harmless {
    Never,
    AtLeast(u32),
    Is(&'static str),
    HoldsWorkspace,
}

impl Harmless {
    fn covers(self, value: &Value, workspace: &Path) -> bool {
        let is_unset = value.is_null() || value.as_object().is_some_and(serde_json::Map::is_empty);
        let holds_workspace = |root| workspace.join(root).canonicalize().is_ok_and(|root| workspace.starts_with(root));
        match self {
            _ if is_unset => true,
            Never => false,
            AtLeast(bound) => value.as_f64().is_some_and(|number| number >= f64::from(bound)),
            Is(word) => value == word,
            HoldsWorkspace => value.as_str().is_some_and(holds_workspace),
        }
    }
}

impl fmt::Display for Harmless {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Never => Ok(()),
            AtLeast(bound) => write!(f, " unless it is at least {bound}"),
            Is(word) => write!(f, " unless it is `{word}`"),
            HoldsWorkspace => f.write_str(" unless it is a folder that holds the workspace"),
        }
    }
}

/// A setting that was taken out of a config.
pub(crate) struct Removed {
    /// Such as `providers.own.timeoutMs`.
    pub(crate) path: String,
    pub(crate) is_refused: bool,
    pub(crate) message: String,
}

/// Takes every setting of the table out of `plugin`'s config.
pub(crate) fn remove(plugin: &str, config: &mut Value, workspace: &Path) -> Vec<Removed> {
    remove_in(Section::of_plugin(plugin), config, "", workspace)
}

fn remove_in(section: Section<'_>, config: &mut Value, prefix: &str, workspace: &Path) -> Vec<Removed> {
    let mut removed = Vec::new();
    let Some(fields) = config.as_object_mut() else { return removed };
    fields.retain(|key, value| {
        let path = format!("{prefix}{key}");
        let setting = SETTINGS.iter().find(|setting| setting.section == section && setting.keys.contains(&&**key));
        if let Some(setting) = setting {
            removed.push(setting.judge(path, value, workspace));
        } else if key == "compat" && matches!(section, Provider | Model) {
            removed.extend(remove_in(Compat, value, &format!("{path}."), workspace));
        } else if let Some(inner) = section.of_items(key) {
            for (step, item) in items(value) {
                removed.extend(remove_in(inner, item, &format!("{path}{step}."), workspace));
            }
        }
        setting.is_none()
    });
    removed
}

/// The items of a list or a mapping, each with its step in a path.
fn items(value: &mut Value) -> Vec<(String, &mut Value)> {
    match value {
        Value::Array(items) => items.iter_mut().enumerate().map(|(index, item)| (format!("[{index}]"), item)).collect(),
        Value::Object(fields) => fields.iter_mut().map(|(key, item)| (format!(".{key}"), item)).collect(),
        _ => Vec::new(),
    }
}

impl Setting {
    fn judge(&self, path: String, value: &Value, workspace: &Path) -> Removed {
        let advice = self.advice;
        let refusal = self.refused_unless.filter(|harmless| !harmless.covers(value, workspace));
        let message = match (refusal, self.refused_unless) {
            (Some(harmless), _) => {
                format!("troupe would not honour this setting, so it is refused{harmless}; {advice}")
            }
            (None, Some(_)) => "ignored, since this value restricts nothing".to_owned(),
            (None, None) => format!("ignored: {advice}"),
        };
        Removed { path, is_refused: refusal.is_some(), message }
    }
}
