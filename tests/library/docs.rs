//! The manual: its links lead somewhere, and its map of the code is true.

use std::path::{Path, PathBuf};

use anyhow::Result;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn pages() -> Result<Vec<PathBuf>> {
    let mut pages = Vec::new();
    for folder in ["", "docs", "docs/reference"] {
        let files = Path::new(ROOT).join(folder).read_dir()?.flatten().map(|entry| entry.path());
        pages.extend(files.filter(|file| file.extension().is_some_and(|ending| ending == "md")));
    }
    Ok(pages)
}

/// The anchors of a page's headings, as GitHub makes them.
fn anchors(page: &str) -> Vec<String> {
    let (mut anchors, mut heading) = (Vec::new(), String::new());
    for event in Parser::new_ext(page, Options::ENABLE_TABLES) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading.push_str(&text),
            Event::End(TagEnd::Heading(_)) => {
                heading.retain(|letter| letter.is_alphanumeric() || " -_".contains(letter));
                anchors.push(heading.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

#[test]
fn every_link_and_anchor_resolves() -> Result<()> {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages()? {
        for event in Parser::new_ext(&std::fs::read_to_string(&page)?, Options::ENABLE_TABLES) {
            let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event else { continue };
            if dest_url.contains("://") {
                continue;
            }
            let (file, anchor) = dest_url.split_once('#').unwrap_or((&dest_url, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = |text: String| anchors(&text).iter().any(|known| known == anchor);
            if !target.exists() || !(anchor.is_empty() || std::fs::read_to_string(target).is_ok_and(has_anchor)) {
                broken.push(format!("{}: {dest_url}", page.strip_prefix(ROOT)?.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 100 && broken.is_empty(), "{broken:#?}");
    Ok(())
}

#[test]
fn the_architecture_page_names_real_files_and_quotes_real_code() -> Result<()> {
    let read = |path: &str| std::fs::read_to_string(Path::new(ROOT).join(path));
    let page = read("docs/architecture.md")?;
    let example = read("examples/service.rs")?;
    let blocks: Vec<_> = page.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    let files: Vec<_> = page.split('`').filter(|word| word.contains('/') && word.ends_with(".rs")).collect();
    assert!(!blocks.is_empty() && !files.is_empty());
    for block in blocks {
        assert!(example.contains(block), "{block}");
    }
    for file in files {
        assert!(read(file).is_ok(), "{file}");
    }
    Ok(())
}
