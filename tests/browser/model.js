// A model on loopback that speaks the Messages wire. A test gives it replies for each prompt.

import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

/**
 * A block of a reply, or a promise that holds up the rest of it.
 * @typedef {{type: string, [field: string]: unknown} | Promise<unknown>} Part
 */

/** @type {(text: string) => Part} */
export const say = (text) => ({ type: "text", text });
export const think = (/** @type {string} */ thinking) => ({ type: "thinking", thinking, signature: "signed" });
export const call = (/** @type {string} */ name, /** @type {object} */ input) => ({ type: "tool_use", name, input });

/** Something for a reply to wait on. */
export function gate() {
  let open = () => {};
  /** @type {Promise<void>} */
  const opened = new Promise((resolve) => (open = resolve));
  return { opened, open };
}

export class Model {
  /** @type {Map<string, Part[][]>} */
  #scripts = new Map();
  /** @type {{prompt: string, key: unknown, body: any}[]} */
  requests = [];
  #server = createServer(async (request, response) => {
    if (request.method !== "POST") return void response.writeHead(404).end();
    await this.#answer(await json(request), request.headers["x-api-key"], response);
  });

  async start() {
    await once(this.#server.listen(0, "127.0.0.1"), "listening");
    return `http://127.0.0.1:${/** @type {import("node:net").AddressInfo} */ (this.#server.address()).port}`;
  }

  stop() {
    this.#server.close().closeAllConnections();
  }

  /**
   * The replies, one for each step, after a user message that starts with `prompt`.
   * @param {string} prompt
   * @param {Part[][]} replies
   */
  on(prompt, ...replies) {
    this.#scripts.set(prompt, replies);
  }

  /**
   * @param {any} body
   * @param {unknown} key
   * @param {import("node:http").ServerResponse} response
   */
  async #answer(body, key, response) {
    let [prompt, step] = ["", 0];
    for (const { role, content } of body.messages) {
      if (role === "assistant") step += 1;
      for (const { text = "" } of role === "user" ? [content].flat() : []) {
        const known = [...this.#scripts.keys()].find((start) => text.startsWith(start));
        if (known) [prompt, step] = [known, 0];
      }
    }
    this.requests.push({ prompt, key, body });
    if (key === "wrong") return response.writeHead(401).end('{"error": {"message": "This key is not valid"}}');

    const emit = (/** @type {string} */ type, data = {}) => response.write(`event: ${type}\ndata: ${JSON.stringify({ type, ...data })}\n\n`);
    const usage = { input_tokens: 3000 + 900 * step, output_tokens: 120 };
    response.writeHead(200, { "content-type": "text/event-stream" });
    emit("message_start", { message: { id: "m", role: "assistant", content: [], usage } });
    let [index, stop] = [0, "end_turn"];
    for (const part of this.#scripts.get(prompt)?.[step] ?? [say("Done.")]) {
      if (part instanceof Promise) {
        await part;
        continue;
      }
      const { type, name, input, ...fields } = part;
      if (name) stop = "tool_use";
      emit("content_block_start", { index, content_block: name ? { type, id: `call_${randomUUID()}`, name, input: {} } : { type } });
      if (name) emit("content_block_delta", { index, delta: { type: "input_json_delta", partial_json: JSON.stringify(input) } });
      for (const [field, value] of Object.entries(fields)) emit("content_block_delta", { index, delta: { type: `${field}_delta`, [field]: value } });
      emit("content_block_stop", { index: index++ });
    }
    emit("message_delta", { delta: { stop_reason: stop }, usage });
    emit("message_stop");
    return response.end();
  }
}
