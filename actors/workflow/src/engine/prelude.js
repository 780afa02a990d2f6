// The script's API. It is evaluated before the script, and gives the engine its two entry points.
(host, file, maxItems, seed, startTime) => {
  "use strict";
  const { parse, stringify } = JSON;
  const waiting = new Map();
  let clock = startTime;
  let currentPhase;

  /** A misuse of this API. Unlike other errors, `parallel` and `pipeline` never swallow it. */
  class WorkflowError extends Error {
    name = "WorkflowError";
    fatal = true;
    constructor(code, message) {
      super(message);
      this.code = code;
    }
  }

  // With no memory left even for an error, QuickJS throws null.
  const isOutOfMemory = (error) =>
    error === null || (error instanceof InternalError && error.message === "out of memory");

  // Slicing a string can split a surrogate pair, which is not valid in UTF-8.
  const encode = (value) => stringify(value, (_, part) => (typeof part === "string" ? part.toWellFormed() : part));

  const words = (value) => {
    if (typeof value !== "object" || value instanceof Error) return String(value);
    try {
      return stringify(value);
    } catch {
      return String(value);
    }
  };

  const demand = (holds, message) => {
    if (!holds) throw new WorkflowError("INVALID_ARGUMENT", message);
  };

  const request = (call) => {
    const { seq, code, message } = parse(host.request(encode(call)));
    if (code) throw new WorkflowError(code, message);
    return seq;
  };

  const resultOf = (seq) => new Promise((resolve) => waiting.set(seq, resolve));

  const checkItems = (name, items) => {
    demand(Array.isArray(items), `${name}() takes an array first`);
    if (items.length > maxItems) {
      throw new WorkflowError("ITEM_CAP", `${name}() takes at most ${maxItems} items, not ${items.length}`);
    }
  };

  const orNull = async (work) => {
    try {
      return await work();
    } catch (error) {
      if (error instanceof WorkflowError || isOutOfMemory(error)) throw error;
      request({ kind: "thrown", text: words(error) });
      return null;
    }
  };

  const log = (...values) => void request({ kind: "log", text: values.map(words).join(" ") });

  Object.assign(globalThis, {
    async agent(prompt, options = {}) {
      demand(typeof prompt === "string" && prompt.trim(), "agent() takes a prompt first: a string that is not empty");
      demand(options && typeof options === "object" && !Array.isArray(options), "agent() takes an object of options");
      const { details } = options;
      const seq = request({ kind: "agent", prompt, options: { ...options, phase: options.phase ?? currentPhase } });
      const { outcome, value, error = null, childId, attempts, worktree = null } = await resultOf(seq);
      if (outcome === "refused") throw new WorkflowError("AGENT_START", `${error.code}: ${error.message}`);
      const ok = outcome === "completed";
      if (!details) return ok ? value : null;
      return { ok, value: ok ? value : null, error, partial: ok ? null : value, childId, attempts, worktree };
    },

    async parallel(thunks) {
      checkItems("parallel", thunks);
      demand(thunks.every((thunk) => typeof thunk === "function"), "parallel() takes functions, as in () => agent(…)");
      return Promise.all(thunks.map(orNull));
    },

    async pipeline(items, ...stages) {
      checkItems("pipeline", items);
      demand(stages.length && stages.every((stage) => typeof stage === "function"), "pipeline() takes functions next");
      const through = async (item, index) => {
        let value = item;
        for (const stage of stages) value = await stage(value, item, index);
        return value;
      };
      return Promise.all(items.map((item, index) => orNull(() => through(item, index))));
    },

    async sleep(ms) {
      demand(typeof ms === "number" && ms >= 0 && ms <= 2 ** 31, "sleep() takes milliseconds, from 0 to 2 ** 31");
      await resultOf(request({ kind: "sleep", ms: Math.ceil(ms) }));
    },

    phase(title) {
      demand(typeof title === "string", "phase() takes a title");
      request({ kind: "phase", title });
      currentPhase = title;
    },

    log,
    console: { log, info: log, warn: log, error: log, debug: log },
  });

  // The clock moves only when a result arrives, so that a replay reads the same times.
  const RealDate = Date;
  RealDate.now = () => clock;
  RealDate.prototype.constructor = globalThis.Date = new Proxy(RealDate, {
    apply: () => new RealDate(clock).toString(),
    construct: (_, parts, target) => Reflect.construct(RealDate, parts.length ? parts : [clock], target),
  });

  // A small fast counting generator. Stored runs depend on its exact sequence.
  let [a, b, c, counter] = seed;
  Math.random = () => {
    const result = (a + b + counter++) | 0;
    [a, b, c] = [b ^ (b >>> 9), (c + (c << 3)) | 0, (((c << 21) | (c >>> 11)) + result) | 0];
    return (result >>> 0) / 2 ** 32;
  };

  const fail = (error) => {
    if (isOutOfMemory(error)) return host.outOfMemory();
    const frames = String(error?.stack ?? "").split("\n").filter((frame) => frame.includes(`${file}:`));
    const [code, message] = error instanceof WorkflowError ? [error.code, error.message] : ["SCRIPT_ERROR", words(error)];
    host.fail(code, [message.slice(0, 4000), ...frames].join("\n").toWellFormed());
  };

  const finish = (value) => {
    try {
      host.finish(encode(value) ?? "null");
    } catch (error) {
      if (isOutOfMemory(error)) throw error;
      throw new WorkflowError("RESULT_UNSERIALIZABLE", `the script's return value is not JSON: ${error.message}`);
    }
  };

  return {
    start(script, args) {
      globalThis.args = parse(args) ?? {};
      Promise.resolve().then(script).then(finish).catch(fail);
    },

    settle(json) {
      const result = parse(json);
      clock = result.time;
      waiting.get(result.seq)?.(result);
      waiting.delete(result.seq);
    },
  };
};
