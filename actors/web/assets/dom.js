// Building elements. Strings always become text; only `trusted` takes markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * What the router shows. `refresh` runs at once, and whenever the server says that something changed.
 * @typedef {{element: HTMLElement, refresh?: () => Promise<void>}} View
 */

/**
 * An element. An attribute named `on…` is a listener, and one that is false or absent is left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, unknown>} [attributes]
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      element.addEventListener(name.slice(2), attempt((event) => value(event)));
    } else if (value !== false && value !== undefined && value !== null) {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
  element.append(...present(children));
  return element;
}

/** @param {Child[]} children */
const present = (children) => /** @type {(Node | string)[]} */ (children.filter(Boolean));

/**
 * Replaces the children, but keeps the nodes that are the same, so that a live list loses no click and no focus.
 * A kept node keeps its listeners, so give one whose listeners differ a `data-key` that does too.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  const controls = () => [...parent.querySelectorAll("a, button")].filter((one) => one instanceof HTMLElement);
  const key = (/** @type {HTMLElement} */ control) => control.getAttribute("href") ?? control.ariaLabel ?? control.textContent;
  const focused = controls().find((control) => control === document.activeElement);
  morph(parent, h("div", {}, ...children));
  if (focused?.isConnected === false) controls().find((control) => key(control) === key(focused))?.focus({ preventScroll: true });
}

/**
 * @param {Node} parent
 * @param {Node} model
 */
function morph(parent, model) {
  const [olds, news] = [[...parent.childNodes], [...model.childNodes]];
  for (const [index, next] of news.entries()) {
    const old = olds[index];
    if (!old) parent.appendChild(next);
    else if (old.cloneNode().isEqualNode(next.cloneNode())) morph(old, next);
    else old.replaceWith(next);
  }
  for (const old of olds.slice(news.length)) old.remove();
}

/**
 * Markup that the server has rendered, and escaped.
 * @param {string} html
 */
export function trusted(html) {
  const element = h("div");
  element.innerHTML = html;
  return element;
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

let toastTimer = 0;

/**
 * An event handler that shows its failure.
 * @param {(event: Event) => unknown} handler
 */
export function attempt(handler) {
  return async (/** @type {Event} */ event) => {
    try {
      await handler(event);
    } catch (error) {
      const toast = byId("toast");
      toast.textContent = messageOf(error);
      toast.hidden = false;
      clearTimeout(toastTimer);
      toastTimer = window.setTimeout(() => (toast.hidden = true), 8000);
    }
  };
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * Says something to screen readers.
 * @param {string} text
 */
export function announce(text) {
  byId("announcer").textContent = text;
}

/**
 * A form that is sent once at a time, and shows its failure in place.
 * @param {string} className
 * @param {(event: SubmitEvent) => Promise<unknown>} submit
 * @param {Child[]} children
 */
export function form(className, submit, ...children) {
  const problem = h("p", { class: "problem", role: "alert" });
  const onsubmit = async (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    if (element.ariaBusy) return;
    [element.ariaBusy, problem.textContent] = ["true", ""];
    try {
      await submit(event);
    } catch (error) {
      problem.textContent = messageOf(error);
    }
    element.ariaBusy = null;
  };
  const element = h("form", { class: className, onsubmit }, ...children, problem);
  return element;
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export const field = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);

/**
 * @param {string} label
 * @param {(event: Event) => unknown} onclick
 * @param {Record<string, unknown>} [attributes]
 */
export const button = (label, onclick, attributes = { class: "quiet" }) =>
  h("button", { type: "button", onclick, ...attributes }, label);

/**
 * A modal dialog, which closes once `confirm` has succeeded.
 * @param {string} title
 * @param {{label: string, danger?: boolean, confirm: () => Promise<unknown>}} action
 * @param {Child[]} children
 */
export function dialog(title, { label, danger, confirm }, ...children) {
  const cancel = button("Cancel", () => element.close(), {});
  const actions = h("div", { class: "actions" }, cancel, h("button", { class: danger ? "danger" : "primary" }, label));
  const body = form("stack", () => confirm().then(() => element.close()), h("h2", {}, title), ...children, actions);
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, body);
  document.body.append(element);
  element.showModal();
}

/**
 * What stands where there is nothing to show.
 * @param {string} title
 * @param {Child[]} advice
 */
export const empty = (title, ...advice) => h("div", { class: "empty" }, h("h2", {}, title), h("p", {}, ...advice));

/**
 * A folded section whose content is built when it is first opened.
 * @param {Child[]} summary
 * @param {() => Promise<Node>} content
 */
export function lazy(summary, content) {
  const ontoggle = async () => {
    if (element.open && element.children.length === 1) element.append(await content());
  };
  const element = h("details", { ontoggle }, h("summary", {}, ...summary));
  return element;
}

/**
 * Makes `work` run once at a time. Calls that come meanwhile are served by one more run.
 * @param {() => Promise<unknown>} work
 */
export function coalesced(work) {
  let [running, wanted] = [false, false];
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    try {
      while (wanted) {
        wanted = false;
        await work();
      }
    } finally {
      running = false;
    }
  };
}
