// Workflow runs against the clock: each phase, and each agent within it.

import { get, sessionPath } from "./api.js";
import { button, empty, fill, h } from "./dom.js";
import { badge, duration, link } from "./format.js";

/**
 * @typedef {{startedAt: number, endedAt?: ?number}} Span
 * @typedef {Span & {id: string, label: string, phase: ?string, outcome: ?string, attempts: number}} Child
 * @typedef {Span & {name: string, calls: number, stopReason: ?string, phases: (Span & {title: string})[], agents: Child[]}} Run
 */

const PAGE = 50;
const TICK_MS = 1000;

/**
 * @param {string} id
 * @returns {import("./session.js").Tab}
 */
export function timelineView(id) {
  const element = h("div", { class: "page" });
  /** @type {Run[]} */
  let runs = [];
  /** @type {Map<string, string>} */
  let states = new Map();
  let [limit, timer] = [PAGE, 0];

  function draw() {
    const none = empty("No workflow has run here", "Ask the agent to use a workflow, and its phases and agents appear on a timeline.");
    fill(element, ...runs.toReversed().map(chart), runs.length === 0 && none);
    clearTimeout(timer);
    if (element.isConnected && runs.some((run) => !run.endedAt)) timer = window.setTimeout(draw, TICK_MS);
  }

  /** @param {Run} run */
  function chart(run) {
    const end = run.endedAt ?? Date.now();
    const share = (/** @type {number} */ time) => `${((100 * time) / Math.max(1, end - run.startedAt)).toFixed(1)}%`;
    const lane = (/** @type {Node} */ name, /** @type {Span} */ span, /** @type {string} */ state) => {
      const length = (span.endedAt ?? end) - span.startedAt;
      const bar = h("span", { "data-state": state });
      Object.assign(bar.style, { left: share(span.startedAt - run.startedAt), width: share(length) });
      return h("div", { class: "lane" }, name, h("span", { class: "track" }, bar), h("span", {}, state !== "phase" && badge(state)), h("span", {}, duration(length)));
    };
    const showMore = () => {
      limit *= 4;
      draw();
    };
    const titles = new Set([null, ...run.phases.map(({ title }) => title), ...run.agents.map(({ phase }) => phase)]);
    const lanes = [...titles].flatMap((title) => {
      const agents = run.agents.filter(({ phase }) => phase === title);
      return [
        title !== null && lane(h("strong", {}, title), phaseSpan(run, title, agents, end), "phase"),
        ...agents.slice(0, limit).map((agent) => {
          const name = h("a", { href: link(agent.id) }, agent.label, agent.attempts > 1 && ` (${agent.attempts} tries)`);
          return lane(name, agent, states.get(agent.id) ?? agent.outcome ?? "queued");
        }),
        agents.length > limit && button(`Show more of ${agents.length}`, showMore),
      ];
    });
    const done = run.agents.filter(({ endedAt }) => endedAt).length;
    const facts = h("span", { class: "hint" }, `${done} of ${run.calls} agents ended · ${duration(end - run.startedAt)}`);
    const heading = h("div", { class: "heading" }, h("h2", {}, run.name), badge(run.stopReason ?? "running"));
    return h("section", { class: "panel run" }, h("div", { class: "bar" }, heading, facts), ...lanes);
  }

  return {
    element,
    async show() {
      const [found, tree] = await Promise.all(["workflows", "agents"].map((part) => get(`${sessionPath(id)}/${part}`)));
      runs = found.runs;
      states = new Map(tree.agents.map((/** @type {import("./agents.js").Member} */ agent) => [agent.id, agent.state]));
      draw();
    },
  };
}

/**
 * A phase lasts until the next begins, or as long as its agents do.
 * @param {Run} run
 * @param {string} title
 * @param {Child[]} agents
 * @param {number} end
 */
function phaseSpan({ phases }, title, agents, end) {
  const place = phases.findIndex((phase) => phase.title === title);
  const declared = place < 0 ? [] : [{ startedAt: phases[place].startedAt, endedAt: phases[place + 1]?.startedAt }];
  const spans = [...declared, ...agents];
  return {
    startedAt: Math.min(...spans.map(({ startedAt }) => startedAt)),
    endedAt: Math.max(...spans.map(({ endedAt }) => endedAt ?? end)),
  };
}
