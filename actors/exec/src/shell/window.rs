//! A bounded view of a stream: its start and its end.

/// The share of the limit that goes to the start. Failures usually show at the end.
const HEAD_SHARE: usize = 8;

/// The bytes that have not been read yet, less the middle if they are too many.
pub(super) struct Window {
    limit: usize,
    head: Vec<u8>,
    tail: Vec<u8>,
    omitted: u64,
}

/// What a read gives.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Excerpt {
    pub(super) text: String,
    pub(super) truncated: bool,
}

impl Window {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, head: Vec::new(), tail: Vec::new(), omitted: 0 }
    }

    pub(super) fn widen(&mut self, limit: usize) {
        self.limit = self.limit.max(limit);
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        let room = if self.tail.is_empty() { (self.limit / HEAD_SHARE).saturating_sub(self.head.len()) } else { 0 };
        let (head, tail) = bytes.split_at(room.min(bytes.len()));
        self.head.extend_from_slice(head);
        self.tail.extend_from_slice(tail);
        // Trimming only now and then keeps the copying linear.
        if self.tail.len() > self.limit.saturating_mul(2) {
            self.trim();
        }
    }

    fn trim(&mut self) {
        let excess = (self.head.len() + self.tail.len()).saturating_sub(self.limit);
        self.tail.drain(..excess);
        self.omitted += excess as u64;
    }

    /// Takes what is there. A cut splits no character.
    pub(super) fn take(&mut self) -> Excerpt {
        self.trim();
        let Self { mut head, mut tail, mut omitted, .. } = std::mem::replace(self, Self::new(self.limit));
        let truncated = omitted > 0;
        if truncated {
            let (before, after) = (unfinished(&head), tail.iter().take(3).take_while(|byte| continues(**byte)).count());
            head.truncate(head.len() - before);
            tail.drain(..after);
            omitted += (before + after) as u64;
            head.extend(format!("\n[{omitted} bytes omitted]\n").bytes());
        }
        head.append(&mut tail);
        Excerpt { text: String::from_utf8_lossy(&head).into_owned(), truncated }
    }
}

fn continues(byte: u8) -> bool {
    byte & 0b1100_0000 == 0b1000_0000
}

/// How many bytes at the end are the start of a character that is not complete.
fn unfinished(bytes: &[u8]) -> usize {
    let is_cut_short = |length: &usize| {
        let error = str::from_utf8(&bytes[bytes.len() - length..]).err();
        error.is_some_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (1..=bytes.len().min(3)).find(is_cut_short).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_cut_keeps_the_start_and_the_end_and_splits_no_character(
            text in "[aé語😀]{0,300}", limit in 1_usize..400, piece in 1_usize..90,
        ) {
            let mut window = Window::new(limit);
            text.as_bytes().chunks(piece).for_each(|bytes| window.push(bytes));

            let excerpt = window.take();

            prop_assert_eq!(excerpt.truncated, text.len() > limit);
            if let [head, note, tail] = excerpt.text.split('\n').collect::<Vec<_>>()[..] {
                prop_assert!(text.starts_with(head) && text.ends_with(tail) && head.len() + tail.len() <= limit);
                prop_assert_eq!(note, format!("[{} bytes omitted]", text.len() - head.len() - tail.len()));
            } else {
                prop_assert_eq!(excerpt.text, text);
            }
        }
    }
}
