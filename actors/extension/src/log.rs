//! What plugins print.

use crate::bridge::Meter;

/// How much a plugin may print each second, each line counting as at least [`SHORTEST_LINE`].
pub(crate) const LOG_BYTES: usize = 1 << 20;
const SHORTEST_LINE: usize = 256;

pub(crate) fn log_line(plugin: &str, line: &str, meter: &mut Meter) -> Result<(), String> {
    if !meter.admits(line.len().max(SHORTEST_LINE)) {
        return Err("it flooded its log".into());
    }
    tracing::warn!("plugin `{plugin}`: {}", format!("{line:.4000}").replace(char::is_control, " "));
    Ok(())
}
