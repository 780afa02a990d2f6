//! The line editor, on a thread of its own. It draws what the conversation shows, and reports what is typed.

mod view;

use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use reedline::{
    ColumnarMenu, EditCommand, Emacs, FileBackedHistory, KeyCode, KeyModifiers, Keybindings, MenuBuilder, Reedline,
    ReedlineEvent, ReedlineMenu, Signal, SimpleMatchHighlighter, default_emacs_keybindings,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{broadcast, oneshot, watch};
use troupe_kernel::Fault;
use troupe_messages::host::Host;

use self::view::{ANSWER, Keys, Printer, View};
use crate::screen::{Frame, Scrollback, Typed, Warnings};
use crate::style::Line;
use crate::tty::{RawMode, Redirection};

const POLL: Duration = Duration::from_millis(30);
/// How long a terminal that takes no output may hold up the exit.
const CLOSE_DEADLINE: Duration = Duration::from_secs(3);
const MENU: &str = "commands";
// What the keys ask of the loop around the editor.
const INTERRUPT: &str = "interrupt";
const SUSPEND: &str = "suspend";

/// The editor, and with it the terminal, until this is closed or dropped.
pub(crate) struct Editor {
    pub(crate) scrollback: Scrollback,
    pub(crate) frame: watch::Sender<Frame>,
    pub(crate) typed: UnboundedReceiver<Typed>,
    warnings: watch::Sender<Warnings>,
    closing: Arc<AtomicBool>,
    ended: oneshot::Receiver<io::Result<()>>,
    _raw: Arc<RawMode>,
}

impl Editor {
    pub(crate) fn start(host: &Host, history: u16, warnings: watch::Sender<Warnings>) -> io::Result<Self> {
        let raw = Arc::new(RawMode::enter()?);
        let (scrollback, lines) = Scrollback::new();
        let (frame, frames) = watch::channel(Frame::default());
        let (report, typed) = unbounded_channel();
        let (end, ended) = oneshot::channel();
        let mut view = View::new(frames, scrollback.clone(), host.var("NO_COLOR").is_none());
        let home = host.home.clone();
        let mode = Arc::downgrade(&raw);
        let editor = Self { scrollback, frame, typed, warnings, closing: view.closing.clone(), ended, _raw: raw };

        editor.warnings.send_replace(match Redirection::lift()? {
            Some(redirection) => Warnings::Redirected(redirection),
            None => Warnings::Shown(editor.scrollback.clone()),
        });
        std::thread::Builder::new().name("editor".into()).spawn(move || {
            let reedline = with_history(reedline(&view, lines), &home, history);
            let suspend = || mode.upgrade().map_or(Ok(()), |mode| mode.suspend());
            let _ = end.send(read_lines(reedline, &mut view, &report, suspend));
        })?;
        Ok(editor)
    }

    /// Prints what is pending, takes the prompt away, and gives the terminal back.
    pub(crate) async fn close(mut self) -> io::Result<()> {
        self.closing.store(true, Ordering::Release);
        match tokio::time::timeout(CLOSE_DEADLINE, &mut self.ended).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(io::Error::other("the line editor crashed")),
            Err(_) => Ok(()),
        }
    }
}

impl Drop for Editor {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::Release);
        // On its way out the editor puts raw mode back, so it must go before the mode is restored.
        let deadline = Instant::now() + POLL * 10;
        while matches!(self.ended.try_recv(), Err(TryRecvError::Empty)) && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
        self.warnings.send_replace(Warnings::Usual);
    }
}

fn reedline(view: &View, lines: broadcast::Receiver<Line>) -> Reedline {
    let menu = ColumnarMenu::default().with_name(MENU).with_marker("› ");
    let stop = Arc::new(AtomicBool::new(false));
    let mut editor = Reedline::create();
    let printer = Printer { view: view.clone(), lines, repaint: editor.repaint_signal(), stop: stop.clone() };
    editor
        .use_bracketed_paste(true)
        .with_ansi_colors(view.colour)
        .with_highlighter(Box::new(SimpleMatchHighlighter::default()))
        .with_edit_mode(Box::new(Keys { emacs: Emacs::new(keybindings()), view: view.clone() }))
        .with_completer(Box::new(view.clone()))
        .with_quick_completions(true)
        .with_menu(ReedlineMenu::EngineCompleter(Box::new(menu)))
        .with_transient_prompt(Box::new(view.transient()))
        .with_external_printer(printer)
        .with_break_signal(stop)
        .with_poll_interval(POLL)
}

fn keybindings() -> Keybindings {
    use ReedlineEvent::{Edit, Esc, ExecuteHostCommand, Menu, MenuNext, Multiple, UntilFound};

    let mut keys = default_emacs_keybindings();
    keys.add_binding(KeyModifiers::NONE, KeyCode::Tab, UntilFound(vec![Menu(MENU.to_owned()), MenuNext]));
    keys.add_binding(KeyModifiers::CONTROL, KeyCode::Char('j'), Edit(vec![EditCommand::InsertNewline]));
    // A search of the history takes no `Multiple`, so there the key only ends the search.
    let interrupt = Multiple(vec![Esc, ExecuteHostCommand(INTERRUPT.to_owned())]);
    keys.add_binding(KeyModifiers::CONTROL, KeyCode::Char('c'), UntilFound(vec![interrupt, Esc]));
    keys.add_binding(KeyModifiers::CONTROL, KeyCode::Char('z'), ExecuteHostCommand(SUSPEND.to_owned()));
    keys
}

fn with_history(editor: Reedline, home: &Path, size: u16) -> Reedline {
    if size == 0 {
        return editor;
    }
    let path = home.join("history");
    let open = || -> Result<_, Fault> {
        DirBuilder::new().recursive(true).mode(0o700).create(home)?;
        OpenOptions::new().create(true).append(true).mode(0o600).open(&path)?;
        Ok(FileBackedHistory::with_file(size.into(), path.clone())?)
    };
    match open() {
        Ok(history) => editor.with_history(Box::new(history)),
        Err(error) => {
            tracing::warn!("typed lines are not kept in {}: {error}", path.display());
            editor
        }
    }
}

fn read_lines(
    mut editor: Reedline,
    view: &mut View,
    report: &UnboundedSender<Typed>,
    suspend: impl Fn() -> io::Result<()>,
) -> io::Result<()> {
    loop {
        let typed = match editor.read_line(view)? {
            Signal::Success(line) => {
                // Now rather than at the exit, which a kill skips.
                let _ = editor.sync_history();
                Some(Typed::Line(line))
            }
            Signal::HostCommand(command) if command == SUSPEND => {
                suspend()?;
                None
            }
            Signal::HostCommand(command) => {
                let line = editor.current_buffer_contents().to_owned();
                editor.run_edit_commands(&[EditCommand::Clear]);
                if command == ANSWER {
                    view.answer(line)
                } else {
                    Some(Typed::Interrupt { had_draft: !line.is_empty() })
                }
            }
            Signal::CtrlD => {
                view.closing.store(true, Ordering::Release);
                Some(Typed::Quit)
            }
            _ => return io::stdout().write_all(b"\r\x1b[J"),
        };
        if let Some(typed) = typed {
            let _ = report.send(typed);
        }
    }
}
