//! Prompts and files, as several commands read them.

use std::io::IsTerminal;
use std::path::PathBuf;

use troupe_kernel::Fault;
use troupe_text::saved;

const MAX_PROMPT_MIB: u64 = 32;

/// The words, or else standard input.
pub(super) async fn read_prompt(words: Vec<String>) -> Result<String, Fault> {
    if words == ["-"] || (words.is_empty() && !std::io::stdin().is_terminal()) {
        return read(None, MAX_PROMPT_MIB).await;
    }
    let prompt = Some(words.join(" ")).filter(|prompt| !prompt.trim().is_empty());
    Ok(prompt.ok_or("no prompt was given; pass one as an argument, or on stdin")?)
}

/// The text of a file or of standard input, which must hold something.
pub(super) async fn read(file: Option<PathBuf>, limit_mib: u64) -> Result<String, Fault> {
    let name = file.as_ref().map_or_else(|| "the prompt on stdin".to_owned(), |file| file.display().to_string());
    let bytes = troupe_client::input::read(file, limit_mib).await?;
    match saved::text(&bytes).map_err(|reason| format!("{name}: {reason}"))? {
        text if text.trim().is_empty() => Err(format!("{name} is empty").into()),
        text => Ok(text.to_owned()),
    }
}
