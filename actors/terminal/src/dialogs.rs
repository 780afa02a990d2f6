//! The queue of what waits for the person. One prompt is on the screen at a time.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use crate::screen::{Ask, Scrollback};
use crate::style::{Line, Tone};

/// Prompts that are put one after another, and answered together. Dropping the receiver withdraws them.
pub(crate) struct Dialog {
    prompts: VecDeque<Prompt>,
    answers: Vec<String>,
    reply: oneshot::Sender<Vec<String>>,
}

pub(crate) struct Prompt {
    /// The details, for the scrollback.
    pub(crate) card: Vec<Line>,
    pub(crate) summary: Line,
    pub(crate) text: &'static str,
}

impl Dialog {
    pub(crate) fn new(prompts: Vec<Prompt>, reply: oneshot::Sender<Vec<String>>) -> Self {
        Self { prompts: prompts.into(), answers: Vec::new(), reply }
    }
}

pub(crate) struct Dialogs {
    scrollback: Scrollback,
    /// First come, first asked.
    queue: VecDeque<Dialog>,
    /// The first dialog's present prompt.
    pub(crate) shown: Option<Ask>,
    last_id: u64,
}

impl Dialogs {
    pub(crate) fn new(scrollback: Scrollback) -> Self {
        Self { scrollback, queue: VecDeque::new(), shown: None, last_id: 0 }
    }

    pub(crate) fn push(&mut self, dialog: Dialog) {
        self.queue.push_back(dialog);
        if self.shown.is_none() {
            self.show_next();
        }
    }

    pub(crate) fn answer(&mut self, id: u64, line: &str) {
        let Some((ask, dialog)) = self.shown.take_if(|ask| ask.id == id).zip(self.queue.front_mut()) else {
            return self.scrollback.say(Tone::Faint, &format!("  too late, so not sent: {line}"));
        };
        self.scrollback.print([Line::new(Tone::Warning, ask.prompt).and(Tone::Plain, line)]);
        dialog.answers.push(line.trim().to_owned());
        self.show_next();
    }

    /// Waits until the dialog on the screen is withdrawn, and moves on. It is cancel safe.
    pub(crate) async fn withdrawn(&mut self) {
        let Some(dialog) = self.queue.front_mut() else { return std::future::pending().await };
        dialog.reply.closed().await;
        self.scrollback.say(Tone::Faint, "  (withdrawn)");
        self.show_next();
    }

    fn show_next(&mut self) {
        self.shown = None;
        self.queue.retain(|dialog| !dialog.reply.is_closed());
        while let Some(mut dialog) = self.queue.pop_front() {
            let Some(Prompt { card, summary, text }) = dialog.prompts.pop_front() else {
                let _ = dialog.reply.send(dialog.answers);
                continue;
            };
            self.scrollback.print(card);
            self.last_id += 1;
            self.shown = Some(Ask { id: self.last_id, summary, prompt: text });
            return self.queue.push_front(dialog);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_answer_to_a_withdrawn_prompt_does_not_reach_the_next() {
        let mut dialogs = Dialogs::new(Scrollback::new().0);
        let [first, second] = ["first", "second"].map(|text| {
            let (reply, answers) = oneshot::channel();
            dialogs.push(Dialog::new(vec![Prompt { card: Vec::new(), summary: Line::default(), text }], reply));
            answers
        });

        drop(first);
        dialogs.withdrawn().await;
        dialogs.answer(1, "y");
        dialogs.answer(2, " n ");

        assert_eq!(second.await, Ok(vec!["n".to_owned()]));
        assert!(dialogs.shown.is_none());
    }
}
