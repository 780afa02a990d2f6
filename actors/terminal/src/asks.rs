//! Approvals and questions from anywhere in the tree, put to the person one at a time.

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::Mutex;
use troupe_kernel::Ctx;
use troupe_messages::agent::Agent;
use troupe_messages::frontend::{Respondent, headline, take_asks};
use troupe_messages::policy::{Answer, ApprovalRequest, Question, QuestionRequest, Verdict};
use troupe_messages::tools::Call;
use troupe_text::glimpse;

use crate::screen::Screen;
use crate::style::{Line, Tone, diff, markdown};
use crate::tree::members;

struct Asks {
    screen: Arc<Screen>,
    /// First come, first asked.
    floor: Mutex<()>,
}

pub(crate) fn listen(ctx: &Ctx, screen: Arc<Screen>) {
    take_asks(ctx, &Arc::new(Asks { screen, floor: Mutex::default() }));
}

impl Respondent for Asks {
    async fn approval(&self, request: Arc<ApprovalRequest>) -> Option<Verdict> {
        let ApprovalRequest { call, reason, .. } = &*request;
        let _floor = self.floor.lock().await;
        let asker = name(&call.agent);
        let mut card = heading(&asker, &format!("asks to run {}", call.name()));
        card.extend(Line::each(Tone::Plain, "  ", reason));
        card.extend(particulars(call));
        card.push(Line::new(Tone::Faint, "  y allows it once, n refuses; other words refuse, and go to the agent"));
        self.screen.print(card);
        let line = self.line(&asker, &headline(call.name(), &call.arguments), "Allow? [y/n] ").await?;
        match line.to_lowercase().as_str() {
            "y" | "yes" => return Some(Verdict::AllowedOnce),
            "n" | "no" => {}
            _ => drop(call.agent.steer(line).await.inspect_err(|error| tracing::warn!("that was not sent: {error}"))),
        }
        Some(Verdict::Rejected)
    }

    async fn questions(&self, request: Arc<QuestionRequest>) -> Option<Vec<Answer>> {
        let _floor = self.floor.lock().await;
        let (asker, mut answers) = (name(&request.call.agent), Vec::new());
        for question in &request.questions {
            let topic = question.header.as_ref().map(|header| format!(": {}", glimpse(header)));
            let mut card = heading(&asker, &format!("asks{}", topic.unwrap_or_default()));
            card.extend(
                question.question.lines().map(|line| markdown(&format!("  {line}")).wrapped(crate::tty::size().0)),
            );
            card.extend(question.options.iter().zip(1..).map(|(choice, number)| {
                let description = choice.description.as_ref().map(|description| format!("  {description}"));
                let line = Line::new(Tone::Accent, format!("  {number}. ")).and(Tone::Plain, &choice.label);
                line.and(Tone::Faint, description.unwrap_or_default())
            }));
            self.screen.print(card);
            let prompt = match (question.options.is_empty(), question.multi_select) {
                (true, _) => "Answer: ",
                (false, false) => "A number, or your own answer: ",
                (false, true) => "Numbers, or your own answer: ",
            };
            let gist = glimpse(question.question.lines().next_back().unwrap_or_default());
            answers.push(answer(question, self.line(&asker, &gist, prompt).await?));
        }
        Some(answers)
    }
}

impl Asks {
    /// A bare Enter decides nothing.
    async fn line(&self, asker: &str, gist: &str, prompt: &str) -> Option<String> {
        let summary = Line::new(Tone::Faint, format!("{asker}: {gist}"));
        loop {
            match self.screen.ask(summary.clone(), prompt).await?.trim() {
                "" => {}
                line => return Some(line.to_owned()),
            }
        }
    }
}

fn name(agent: &Agent) -> String {
    let place = members(agent.root()).into_iter().enumerate().find(|(_, member)| member.child_id == *agent.id());
    match place {
        Some((number, member)) if number > 0 => format!("Agent #{number} ({})", glimpse(&member.label)),
        _ if agent.parent().is_none() => "The main agent".to_owned(),
        _ => format!("Agent {}", glimpse(&agent.options().label.unwrap_or_else(|| agent.id().to_string()))),
    }
}

fn heading(name: &str, what: &str) -> Vec<Line> {
    vec![Line::default(), Line::new(Tone::Warning, "? ").and(Tone::Strong, name).and(Tone::Plain, format!(" {what}"))]
}

/// All that the call will do, uncut: a person approves what they see.
fn particulars(call: &Call) -> Vec<Line> {
    let arguments = &*call.arguments;
    let (old, new) = (arguments["old_string"].as_str(), arguments["new_string"].as_str());
    let (mut lines, mut change) = (Vec::new(), Vec::new());
    for (key, value) in arguments.as_object().into_iter().flatten() {
        match (call.name(), key.as_str(), value) {
            ("bash" | "edit" | "write", "justification" | "description" | "sandbox_permissions", _)
            | ("edit", "old_string", _) => {}
            ("bash", "command", Value::String(command)) => change = Line::each(Tone::Strong, "  $ ", command),
            ("write", "content", Value::String(content)) => change = diff("", content),
            ("edit", "new_string", _) => change = diff(old.unwrap_or_default(), new.unwrap_or_default()),
            (_, _, Value::String(text)) => lines.extend(Line::each(Tone::Plain, "  ", &format!("{key}: {text}"))),
            _ => lines.push(Line::new(Tone::Plain, format!("  {key}: {value}"))),
        }
    }
    lines.extend(change);
    lines
}

fn answer(question: &Question, line: String) -> Answer {
    let label = |word: &str| Some(question.options.get(word.parse::<usize>().ok()?.checked_sub(1)?)?.label.clone());
    let named = question.options.iter().find(|choice| choice.label.eq_ignore_ascii_case(&line));
    let numbered = || line.split([',', ' ']).filter(|word| !word.is_empty()).map(label).collect::<Option<Vec<_>>>();
    let picked = named.map(|choice| vec![choice.label.clone()]).or_else(numbered);
    match picked.filter(|picked| picked.len() == 1 || (question.multi_select && !picked.is_empty())) {
        Some(picked) => Answer::new(&question.id, picked),
        None => {
            let mut answer = Answer::new(&question.id, Vec::new());
            answer.custom = Some(line);
            answer
        }
    }
}

#[cfg(test)]
mod tests {
    use troupe_messages::policy::Choice;

    use super::*;

    #[test]
    fn only_numbers_or_labels_that_fit_the_question_pick_choices() {
        let mut question = Question::new("q", "Which?");
        question.options = vec![Choice::new("Red"), Choice::new("Blue")];
        let picked = |question: &Question, line: &str| answer(question, line.to_owned()).selected;
        assert_eq!([picked(&question, "2"), picked(&question, "blue")], [["Blue"], ["Blue"]]);
        for line in ["0", "3", "1 2", "1 but darker", ","] {
            assert_eq!(answer(&question, line.to_owned()).custom.as_deref(), Some(line));
        }
        question.multi_select = true;
        assert_eq!(picked(&question, "2, 1"), ["Blue", "Red"]);
    }
}
