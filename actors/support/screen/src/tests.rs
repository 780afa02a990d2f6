use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn shown<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut screen = Screen::default();
    pieces.into_iter().for_each(|piece| screen.feed(piece));
    screen.finish();
    screen.text().to_owned()
}

#[test]
fn each_way_to_draw_leaves_its_last_frame_wherever_the_output_is_split() {
    for (output, expected) in [
        ("a\r\nb\r\r\n\r\n", "a\nb\n\n"),
        ("a long frame\r100%\r", "100%"),
        ("\x1b[1;31mcafé\x1b[0m\x1b[?25l\x1b(B\n", "café\n"),
        ("\x1b]0;title\x07\x1b]8;;http://a\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("\x1b]never ended\nnext", "\nnext"),
        ("wait |\x08/\x08-\x08done", "wait done"),
        ("at 10%\x08\x08\x0899%\x08\x08\x08\n", "at 99%\n"),
        ("N\x08NA\x08A _\x08世", "NA 世"),
        ("top\na 1%\nb 1%\n\x1b[2Aa 100%\nb 50%\n\x1b[1F\x1b[2Kb 100%\nend", "top\na 100%\nb 100%\nend"),
        ("a 1\nb 1\n\x1b[2K\x1b[1A\x1b[2K\x1b[1A\x1b[2K\x1b[Ga 2\nb 2\n", "a 2\nb 2\n"),
        ("a\nb\n\x1b[2A\x1b[2K\ra done\r\x1b[2Bend", "a done\nb\nend"),
        ("log\nbar\nbar\x1b[1A\r\x1b[Jlog 2\n", "log\nlog 2\n"),
        ("x \x1b71%\x1b8100%", "x 100%"),
        ("[    ] task\x1b[3GOK\n", "[ OK ] task\n"),
        ("50% done\x1b[1K\rok\x1b[2Cend", "ok  end"),
        ("error\x1b[H\x1b[2J\x1b[3Jagain", "error\nagain"),
        ("only\x1b[99A\x1b[99B\x1b[99Dline", "line"),
    ] {
        for at in 0..output.len() {
            let (first, second) = output.as_bytes().split_at(at);
            assert_eq!(shown([first, second]), expected, "{output:?} split at {at}");
        }
    }
}

#[test]
fn a_report_gives_each_thing_once_and_a_redrawn_line_again() {
    let mut screen = Screen::default();
    let reports = ["a\n> ", "b\nbar 1", "\x082", "", "\n"].map(|output| {
        screen.feed(output.as_bytes());
        screen.report().to_owned()
    });
    assert_eq!(reports, ["a\n> ", "b\nbar 1", "bar 2", "", "\n"]);
}

#[test]
fn a_sequence_that_never_ends_is_given_up_on() {
    let output = format!("\x1b]{}end", "x".repeat(5000));
    assert!(shown([output.as_bytes()]).ends_with("xend"));
}

fn drawing() -> impl Strategy<Value = String> {
    "([aé世\n\r\x08]|\x1b[78M]|\x1b\\[[0-3]?[A-HJKmsu]|\x1b){0,60}"
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn other_bytes_pass_through(mut bytes in prop::collection::vec(any::<u8>(), 0..200), piece in 1_usize..9) {
        bytes.retain(|byte| ![ESCAPE, b'\r', BACKSPACE].contains(byte));
        prop_assert_eq!(shown(bytes.chunks(piece)), String::from_utf8_lossy(&bytes));
    }

    #[test]
    fn splitting_changes_nothing(output in drawing(), piece in 1_usize..9) {
        prop_assert_eq!(shown(output.as_bytes().chunks(piece)), shown([output.as_bytes()]));
    }

    #[test]
    fn the_cursor_survives_any_scrolling(output in drawing(), piece in 1_usize..9, kept in 0_usize..12) {
        let mut screen = Screen::default();
        for bytes in output.as_bytes().chunks(piece) {
            screen.feed(bytes);
            screen.report();
            screen.scroll_out(screen.text().len().saturating_sub(kept));
            prop_assert!(screen.text().len() <= kept && !screen.before_cursor().contains('\n'));
            prop_assert_eq!(screen.line_feeds(), screen.text().matches('\n').count());
        }
    }
}
