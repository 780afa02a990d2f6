//! Reading one escape sequence, which may arrive in pieces.

use vte::{Params, Parser, Perform};

/// A longer sequence is given up on, so that a stray escape cannot hide what follows it.
const LONGEST: usize = 4096;

/// What a sequence does to the text. Colours, titles and modes do nothing.
#[derive(Clone, Copy)]
pub(crate) enum Action {
    Nothing,
    Up(usize),
    Down(usize),
    Left(usize),
    Right(usize),
    /// Up, and to the start of that line.
    PreviousLine(usize),
    NextLine(usize),
    /// From 0.
    Column(usize),
    /// To a row counted from the top of the screen.
    Jump,
    Save,
    Restore,
    EraseRight,
    EraseLeft,
    EraseLine,
    EraseBelow,
}

#[derive(Default)]
pub(crate) struct Escape {
    /// It holds a buffer, and most output has no sequence at all.
    parser: Option<Box<Parser>>,
    /// The bytes of the unfinished sequence so far.
    length: usize,
}

impl Escape {
    pub(crate) fn is_open(&self) -> bool {
        self.length > 0
    }

    /// Takes the next character of a sequence, and gives its action if that ends it.
    pub(crate) fn advance(&mut self, character: char) -> Option<Action> {
        let mut ending = Ending(None);
        self.parser.get_or_insert_default().advance(&mut ending, character.encode_utf8(&mut [0; 4]).as_bytes());
        self.length = if ending.0.is_some() { 0 } else { self.length + character.len_utf8() };
        if self.length > LONGEST {
            self.abandon();
        }
        ending.0
    }

    pub(crate) fn abandon(&mut self) {
        *self = Self::default();
    }
}

struct Ending(Option<Action>);

impl Perform for Ending {
    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], _ignore: bool, letter: char) {
        let first = params.iter().flatten().next().map_or(0, |first| usize::from(*first));
        let count = first.max(1);
        self.0 = Some(match (letter, first) {
            _ if !intermediates.is_empty() => Action::Nothing,
            ('A', _) => Action::Up(count),
            ('B', _) => Action::Down(count),
            ('C', _) => Action::Right(count),
            ('D', _) => Action::Left(count),
            ('E', _) => Action::NextLine(count),
            ('F', _) => Action::PreviousLine(count),
            ('G', _) => Action::Column(count - 1),
            ('H' | 'f', _) => Action::Jump,
            ('J', 0) => Action::EraseBelow,
            ('K', 0) => Action::EraseRight,
            ('K', 1) => Action::EraseLeft,
            ('K', 2) => Action::EraseLine,
            ('s', _) => Action::Save,
            ('u', _) => Action::Restore,
            _ => Action::Nothing,
        });
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _ignore: bool, letter: u8) {
        self.0 = Some(match (intermediates, letter) {
            ([], b'M') => Action::Up(1),
            ([], b'7') => Action::Save,
            ([], b'8') => Action::Restore,
            _ => Action::Nothing,
        });
    }

    fn osc_dispatch(&mut self, _: &[&[u8]], bell_terminated: bool) {
        // Otherwise the escape that ended it starts another sequence.
        self.0 = bell_terminated.then_some(Action::Nothing);
    }

    /// A malformed sequence can end without being dispatched.
    fn print(&mut self, _: char) {
        self.0 = Some(Action::Nothing);
    }
}
