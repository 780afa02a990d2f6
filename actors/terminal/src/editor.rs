//! The line editor, on a thread of its own. It draws the [`Screen`], and reports what is typed.

use std::borrow::Cow;
use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use reedline::{
    Color, ColumnarMenu, Completer, CompletionResult, EditCommand, EditMode, Emacs, ExternalOutput, FileBackedHistory,
    KeyCode, KeyModifiers, MenuBuilder, Prompt, PromptEditMode, PromptHistorySearch, Reedline, ReedlineEvent,
    ReedlineMenu, ReedlineRawEvent, Signal, SimpleMatchHighlighter, Span, Suggestion, default_emacs_keybindings,
};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use troupe_kernel::Fault;
use troupe_messages::host::Host;
use troupe_text::plain;

use crate::chat::Input;
use crate::screen::{Screen, Warnings};
use crate::style::{Line, Tone};
use crate::tty::{RawMode, Redirection};

const FRAME: Duration = Duration::from_millis(30);
/// How long a terminal that takes no output may hold up the exit.
const PATIENCE: Duration = Duration::from_secs(3);
const MENU: &str = "commands";
// What the keys ask of the loop around the editor.
const ANSWER: &str = "answer";
const INTERRUPT: &str = "interrupt";
const SUSPEND: &str = "suspend";

/// The editor, and with it the terminal, until this is closed or dropped.
pub(crate) struct Editor {
    screen: Arc<Screen>,
    ended: oneshot::Receiver<io::Result<()>>,
    _raw: Arc<RawMode>,
}

/// The screen, in each of the parts that the editor asks for.
#[derive(Clone)]
struct View {
    screen: Arc<Screen>,
    colour: bool,
    stop: Arc<AtomicBool>,
}

/// The prompt as it stays in the scrollback.
struct Spent(View);

struct Keys {
    emacs: Emacs,
    screen: Arc<Screen>,
}

impl Editor {
    pub(crate) fn start(
        host: &Host,
        history: u16,
        screen: Arc<Screen>,
        input: UnboundedSender<Input>,
    ) -> io::Result<Self> {
        let raw = Arc::new(RawMode::enter()?);
        *screen.warnings.lock() = Redirection::lift()?.map_or(Warnings::Shown, Warnings::Redirected);
        let view = View { screen: screen.clone(), colour: host.var("NO_COLOR").is_none(), stop: Arc::default() };
        let ((end, ended), home, mode) = (oneshot::channel(), host.home.clone(), Arc::downgrade(&raw));
        std::thread::Builder::new().name("editor".into()).spawn(move || {
            let suspend = || mode.upgrade().map_or(Ok(()), |mode| mode.suspend());
            let outcome = view.read_lines(view.editor(&home, history), &input, suspend);
            let _ = input.send(Input::Quit);
            let _ = end.send(outcome);
        })?;
        Ok(Self { screen, ended, _raw: raw })
    }

    /// Prints what is pending, takes the prompt away, and gives the terminal back.
    pub(crate) async fn close(mut self) -> io::Result<()> {
        self.screen.change(|frame| frame.closing = true);
        tokio::time::timeout(PATIENCE, &mut self.ended).await.ok().and_then(Result::ok).unwrap_or(Ok(()))
    }
}

impl Drop for Editor {
    fn drop(&mut self) {
        self.screen.change(|frame| frame.closing = true);
        // On its way out the editor puts raw mode back, so it must go before the mode is restored.
        let deadline = std::time::Instant::now() + FRAME * 10;
        while self.ended.try_recv().is_err_and(|error| error == oneshot::error::TryRecvError::Empty)
            && std::time::Instant::now() < deadline
        {
            std::thread::sleep(FRAME);
        }
        *self.screen.warnings.lock() = Warnings::Usual;
    }
}

fn stored_history(home: &Path, size: u16) -> Result<FileBackedHistory, Fault> {
    let path = home.join("history");
    DirBuilder::new().recursive(true).mode(0o700).create(home)?;
    OpenOptions::new().create(true).append(true).mode(0o600).open(&path)?;
    Ok(FileBackedHistory::with_file(size.into(), path)?)
}

fn host_command(name: &str) -> ReedlineEvent {
    ReedlineEvent::ExecuteHostCommand(name.to_owned())
}

impl View {
    fn editor(&self, home: &Path, history: u16) -> Reedline {
        let mut keys = default_emacs_keybindings();
        let complete = ReedlineEvent::UntilFound(vec![ReedlineEvent::Menu(MENU.to_owned()), ReedlineEvent::MenuNext]);
        keys.add_binding(KeyModifiers::NONE, KeyCode::Tab, complete);
        keys.add_binding(
            KeyModifiers::CONTROL,
            KeyCode::Char('j'),
            ReedlineEvent::Edit(vec![EditCommand::InsertNewline]),
        );
        // A search of the history takes no `Multiple`, so there the key only ends the search.
        let interrupt = ReedlineEvent::Multiple(vec![ReedlineEvent::Esc, host_command(INTERRUPT)]);
        keys.add_binding(
            KeyModifiers::CONTROL,
            KeyCode::Char('c'),
            ReedlineEvent::UntilFound(vec![interrupt, ReedlineEvent::Esc]),
        );
        keys.add_binding(KeyModifiers::CONTROL, KeyCode::Char('z'), host_command(SUSPEND));
        let menu = ColumnarMenu::default().with_name(MENU).with_marker("› ");
        let mut editor = Reedline::create()
            .use_bracketed_paste(true)
            .with_ansi_colors(self.colour)
            .with_highlighter(Box::new(SimpleMatchHighlighter::default()))
            .with_edit_mode(Box::new(Keys { emacs: Emacs::new(keys), screen: self.screen.clone() }))
            .with_completer(Box::new(self.clone()))
            .with_quick_completions(true)
            .with_menu(ReedlineMenu::EngineCompleter(Box::new(menu)))
            .with_transient_prompt(Box::new(Spent(self.clone())))
            .with_external_printer(self.clone())
            .with_break_signal(self.stop.clone())
            .with_poll_interval(FRAME);
        let _ = self.screen.repaint.set(editor.repaint_signal());
        match (history > 0).then(|| stored_history(home, history)) {
            Some(Ok(history)) => editor = editor.with_history(Box::new(history)),
            Some(Err(error)) => {
                tracing::warn!("typed lines are not kept in {}: {error}", home.join("history").display())
            }
            None => {}
        }
        editor
    }

    fn read_lines(
        &self,
        mut editor: Reedline,
        input: &UnboundedSender<Input>,
        suspend: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        loop {
            let typed = match editor.read_line(self)? {
                Signal::Success(line) => {
                    // Now rather than at the exit, which a kill skips.
                    let _ = editor.sync_history();
                    Some(Input::Line(line))
                }
                Signal::HostCommand(command) if command == SUSPEND => suspend().map(|()| None)?,
                Signal::HostCommand(command) => {
                    let line = editor.current_buffer_contents().to_owned();
                    editor.run_edit_commands(&[EditCommand::Clear]);
                    if command == ANSWER {
                        self.answer(line)
                    } else {
                        Some(Input::Interrupt { had_draft: !line.is_empty() })
                    }
                }
                Signal::CtrlD => {
                    self.screen.frame().closing = true;
                    Some(Input::Quit)
                }
                _ => return io::stdout().write_all(b"\r\x1b[J"),
            };
            typed.map(|typed| input.send(typed));
        }
    }

    /// Gives `line` to the prompt that was on the screen, unless it is a command.
    fn answer(&self, line: String) -> Option<Input> {
        let name = line.strip_prefix('/').and_then(|rest| rest.split_whitespace().next());
        let mut frame = self.screen.frame();
        if frame.commands.iter().any(|(command, _)| Some(command.as_str()) == name) {
            frame.backlog.push_back(Line::new(Tone::Accent, "› ").and(Tone::Plain, &line));
            return Some(Input::Line(line));
        }
        let Some(ask) = frame.ask.take_if(|ask| ask.drawn) else {
            frame.backlog.push_back(Line::new(Tone::Faint, format!("  too late, so not sent: {line}")));
            return None;
        };
        frame.backlog.push_back(Line::new(Tone::Warning, ask.prompt).and(Tone::Plain, &line));
        let _ = ask.reply.send(line);
        None
    }

    fn indicator(&self) -> Cow<'_, str> {
        let addressee = self.screen.frame().addressee.map(|number| format!("#{number} "));
        Line::new(Tone::Accent, format!("{}› ", addressee.unwrap_or_default())).paint(self.colour).into()
    }
}

impl EditMode for Keys {
    fn parse_event(&mut self, event: ReedlineRawEvent) -> ReedlineEvent {
        match self.emacs.parse_event(event) {
            // An answer takes another way than a line, so that it stays out of the history.
            ReedlineEvent::Enter if self.screen.frame().ask.as_ref().is_some_and(|ask| ask.drawn) => {
                host_command(ANSWER)
            }
            ReedlineEvent::Edit(mut edits) => {
                for edit in &mut edits {
                    if let EditCommand::InsertString(pasted) = edit {
                        *pasted = plain(pasted);
                    }
                }
                ReedlineEvent::Edit(edits)
            }
            other => other,
        }
    }

    fn edit_mode(&self) -> PromptEditMode {
        self.emacs.edit_mode()
    }
}

impl ExternalOutput for View {
    fn drain(&mut self) -> io::Result<Vec<String>> {
        let mut frame = self.screen.frame();
        let dropped = Some(std::mem::take(&mut frame.dropped)).filter(|dropped| *dropped > 0);
        let gap = dropped.map(|dropped| Line::new(Tone::Faint, format!("… {dropped} lines came too fast to show")));
        let mut lines: Vec<_> =
            gap.into_iter().chain(frame.backlog.drain(..)).map(|line| line.paint(self.colour)).collect();
        if frame.closing {
            // The last line also makes the editor draw the prompt once more, now empty.
            lines.push(String::new());
            self.stop.store(true, Ordering::Relaxed);
        }
        Ok(lines)
    }
}

impl Completer for View {
    fn complete(&mut self, line: &str, position: usize) -> CompletionResult {
        let (frame, typed) = (self.screen.frame(), line.get(..position).and_then(|typed| typed.strip_prefix('/')));
        let fitting = frame.commands.iter().filter(|(name, _)| typed.is_some_and(|typed| name.starts_with(typed)));
        let suggestions = fitting.map(|(name, description)| Suggestion {
            value: plain(&format!("/{name}")),
            description: Some(plain(description)),
            span: Span::new(0, position),
            append_whitespace: true,
            ..Suggestion::default()
        });
        CompletionResult::fresh(suggestions.collect::<Vec<_>>())
    }
}

/// Implements the parts of a prompt that are the same while it is live and once it is spent.
macro_rules! common_prompt {
    () => {
        fn render_prompt_right(&self) -> Cow<'_, str> {
            "".into()
        }

        fn render_prompt_multiline_indicator(&self) -> Cow<'_, str> {
            "  ".into()
        }

        fn render_prompt_history_search_indicator(&self, search: PromptHistorySearch) -> Cow<'_, str> {
            format!("search `{}`: ", search.term).into()
        }

        fn get_prompt_color(&self) -> Color {
            Color::Default
        }
    };
}

impl Prompt for View {
    common_prompt!();

    fn render_prompt_left(&self) -> Cow<'_, str> {
        let frame = self.screen.frame();
        if frame.closing {
            return "".into();
        }
        let partial = frame.partial.as_ref().map(|partial| partial.paint(self.colour) + "\n");
        let status = frame.ask.as_ref().map_or(&frame.status, |ask| &ask.summary);
        format!("{}\n{}\n", partial.unwrap_or_default(), status.paint(self.colour)).into()
    }

    fn render_prompt_indicator(&self, _: PromptEditMode) -> Cow<'_, str> {
        let mut frame = self.screen.frame();
        let (closing, explained) = (frame.closing, frame.backlog.is_empty());
        match &mut frame.ask {
            _ if closing => "".into(),
            // What is asked must be on the screen before it can be answered.
            Some(ask) if ask.drawn || explained => {
                ask.drawn = true;
                Line::new(Tone::Warning, &ask.prompt).paint(self.colour).into()
            }
            _ => {
                drop(frame);
                self.indicator()
            }
        }
    }
}

impl Prompt for Spent {
    common_prompt!();

    fn render_prompt_left(&self) -> Cow<'_, str> {
        "\n".into()
    }

    fn render_prompt_indicator(&self, _: PromptEditMode) -> Cow<'_, str> {
        self.0.indicator()
    }
}
