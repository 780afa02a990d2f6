// Starts a `run_code` script, and gives the function that answers its calls.
// `send` takes one event as JSON; see `Event` in engine.rs.
(send, names, code) => {
  const { parse, stringify } = JSON;
  const portable = (_key, value) =>
    typeof value === "string" ? value.toWellFormed() : typeof value === "bigint" ? String(value) : value;
  const emit = (event) => send(stringify(event, portable));
  const show = (value, indent) => {
    if (typeof value !== "object" || value instanceof Error) return String(value);
    return stringify(value instanceof Map || value instanceof Set ? [...value] : value, portable, indent);
  };

  const waiting = new Map();
  let calls = 0;
  const caller = (name) => (args = {}) =>
    new Promise((resolve, reject) => {
      if (typeof args !== "object" || args === null || Array.isArray(args)) {
        throw new TypeError(`tools.${name} takes one object of arguments`);
      }
      const number = ++calls;
      emit({ call: { number, name, arguments: args } });
      waiting.set(number, { name, resolve, reject });
    });
  // A name that is not known is still sent, so that the error says which.
  globalThis.tools = new Proxy(Object.fromEntries(names.map((name) => [name, caller(name)])), {
    get: (known, name) => (typeof name === "string" && name !== "then" ? (known[name] ?? caller(name)) : undefined),
  });
  const log = (...values) => emit({ printed: values.map((value) => show(value)).join(" ") });
  globalThis.console = { log, info: log, warn: log, error: log, debug: log };

  const run = async () => {
    const value = await run.constructor(code)();
    emit({ returned: value === undefined ? "" : show(value, 2) });
  };
  run().catch((error) => {
    // The wrapper puts two lines before the script's first.
    const line = Number(/<input>:(\d+)/.exec(error?.stack ?? "")?.[1]);
    // The engine throws null when it has no memory left for an error.
    const reason = error === null ? "out of memory" : show(error);
    emit({ threw: line > 2 ? `${reason} (line ${line - 2})` : reason });
  });

  const result = { toString() { return this.text; } };
  return (answer) => {
    const { number, code, text, details } = parse(answer);
    const { name, resolve, reject } = waiting.get(number);
    waiting.delete(number);
    if (code === null) resolve(Object.assign(Object.create(result), details, { text }));
    else reject(Object.assign(new Error(`tools.${name}: ${text}`), { name: "ToolCallError", code, toolName: name }));
  };
}
