//! HTML as Markdown, within bounds on time and stack.

use std::io;

use htmd::HtmlToMarkdown;
use htmd::node::{Node, NodeType};

/// Parsing takes time by the square of the nesting, which only a bound on tags can limit beforehand.
const MOST_TAGS: usize = 40_000;
/// The parser copies each of these that is left open into every later paragraph.
const FORMATTING: [&str; 13] =
    ["b", "big", "code", "em", "font", "i", "nobr", "s", "small", "strike", "strong", "tt", "u"];
const MOST_LEFT_OPEN: usize = 50;
/// The converter recurses. A deeper page is given as bare text.
const DEEPEST: usize = 128;
const UNREAD: [&str; 8] = ["script", "style", "noscript", "template", "svg", "img", "iframe", "select"];

/// The page as Markdown, and whether its end was left out.
pub(super) fn convert(html: &str) -> io::Result<(String, bool)> {
    let end = cut_point(html);
    let converter = HtmlToMarkdown::builder().skip_tags(UNREAD.to_vec()).build();
    let tree = converter.html_to_tree(&html[..end.unwrap_or(html.len())])?;
    let (depth, text) = depth_and_text(tree.root());
    Ok((if depth > DEEPEST { text } else { converter.convert(&tree)? }, end.is_some()))
}

/// Where the page must be cut, if anywhere.
fn cut_point(html: &str) -> Option<usize> {
    let mut open = [0_usize; FORMATTING.len()];
    let beyond = |&(count, (at, _)): &(usize, (usize, &str))| {
        let tag = &html[at + 1..];
        let (name, change) = tag.strip_prefix('/').map_or((tag, 1), |name| (name, -1));
        let name = name.split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default();
        if let Some(kind) = FORMATTING.iter().position(|kind| kind.eq_ignore_ascii_case(name)) {
            open[kind] = open[kind].saturating_add_signed(change);
        }
        count >= MOST_TAGS || open.iter().sum::<usize>() > MOST_LEFT_OPEN
    };
    html.match_indices('<').enumerate().find(beyond).map(|(_, (at, _))| at)
}

/// How deep the tree goes, and its text.
fn depth_and_text(root: Node<'_>) -> (usize, String) {
    let mut pending = vec![(root, 0)];
    let mut deepest = 0;
    let mut text = String::new();
    while let Some((node, depth)) = pending.pop() {
        deepest = deepest.max(depth);
        if let Some(words) = node.text().filter(|_| node.node_type() == NodeType::Text) {
            text.extend(words.split_whitespace().flat_map(|word| [word, " "]));
        }
        if !node.tag_name().is_some_and(|tag| UNREAD.contains(&tag)) {
            let children = std::iter::successors(node.last_child(), Node::prev_sibling);
            pending.extend(children.map(|child| (child, depth + 1)));
        }
    }
    (deepest, text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structure_stays_and_scripts_go() {
        let html = "<style>p{}</style><h1>Caf&eacute;</h1><script>x()</script><p>See <a href='/b'>this</a>.";
        assert_eq!(convert(html).unwrap(), ("# Café\n\nSee [this](/b).".into(), false));
    }

    #[test]
    fn no_nesting_overflows_the_stack() {
        for (tag, depth) in [("<div>", DEEPEST - 4), ("<ul><li>", DEEPEST / 2 - 4), ("<span>", 2000), ("<svg>", 2000)] {
            assert!(convert(&format!("deep{}down", tag.repeat(depth))).unwrap().0.contains("deep"), "{tag}");
        }
    }

    #[test]
    fn a_page_of_endless_tags_is_cut() {
        for tags in ["</x>".repeat(MOST_TAGS + 1), "<font size=1>".repeat(MOST_LEFT_OPEN + 1)] {
            assert_eq!(convert(&format!("start{tags}end")).unwrap(), ("start".into(), true));
        }
        assert!(!convert(&"<b>x</B>".repeat(MOST_LEFT_OPEN + 1)).unwrap().1);
    }
}
