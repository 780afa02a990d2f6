// The mounted plugins, and the supervision tree that they are the top of.

import { get } from "./api.js";
import { button, fill, h } from "./dom.js";
import { badge } from "./format.js";

/** @typedef {{name: string, state: string, restarts: number, fault?: string, mailbox: number, children: Cell[]}} Cell */

/**
 * A cell, with the sums over all that are below it.
 * @typedef {{cell: Cell, path: string, below: Branch[], actors: number, restarts: number, faults: number}} Branch
 */

const PAGE = 200;

/** @returns {import("./dom.js").View} */
export function systemView() {
  /** @type {Map<string, number>} How many children each unfolded path shows. */
  const unfolded = new Map();
  /** @type {Branch} */
  let root;
  const lead = h("p", { class: "lead" });
  const list = h("ul", { class: "panel cells", "aria-label": "Plugins and their actors" });

  function draw() {
    lead.textContent = `${root.below.length} plugins, ${root.actors} actors, ${root.restarts} restarts. Unfold one to see what it supervises.`;
    fill(list, ...root.below.map(row));
  }

  /**
   * @param {Branch} branch
   * @returns {HTMLElement}
   */
  function row({ cell, path, below, actors, restarts, faults }) {
    // The way to a fault is open until someone folds it.
    const shown = unfolded.get(path) ?? Math.min(PAGE, below.filter(hasFault).length);
    const showOnly = (/** @type {number} */ number) => () => {
      unfolded.set(path, number);
      draw();
    };
    const attributes = { class: "twist", "aria-expanded": String(shown > 0), "aria-label": `Actors below ${path}` };
    const twist = below.length ? button("", showOnly(shown ? 0 : PAGE), attributes) : h("span", { class: "twist" });
    const facts = [
      cell.restarts && `${cell.restarts} restarts`,
      cell.mailbox && `${cell.mailbox} in its mailbox`,
      !shown && actors && `${actors} below`,
      !shown && faults && `${faults} with a fault, ${restarts} restarts`,
    ];
    const more = below.length > shown && h("li", {}, button(`Show more of ${below.length}`, showOnly(shown + PAGE)));
    return h(
      "li",
      { "data-key": `${path} ${shown}` },
      h("div", {}, twist, h("code", {}, cell.name), h("span", { class: "hint" }, facts.filter(Boolean).join(" · ")), badge(cell.state)),
      cell.fault !== undefined && h("p", { class: "fault" }, `Last fault: ${cell.fault}`),
      shown > 0 && h("ul", {}, ...below.slice(0, shown).map(row), more),
    );
  }

  return {
    element: h("div", { class: "page narrow" }, h("h1", {}, "System"), lead, list),
    async refresh() {
      root = summed((await get("/actors")).tree, "");
      draw();
    },
  };
}

/** @param {Branch} branch */
const hasFault = ({ cell, faults }) => cell.fault !== undefined || faults > 0;

/**
 * Branches with a fault come first, so that none hides among a thousand agents.
 * @param {Cell} cell
 * @param {string} path
 * @returns {Branch}
 */
function summed(cell, path) {
  const below = cell.children.map((child) => summed(child, `${path}/${child.name}`));
  below.sort((one, other) => Number(hasFault(other)) - Number(hasFault(one)));
  const sum = (/** @type {(branch: Branch) => number} */ part) => below.reduce((total, branch) => total + part(branch), 0);
  return {
    cell,
    path,
    below,
    actors: sum((branch) => branch.actors + 1),
    restarts: sum((branch) => branch.restarts + branch.cell.restarts),
    faults: sum((branch) => branch.faults + Number(branch.cell.fault !== undefined)),
  };
}
