//! The `request/header` event, whose tools are the largest part of a short session.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use troupe_messages::llm::{CallConfig, ToolSet};
use troupe_messages::log::{Draft, Record};
use troupe_messages::records::RequestHeader;

/// Remembers the latest tool set as JSON, since agents that start together share one.
#[derive(Default)]
pub(super) struct Headers(Mutex<Option<(Arc<ToolSet>, Arc<RawValue>)>>);

#[derive(Serialize)]
struct Data<'a> {
    header: Prefix<'a>,
    reason: &'a str,
}

#[derive(Serialize)]
struct Prefix<'a> {
    config: &'a CallConfig,
    tools: &'a RawValue,
}

impl Headers {
    /// The same as `record.into()`.
    pub(super) fn draft(&self, record: RequestHeader) -> Draft {
        let Some(tools) = self.json(&record.header.tools) else { return record.into() };
        let data = Data { header: Prefix { config: &record.header.config, tools: &tools }, reason: &record.reason };
        let mut draft = Draft::raw(RequestHeader::TYPE, &data);
        draft.ignorable = RequestHeader::IGNORABLE;
        draft.record = Some(Arc::new(record));
        draft
    }

    fn json(&self, tools: &Arc<ToolSet>) -> Option<Arc<RawValue>> {
        let known = self.0.lock().clone().filter(|(known, _)| Arc::ptr_eq(known, tools));
        known.map(|(_, json)| json).or_else(|| {
            let json = Arc::<RawValue>::from(to_raw_value(tools).ok()?);
            *self.0.lock() = Some((tools.clone(), json.clone()));
            Some(json)
        })
    }
}

#[cfg(test)]
mod tests {
    use troupe_messages::llm::ToolSpec;
    use troupe_messages::records::RequestPrefix;

    use super::*;

    #[test]
    fn a_header_is_logged_as_its_record_would_be_whichever_tools_came_before() {
        let headers = Headers::default();
        let [a, b] = ["a", "b"].map(|name| Arc::new(ToolSet::new(vec![ToolSpec::new(name, "", true.into()).into()])));
        for tools in [&a, &a, &b, &a] {
            let record = RequestHeader::new(RequestPrefix::new(CallConfig::new("p", "m"), tools.clone()), "initial");
            assert_eq!(headers.draft(record.clone()).data.unwrap().get(), Draft::from(record).data.unwrap().get());
        }
    }
}
