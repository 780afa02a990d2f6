// The conversation. The server renders its entries; this puts each in its place.

import { send, sessionPath } from "./api.js";
import { composer } from "./composer.js";
import { announce, button, empty, h, trusted } from "./dom.js";
import { isActive, link, stateName } from "./format.js";

/**
 * @typedef {{entries: {index: number, html: string}[], length: number, nextSeq: number}} Update
 * @typedef {{query: () => URLSearchParams, update: (update: Update) => void}} Feed
 */

const PAGE = 200;
/** A reader who is closer to the end than this is kept at the end. */
const NEAR_END_PX = 60;

/**
 * @param {string} id
 * @param {() => void} reconnect
 * @returns {import("./session.js").Tab}
 */
export function conversationView(id, reconnect) {
  /** @type {Map<number, HTMLElement>} */
  const shown = new Map();
  let [from, last, first, following, state] = [0, PAGE, Infinity, true, ""];

  const showEarlier = () => {
    [from, last, following] = [0, shown.size + PAGE, false];
    reconnect();
  };
  const earlier = button("Show earlier messages", showEarlier, { class: "quiet", hidden: true });
  const blank = empty("What shall we work on?", "Describe a task. Type ", h("kbd", {}, "/"), " for commands, such as /plan to agree on a plan first.");
  blank.hidden = true;
  const list = h("div", { class: "entries", role: "log", "aria-live": "off", "aria-label": "Conversation", onclick: act });
  const scroller = h("div", { class: "scroller", onscroll: noteScroll }, h("div", { class: "column" }, earlier, blank, list));
  const input = composer(id, () => (following = true));

  let lastTop = 0;
  function noteScroll() {
    const nearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
    following = nearEnd || (following && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  }
  const follow = () => following && scroller.scrollTo(0, scroller.scrollHeight);
  new ResizeObserver(follow).observe(scroller);

  /** @param {Update} update */
  function update({ entries, length, nextSeq }) {
    if (from === 0) first = entries[0]?.index ?? length;
    from = nextSeq;
    for (const { index, html } of entries.filter((entry) => entry.index >= first)) place(index, trusted(html));
    for (const [index, element] of shown) {
      if (index >= length && shown.delete(index)) element.remove();
    }
    [earlier.hidden, blank.hidden] = [first === 0, length > 0];
    follow();
  }

  /**
   * @param {number} index
   * @param {HTMLElement} element
   */
  function place(index, element) {
    const old = shown.get(index);
    // What the reader has folded or unfolded stays so.
    const [before, after] = [old, element].map((entry) => entry?.querySelector("details"));
    if (before?.dataset.chosen && after) [after.open, after.dataset.chosen] = [before.open, "yes"];
    if (old) old.replaceWith(element);
    else if (index === first) list.prepend(element);
    else shown.get(index - 1)?.after(element);
    shown.set(index, element);
  }

  /** @param {MouseEvent} event */
  async function act({ target }) {
    if (!(target instanceof HTMLElement)) return;
    target.closest("summary")?.parentElement?.setAttribute("data-chosen", "yes");
    const { action, turn, id: child } = target.dataset;
    if (action === "open" && child) location.hash = link(child);
    if (action === "fork") location.hash = link((await send("POST", `${sessionPath(id)}/fork`, { turn: Number(turn) })).id);
    if (action === "copy") {
      await navigator.clipboard.writeText(target.closest(".code")?.querySelector("pre")?.textContent ?? "");
      target.textContent = "Copied";
      setTimeout(() => (target.textContent = "Copy"), 1500);
    }
  }

  return {
    element: h("div", { class: "conversation" }, scroller, h("div", { class: "dock" }, input.element)),
    feed: { query: () => new URLSearchParams({ session: id, from: String(from), last: String(last) }), update },
    show(session) {
      if (isActive(state) && !isActive(session.state)) announce(`The agent is ${stateName(session.state)}`);
      state = session.state;
      input.show(session);
    },
  };
}
