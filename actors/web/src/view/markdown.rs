//! Markdown from a model. It can never become markup of its own, run a script or load anything.

use std::sync::OnceLock;

use maud::{Markup, PreEscaped, html};
use pulldown_cmark::{Alignment, CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use syntect::html::{ClassStyle, ClassedHTMLGenerator};
use syntect::parsing::SyntaxSet;
use syntect::util::LinesWithEndings;

/// Larger code, or code with a longer line, is shown plain: grammars are slow, and some backtrack.
const MAX_HIGHLIGHTED: usize = 64 << 10;
const MAX_LINE: usize = 1000;

#[derive(Default)]
pub(crate) struct Markdown {
    grammars: OnceLock<SyntaxSet>,
}

impl Markdown {
    pub(crate) fn render(&self, text: &str) -> Markup {
        render(text, |language, code| self.highlight(language, code))
    }

    /// Without highlighting, for text that is still streaming and will be rendered again.
    pub(super) fn sketch(text: &str) -> Markup {
        render(text, |_, _| None)
    }

    pub(super) fn code(&self, language: &str, code: &str) -> Markup {
        code_block(language, code, self.highlight(language, code))
    }

    fn highlight(&self, language: &str, code: &str) -> Option<Markup> {
        if language.is_empty() || code.len() > MAX_HIGHLIGHTED || code.lines().any(|line| line.len() > MAX_LINE) {
            return None;
        }
        let grammars = self.grammars.get_or_init(SyntaxSet::load_defaults_newlines);
        let grammar = grammars.find_syntax_by_token(match language {
            "ts" | "tsx" | "typescript" | "jsx" | "mjs" => "js",
            "shell" | "console" => "sh",
            other => other,
        })?;
        let classes = ClassStyle::SpacedPrefixed { prefix: "h-" };
        let mut spans = ClassedHTMLGenerator::new_with_class_style(grammar, grammars, classes);
        LinesWithEndings::from(code)
            .try_for_each(|line| spans.parse_html_for_line_which_includes_newline(line))
            .ok()?;
        Some(PreEscaped(spans.finalize()))
    }
}

fn code_block(language: &str, code: &str, highlighted: Option<Markup>) -> Markup {
    html! {
        .code {
            .code-bar { span { (language) } button.quiet type="button" data-action="copy" { "Copy" } }
            pre tabindex="0" { code { @if let Some(spans) = highlighted { (spans) } @else { (code) } } }
        }
    }
}

fn render(text: &str, highlight: impl Fn(&str, &str) -> Option<Markup>) -> Markup {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    let mut parser = Parser::new_ext(text, options);
    let mut safe = Vec::new();
    while let Some(event) = parser.next() {
        safe.push(match event {
            Event::Html(markup) | Event::InlineHtml(markup) => Event::Text(markup),
            Event::Start(Tag::HtmlBlock) => Event::Start(Tag::Paragraph),
            Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::Paragraph),
            Event::Start(Tag::Link { dest_url, .. }) => Event::InlineHtml(anchor("link", &dest_url).into()),
            Event::Start(Tag::Image { dest_url, .. }) => Event::InlineHtml(anchor("image", &dest_url).into()),
            Event::End(TagEnd::Image) => Event::End(TagEnd::Link),
            // Alignment would be an inline style, which the page's policy forbids.
            Event::Start(Tag::Table(columns)) => Event::Start(Tag::Table(vec![Alignment::None; columns.len()])),
            Event::Start(Tag::CodeBlock(kind)) => {
                let lines =
                    parser.by_ref().map_while(|event| if let Event::Text(line) = event { Some(line) } else { None });
                let code: String = lines.map(|line| line.into_string()).collect();
                let info = if let CodeBlockKind::Fenced(info) = &kind { info } else { "" };
                let language = info.split([' ', ',']).next().unwrap_or_default();
                Event::Html(code_block(language, &code, highlight(language, &code)).into_string().into())
            }
            other => other,
        });
    }
    let mut out = String::new();
    pulldown_cmark::html::push_html(&mut out, safe.into_iter());
    html! { .prose { (PreEscaped(out)) } }
}

/// The opening tag of a link, which leads somewhere only if that is the web or mail. An image is a link too.
fn anchor(class: &str, url: &str) -> String {
    let scheme = url.split_once(':').map(|(scheme, _)| scheme.to_ascii_lowercase());
    let href = matches!(scheme.as_deref(), Some("http" | "https" | "mailto")).then_some(url);
    let tag = html! { a class=(class) href=[href] title=(url) target="_blank" rel="noopener noreferrer" {} };
    tag.into_string().trim_end_matches("</a>").to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(text: &str) -> String {
        Markdown::default().render(text).into_string()
    }

    #[test]
    fn markup_in_any_position_stays_text() {
        let tag = r#""><img src=x onerror=alert(1)>"#;
        let places =
            ["{}", "# {}", "a {} b", "`{}`", "```\n{}\n```", "```{}\nx\n```", "```json\n{}\n```", "|a|\n|-|\n|{}|"];
        for place in
            places.into_iter().chain(["[{}](http://a)", "[a](<http://a> '{}')", "![{}](http://a)", "<div>\n{}"])
        {
            let html = rendered(&place.replace("{}", tag));
            assert!(!html.contains("<img"), "{place}: {html}");
        }
    }

    #[test]
    fn only_web_and_mail_links_lead_anywhere() {
        for url in
            ["javascript:alert(1)", "JaVaScRiPt:x", "data:text/html,x", "/api/sessions", "//a.example", "#/settings"]
        {
            assert!(!rendered(&format!("[a]({url})")).contains("href"), "{url}");
        }
        assert!(rendered("[a](https://a.example/?b=1&c)").contains(r#"href="https://a.example/?b=1&amp;c""#));
    }

    #[test]
    fn an_image_becomes_a_link_and_a_table_has_no_inline_style() {
        let html = rendered("![cat](https://a.example/cat.png)\n\n|a|\n|-:|\n|1|");
        assert!(html.contains(r#"<a class="image" href="https://a.example/cat.png""#), "{html}");
        assert!(html.contains("<td>1</td>") && !html.contains("style="), "{html}");
    }

    #[test]
    fn code_is_highlighted_unless_it_is_huge() {
        assert!(rendered("```json\n{\"a\": 1}\n```").contains("h-string"));
        assert!(!rendered(&format!("```json\n\"{}\"\n```", "a".repeat(MAX_LINE))).contains("h-string"));
    }
}
